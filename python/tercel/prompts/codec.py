"""The tokenizers library behind one interface, for its versions before and since 1.0."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tokenizers

from tercel.caching import cached_property
from tercel.errors import CheckpointError, InvalidArgument, first_line

_PROBE = "a 0 A"  # any text that has tokens


@dataclass(frozen=True)
class Frame:
    """The special tokens that a tokenizer puts around one text or a pair, and the types of all the tokens."""

    ids: list[list[int]]
    """Those before each text, and then those after the last."""
    types: list[list[int]]
    text_types: list[int]

    def __len__(self) -> int:
        return sum(map(len, self.ids))

    def emptied(self) -> "Frame":
        """Without the special tokens."""
        return Frame([[] for _ in self.ids], [[] for _ in self.types], self.text_types)

    def around(self, *texts: list[int]) -> list[int]:
        return self._weave(self.ids, texts)

    def types_around(self, *texts: list[int]) -> list[int]:
        return self._weave(
            self.types, [[kind] * len(text) for kind, text in zip(self.text_types, texts, strict=True)]
        )

    @staticmethod
    def _weave(fixed: list[list[int]], texts: Sequence[list[int]]) -> list[int]:
        woven = list(fixed[0])
        for text, after in zip(texts, fixed[1:], strict=True):
            woven += text
            woven += after
        return woven


class Codec:
    """Encodes and decodes with the text of a tokenizer.json that has no padding or truncation."""

    def __init__(
        self, source: str, *, splits_special_tokens: bool = False, name: str = "the tokenizer"
    ) -> None:
        self._options: dict[str, bool] = {}
        try:
            tokenizer = tokenizers.Tokenizer.from_str(source)
            if hasattr(tokenizer, "compile"):  # since tokenizers 1.0
                tokenizer = tokenizer.compile()
                self._encode = tokenizer.encode_batch
                self._options["encode_special_tokens"] = splits_special_tokens
            else:
                self._encode = tokenizer.encode_batch_fast  # which finds no offsets
                tokenizer.encode_special_tokens = splits_special_tokens
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"cannot read {name}: {first_line(error)}") from error
        self._tokenizer = tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self.encode_all([text], add_special_tokens=add_special_tokens)[0]

    def encode_all(self, texts: Sequence[str], *, add_special_tokens: bool = True) -> list[list[int]]:
        """Other threads run meanwhile: the library releases the GIL for a batch."""
        try:
            for text in texts:
                text.encode()
        except UnicodeError as error:
            raise InvalidArgument("the text is not valid Unicode") from error
        return [encoding.ids for encoding in self._encodings(texts, add_special_tokens)]

    def decode(self, ids: Sequence[int]) -> str:
        """With the special tokens."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def name_of(self, token: int) -> str:
        """As the vocabulary spells it."""
        return str(self._tokenizer.id_to_token(token))

    @cached_property
    def frame(self) -> Frame:
        return self._frame([_PROBE])

    @cached_property
    def pair_frame(self) -> Frame:
        return self._frame([(_PROBE, ""), ("", _PROBE)])

    def _frame(self, probes: Sequence[str | tuple[str, str]]) -> Frame:
        """The library does not show its template, so we see where a text lands among the tokens of none."""
        empty, *filled = self._encodings(["" if len(probes) == 1 else ("", ""), *probes], True)
        probe, size = self.encode(_PROBE, add_special_tokens=False), len(empty.ids)
        places = [
            next(at for at in range(size + 1) if [*empty.ids[:at], *probe, *empty.ids[at:]] == each.ids)
            for each in filled
        ]
        spans = list(map(slice, [0, *places], [*places, size]))
        return Frame(
            [empty.ids[span] for span in spans],
            [empty.type_ids[span] for span in spans],
            [each.type_ids[at] if probe else 0 for each, at in zip(filled, places, strict=True)],
        )

    def _encodings(self, texts: Sequence[str | tuple[str, str]], add_special_tokens: bool) -> list[Any]:
        try:
            return list(self._encode(texts, add_special_tokens=add_special_tokens, **self._options))
        except Exception as error:  # such as a pattern that backtracks past the library's limit
            raise InvalidArgument(f"the tokenizer cannot encode the text: {first_line(error)}") from error
