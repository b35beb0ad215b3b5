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
from tercel.prompts.tokenizer_settings import TokenizerSettings

_SETTINGS = [
    "*config.json",
    "modules.json",
    "[0-9]_*/config.json",
    "*token*.json",
    "vocab.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]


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
        for settings in itertools.chain.from_iterable(map(config.parent.glob, _SETTINGS)):
            copy = Path(name, settings.relative_to(config.parent))
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(settings, copy)
        if not any(Path(name, file).exists() for file in ("tokenizer.json", "vocab.txt")):
            Path(name, "tokenizer.json").write_text(_stand_in_tokenizer(Path(name)))
        _native.write_random_weights(Path(name), 0)
        yield Path(name)


def _stand_in_tokenizer(folder: Path) -> str:
    """For a folder that has none. Its tokens are the shortest words, so every one shows as text.

    The tokens that the settings add are among them, or their ids would lie beyond the model's.
    """
    size = _native.vocabulary_size(folder)
    settings = TokenizerSettings(folder, {}, lowers=False)
    added = [*settings.declared.values(), *settings.named_tokens({}).values(), *settings.extras]
    last = list(dict.fromkeys(token.content for token in added))[: size - 1]
    spellings = (itertools.product(string.ascii_lowercase, repeat=length) for length in itertools.count(1))
    words = ("Ġ" + "".join(word) for word in itertools.chain.from_iterable(spellings))
    tokens = [*itertools.islice(words, size - len(last)), *last]
    return json.dumps(
        {
            "added_tokens": [],
            # tokenizers 1.0 takes a ByteLevel pre-tokenizer only before BPE. This one marks words alike.
            "pre_tokenizer": {"type": "Metaspace", "replacement": "Ġ", "prepend_scheme": "always"},
            "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False},
            "model": {
                "type": "WordLevel",
                "vocab": {text: i for i, text in enumerate(tokens)},
                "unk_token": "Ġa",
            },
        }
    )
