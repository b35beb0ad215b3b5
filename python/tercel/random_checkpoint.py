"""Checkpoints with random weights, so that a model can be timed from its config alone."""

import contextlib
import itertools
import json
import shutil
import string
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tercel import _native
from tercel.files import read_json


@contextlib.contextmanager
def of(config: dict[str, Any]) -> Iterator[Path]:
    """A temporary folder, with no tokenizer."""
    with tempfile.TemporaryDirectory(prefix="tercel-") as name:
        Path(name, "config.json").write_text(json.dumps(config))
        _native.write_random_weights(Path(name), 0)
        yield Path(name)


@contextlib.contextmanager
def beside(config: Path) -> Iterator[Path]:
    """A temporary folder with the same settings, and weights in the file layout that they ask for."""
    with tempfile.TemporaryDirectory(prefix="tercel-") as name:
        (Path(name) / "tokenizer.json").write_text(
            _stand_in_tokenizer(int(read_json(config).get("vocab_size", 1)))
        )
        for settings in itertools.chain(
            *map(config.parent.glob, ["*config.json", "tokenizer.json", "*.jinja"])
        ):
            shutil.copyfile(settings, Path(name, settings.name))
        _native.write_random_weights(Path(name), 0)
        yield Path(name)


def _stand_in_tokenizer(size: int) -> str:
    """For a folder that has none. Its tokens are the shortest words, so every one shows as text."""
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = itertools.islice(itertools.chain.from_iterable(spellings), size)
    bytes_as_text = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False}
    model = {
        "type": "WordLevel",
        "vocab": {"Ġ" + "".join(word): i for i, word in enumerate(words)},
        "unk_token": "Ġa",
    }
    return json.dumps(
        {"added_tokens": [], "pre_tokenizer": bytes_as_text, "decoder": bytes_as_text, "model": model}
    )
