"""Turns texts into an encoder's inputs, as sentence-transformers would."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path

from tercel import _native
from tercel.errors import CheckpointError, InvalidArgument
from tercel.hub.files import read_json
from tercel.prompts import long_texts
from tercel.prompts.codec import Frame
from tercel.prompts.long_texts import SparseText
from tercel.prompts.sentence_settings import SentenceSettings
from tercel.prompts.text_template import TextTemplate
from tercel.prompts.tokenizer import Tokenizer

Text = str | tuple[str, str]

_LEAST_LENGTH = 8  # room for a pair's special tokens, and a little of each text
_CHARACTERS_AT_ONCE = 1 << 18  # for the tokenizer, whose results are far larger than the ids in them
_CONVERSATIONS_AT_ONCE = 256  # for the chat template's worker, whose time for one call is limited
_MOST_COUNTED = 1 << 16  # the tokens that are counted to learn which of two huge texts is the longer


@dataclass(frozen=True)
class Reading:
    """How one call wants its texts read. What it leaves as None is the model's to choose."""

    prompt: str = ""
    max_length: int | None = None
    truncation_side: str | None = None
    add_special_tokens: bool | None = None
    pair_lengths: tuple[int | None, int | None] = (None, None)
    """Each text of a pair first loses its end, down to so many tokens."""
    is_bounded: bool = False
    """Refuses a huge text that cannot be cut without encoding all of it, as a server must."""


@dataclass
class Inputs:
    sequences: list[_native.EncoderInput] = field(default_factory=list)
    cut: list[int] = field(default_factory=list)
    """The indices of those that were too long."""


class TextReader:
    def __init__(self, folder: Path, model: _native.EncoderInfo, max_length: int | None) -> None:
        self.settings = SentenceSettings(folder)
        if max_length is None:
            max_length = min(stated_length(folder, self.settings), model.max_length)
        elif not isinstance(max_length, Integral) or not _LEAST_LENGTH <= max_length <= model.max_length:
            raise InvalidArgument(
                f"max_length is {max_length!r}, expected {_LEAST_LENGTH} to {model.max_length}"
            )
        self.max_length = int(max_length)
        self.tokenizer = Tokenizer(folder, self.settings.tokenizer, lowers=self.settings.lowers)
        self._has_types = model.token_types > 1
        self._template: TextTemplate | None = None
        if recipe := _native.reranker_recipe(folder):
            self._template = TextTemplate(folder, self.tokenizer, {}, recipe.chat_template)
        elif (variables := self.settings.template_variables) is not None:
            self._template = TextTemplate(folder, self.tokenizer, variables)

    def read(self, texts: Sequence[Text], how: Reading) -> Inputs:
        self.settings.check_pools(how.prompt)
        if self._template:
            return self._read_through(self._template, texts, how)
        adds = self.settings.add_special_tokens if how.add_special_tokens is None else how.add_special_tokens
        length = how.max_length or self.max_length
        cutter = _Cutter(self.tokenizer, how, length)
        has_types = self._has_types and self.tokenizer.gives_types
        inputs = Inputs()
        for batch in _batches(texts, how.prompt):
            cutter.prepare(batch)
            for parts in batch:
                frame = self.tokenizer.codec.frame if len(parts) == 1 else self.tokenizer.codec.pair_frame
                frame = frame if adds else frame.emptied()
                kept, is_cut = cutter.cut(parts, _room(frame, length))
                if is_cut:
                    inputs.cut.append(len(inputs.sequences))
                types = frame.types_around(*kept) if has_types else ()
                inputs.sequences.append(_native.EncoderInput(frame.around(*kept), types, ()))
        return inputs

    def read_ids(self, sequences: Sequence[list[int]], how: Reading) -> Inputs:
        """Requires the special tokens around each text, which alone show that its ids are this tokenizer's.

        With `add_special_tokens` false, the caller vouches for the ids, and any are taken.
        """
        if self._template and how.add_special_tokens is not False:
            raise InvalidArgument(
                "this model reads its texts through a chat template, which ids would bypass"
            )
        frame, side = Frame([[], []], [[], []], [0]), how.truncation_side or "right"
        if self.tokenizer.source():
            side = how.truncation_side or self.tokenizer.truncation_side
            if how.add_special_tokens is not False and not (frame := self.tokenizer.codec.frame):
                raise InvalidArgument(
                    "this model's ids have no special tokens to tell them from another tokenizer's"
                )
        before, after = frame.ids
        room = _room(frame, how.max_length or self.max_length)
        inputs = Inputs()
        for index, ids in enumerate(sequences):
            text = ids[len(before) : len(ids) - len(after)]
            if frame.around(text) != ids:
                raise InvalidArgument(
                    f"input {index} lacks the special tokens that this model's tokenizer adds: "
                    f"{before} before a text, and {after} after it"
                )
            if len(text) > room:
                inputs.cut.append(index)
                text = long_texts.cut(text, room, side)
            inputs.sequences.append(_native.EncoderInput(frame.around(text), (), ()))
        return inputs

    def _read_through(self, template: TextTemplate, texts: Sequence[Text], how: Reading) -> Inputs:
        """The template writes all the special tokens, so `add_special_tokens` has no effect."""
        length = how.max_length or self.max_length
        side = how.truncation_side or self.tokenizer.truncation_side
        inputs = Inputs()
        shortened = (
            text if isinstance(text, str) else tuple(map(template.start_of, text, how.pair_lengths))
            for text in texts
        )
        for batch in _batches(shortened, "", most=_CONVERSATIONS_AT_ONCE):
            for ids, is_cut in template.encode(batch, how.prompt, length, side, is_bounded=how.is_bounded):
                if is_cut:
                    inputs.cut.append(len(inputs.sequences))
                inputs.sequences.append(_native.EncoderInput(ids, (), ()))
        return inputs


