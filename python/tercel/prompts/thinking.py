"""Clients ask for thinking under many names. Each setting reaches the template, or is refused by its name."""

from tercel.errors import InvalidArgument
from tercel.prompts import harmony
from tercel.prompts.conversation import Conversation, Json
from tercel.prompts.traits import Traits

_VARIABLES = {"reasoning_effort": str, "enable_thinking": bool, "thinking": bool}


def variables_for(conversation: Conversation, traits: Traits) -> Json:
    """The conversation's variables, with its settings for thinking in the form that the template reads."""
    settings = _settings_of(conversation)
    for name, value in settings:
        _check(name, value, traits)
    variables = {name: value for name, value in conversation.variables.items() if name not in _VARIABLES}
    efforts = [(name, value) for name, value in settings if isinstance(value, str)]
    if settings:
        thinks = _agreed([(name, _thinks(value)) for name, value in settings])
        variables |= dict.fromkeys({"enable_thinking", *traits.thinking_switches}, thinks)
        if efforts or not (thinks or traits.thinking_switches):
            variables["reasoning_effort"] = _agreed(efforts) if efforts else "none"
    if (clears := conversation.clear_thinking) is not None:
        variables |= _for_old_thoughts(clears, variables, traits)
    return variables


def _for_old_thoughts(clears: bool, given: Json, traits: Traits) -> Json:
    """GLM's templates read the first of these variables, and Qwen's the second."""
    variables = {"clear_thinking": clears, "preserve_thinking": not clears}
    for name, value in variables.items():
        if given.get(name) not in (None, value):
            raise InvalidArgument(f"thinking.clear_thinking contradicts {name}")
    if traits.thoughts and traits.keeps_old_thoughts(variables) == clears:
        raise _no_setting("thinking.clear_thinking")
    return variables


def _settings_of(conversation: Conversation) -> list[tuple[str, bool | str]]:
    settings = [("reasoning_effort", conversation.reasoning_effort), *conversation.thinking.items()]
    for name, kind in _VARIABLES.items():
        if not isinstance(conversation.variables.get(name), kind | None):
            raise InvalidArgument(f"{name} must be {'true or false' if kind is bool else 'a string'}")
        settings.append((name, conversation.variables.get(name)))
    return [(name, value) for name, value in settings if value is not None]


def _thinks(value: bool | str) -> bool:
    """A template that has only a switch thinks at any effort but none."""
    return value not in (False, "none")


def _check(name: str, value: bool | str, traits: Traits) -> None:
    if traits.is_harmony:
        harmony.check_thinking(name, value)
    elif traits.thoughts and not (traits.thinking_switches or traits.reads_effort):
        is_so_anyway = not _thinks(value) if traits.closes_thought else value is True
        if not is_so_anyway:
            raise _no_setting(name)


def _agreed(settings: list[tuple[str, bool]] | list[tuple[str, str]]) -> bool | str:
    first, value = settings[0]
    for name, other in settings:
        if other != value:
            rival = "the template variable" if name == first else name
            raise InvalidArgument(f"{first} contradicts {rival}")
    return value


def _no_setting(name: str) -> InvalidArgument:
    return InvalidArgument(f"{name} cannot be honoured: this chat template has no setting for it")
