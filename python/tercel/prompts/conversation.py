"""What a chat asks of the template, and what comes back."""

from dataclasses import dataclass, field
from typing import Any

from tercel.prompts.dialects import Reply

Json = dict[str, Any]


@dataclass
class Conversation:
    """Plain JSON data, in the shape of OpenAI's messages and tools."""

    messages: list[Json]
    tools: list[Json] | None = None
    documents: list[Json] | None = None
    variables: Json = field(default_factory=dict)
    """More for the template, such as `enable_thinking`."""
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    thinking: dict[str, bool | str | None] = field(default_factory=dict)
    """More switches and efforts, under the names by which the client gave them."""
    clear_thinking: bool | None = None
    """Whether the thoughts of earlier turns are left out of the prompt."""
    may_call: bool = False
    """The reply will be searched for calls to the tools."""
    must_call: bool = False
    """A grammar will force a call, so the model need not know the form."""

    def __post_init__(self) -> None:
        """As in transformers and vLLM, some of these fields may come among the template's variables."""
        self.variables = dict(self.variables)
        for name in "tools", "documents", "add_generation_prompt", "continue_final_message":
            if (value := self.variables.pop(name, None)) is not None:
                setattr(self, name, value)


@dataclass
class Rendering:
    pieces: list[str]
    """The prompt, cut inside each spelling of a control token that is only text."""
    normalized_tokens: dict[int, int]
    """The control tokens that other spellings could make too, and how often the prompt really has each."""
    reply: Reply
    continues: bool
    has_short_ids: bool
    """The template takes back only call ids of nine letters and digits."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)
