"""Turns text and conversations into token ids. For answers, the way back is the engine's."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import tokenizers

from tercel.chat_template import ChatTemplate, Message
from tercel.errors import CheckpointError, InvalidArgument, first_line
from tercel.files import read_text

_CUT_TOKENS = 64  # more than cutting a text can add to it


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

    def far_exceeds(self, text: str, tokens: int) -> bool:
        """Whether a mere part of the text has more than so many tokens. A huge text is slow to encode."""
        size = 4 * tokens + 1024
        while size < len(text):
            if len(self.encode(text[:size])) > tokens + _CUT_TOKENS:
                return True
            size *= 2
        return False

    def decode(self, ids: Sequence[int]) -> str:
        """With the special tokens."""
        return str(self._tokenizer.decode_batch([ids], skip_special_tokens=False)[0])

    def has_special(self, *texts: str) -> bool:
        """Whether any of these is a special token, which answers leave out."""
        if not (self._folder / "tokenizer.json").exists():
            return False
        encoded = [self.encode(text, add_special_tokens=False) for text in texts]
        return "" in self._tokenizer.decode_batch(encoded, skip_special_tokens=True)

    def source(self) -> str | None:
        return read_text(self._folder / "tokenizer.json")

    def encode_chat(self, messages: Sequence[Message], /, **variables: Any) -> list[int]:
        if self.chat_template is None:
            raise InvalidArgument("this model has no chat template, so it can only continue plain text")
        # The template writes the start token itself.
        return self.encode(self.chat_template.render(messages, **variables), add_special_tokens=False)

    @cached_property
    def _tokenizer(self) -> Any:
        path = self._folder / "tokenizer.json"
        text = self.source()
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
