"""What Harmony, the format of gpt-oss, needs of a conversation. A reply in it is a series of messages."""

import json

from tercel._native import ThoughtStart
from tercel.errors import InvalidArgument
from tercel.prompts.conversation import Json
from tercel.prompts.dialects import HARMONY_THOUGHTS, Marker
from tercel.prompts.history import THOUGHT_KEYS

_EFFORTS = "low", "medium", "high"
_INSTRUCTING_ROLES = "system", "developer"


def fit_messages(messages: list[Json]) -> list[Json]:
    """The template drops all instructions but the first message's, so they are joined there."""
    instructions = [str(each["content"]) for each in messages if each["role"] in _INSTRUCTING_ROLES]
    opening = [{"role": "system", "content": "\n\n".join(instructions)}] if instructions else []
    return opening + [_fit_preamble(each) for each in messages if each["role"] not in _INSTRUCTING_ROLES]


def _fit_preamble(message: Json) -> Json:
    """The template takes a thought or content before a call, and writes either as a thought."""
    if not ("tool_calls" in message and message.get("thinking") and message["content"]):
        return message
    joined = f"{message['thinking']}\n{message['content']}"
    return message | dict.fromkeys(THOUGHT_KEYS, joined) | {"content": ""}


def check_thinking(name: str, value: bool | str) -> None:
    """The template has no switch, and writes any effort into the prompt."""
    if value is False:
        raise InvalidArgument(f"{name} cannot be honoured: this model always thinks, so ask for a low effort")
    if value not in (True, *_EFFORTS):
        raise InvalidArgument(f"{name} is {value!r}, and this model takes low, medium or high")


def fit_variables(variables: Json) -> Json:
    return variables | {"tools": variables["tools"] and list(map(_fit_tool, variables["tools"]))}


def _fit_tool(tool: object) -> object:
    """The template fails on a tool that has no description."""
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    function = function | {"description": function.get("description") or ""}
    match function:
        case {"parameters": {"properties": dict(properties)} as schema}:
            fitted = {name: _fit_parameter(each) for name, each in properties.items()}
            function["parameters"] = schema | {"properties": fitted}
    return tool | {"function": function}


def _fit_parameter(schema: object) -> object:
    """The template takes the default of a choice for text, and would offer null as the string "None"."""
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "string" and isinstance(values := schema.get("enum"), list):
        schema = schema | {"enum": [value for value in values if value is not None]}
    if (schema.get("enum") or schema.get("oneOf")) and not isinstance(schema.get("default", ""), str):
        return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}
    return schema


def thinking_after(prompt: str, continues: bool) -> ThoughtStart:
    if not continues:
        return ThoughtStart.optional
    is_in_thought = HARMONY_THOUGHTS.open in prompt.rpartition(Marker.START)[2]
    return ThoughtStart.resumed if is_in_thought else ThoughtStart.never
