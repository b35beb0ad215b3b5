"""Finds the tokens at one end of a huge text without encoding the rest, which takes 300 bytes a character.

A cut changes the tokens of the word that it splits, however long that word is: in a run of digits, each
token depends on where the run began. So we cut only beside the end of a word, and discard a margin of tokens.
"""

import re

from tercel.errors import InvalidArgument
from tercel.prompts.codec import Codec

_LETTER = r"[^\W_]"
_SEPARATOR = r"[\t\n\r -/:-@\[-^`{-~\u2010-\u2027\u3000-\u3002\uff01\uff0c\uff1f]"  # spaces and punctuation
_WORD_END = re.compile(_LETTER + _SEPARATOR)
_WORD_END_REVERSED = re.compile(_SEPARATOR + _LETTER)
_CONTEXT = 64  # the characters kept beyond that word's end, which hold any added token that spans it
_MARGIN = 4 * _CONTEXT + 64  # more tokens than those characters and the cut can make
_STEP = 1 << 15  # the most characters that are counted at once
_LONGEST_WORD = 1 << 16
_CHARACTERS_A_TOKEN = 16  # four times as many as ordinary text has
_LEAST_READ = 1 << 17


class SparseText(InvalidArgument):
    """A huge text has too few tokens, or too long a word, to be cut quickly."""


def is_short(text: str, tokens: int) -> bool:
    """Whether encoding all of it costs about as much as finding so many tokens would."""
    most = 4 * tokens + 4096
    return len(text) <= most // 4 or (len(text) <= most and len(text.encode(errors="replace")) <= most)


def end_of(codec: Codec, text: str, tokens: int, side: str) -> list[int]:
    """The first so many tokens, or the last ones if `side` is left, without special tokens.

    Raises `SparseText` rather than read more than 131,072 characters and 16 for each token.
    """
    wanted = tokens + _MARGIN
    most = _LEAST_READ + _CHARACTERS_A_TOKEN * tokens
    size = len(text) if is_short(text, tokens) else 0
    found = 0
    while True:
        # Counting piece by piece keeps the memory small, whatever the characters turn out to be.
        while size < len(text) and found < wanted:
            if size >= most:
                raise SparseText(
                    f"the text is too long to cut: {size} of its characters make only {found} tokens"
                )
            step = min(max(2 * (wanted - found), size // 2, 1024), _STEP)
            found += len(codec.encode(_part(text, size, size + step, side), add_special_tokens=False))
            size += step
        size = _past_word(text, size, side)
        ids = codec.encode(_part(text, 0, size, side), add_special_tokens=False)
        if size >= len(text) or len(ids) >= tokens + _MARGIN:
            return cut(ids, tokens, side)
        found, wanted = len(ids), 2 * wanted  # the pieces had more tokens than the whole


def cut(ids: list[int], tokens: int, side: str) -> list[int]:
    """Drops what is over so many from the given side."""
    return ids[max(len(ids) - tokens, 0) :] if side == "left" else ids[:tokens]


def _part(text: str, start: int, stop: int, side: str) -> str:
    """As `text[start:stop]`, but counted from the end that is kept."""
    return text[max(len(text) - stop, 0) : len(text) - start] if side == "left" else text[start:stop]


def _past_word(text: str, size: int, side: str) -> int:
    """The least size, from this one on, that takes in the end of a word and the context beyond it."""
    if size >= len(text):
        return size
    beyond = _part(text, size, size + _LONGEST_WORD, side)
    if match := (_WORD_END_REVERSED.search(beyond[::-1]) if side == "left" else _WORD_END.search(beyond)):
        return size + match.end() + _CONTEXT
    if len(beyond) < _LONGEST_WORD:
        return len(text)
    raise SparseText(f"the text is too long to cut: no word ends within {_LONGEST_WORD} of its characters")
