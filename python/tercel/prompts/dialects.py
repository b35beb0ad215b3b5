"""The ways in which models write their thoughts and their tool calls. `traits` finds a template's row."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

from tercel import _native
from tercel._native import CallBody, ThoughtStart


@dataclass(frozen=True)
class ThoughtDialect:
    open: str
    close: str
    gap: str = ""
    """What comes between a thought and the answer."""


@dataclass(frozen=True)
class CallDialect:
    name: str
    body: CallBody
    open: str
    close: str = ""
    padding: str = ""
    """The white space inside the tags, and between one call and the next."""
    arguments_mark: str = "arguments"
    """The key of the arguments in a JSON body, or the text before them in a named one."""
    id_mark: str = ""

    @property
    def opens_list(self) -> bool:
        """Whether the opening tag ends with the list's own bracket."""
        return self.open.endswith("[")

    def write(self, *calls: tuple[str, object]) -> str:
        """As the model would write these names and arguments. Arguments that are text stay as they are."""
        bodies = [self._body(*call) for call in calls]
        if self.body is CallBody.bare:
            return "\n".join(bodies)
        if self.body is CallBody.list:
            bodies = [("" if self.opens_list else "[") + ", ".join(bodies) + "]"]
        elif self.body is CallBody.pythonic:
            bodies = ["\n".join(bodies)]
        return "\n".join(self.open + self.padding + body + self.padding + self.close for body in bodies)

    def _body(self, name: str, arguments: object) -> str:
        written = arguments if isinstance(arguments, str) else _as_json(arguments)
        if self.body is CallBody.pythonic:
            if isinstance(arguments, dict):
                written = ", ".join(f"{key}={_as_json(value)}" for key, value in arguments.items())
            return f"{name}({written})"
        if self.body is CallBody.named:
            return name + self.arguments_mark + written
        return f'{{"name": {_as_json(name)}, "{self.arguments_mark}": {written}}}'


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


THOUGHT_DIALECTS = [ThoughtDialect("<think>", "</think>", gap="\n\n"), ThoughtDialect("[THINK]", "[/THINK]")]

HERMES = CallDialect("hermes", CallBody.object, "<tool_call>", "</tool_call>", padding="\n")
_PHI = CallDialect("phi4-mini", CallBody.list, "<|tool_call|>", "<|/tool_call|>")
_OLMO = CallDialect("olmo3", CallBody.pythonic, "<function_calls>", "</function_calls>")
CALL_DIALECTS = [
    HERMES,
    CallDialect("llama3", CallBody.bare, "<|python_tag|>", arguments_mark="parameters"),
    CallDialect("mistral", CallBody.named, "[TOOL_CALLS]", arguments_mark="[ARGS]", id_mark="[CALL_ID]"),
    CallDialect("mistral-list", CallBody.list, "[TOOL_CALLS]"),
    CallDialect("granite", CallBody.list, "<|tool_call|>"),
    CallDialect("functionary", CallBody.named, "<function=", "</function>", arguments_mark=">"),
    CallDialect("functools", CallBody.list, "functools["),
    _PHI,
    _OLMO,
]


@dataclass(frozen=True)
class ToolListing:
    """Some templates ignore `tools`, and take them as JSON text in a field of the system message."""

    field: str
    tag: str
    """What the template writes before that text."""
    dialect: CallDialect
    """That of the models which were trained on such a listing."""


TOOL_LISTINGS = [ToolListing("tools", "<|tool|>", _PHI), ToolListing("functions", "<functions>", _OLMO)]

GENERIC = HERMES
"""For a template that neither writes calls nor asks for a form. More models have seen this than any other."""
RESULT_TAGS = "<tool_response>", "</tool_response>"


def tags_of(*dialects: ThoughtDialect | CallDialect | None) -> set[str]:
    """The texts to which these dialects give a meaning."""
    marks = (mark for dialect in dialects if dialect for mark in vars(dialect).values())
    return {mark for mark in marks if isinstance(mark, str) and mark.startswith(("<", "["))}


@dataclass(frozen=True)
class Reply:
    """What one reply may hold beside its content."""

    thoughts: ThoughtDialect | None = None
    thinking: ThoughtStart = ThoughtStart.never
    calls: CallDialect | None = None

    def parser(self, tools: Sequence[str] = (), *, is_enforced: bool = False) -> _native.ReplyParser:
        """`is_enforced` says that a grammar checks the calls."""
        form = _native.ReplyFormat()
        form.tools, form.name_comes_first = list(tools), is_enforced
        if thoughts := self.thoughts:
            form.thoughts = _native.ThoughtSyntax(self.thinking, thoughts.open, thoughts.close)
        if calls := self.calls:
            form.calls = _native.CallSyntax(
                calls.body, calls.open, calls.close, calls.id_mark, calls.arguments_mark
            )
        return _native.ReplyParser(form)
