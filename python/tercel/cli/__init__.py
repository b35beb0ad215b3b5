"""The `tercel` command. Results go to standard output; progress, speed and errors to standard error."""

import os
import sys

import typer

import tercel
from tercel.cli import bench, embed, info, int4, serve, text
from tercel.cli.terminal import note

app = typer.Typer(
    help="Runs transformer checkpoints from Hugging Face on GPUs and CPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
app.command()(text.generate)
app.command()(text.chat)
app.command()(serve.serve)
app.command()(embed.embed)
app.command()(int4.quantize)
app.command()(int4.perplexity)
app.command()(info.info)
app.add_typer(bench.app, name="bench")


def main() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    try:
        app(prog_name="tercel")
    except tercel.Error as error:
        note(f"tercel: {error}")
        sys.exit(1)
