"""Reads text files as people save them: with a byte-order mark, or any line ends."""

import json
from pathlib import Path
from typing import Any

from tercel import _native
from tercel.errors import CheckpointError, first_line

MAX_BYTES = 100_000_000


def decode(data: bytes) -> str:
    """Text in any of Unicode's encodings, with plain line ends."""
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str | None:
    """None if there is no such file. A GGUF file serves as a folder that holds a model's JSON files."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise CheckpointError(f"{path} is larger than the limit of {MAX_BYTES} bytes")
        return decode(path.read_bytes())
    except FileNotFoundError:
        return None
    except NotADirectoryError:
        if not path.parent.is_file() or path.suffix != ".json":
            return None
        return _native.text_in_gguf(path.parent, path.name) or None
    except (OSError, UnicodeError) as error:
        raise CheckpointError(f"cannot read {path}: {first_line(error)}") from error


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    text = read_text(path)
    return {} if text is None else parse_json(text, path)


def read_json_list(path: Path) -> list[Any]:
    """Empty if there is no such file."""
    value = _parse(read_text(path) or "[]", path)
    if not isinstance(value, list):
        raise CheckpointError(f"{path} does not hold a JSON list")
    return value


def parse_json(text: str, path: Path) -> dict[str, Any]:
    if not isinstance(value := _parse(text, path), dict):
        raise CheckpointError(f"{path} does not hold a JSON object")
    return value


def _parse(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {first_line(error)}") from error