class _Cutter:
    """Truncates as the tokenizers library does, but encodes little more of a text than it keeps."""

    def __init__(self, tokenizer: Tokenizer, how: Reading, length: int) -> None:
        self._codec = tokenizer.codec
        self._how = how
        self._length = length
        self._side = how.truncation_side or tokenizer.truncation_side
        self._whole: dict[str, list[int]] = {}
        self._ends: dict[tuple[str, int, str], list[int]] = {}  # a query comes with every document

    def prepare(self, batch: list[tuple[str, ...]]) -> None:
        """Encodes the short texts together, which the library does on several threads."""
        short = list(
            {text: None for parts in batch for text in parts if long_texts.is_short(text, self._length)}
        )
        self._whole = dict(zip(short, self._codec.encode_all(short, add_special_tokens=False), strict=True))

    def cut(self, parts: tuple[str, ...], room: int) -> tuple[list[list[int]], bool]:
        """The tokens that are kept of a text or a pair, and whether any were over."""
        limits = self._how.pair_lengths if len(parts) == 2 else (None,)
        texts = [
            self._end(text, room + 1, self._side) if limit is None else self._end(text, limit, "right")
            for text, limit in zip(parts, limits, strict=True)
        ]
        sizes = list(map(len, texts))
        if sum(sizes) <= room:
            return texts, False
        if len(parts) == 1:
            sizes = [room]
        else:
            # Each text has half of the room, and what the other leaves. The longer one gets an odd token.
            is_first_longer = (
                self._is_first_longer(parts) if room % 2 and min(sizes) > room else sizes[0] > sizes[1]
            )
            shorter = min(*sizes, room // 2)
            sizes = [room - shorter, shorter] if is_first_longer else [shorter, room - shorter]
        return [long_texts.cut(ids, size, self._side) for ids, size in zip(texts, sizes, strict=True)], True

    def _is_first_longer(self, pair: tuple[str, ...]) -> bool:
        most = 4 * self._length
        while True:
            first, second = (
                len(self._end(text, min(most, limit or most), "right"))
                for text, limit in zip(pair, self._how.pair_lengths, strict=True)
            )
            if min(first, second) < most:
                return first > second
            if self._how.is_bounded and most >= _MOST_COUNTED:
                raise InvalidArgument(f"both texts of a pair have over {_MOST_COUNTED} tokens: shorten one")
            most *= 4

    def _end(self, text: str, tokens: int, side: str) -> list[int]:
        if text in self._whole:
            return long_texts.cut(self._whole[text], tokens, side)
        if (key := (text, tokens, side)) not in self._ends:
            try:
                self._ends[key] = long_texts.end_of(self._codec, text, tokens, side)
            except SparseText:
                if self._how.is_bounded:
                    raise
                self._ends[key] = long_texts.cut(
                    self._codec.encode(text, add_special_tokens=False), tokens, side
                )
        return self._ends[key]


def _batches(
    texts: Iterable[str | tuple[str, ...]], prompt: str, most: int | None = None
) -> Iterator[list[tuple[str, ...]]]:
    """Each text as a tuple of one or two, with the prompt before the first. `most` bounds a batch's size."""
    batch: list[tuple[str, ...]] = []
    size = 0
    for text in texts:
        batch.append((prompt + text,) if isinstance(text, str) else (prompt + text[0], text[1]))
        size += sum(map(len, batch[-1]))
        if size >= _CHARACTERS_AT_ONCE or len(batch) == most:
            yield batch
            batch, size = [], 0
    yield batch


def _room(frame: Frame, length: int) -> int:
    if length <= len(frame):
        raise InvalidArgument(
            f"a length of {length} leaves no room for text beside {len(frame)} special tokens"
        )
    return length - len(frame)


def stated_length(folder: Path, settings: SentenceSettings) -> int:
    stated = read_json(folder / "tokenizer_config.json") | settings.tokenizer
    length = stated.get("model_max_length", stated.get("max_len")) or 1e30
    if not isinstance(length, int | float) or not length >= _LEAST_LENGTH:
        raise CheckpointError(
            f"{folder} gives {length!r} as its longest text, expected {_LEAST_LENGTH} tokens or more"
        )
    return int(min(length, 1e30))  # which is how transformers says that there is none
