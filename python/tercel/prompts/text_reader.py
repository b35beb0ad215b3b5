"""Turns texts into an encoder's inputs, as sentence-transformers would."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

from tercel import _native
from tercel.errors import CheckpointError, InvalidArgument
from tercel.files import read_json
from tercel.prompts.tokenizer import Tokenizer

Text = str | tuple[str, str]

_LEAST_LENGTH = 8  # room for a pair's special tokens, and a little of each text


@dataclass
class Inputs:
    sequences: list[_native.EncoderInput]
    cut: list[int]
    """The indices of those that were too long."""


class TextReader:
    def __init__(self, folder: Path, model: _native.EncoderInfo, max_length: int | None) -> None:
        settings = read_json(folder / "sentence_bert_config.json")
        if max_length is None:
            max_length = min(_stated_length(folder, settings), model.max_length)
        elif not isinstance(max_length, Integral) or not _LEAST_LENGTH <= max_length <= model.max_length:
            raise InvalidArgument(
                f"max_length is {max_length!r}, expected {_LEAST_LENGTH} to {model.max_length}"
            )
        self.max_length = int(max_length)
        self.tokenizer = Tokenizer(folder)
        self._cutter = Tokenizer(folder, self.max_length)
        self._lowers = settings.get("do_lower_case") is True
        self._has_types = model.token_types > 1
        self._prompt = _default_prompt(folder)

    def read(self, texts: Sequence[Text]) -> Inputs:
        prepare = functools.cache(self._prepare)  # a query comes with every document
        texts = [
            (prepare(text[0]), prepare(text[1])) if isinstance(text, tuple) else prepare(self._prompt + text)
            for text in texts
        ]
        encodings = self.tokenizer.encode_all(texts)
        cut = [index for index, encoding in enumerate(encodings) if len(encoding) > self.max_length]
        if cut:
            for index, encoding in zip(cut, self._cutter.encode_all([texts[i] for i in cut]), strict=True):
                encodings[index] = encoding
        return Inputs(
            [
                _native.EncoderInput(each.ids, each.type_ids if self._has_types else (), ())
                for each in encodings
            ],
            cut,
        )

    def _prepare(self, text: str) -> str:
        return self.tokenizer.enough_of(text.lower() if self._lowers else text, self.max_length)


def _stated_length(folder: Path, settings: dict[str, Any]) -> int:
    length = (
        settings.get("max_seq_length")
        or read_json(folder / "tokenizer_config.json").get("model_max_length")
        or 1e30
    )
    if not isinstance(length, int | float) or not length >= _LEAST_LENGTH:
        raise CheckpointError(
            f"{folder} gives {length!r} as its longest text, expected {_LEAST_LENGTH} tokens or more"
        )
    return int(min(length, 1e30))  # which is how transformers says that there is none


def _default_prompt(folder: Path) -> str:
    settings = read_json(folder / "config_sentence_transformers.json")
    prompts = settings.get("prompts")
    prompt = prompts.get(str(settings.get("default_prompt_name"))) if isinstance(prompts, dict) else None
    if prompt and read_json(folder / "1_Pooling/config.json").get("include_prompt") is False:
        raise CheckpointError(f"{folder} leaves its prompt out of the pooling, which Tercel cannot do")
    return str(prompt or "")
