"""Constraints on a reply, which llguidance turns into a mask of the tokens allowed next."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import llguidance
import numpy as np

from tercel import _native
from tercel.errors import first_line
from tercel.server import bodies
from tercel.server.forms import Function, GenerationForm, StructuredOutputs
from tercel.server.refusal import Json, Refusal

# With a free choice of white space, small models write nothing else.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_KEYWORDS = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$schema",
    "$defs",
    "definitions",
}


class Guide(Protocol):
    def mask_after(self, tokens: Sequence[int]) -> bytes:
        """Takes the tokens generated since the last time."""

    def fork(self) -> "Guide": ...


@dataclass(frozen=True)
class Calling:
    """The calls that a reply may make."""

    functions: Sequence[Function] = ()
    is_required: bool = False
    is_single: bool = False


class Grammars:
    """Slow to make, and it holds the GIL meanwhile: so it is made before the server listens."""

    def __init__(self, source: str | None, model: _native.EngineInfo) -> None:
        self._known_tokens = model.known_tokens
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._obstacle = "the model has no tokenizer.json"
        try:
            if source is not None:
                self._tokenizer = llguidance.LLTokenizer(source, model.known_tokens, model.end_tokens or None)
        except ValueError as error:
            self._obstacle = first_line(error)

    def guide(
        self, form: GenerationForm, reply: _native.ReplyFormat, calling: Calling, request: _native.Request
    ) -> Guide | None:
        """None if the reply is free. Otherwise it also readies the request for masks."""
        grammar = _Grammar(self._tokenizer)
        field = grammar.describe(form, reply, calling)
        if field is None and form.allowed_token_ids is None:
            return None
        if field and form.allowed_token_ids:
            raise Refusal(f"allowed_token_ids cannot be used with {field}", param="allowed_token_ids")
        if form.min_tokens:
            raise Refusal(
                f"min_tokens cannot be used with {field or 'allowed_token_ids'}", param="min_tokens"
            )
        request.masked = True
        if field is None:
            return _AllowedTokens(form.allowed_token_ids or [], self._known_tokens)
        if self._tokenizer is None:
            raise Refusal(f"{field} cannot be enforced: {self._obstacle}", param=field)
        request.stop_tokens += self._tokenizer.eos_tokens  # even with ignore_eos: nothing can follow
        limits = llguidance.LLParserLimits(verbose_errors=False)
        return _Matcher(
            llguidance.LLMatcher(self._tokenizer, grammar.text(), log_level=0, limits=limits), field
        )


class _Matcher:
    def __init__(self, matcher: llguidance.LLMatcher, field: str) -> None:
        self._matcher = matcher
        self._field = field

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        self._matcher.consume_tokens(list(tokens))
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise Refusal(f"{self._field} cannot be enforced: {self._matcher.get_error()}", param=self._field)
        return mask

    def fork(self) -> Guide:
        return _Matcher(self._matcher.deep_copy(), self._field)


class _AllowedTokens:
    def __init__(self, tokens: Sequence[int], known: int) -> None:
        if max(tokens) >= known:
            raise Refusal(
                f"allowed_token_ids has the token {max(tokens)}, expected 0 to {known - 1}",
                param="allowed_token_ids",
            )
        allowed = np.zeros(known, bool)
        allowed[tokens] = True
        self._mask = np.packbits(allowed, bitorder="little").tobytes()

    def mask_after(self, tokens: Sequence[int]) -> bytes:
        return self._mask

    def fork(self) -> Guide:
        return self


class _Grammar:
    """A whole reply in llguidance's dialect of Lark. What a client wrote is in a part of its own."""

    def __init__(self, tokenizer: llguidance.LLTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._rules: list[str] = []
        self._parts: list[Json] = []

    def text(self) -> str:
        return json.dumps({"grammars": [{"lark_grammar": "\n".join(self._rules)}, *self._parts]})

    def describe(self, form: GenerationForm, reply: _native.ReplyFormat, calling: Calling) -> str | None:
        """Returns the field that asks for a constraint, if any does."""
        may_think = reply.thinking == _native.Thinking.optional
        wanted = form.response_format
        if calling.is_required:
            field, body = "tool_choice", self._calls(reply, calling)
        elif form.structured_outputs:
            field, body, may_think = "structured_outputs", self._structured(form.structured_outputs), False
        elif wanted and wanted.type != "text":
            if wanted.type == "json_schema" and wanted.json_schema is None:
                raise Refusal("response_format lacks its json_schema", param="response_format")
            schema = wanted.json_schema.schema if wanted.json_schema else None
            field, body = "response_format", self._json({"type": "object"} if schema is None else schema)
            if calling.functions:
                body += " | " + self._calls(reply, calling)
        else:
            return None

        thought = ""
        if may_think or reply.thinking == _native.Thinking.begun:
            end = self._tag("</think>")
            self._rules.append(f"thought{'' if end.startswith('<[') else '[lazy]'}: /(?s:.*)/ {end}")
            thought = f'({self._tag("<think>")} thought "\\n\\n")?' if may_think else 'thought "\\n\\n"'
        self._rules.append(f"start: {thought} ({body})")
        return field

    def _calls(self, reply: _native.ReplyFormat, calling: Calling) -> str:
        is_bare = reply.calls == _native.Calls.bare
        forms = []
        for function in calling.functions:
            # Cut as JSON's own lexemes are, so that a reply may still turn out to be either.
            head = [
                "{",
                '"name"',
                ": ",
                f'"{function.name}"',
                ", ",
                '"parameters"' if is_bare else '"arguments"',
                ": ",
            ]
            arguments = self._json(_closed({"type": "object"} | (function.parameters or {"properties": {}})))
            forms.append(" ".join([*map(_literal, head), arguments, '"}"']))
        call = f"({' | '.join(forms)})"
        if is_bare:
            return call
        self._rules.append(f'call: {self._tag("<tool_call>")} "\\n" {call} "\\n" {self._tag("</tool_call>")}')
        return "call" if calling.is_single else 'call ("\\n" call)*'

    def _structured(self, wanted: StructuredOutputs) -> str:
        if isinstance(wanted.json, str):
            wanted.json = bodies.convert(
                bodies.parse(wanted.json.encode(), "the schema"), Json, "structured_outputs.json"
            )
        if wanted.json is not None or wanted.json_object:
            return self._json({"type": "object"} if wanted.json is None else wanted.json)
        if wanted.choice:
            return " | ".join(map(_literal, wanted.choice))
        if wanted.regex is not None:
            return self._part(lark_grammar=f"start: /{llguidance.regex_to_lark(wanted.regex, '')}/")
        try:
            return self._part(lark_grammar=llguidance.grammar_from("gbnf", wanted.grammar or ""))
        except Exception as error:  # it raises nothing narrower
            raise Refusal(
                f"the grammar is not valid: {first_line(error)}", param="structured_outputs"
            ) from error

    def _json(self, schema: Json) -> str:
        return self._part(json_schema=schema | {"x-guidance": _JSON_STYLE})

    def _part(self, **definition: object) -> str:
        name = f"part{len(self._parts)}"
        self._parts.append({"name": name, **definition})
        return f"@{name}"

    def _tag(self, text: str) -> str:
        """In some vocabularies a tag is a token of its own, which no text in a grammar matches."""
        if self._tokenizer is not None:
            token, *rest = self._tokenizer.tokenize_str(text, parse_special=True)
            if not rest and self._tokenizer.is_special_token(token):
                return f"<[{token}]>"
        return _literal(text)


def _closed(parameters: Json) -> Json:
    """A schema allows keys that it does not name, but a function would not take them."""
    named, required = parameters.get("properties"), parameters.get("required", [])
    is_plain = parameters.keys() <= _PLAIN_KEYWORDS and isinstance(named, dict) and isinstance(required, list)
    if is_plain and set(map(str, required)) <= set(parameters["properties"]):
        return parameters | {"additionalProperties": False}
    return parameters


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
