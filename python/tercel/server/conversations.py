"""From the fields of a chat request to a conversation, and to the calls that its reply may make."""

import msgspec

from tercel import _native
from tercel.prompts import history
from tercel.prompts.conversation import Conversation
from tercel.server import bodies
from tercel.server.constraints import Callee, Calling
from tercel.server.forms import (
    AllowedChoice,
    ConversationForm,
    Function,
    Message,
    NamedChoice,
    Reasoning,
    Thinking,
    Tool,
)
from tercel.server.refusal import Json, Refusal

MAX_VALUES = 100_000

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


def form_of(body: Json) -> ConversationForm:
    """Each value is copied to the template's worker and searched there, so their number is limited."""
    _refuse_media(body.get("messages"))
    form = bodies.convert(body, ConversationForm)
    *_, values = _native.measure_json(msgspec.json.encode(form))
    if values > MAX_VALUES:
        raise Refusal(f"the conversation has more than the limit of {MAX_VALUES} JSON values")
    return form


def _refuse_media(messages: object) -> None:
    for index, message in enumerate(messages if isinstance(messages, list) else []):
        if isinstance(message, dict) and (media := history.find_media(message)):
            path, name = media
            raise Refusal(
                f"messages[{index}] has {name}: {history.TEXT_ONLY}", param=f"messages[{index}].{path}"
            )


def conversation_of(form: ConversationForm, calling: Calling) -> Conversation:
    reasoning, thinking = form.reasoning or Reasoning(), form.thinking or Thinking()
    return Conversation(
        [_message(message, f"messages[{index}]") for index, message in enumerate(form.messages)],
        form.tools if calling.callees else None,
        form.documents,
        form.chat_template_kwargs or {},
        form.add_generation_prompt,
        form.continue_final_message,
        form.reasoning_effort,
        thinking={
            "reasoning.effort": reasoning.effort,
            "reasoning.enabled": reasoning.enabled,
            "thinking.type": None if thinking.type is None else thinking.type == "enabled",
            "enable_thinking": form.enable_thinking,
        },
        clear_thinking=thinking.clear_thinking,
        may_call=bool(calling.callees),
        must_call=calling.is_required,
    )


def _message(message: Message, place: str) -> Json:
    if message.content is None and message.role != "assistant":
        raise Refusal(f"a {message.role} message needs content", param=f"{place}.content")
    if message.function_call:
        raise Refusal(f"{place}.function_call is not supported", param=f"{place}.function_call")
    plain: Json = msgspec.to_builtins(message)
    if message.role == "function":
        plain["role"] = "tool"
    if refusal := plain.pop("refusal", None):
        plain["content"] = plain.get("content") or refusal
    return plain


def calling_of(form: ConversationForm) -> Calling:
    functions = {
        tool.function.name: tool.function for tool in bodies.convert(form.tools or [], list[Tool], "tools")
    }
    choice = form.tool_choice or "auto"
    if isinstance(choice, NamedChoice):
        mode, names = "required", [choice.function.name]
    elif isinstance(choice, AllowedChoice):
        mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        mode, names = choice, [] if choice == "none" else list(functions)
    is_required = mode == "required"
    if not set(names) <= set(functions) or (is_required and not names):
        raise Refusal("tool_choice asks for a function that is not among the tools", param="tool_choice")

    allowed = [functions[name] for name in dict.fromkeys(names)]
    return Calling(
        [Callee(each.name, _parameters(each), bool(each.strict)) for each in allowed],
        is_required,
        is_single=isinstance(choice, NamedChoice) or form.parallel_tool_calls is False,
        is_enforced=is_required or 0 < len(allowed) < len(functions) or any(each.strict for each in allowed),
    )


def _parameters(function: Function) -> Json:
    """A schema allows keys that it does not name, but a function would not take them."""
    schema = function.parameters or {"properties": {}}
    named, required = schema.get("properties"), schema.get("required", [])
    is_plain = schema.keys() <= _PLAIN_KEYWORDS and isinstance(named, dict) and isinstance(required, list)
    if is_plain and set(map(str, required)) <= set(schema["properties"]):
        return schema | {"additionalProperties": False}
    return schema
