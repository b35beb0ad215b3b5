"""`tercel explain`."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

from typer import Option

from tercel import _native
from tercel.cli import models
from tercel.cli.terminal import write


def explain(
    model: models.Model = None,
    max_context: Annotated[int | None, Option(min=1, max=1 << 24, help="Tokens in a sequence.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead.")] = False,
) -> None:
    """Say whether a model runs, and in how much memory."""
    facts = _native.explain(models.find(model, weights=False, check=_native.is_encoder), max_context)
    write("".join(f"{line}\n" for line in ([json.dumps(facts)] if as_json else _lines(facts))))


def _lines(facts: dict[str, Any]) -> Iterator[str]:
    purpose = "to generate text" if facts["generates"] else "to embed, classify or rerank"
    form = "with its layers in int4" if facts["int4"] else "in 16 bits"
    yield f"Tercel runs this {facts['family']} model, {purpose}."
    yield f"Weights   {_size(facts['weight_bytes'])} {form}, for {facts['parameters']:,} parameters"
    yield f"Context   {facts['context']:,} tokens"
    if not facts["generates"]:
        return
    yield f"KV cache  {_size(facts['token_bytes'])} for a token in 16 bits, in {facts['layers']} layers"
    if facts["sliding_layers"]:
        yield f"          {facts['sliding_layers']} layers keep only a window of {facts['window']:,} tokens"
    yield f"          {_size(facts['sequence_bytes'])} for a sequence that fills the context"


def _size(count: int) -> str:
    unit, name = next((each for each in [(1e9, "GB"), (1e6, "MB")] if count >= each[0]), (1e3, "kB"))
    return f"{count / unit:,.1f} {name}"
