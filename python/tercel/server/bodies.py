"""From a request's bytes to a checked structure."""

import json
import re
from typing import Any, TypeVar

import msgspec

from tercel import _native
from tercel.server.refusal import Refusal

MAX_DEPTH = 64

T = TypeVar("T")


def parse(body: bytes, name: str = "the body") -> Any:
    try:
        body = body.decode(json.detect_encoding(body)).encode()
        if _native.is_nested_beyond(body, MAX_DEPTH):
            raise Refusal(f"{name} is nested more than {MAX_DEPTH} deep")
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Refusal(f"{name} is not valid JSON: {error}") from error


def convert(value: Any, form: type[T], name: str = "") -> T:
    """`name` is the value's place in the body. Like vLLM, this takes "16" and 16.0 for 16."""
    try:
        return msgspec.convert(value, form, strict=False)
    except msgspec.ValidationError as error:
        problem, _, place = (
            str(error).rpartition(" - at ") if " - at " in str(error) else (str(error), "", "")
        )
        missing = re.match(r"Object missing required field `(\w+)`", problem)
        path = name + place.partition("$")[2].rstrip("`") + (f".{missing[1]}" if missing else "")
        param = path.lstrip(".") or None
        raise Refusal(f"{param or 'the body'}: {problem}", param=param) from error
