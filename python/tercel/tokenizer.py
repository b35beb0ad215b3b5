"""Turns text and conversations into token ids. The way back is the engine's, as the tokens come."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tercel.chat_template import ChatTemplate, Message
from tercel.errors import CheckpointError, InvalidArgument, first_line
from tercel.files import read_text


class Tokenizer:
    """Reads its files when they are first needed: a caller that has ids needs none."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.read(self._folder)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeError as error:
            raise InvalidArgument("the text is not valid Unicode") from error
        # Unlike `encode`, this releases the GIL.
        return list(self._tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_chat(self, messages: Sequence[Message], /, **variables: Any) -> list[int]:
        if self.chat_template is None:
            raise InvalidArgument("this model has no chat template, so it can only continue plain text")
        # The template writes the start token itself.
        return self.encode(self.chat_template.render(messages, **variables), add_special_tokens=False)

    @cached_property
    def _tokenizer(self) -> Any:
        path = self._folder / "tokenizer.json"
        text = read_text(path)
        if text is None:
            raise CheckpointError(f"{self._folder} has no tokenizer.json, so it takes token ids and not text")
        try:
            return _without_padding_or_truncation(tokenizers.Tokenizer.from_str(text))
        except Exception as error:  # it raises nothing narrower
            raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error


def _without_padding_or_truncation(tokenizer: Any) -> Any:
    """Many files keep these settings from training."""
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        tokenizer.padding = tokenizer.truncation = None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
