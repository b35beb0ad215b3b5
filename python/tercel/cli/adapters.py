"""The adapters of `tercel serve`, in its own spelling and in vLLM's."""

import json
from typing import Any

from typer.core import TyperCommand

from tercel.errors import InvalidArgument

VLLM_FLAG = "--lora-modules"


class CommandWithAdapters(TyperCommand):
    """vLLM's flag takes all the words up to the next option. Each becomes an `--adapter` of its own."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words: list[str] = []
        is_listing = False
        for word in args:
            is_listing = word == VLLM_FLAG or (is_listing and not word.startswith("-"))
            if word != VLLM_FLAG:
                words.append(f"--adapter={word}" if is_listing else word)
        return super().parse_args(ctx, words)


def parse(entries: list[str], model_names: list[str]) -> dict[str, str]:
    """From `NAME=PATH`, or vLLM's JSON with a `name` and a `path`."""
    adapters: dict[str, str] = {}
    for entry in entries:
        name, _, path = entry.partition("=")
        if entry.startswith("{"):
            try:
                fields = json.loads(entry)
                name, path = fields["name"], fields["path"]
            except (ValueError, KeyError):
                name = ""
        if not (name and path and isinstance(name, str) and isinstance(path, str)):
            raise InvalidArgument(f"the adapter {entry!r} is not like NAME=PATH")
        if name in adapters or name in model_names:
            raise InvalidArgument(f"two models or adapters have the name {name!r}")
        adapters[name] = path
    return adapters
