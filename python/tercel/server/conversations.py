"""From the API's messages to what a chat template expects, and from a template to its model's format."""

import contextlib

from tercel import _native
from tercel.prompts.chat_template import ChatTemplate
from tercel.server import bodies
from tercel.server.forms import AllowedChoice, ChatForm, Conversation, Message, NamedChoice, Tool, ToolCall
from tercel.server.grammars import Calling
from tercel.server.refusal import Json, Refusal


def render(template: ChatTemplate | None, conversation: Conversation) -> str:
    if template is None:
        raise Refusal("this model has no chat template: use /v1/completions, or the server's --chat-template")
    continues = bool(conversation.continue_final_message)
    if continues and conversation.add_generation_prompt:
        raise Refusal("continue_final_message excludes add_generation_prompt", param="continue_final_message")
    messages = [_for_template(message, index) for index, message in enumerate(conversation.messages)]
    opens_turn = not continues and conversation.add_generation_prompt is not False
    variables = {"tools": conversation.tools or None, "add_generation_prompt": opens_turn}
    text = template.render(messages, **variables | (conversation.chat_template_kwargs or {}))
    if not continues:
        return text
    content: str = messages[-1]["content"]
    start = text.rfind(content.strip()) if content.strip() else -1
    if start < 0:
        raise Refusal(
            "the final message is not in the prompt, so it cannot be continued",
            param="continue_final_message",
        )
    kept = content.lstrip() if text.startswith(content.lstrip(), start) else content.strip()
    return text[:start] + kept


def _for_template(message: Message, index: int) -> Json:
    """Templates test whether a key is there, so none is null."""
    if message.content is None and message.role != "assistant":
        raise Refusal(f"a {message.role} message needs content", param=f"messages[{index}].content")
    content = message.content or ""
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_past_call(call) for call in message.tool_calls or []],
    }
    return {
        "role": {"developer": "system", "function": "tool"}.get(message.role, message.role),
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
        **{key: value for key, value in optional.items() if value},
    }


def _past_call(call: ToolCall) -> Json:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        with contextlib.suppress(Refusal):  # a model may well have written it so
            arguments = bodies.parse(arguments.encode())
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.function.name, "arguments": arguments},
    }


def calling_of(form: ChatForm, conversation: Conversation) -> Calling:
    tools = bodies.convert(conversation.tools or [], list[Tool], "tools")
    functions = {tool.function.name: tool.function for tool in tools}
    choice = form.tool_choice or "auto"
    if isinstance(choice, NamedChoice):
        mode, names = "required", [choice.function.name]
    elif isinstance(choice, AllowedChoice):
        mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
    else:
        mode, names = choice, [] if choice == "none" else list(functions)
    if not set(names) <= set(functions) or (mode == "required" and not names):
        raise Refusal("tool_choice asks for a function that is not among the tools", param="tool_choice")
    is_single = isinstance(choice, NamedChoice) or form.parallel_tool_calls is False
    return Calling([functions[name] for name in dict.fromkeys(names)], mode == "required", is_single)


def reply_format(template: str, prompt: str, calling: Calling) -> _native.ReplyFormat:
    ending = prompt[-100:].rstrip()
    thinking = _native.Thinking.none
    if "</think>" in template and not ending.endswith("</think>"):
        thinking = _native.Thinking.begun if ending.endswith("<think>") else _native.Thinking.optional

    if not calling.functions:
        calls = _native.Calls.none
    elif "<tool_call>" in template and "<function=" not in template:
        calls = _native.Calls.tagged
    elif "ipython" in template or calling.is_required:
        calls = _native.Calls.bare
    else:
        raise Refusal(
            "tool_choice auto needs a chat template that has tools in Qwen's format or Llama 3's",
            param="tool_choice",
        )
    return _native.ReplyFormat(thinking, calls, [function.name for function in calling.functions])
