"""Keeps a user's text from becoming control tokens, with which it could forge a turn or a tool's result.

Before the template sees a text, each character that could start a control token is swapped for a stand-in.
So the template cannot take the text for a tag, or join its pieces into one. In the rendered prompt, a
spelling that starts with a stand-in is only text. The prompt is cut inside it, and the pieces are encoded
apart, so that the tokenizer never sees it whole.

A template may also supply the bracket itself, as in `'<' ~ key ~ '>'`. A key that would make a control token
there starts with one more stand-in, at which the prompt is cut.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tercel.errors import InvalidArgument

MAX_SPELLED = 10_000
_BRACKETS = "<["
# Yi and Hangul syllables. They are printable, so a template that prints a list or a dictionary keeps them.
_STAND_INS = [*range(0xA000, 0xA48D), *range(0xAC00, 0xD7A4)]


class ControlTokens:
    def __init__(self, spellings: Collection[str], tags: Collection[str], literals: Collection[str]) -> None:
        """`tags` have a meaning even if they are no tokens. `literals` are the template's own texts."""
        self.spellings = set(spellings)
        self._lengths = sorted({len(spelling) for spelling in spellings}, reverse=True)
        starts = "|".join({re.escape(spelling[:2]) for spelling in spellings})
        self._starts = re.compile(f"(?={starts})" if starts else "(?!)")
        self.unbracketed = [spelling for spelling in spellings if spelling[0] not in _BRACKETS]
        self.switches = [
            literal
            for literal in literals
            if re.fullmatch(r"[<\[][^<\[]+[>\]]", literal)
            and literal not in tags
            and not any(spelling in literal or literal in spelling for spelling in spellings)
        ]
        """Harmless tags that the template may look for in a message, such as `<|think_off|>`."""
        self._builds_tags = any(literal.endswith(("<", "</")) for literal in literals)

    def could_name_one(self, key: str) -> bool:
        """Whether the template might make a control token by writing this key as a tag."""
        return self._builds_tags and any(self.find(f"<{key}></{key}>"))

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """The longest spelling at each place where one starts."""
        for match in self._starts.finditer(text):
            start = match.start()
            candidates = (text[start : start + length] for length in self._lengths)
            if spelling := next(filter(self.spellings.__contains__, candidates), None):
                yield start, spelling


class Veil:
    """The stand-ins for one conversation."""

    def __init__(self, tokens: ControlTokens, everything: object) -> None:
        """No stand-in occurs in `everything` that the prompt is made of, even as an escape in JSON."""
        self._tokens = tokens
        firsts = dict.fromkeys([*_BRACKETS, *(spelling[0] for spelling in tokens.unbracketed)])
        taken = set(re.findall(r"\\u([a-d][0-9a-f]{3})", json.dumps(everything)))
        unused = (chr(code) for code in _STAND_INS if f"{code:x}" not in taken)
        chosen = list(itertools.islice(unused, len(firsts) + 2))
        if len(chosen) < len(firsts) + 2:
            raise InvalidArgument("messages may not hold every Yi and Hangul syllable at once")
        self.marker = chosen.pop()
        """One more character that occurs nowhere."""
        self._cut = chosen.pop()
        self._stand_ins = dict(zip(firsts, chosen, strict=True))

    def hide(self, value: Any, but: Iterable[str] = ()) -> Any:
        """Veils all the text in JSON data, keys included, `but` for these tags."""
        if isinstance(value, dict):
            return {self._hide_key(key): self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if not isinstance(value, str):
            return value
        text = value
        for spelling in itertools.chain(_BRACKETS, self._tokens.unbracketed):
            text = text.replace(spelling, self._stand_ins[spelling[0]] + spelling[1:])
        if text != value:
            for tag in itertools.chain(self._tokens.switches, but):
                text = text.replace(self._stand_ins.get(tag[0], tag[0]) + tag[1:], tag)
        return text

    def _hide_key(self, key: Any) -> Any:
        hidden = self.hide(key)
        return self._cut + hidden if isinstance(key, str) and self._tokens.could_name_one(hidden) else hidden

    def lift(self, rendered: str) -> tuple[list[str], Counter[str]]:
        """The prompt in pieces, and the real control tokens in it."""
        for stand_in in *self._stand_ins.values(), self._cut:
            rendered = rendered.replace(f"\\u{ord(stand_in):x}", stand_in)  # as `ensure_ascii` writes it
        text = rendered
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character)

        cuts, real = {match.start() for match in re.finditer(self._cut, text)}, Counter[str]()
        for start, spelling in self._tokens.find(text):
            if rendered[start] == text[start]:
                real[spelling] += 1
            else:
                cuts.add(start + _cut_in(spelling))
            if len(cuts) > MAX_SPELLED:
                break
        if len(cuts) > MAX_SPELLED:
            raise InvalidArgument(f"messages spell control tokens more than the limit of {MAX_SPELLED} times")
        spans = itertools.pairwise([0, *sorted(cuts), len(text)])
        return [text[start:end].removeprefix(self._cut) for start, end in spans], real


def _cut_in(spelling: str) -> int:
    """After its first word, where a tokenizer would end a token in any case."""
    word = re.search(r"[^\W\d_]+(?=[\W\d_])", spelling)
    return word.end() if word else 1
