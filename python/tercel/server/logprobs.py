"""Logprobs, in the two shapes that OpenAI's routes have."""

from collections.abc import Sequence

from tercel import _native
from tercel.server.refusal import Json

_UNLIKELY = -9999.0  # JSON has no infinity


def _name(spelling: bytes) -> str:
    """Parts of characters are written out as OpenAI does, so that two of them never have one name."""
    try:
        return spelling.decode()
    except UnicodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)


class ChatLogprobs:
    def __init__(self, engine: _native.Engine) -> None:
        self._spelling = engine.spelling

    def take(self, output: _native.Output) -> Json:
        content = [
            self._entry(token, scores.logprob) | {"top_logprobs": [self._entry(*top) for top in scores.top]}
            for token, scores in zip(output.token_ids, output.logprobs, strict=True)
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._spelling(token)
        return {"token": _name(spelling), "logprob": max(logprob, _UNLIKELY), "bytes": list(spelling)}


class CompletionLogprobs:
    def __init__(self, engine: _native.Engine) -> None:
        self._spelling = engine.spelling
        self._rows: list[tuple[str, float | None, dict[str, float] | None, int]] = []
        self._offset = 0

    def add_prompt(self, ids: Sequence[int], output: _native.Output, text: str) -> None:
        for token, scores in zip(ids, [None, *output.prompt_logprobs], strict=True):
            start = self._offset
            name = self._add(token, scores)
            if not name.startswith("bytes:") and not text.startswith(name, start):
                # The tokenizer added it, or its leading space.
                self._offset = start + (
                    len(name) - 1 if name[:1] == " " and text.startswith(name[1:], start) else 0
                )
        self._offset = len(text)

    def take(self, output: _native.Output) -> Json:
        for token, scores in zip(output.token_ids, output.logprobs, strict=True):
            self._add(token, scores)
        rows, self._rows = self._rows, []
        return {
            key: [row[i] for row in rows]
            for i, key in enumerate(["tokens", "token_logprobs", "top_logprobs", "text_offset"])
        }

    def _add(self, token: int, scores: _native.TokenLogprobs | None) -> str:
        spelling = self._spelling(token)
        name = _name(spelling)
        if scores is None:
            self._rows.append((name, None, None, self._offset))
        else:
            top: dict[str, float] = {}
            for other, logprob in [*scores.top, (token, scores.logprob)]:
                top.setdefault(_name(self._spelling(other)), max(logprob, _UNLIKELY))
            self._rows.append((name, max(scores.logprob, _UNLIKELY), top, self._offset))
        self._offset += sum(byte & 0xC0 != 0x80 for byte in spelling)  # the characters that start in it
        return name
