"""Checkpoints with random weights, so that a model can be timed from its config alone."""

import contextlib
import itertools
import json
import random
import shutil
import string
import tempfile
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from tercel import _native
from tercel.hub.files import read_json
from tercel.prompts.tokenizer_settings import AddedToken, TokenizerSettings

_SETTINGS = [
    "*config.json",
    "modules.json",
    "[0-9]_*/config.json",
    "*token*.json",
    "vocab.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_SPACE, _NEWLINE = "Ġ", "Ċ"  # as byte-level tokenizers spell them
_END = "<|endoftext|>"  # grammars need an end token, and llguidance knows this one by its name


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
        if recipe := _native.reranker_recipe(config.parent):  # the copy has lost the name that said so
            Path(name, "config.json").write_text(json.dumps(read_json(config) | {recipe.flag: True}))
        if not any(Path(name, file).exists() for file in ("tokenizer.json", "vocab.txt")):
            Path(name, "tokenizer.json").write_text(_stand_in_tokenizer(Path(name)))
        _native.write_random_weights(Path(name), 0)
        yield Path(name)


def _stand_in_tokenizer(folder: Path) -> str:
    """For a folder that has none. It can spell any ASCII text, so that a grammar can be enforced on it.

    The tokens that the settings add are in its vocabulary, or their ids would lie beyond the model's.
    """
    size = _native.vocabulary_size(folder)
    settings = TokenizerSettings(folder, {}, lowers=False)
    added = [*settings.declared.values(), *settings.named_tokens({}).values(), *settings.extras]
    last = list(dict.fromkeys([_END, *(token.content for token in added)]))[: size - 1]
    tokens = [*distinct_pieces(size - len(last), without=last), *last]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return json.dumps(
        {
            "added_tokens": [vars(AddedToken(_END, id=vocabulary[_END]))],
            # tokenizers 1.0 takes a ByteLevel pre-tokenizer only before BPE. This one marks spaces alike.
            "pre_tokenizer": {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "never"},
            "decoder": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": False},
            "model": {
                "type": "WordPiece",
                "vocab": vocabulary,
                "unk_token": "a",
                "continuing_subword_prefix": "",
                "max_input_chars_per_word": 100,
            },
        }
    )


def distinct_pieces(count: int, without: Container[str] = ()) -> list[str]:
    found: dict[str, None] = {}
    pieces = (piece for piece in _pieces() if piece not in without)
    while len(found) < count:
        found[next(pieces)] = None
    return list(found)


def _pieces() -> Iterator[str]:
    """Endless tokens that all show as text. Any word of up to three letters is one token.

    The cost of a grammar's token mask grows with the tokens' lengths. With these lengths, a JSON schema's
    masks take about as long as they do on Qwen2's vocabulary.
    """
    yield from [*string.ascii_letters, *string.digits, *string.punctuation, _SPACE, _NEWLINE]
    yield from map("".join, itertools.product(_SPACE + string.punctuation, string.punctuation))
    for length in 1, 2, 3:
        for word in map("".join, itertools.product(string.ascii_lowercase, repeat=length)):
            yield from (_SPACE + word, word)
    draw = random.Random(0)
    while True:
        yield draw.choice([_SPACE, ""]) + "".join(draw.choices(string.ascii_lowercase, k=draw.randint(4, 9)))
