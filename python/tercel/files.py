"""Reads text files as people save them: with a byte-order mark, or any line ends."""

import codecs
import json
from pathlib import Path
from typing import Any

from tercel.errors import CheckpointError, first_line

MAX_BYTES = 100_000_000


def decode(data: bytes) -> str:
    """Text in UTF-8, or in UTF-16 with its mark, with plain line ends."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str | None:
    """None if there is no such file."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CheckpointError(f"{path} is larger than the limit of {MAX_BYTES} bytes")
        return decode(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = read_text(path)
    return {} if text is None else parse_json(text, path)


def parse_json(text: str, path: Path) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {first_line(error)}") from error
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return value
