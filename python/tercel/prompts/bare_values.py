"""What a tool's schema says of its values, in the dialects that write a string without quotes.

There `7` may be a number or a string. The parser and the grammar both decide by this module, so they agree.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import unquote

from tercel import _native
from tercel._native import JsonType

_ANY = frozenset(JsonType)
_NAMED_TYPES = {kind.name: kind for kind in JsonType} | {"integer": JsonType.number}
_PYTHON_TYPES = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$comment"}
_DEEPEST = 16


@dataclass(frozen=True)
class BareString:
    """A schema for strings, and perhaps null, that a grammar can enforce on text without quotes."""

    choices: Collection[str] = ()
    may_be_empty: bool = True
    is_nullable: bool = False


def argument_types(parameters_by_tool: Mapping[str, dict[str, Any]]) -> _native.ArgumentTypes:
    return _native.ArgumentTypes(
        {name: Parameters(schema).json_types() for name, schema in parameters_by_tool.items()}
    )


class Parameters:
    """One tool's schema. It may be invalid, since only a grammar checks it."""

    def __init__(self, schema: dict[str, Any]) -> None:
        self._root = schema
        self._properties = self._find_properties()
        # These are keyed by the identity of a subschema, so that references cannot multiply the work.
        self._types: dict[int, frozenset[JsonType]] = {}
        self._bare_strings: dict[int, BareString | None] = {}

    def json_types(self) -> dict[str, list[JsonType]]:
        """For each key, the types that are read as JSON. Any other text is a string."""
        return {key: list(self._json_types(own)) for key, own in self._properties.items()}

    def bare_string(self, schema: Any, depth: int = 0) -> BareString | None:
        """None for any other schema. A grammar then asks for JSON, which has its strings in quotes."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return None
        if id(schema) not in self._bare_strings:
            self._bare_strings[id(schema)] = self._find_bare_string(schema, depth)
        return self._bare_strings[id(schema)]

    def _find_bare_string(self, schema: dict[str, Any], depth: int) -> BareString | None:
        rules = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        match list(rules.items()):
            case [("$ref", target)]:
                return self.bare_string(self._resolve(target), depth + 1)
            case [("allOf" | "anyOf" | "oneOf", [only])]:
                return self.bare_string(only, depth + 1)
            case [("anyOf", [one, other])] if {"type": "null"} in (one, other):
                bare = self.bare_string(other if one == {"type": "null"} else one, depth + 1)
                return bare and _nullable(bare)
        types = self._types_of(schema)
        if types - {JsonType.null} != {JsonType.string} or not (bare := _string_under(rules)):
            return None
        return _nullable(bare) if JsonType.null in types else bare

    def _json_types(self, schema: Any) -> frozenset[JsonType]:
        if bare := self.bare_string(schema):
            return frozenset([JsonType.null] if bare.is_nullable else [])
        types = self._types_of(schema)
        return types if JsonType.string in types else _ANY

    def _find_properties(self) -> dict[str, Any]:
        """The schema's own, and those of the schemas that it refers to or combines."""
        branches = [each for key in ("allOf", "anyOf", "oneOf") for each in _listed(self._root.get(key))]
        schemas = [each for each in (*branches, self._root) if isinstance(each, dict)]
        found: dict[str, list[Any]] = {}
        targets = [self._resolve(each.get("$ref")) for each in schemas]
        for schema in {id(each): each for each in targets + schemas if isinstance(each, dict)}.values():
            if isinstance(properties := schema.get("properties"), dict):
                for key, own in properties.items():
                    found.setdefault(key, []).append(own)
        return {key: own[0] if len(own) == 1 else {"anyOf": own} for key, own in found.items()}

    def _types_of(self, schema: Any, depth: int = 0) -> frozenset[JsonType]:
        """The types that a valid value may have."""
        if not isinstance(schema, dict) or depth > _DEEPEST:
            return _ANY
        if id(schema) not in self._types:
            self._types[id(schema)] = _ANY  # for a schema that refers to itself
            types = _own_types(schema)
            for part in self._resolve(schema.get("$ref")), *_listed(schema.get("allOf")):
                types &= self._types_of(part, depth + 1)
            for key in "anyOf", "oneOf":
                if branches := _listed(schema.get(key)):
                    types &= {kind for each in branches for kind in self._types_of(each, depth + 1)}
            self._types[id(schema)] = types
        return self._types[id(schema)]

    def _resolve(self, reference: Any) -> Any:
        """None unless it points into this schema."""
        if not isinstance(reference, str) or not reference.startswith("#/"):
            return None
        node: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            node = node.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


def _own_types(schema: dict[str, Any]) -> frozenset[JsonType]:
    names = _listed(schema.get("type")) or [schema.get("type")]
    types = frozenset(_NAMED_TYPES[name] for name in map(str, names) if name in _NAMED_TYPES) or _ANY
    if values := _values_of(schema):
        types &= {JsonType[_PYTHON_TYPES.get(type(value), "number")] for value in values}
    return types


def _string_under(rules: dict[str, Any]) -> BareString | None:
    if rules.keys() - {"type"} in ({"enum"}, {"const"}):
        choices = dict.fromkeys(value for value in _values_of(rules) if isinstance(value, str))
        # A tag could end the value early, and white space could hide a choice that spells null.
        is_plain = all("<" not in choice and choice == choice.strip() for choice in choices)
        return BareString(choices.keys()) if choices and is_plain else None
    # To count characters while it also looks for tags, llguidance would need more states than its limit.
    if rules.keys() <= {"type", "minLength"} and rules.get("minLength", 0) in (0, 1):
        return BareString(may_be_empty=not rules.get("minLength"))
    return None


def _nullable(bare: BareString) -> BareString | None:
    """None if one of the choices would be read as null."""
    is_ambiguous = "null" in bare.choices or "None" in bare.choices
    return None if is_ambiguous else replace(bare, is_nullable=True)


def _values_of(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
