"""Writes the grammar of tool calls in Python's syntax, such as `f(city="Brest", days=2)`.

llguidance enforces a schema only on JSON. So each keyword is spelled out here, and its value is JSON under
that property's schema. A schema with rules that span its properties cannot be split up in this way. It is
enforced whole, on a call of the form `f(**{...})`.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from tercel.prompts.conversation import Json
from tercel.server.constraints import Callee, Calling

_KEYWORD = "[A-Za-z0-9_.-]{1,64}"
_DEFINITIONS = "$defs", "definitions"
_SPLITTABLE = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS}
_SPLITTABLE |= {"$schema", "description", "title"}

ValueRule = Callable[[Json], str]
"""Adds a rule for JSON that obeys a schema, and returns its name."""
NamedRule = Callable[[str], str]
"""Adds a rule with a definition in Lark, and returns its name."""


def pythonic_calls(calling: Calling, value: ValueRule, rule: NamedRule) -> str:
    """One call, or several on lines of their own."""
    forms = (f'"{callee.name}(" {_arguments(callee, value, rule)} ")"' for callee in calling.callees)
    call = rule(" | ".join(forms))
    return call if calling.is_single else rf'{call} ("\n" {call})*'


def _arguments(callee: Callee, value: ValueRule, rule: NamedRule) -> str:
    schema = callee.parameters
    if not schema:
        argument = rule(f"/{_KEYWORD}=/ {value({})}")
        return f'({argument} (", " {argument})*)?'
    if not _can_split(schema):
        return f'"**" {value({"type": "object"} | schema)}'

    definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
    # The keywords come in the schema's order. From the last one back, `from_here` matches the remaining
    # arguments if none has been written yet, and `rest` matches them after a comma.
    from_here = rest = '""'
    for name, own in reversed(schema["properties"].items()):
        argument = rule(f"{json.dumps(name + '=')} {value(own | definitions)}")
        if name in schema.get("required", []):
            from_here, rest = f"{argument} {rest}", rule(f'", " {argument} {rest}')
        else:
            from_here, rest = rule(f"{argument} {rest} | {from_here}"), rule(f'(", " {argument})? {rest}')
    return from_here


def _can_split(schema: Json) -> bool:
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= _SPLITTABLE
        and schema.get("type", "object") == "object"
        and schema.get("additionalProperties") is False
        and isinstance(properties, dict)
        and isinstance(required, list)
        and set(map(str, required)) <= properties.keys()
        and all(re.fullmatch(_KEYWORD, name) and isinstance(own, dict) for name, own in properties.items())
        and all(target.startswith(("#/$defs/", "#/definitions/")) for target in _references(schema))
    )


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(target := node.get("$ref"), str):
        yield target
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _references(child)
