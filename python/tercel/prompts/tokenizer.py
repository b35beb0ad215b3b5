"""Turns text and conversations into token ids. For answers, the way back is the engine's."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from tercel.prompts import wordpiece
from tercel.prompts.chat_template import ChatTemplate, Message
from tercel.errors import CheckpointError, InvalidArgument, first_line
from tercel.files import read_text

_CUT_TOKENS = 128  # more than cutting a text can add to it


class Encoding(Protocol):
    ids: list[int]
    type_ids: list[int]

    def __len__(self) -> int: ...


class Tokenizer:
    """Reads its files when they are first needed: a caller that has ids needs none."""

    def __init__(self, folder: Path, cut_at: int | None = None) -> None:
        """It cuts a text, or the longer of a pair, so that there are `cut_at` tokens at most."""
        self._folder = folder
        self._cut_at = cut_at

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        return ChatTemplate.read(self._folder)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self.encode_all([text], add_special_tokens=add_special_tokens)[0].ids)

    def encode_all(
        self, texts: Sequence[str | tuple[str, str]], *, add_special_tokens: bool = True
    ) -> list[Encoding]:
        try:
            for text in texts:
                "".join(text if isinstance(text, tuple) else [text]).encode()
        except UnicodeError as error:
            raise InvalidArgument("the text is not valid Unicode") from error
        # Unlike `encode`, this releases the GIL.
        return list(self._tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens))

    def enough_of(self, text: str, tokens: int) -> str:
        """The text, or a start of it that has well over so many tokens. A huge text is slow to encode."""
        size = 4 * tokens + 1024
        while size < len(text) and len(self.encode(text[:size])) <= tokens + _CUT_TOKENS:
            size *= 2
        return text[:size]

    def far_exceeds(self, text: str, tokens: int) -> bool:
        return len(self.enough_of(text, tokens)) < len(text)

    def name_of(self, token: int) -> str:
        """As the vocabulary spells it."""
        return str(self._tokenizer.id_to_token(token))

    def decode(self, ids: Sequence[int]) -> str:
        """With the special tokens."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def has_special(self, *texts: str) -> bool:
        """Whether any of these is a special token, which answers leave out."""
        if not (self._folder / "tokenizer.json").exists():
            return False
        encoded = [self.encode(text, add_special_tokens=False) for text in texts]
        return any(not self._tokenizer.decode(ids, skip_special_tokens=True) for ids in encoded)

    def source(self) -> str | None:
        text = read_text(self._folder / "tokenizer.json")
        return wordpiece.describe(self._folder) if text is None else text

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
            return _configured(tokenizers.Tokenizer.from_str(text), self._cut_at)
        except Exception as error:  # it raises nothing narrower
            raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error


def _configured(tokenizer: Any, cut_at: int | None) -> Any:
    """Many files keep their padding and truncation from training."""
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0
        tokenizer.padding = None
        tokenizer.truncation = tokenizers.Truncation(max_length=cut_at) if cut_at else None
        return tokenizer.compile()
    tokenizer.no_padding()
    tokenizer.enable_truncation(cut_at) if cut_at else tokenizer.no_truncation()
    return tokenizer
