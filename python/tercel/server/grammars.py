"""Writes a constraint as a grammar for llguidance: a whole reply, with its thoughts and its calls."""

import graphlib
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

import llguidance

from tercel._native import CallBody, ThoughtStart
from tercel.prompts.conversation import Json
from tercel.prompts.dialects import CallDialect, Reply
from tercel.server.constraints import Callee, Calling, Constraint, Shape
from tercel.server.pythonic_grammar import pythonic_calls

# With a free choice of white space, small models write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_TEXT = "/(?s:.*)/"


class Grammar:
    """In llguidance's dialect of Lark. What a client wrote is in a part of its own. Raises `ValueError`."""

    def __init__(self, constraint: Constraint, tokenizer: llguidance.LLTokenizer, *, forces: bool) -> None:
        """If it `forces`, text that is sure to come next must come in the tokens that it encodes to."""
        self._tokenizer = tokenizer
        self._rules = [] if forces else ['%llguidance {"no_forcing": true}']
        self._parts: list[Json] = []
        reply, calling, shape = constraint.reply, constraint.calling, constraint.shape

        bodies = [self._content(shape)] if shape else []
        if reply.calls and calling.callees:
            is_free = not shape and not calling.is_required
            bodies.append((self._text_with_calls if is_free else self._calls)(reply.calls, calling))
        thought = self._thought(reply, may_open=not (shape and shape.binds_thoughts))
        self._rules.append(f"start: {thought} ({' | '.join(bodies)})")

    def __str__(self) -> str:
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(self._rules)}, *self._parts]})

    def _thought(self, reply: Reply, may_open: bool) -> str:
        is_optional = reply.thinking is ThoughtStart.optional
        if not reply.thoughts or reply.thinking is ThoughtStart.never or (is_optional and not may_open):
            return ""
        rest = f"{self._text_until(reply.thoughts.close)} {_literal(reply.thoughts.gap)}"
        return f"({self._tag(reply.thoughts.open)} {rest})?" if is_optional else rest

    def _content(self, shape: Shape) -> str:
        if shape.schema is not None:
            return self._json(shape.schema, shape.whitespace)
        if shape.choices:  # as one terminal, many choices compile in linear time
            return self._part(
                lark_grammar="start: CHOICE\nCHOICE: " + " | ".join(map(json.dumps, shape.choices))
            )
        if shape.regex is not None:
            return self._part(lark_grammar=f"start: /{llguidance.regex_to_lark(shape.regex, '')}/")
        return self._part(lark_grammar=llguidance.grammar_from("gbnf", shape.grammar or ""))

    def _calls(self, dialect: CallDialect, calling: Calling) -> str:
        """One call or more, and nothing else."""
        if dialect.body is CallBody.bare:
            return " | ".join(self._object(dialect, callee) for callee in calling.callees)
        call = self._rule(f"{self._tag(dialect.open)} {self._after_tag(dialect, calling)}")
        is_one = calling.is_single or dialect.body is CallBody.list
        return call if is_one else f"{call} ({_literal(dialect.padding)} {call})*"

    def _text_with_calls(self, dialect: CallDialect, calling: Calling) -> str:
        """Any text, in which all that the reply parser takes for a call must be a valid one."""
        callees = [each if each.is_strict else replace(each, parameters={}) for each in calling.callees]
        calling = replace(calling, callees=callees)
        if dialect.body is CallBody.bare:
            call = " | ".join(self._bare_call_in_text(dialect, callee) for callee in calling.callees)
        else:
            call = f"{self._text_until(dialect.open)} {self._after_tag(dialect, calling)}"
        self._rules.append(f"TEXT: {_ANY_TEXT}")
        return f"({call}) | TEXT" if calling.is_single else f"({call})* TEXT"

    def _bare_call_in_text(self, dialect: CallDialect, callee: Callee) -> str:
        name = llguidance.regex_to_lark(callee.name.replace(".", r"\."), "")
        start = rf'/\{{\s*("type"\s*:\s*"[^"]*"\s*,\s*)?"name"\s*:\s*"{name}"/'
        key = _literal(f', "{dialect.arguments_mark}": ')
        return f'{self._rule(f"{_ANY_TEXT} {start}", is_lazy=True)} {key} {self._arguments(callee)} "}}"'

    def _after_tag(self, dialect: CallDialect, calling: Calling) -> str:
        """What follows the tag that opens a call."""
        if dialect.body is CallBody.pythonic:
            return f"{pythonic_calls(calling, self._json, self._rule)} {self._tag(dialect.close)}"
        form = self._named if dialect.body is CallBody.named else self._object
        body = self._rule(" | ".join(form(dialect, callee) for callee in calling.callees))
        if dialect.body is CallBody.list:
            more = "" if calling.is_single else f'(", " {body})*'
            body = f'{body} {more} "]"' if dialect.opens_list else f'" "? "[" {body} {more} "]"'
        padding = _literal(dialect.padding)
        return f"{padding} {body} {padding} {self._tag(dialect.close)}"

    def _object(self, dialect: CallDialect, callee: Callee) -> str:
        # Cut as JSON's own lexemes are, so that a reply may still turn out to be a call or other JSON.
        head = ["{", '"name"', ": ", f'"{callee.name}"', ", ", f'"{dialect.arguments_mark}"', ": "]
        return " ".join([*map(_literal, head), self._arguments(callee), '"}"'])

    def _named(self, dialect: CallDialect, callee: Callee) -> str:
        call_id = f"({self._tag(dialect.id_mark)} /[A-Za-z0-9]{{9}}/)?" if dialect.id_mark else ""
        return (
            f"{_literal(callee.name)} {call_id} {self._tag(dialect.arguments_mark)} {self._arguments(callee)}"
        )

    def _arguments(self, callee: Callee) -> str:
        return self._json({"type": "object"} | callee.parameters)

    def _json(self, schema: Json, whitespace: str | None = None) -> str:
        _check_references(schema)
        style = _JSON_STYLE if whitespace is None else {"whitespace_pattern": whitespace}
        return self._part(json_schema=schema | {"x-guidance": style})

    def _text_until(self, tag: str) -> str:
        """Any text, and then the tag: spelled out, or as the token that some vocabularies have for it."""
        spelled = self._rule(f"{_ANY_TEXT} {_literal(tag)}", is_lazy=True)
        token = self._tag(tag)
        return spelled if token == _literal(tag) else f"({spelled} | {_ANY_TEXT} {token})"

    def _tag(self, text: str) -> str:
        """No text in a grammar matches a special token."""
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        if len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0]):
            return f"<[{tokens[0]}]>"
        return _literal(text)

    def _rule(self, definition: str, *, is_lazy: bool = False) -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' if is_lazy else ''}: {definition}")
        return name

    def _part(self, **definition: object) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def _check_references(schema: Json) -> None:
    """llguidance finds that a schema is defined only by itself when a reply reaches it, which is too late."""
    try:
        graphlib.TopologicalSorter(dict(_same_values(schema, "#"))).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the schema at {error.args[1][0]} refers only to itself") from error


def _same_values(node: Any, pointer: str) -> Iterator[tuple[str, list[str]]]:
    """The pointer of each subschema, and those of the subschemas that describe the very same value."""
    if isinstance(node, dict):
        others = [unquote(target)] if isinstance(target := node.get("$ref"), str) else []
        for key in "allOf", "anyOf", "oneOf":
            if isinstance(node.get(key), list):
                others += [f"{pointer}/{key}/{index}" for index in range(len(node[key]))]
        if others:
            yield pointer, others
    if isinstance(node, dict | list):
        for step, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _same_values(child, f"{pointer}/{str(step).replace('~', '~0').replace('/', '~1')}")
