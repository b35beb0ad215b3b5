"""Conversations through a chat template, with a tokenizer that has a token for each byte and some tags."""

import json

from servers import write_byte_tokenizer
from tercel.prompts.chat import Chat
from tercel.prompts.conversation import Conversation
from tercel.prompts.tokenizer import Tokenizer

CHATML = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
TIDE = {"type": "function", "function": {"name": "get_tide", "description": "Tides.", "parameters": PORT}}
QUESTION = {"role": "user", "content": "When is high water?"}


def assistant(content=None, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(port, call_id="call_0123456789abcdef"):
    function = {"name": "get_tide", "arguments": json.dumps({"port": port})}
    return {"id": call_id, "type": "function", "function": function}


def result(content, call_id="call_0123456789abcdef"):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


class Prompter:
    def __init__(self, folder, template, **tokens):
        if not (folder / "tokenizer.json").exists():
            write_byte_tokenizer(folder, **tokens)
        (folder / "chat_template.jinja").write_text(template)
        self.tokenizer = Tokenizer(folder)
        self.chat = Chat(folder, self.tokenizer)

    def render(self, *messages, **fields):
        return self.chat.render(Conversation(list(messages), **fields))

    def text(self, *messages, **fields):
        return self.render(*messages, **fields).text

    def added_tokens(self, *messages, **fields):
        """Those in the prompt's ids, which must spell its text."""
        rendering = self.render(*messages, **fields)
        ids = self.chat.encode(rendering)
        assert self.tokenizer.decode(ids) == rendering.text
        spellings = {token.id: token.content for token in self.tokenizer.added_tokens}
        return [spellings[token] for token in ids if token in spellings]
