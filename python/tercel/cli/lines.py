"""Reads a text on each line of a file, or in each record of JSON Lines, without holding the file."""

import codecs
import contextlib
import io
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tercel.errors import InvalidArgument, first_line

MAX_LINE_CHARACTERS = 1 << 24


@dataclass
class Line:
    number: int
    """From 1, counting the blank lines that are skipped."""
    text: str
    id: Any = None


class Lines:
    def __init__(self, path: Path, field: str | None) -> None:
        """`-` is standard input. With a `field`, or a name like *.jsonl, each line is JSON."""
        self.name = "standard input" if str(path) == "-" else str(path)
        self.is_stream = str(path) == "-" or (os.path.exists(path) and not os.path.isfile(path))  # noqa: PTH110, PTH113
        self._path = path
        self.looks_like_json = False
        """It is being read as plain text, although a line looks like a record."""
        self._field = field or ("text" if path.suffix.lower() in (".jsonl", ".ndjson", ".json") else None)

    def __iter__(self) -> Iterator[Line]:
        try:
            with self._open() as file:
                for number, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
                    text = text.removesuffix("\n")
                    if len(text) > MAX_LINE_CHARACTERS:
                        raise self.refusal(
                            number, f"is longer than the limit of {MAX_LINE_CHARACTERS} characters"
                        )
                    if text.strip().strip("\ufeff\x1a"):
                        yield self._parse(
                            number, text.removeprefix("\ufeff")
                        )  # files joined by cat have more marks
        except (OSError, UnicodeError) as error:
            raise InvalidArgument(f"cannot read {self.name}: {first_line(error)}") from error

    def refusal(self, number: int, problem: str) -> InvalidArgument:
        return InvalidArgument(f"line {number} of {self.name} {problem}")

    @contextlib.contextmanager
    def _open(self) -> Iterator[io.TextIOWrapper]:
        with open(
            sys.stdin.fileno() if str(self._path) == "-" else self._path, "rb", closefd=str(self._path) != "-"
        ) as raw:
            is_wide = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            yield io.TextIOWrapper(raw, "utf-16" if is_wide else "utf-8", errors="surrogateescape")

    def _parse(self, number: int, text: str) -> Line:
        self.looks_like_json |= self._field is None and number == 1 and text.startswith('{"')
        line = Line(number, text) if self._field is None else self._parse_record(number, text)
        try:
            line.text.encode()
        except UnicodeError as error:
            raise self.refusal(number, "is not valid UTF-8") from error
        if "\0" in text:
            raise self.refusal(number, "holds a NUL: the file is not text, or is UTF-16 without its mark")
        return line

    def _parse_record(self, number: int, text: str) -> Line:
        try:
            record = msgspec.json.decode(text.encode(errors="surrogateescape"))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            problem = f"is not valid JSON ({first_line(error)}): expected one record on each line"
            raise self.refusal(number, problem) from error
        if isinstance(record, str):
            return Line(number, record)
        if not isinstance(record, dict) or not isinstance(record.get(self._field), str):
            raise self.refusal(number, f"has no text in the field {self._field!r}: name another with --field")
        return Line(number, record[self._field], record.get("id"))
