"""Renders a checkpoint's chat template as transformers does, in a sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox

from tercel.errors import CheckpointError, InvalidArgument, first_line
from tercel.files import read_json, read_text

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self.source = "".join(sources.values())

    @classmethod
    def read(cls, folder: Path, replacement: str | None = None) -> "ChatTemplate | None":
        """None if the checkpoint has no template, and there is no source to replace it."""
        if replacement is not None:
            _compile(replacement)
            if "messages" not in replacement:
                raise InvalidArgument("the chat template never uses `messages`")
        config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        source = replacement or read_text(folder / "chat_template.jinja") or config.get("chat_template")
        if not source:
            return None
        named = source if isinstance(source, list) else [{"name": "default", "template": source}]
        if not all(isinstance(entry, dict) and isinstance(entry.get("template"), str) for entry in named):
            raise CheckpointError(
                f"the chat_template in {folder} is neither text nor a list of named templates"
            )
        tokens = {
            key: value.get("content") if isinstance(value, dict) else value
            for key, value in config.items()
            if key.endswith("_token")
        }
        return cls(
            {str(entry.get("name")): entry["template"] for entry in named},
            {key: text for key, text in tokens.items() if isinstance(text, str)},
        )

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """The prompt for the assistant's next turn. The template also sees `variables`, such as `tools`."""
        given = messages if isinstance(messages, Sequence) else []
        if not given or not all(isinstance(message, Mapping) and "role" in message for message in given):
            raise InvalidArgument('messages must be a list like [{"role": "user", "content": "Hi"}]')
        name = "tool_use" if variables.get("tools") and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise CheckpointError("the checkpoint has several chat templates, and none is named default")
        messages = list(map(_with_parts_joined, messages))
        template = _compile(self._sources[name])
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None, **self._special_tokens}
        try:
            return template.render(defaults | variables | {"messages": messages})
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidArgument(f"the chat template refuses these messages: {first_line(error)}") from error


def _with_parts_joined(message: Message) -> Message:
    """OpenAI's content may be a list of parts, and the templates of text models expect a string."""
    parts = message.get("content")
    if not isinstance(parts, list):
        return message
    texts = [part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise InvalidArgument('content is text, or a list of parts like {"type": "text", "text": "Hi"}')
    return {**message, "content": "\n".join(map(str, texts))}


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, it neither escapes for HTML nor sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@cache
def _compile(source: str) -> jinja2.Template:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    try:
        return environment.from_string(source)
    except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
        place = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise CheckpointError(f"the chat template is not valid Jinja{place}: {first_line(error)}") from error
