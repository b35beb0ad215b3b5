"""Puts an encoder's texts into its chat template, as rerankers built on language models need."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from tercel.errors import CheckpointError, InvalidArgument
from tercel.prompts import long_texts
from tercel.prompts.chat import Chat
from tercel.prompts.conversation import Conversation, Json, Rendering
from tercel.prompts.tokenizer import Tokenizer

# No template has these words of its own, and no two of them end in the same token.
_PROBES = ("Qtext 0", "Qother 1"), ("Qtext x", "Qother y")


class TextTemplate:
    """As in sentence-transformers, a text is a `user` message, a pair is a `query` and a `document`, and a
    prompt is a `system` message before them. `Chat` keeps each of them from becoming control tokens.
    """

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, variables: Json, source: str | None = None
    ) -> None:
        """`source` takes the place of the checkpoint's own template."""
        self._chat = Chat(folder, tokenizer)
        if source:
            self._chat.replace_template(source)
        if not self._chat.has_template:
            raise CheckpointError(f"{folder}: modality_config has message, and there is no chat template")
        self._tokenizer = tokenizer
        self._variables = variables
        self._ending = functools.cache(self._find_ending)  # the prompts are the model's own, and so are few

    def encode(
        self, batch: Sequence[Sequence[str]], prompt: str, length: int, side: str, *, is_bounded: bool
    ) -> Iterator[tuple[list[int], bool]]:
        """The ids for each text or pair, and whether they were cut to `length`.

        `is_bounded` refuses a huge text that cannot be cut without encoding all of it.
        """
        endings = [self._ending(len(texts), prompt) for texts in batch]
        renderings = self._chat.render_all([self._conversation(texts, prompt) for texts in batch])
        short = self._chat.encode_short(renderings, length)
        for index, (rendering, ending) in enumerate(zip(renderings, endings, strict=True)):
            ids = short[index] if index in short else self._encode_long(rendering, length, is_bounded)
            yield _cut(ids, ending, length, side), len(ids) > length

    def start_of(self, text: str, tokens: int | None) -> str:
        """The text of its first so many tokens."""
        if tokens is None:
            return text
        ids = long_texts.end_of(self._tokenizer.codec, text, tokens + 1, "right")
        return text if len(ids) <= tokens else self._tokenizer.decode(ids[:tokens])

    def _encode_long(self, rendering: Rendering, length: int, is_bounded: bool) -> list[int]:
        try:
            return self._chat.encode(rendering, length + 1)
        except long_texts.SparseText:
            if is_bounded:
                raise
            return self._chat.encode(rendering)

    def _conversation(self, texts: Sequence[str], prompt: str) -> Conversation:
        roles = ["user"] if len(texts) == 1 else ["query", "document"]
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages += [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        return Conversation(messages, variables=self._variables)

    def _find_ending(self, count: int, prompt: str) -> list[int]:
        """The tokens after the texts. It refuses a template that would leave a text out."""
        renderings = self._chat.render_all([self._conversation(probe[:count], prompt) for probe in _PROBES])
        if not all(text in renderings[0].text for text in _PROBES[0][:count]):
            form = "a text alone, as a user message" if count == 1 else "a query and a document message"
            raise InvalidArgument(f"this model's chat template has no place for {form}")
        first, second = map(self._chat.encode, renderings)
        pairs = zip(reversed(first), reversed(second), strict=False)
        shared = next((size for size, (one, other) in enumerate(pairs) if one != other), 0)
        return first[len(first) - shared :]


def _cut(ids: list[int], ending: list[int], length: int, side: str) -> list[int]:
    """The model answers at the last token, so a cut spares what the template writes after the texts."""
    if len(ids) <= length:
        return ids
    if side != "right":
        raise InvalidArgument("truncation_side cannot be left: that would cut off the model's instructions")
    if length <= len(ending):
        raise InvalidArgument(f"a length of {length} leaves no room for text in the chat template")
    return ids[: length - len(ending)] + ending
