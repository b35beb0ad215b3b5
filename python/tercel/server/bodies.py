"""From a request's bytes to a checked structure."""

import json
import re
from typing import Any, TypeVar

import msgspec

from tercel import _native
from tercel.server.refusal import Refusal

MAX_DEPTH = 64
MAX_CONTAINERS = 200_000
"""Arrays and objects. Millions fit in a body, and to build them would hold the GIL for seconds."""

T = TypeVar("T")


def parse(body: bytes, name: str = "the body") -> Any:
    try:
        body = body.decode(json.detect_encoding(body)).encode()
        depth, containers, _ = _native.measure_json(body)
        if depth > MAX_DEPTH:
            raise Refusal(f"{name} is nested more than {MAX_DEPTH} deep")
        if containers > MAX_CONTAINERS:
            raise Refusal(f"{name} has more than the limit of {MAX_CONTAINERS} arrays and objects")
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
