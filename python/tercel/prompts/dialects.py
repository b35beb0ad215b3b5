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

    def write(self, *calls: tuple[str, object]) -> str:
        """As the model would write these names and arguments. Arguments that are text stay as they are."""
        bodies = [self._body(*call) for call in calls]
        if self.body is CallBody.bare:
            return "\n".join(bodies)
        if self.body is CallBody.list:
            bodies = [f"[{', '.join(bodies)}]"]
        return "\n".join(self.open + self.padding + body + self.padding + self.close for body in bodies)

    def _body(self, name: str, arguments: object) -> str:
        written = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        if self.body is CallBody.named:
            return name + self.arguments_mark + written
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_mark}": {written}}}'


THOUGHT_DIALECTS = [ThoughtDialect("<think>", "</think>", gap="\n\n"), ThoughtDialect("[THINK]", "[/THINK]")]

HERMES = CallDialect("hermes", CallBody.object, "<tool_call>", "</tool_call>", padding="\n")
CALL_DIALECTS = [
    HERMES,
    CallDialect("llama3", CallBody.bare, "<|python_tag|>", arguments_mark="parameters"),
    CallDialect("mistral", CallBody.named, "[TOOL_CALLS]", arguments_mark="[ARGS]", id_mark="[CALL_ID]"),
    CallDialect("mistral-list", CallBody.list, "[TOOL_CALLS]"),
    CallDialect("granite", CallBody.list, "<|tool_call|>"),
    CallDialect("functionary", CallBody.named, "<function=", "</function>", arguments_mark=">"),
]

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
