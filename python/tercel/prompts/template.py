"""A chat template, rendered as transformers does. Its sandbox shows it plain data and nothing of Python."""

import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox, utils

from tercel.errors import CheckpointError, InvalidArgument, first_line

MAX_CHARACTERS = 1 << 24


class Template:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.variables = meta.find_undeclared_variables(tree)
            """The names that it reads."""
            self.literals = {node.data for node in tree.find_all(nodes.TemplateData)}
            """The texts that it writes or looks for."""
            self.literals |= {
                node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)
            }
            self._template = environment.from_string(tree)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:
            place = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise CheckpointError(
                f"the chat template is not valid Jinja{place}: {first_line(error)}"
            ) from error
        self._defaults = {"tools": None, "documents": None, "add_generation_prompt": False, **special_tokens}

    def render(self, /, **variables: Any) -> str:
        try:
            text = self._template.render(self._defaults | variables)
        except MemoryError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            why = first_line(error)[:1000]
            raise InvalidArgument(f"the chat template refuses these messages: {why}") from error
        if len(text) > MAX_CHARACTERS:
            raise InvalidArgument(
                f"the chat template wrote more than the limit of {MAX_CHARACTERS} characters"
            )
        return text


def _environment() -> jinja2.Environment:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions: dict[str, Callable[..., Any]] = {
        "cycler": utils.Cycler,
        "dict": dict,
        "joiner": utils.Joiner,
        "namespace": _Namespace,
        "raise_exception": _raise_exception,
        "strftime_now": lambda layout: datetime.now().strftime(layout),
    }
    environment.globals |= {name: _Function(function) for name, function in functions.items()}
    environment.globals["dict"].fromkeys = _Function(dict.fromkeys)  # type: ignore[attr-defined]
    return environment


class _Function:
    """Stands for a class or a function, which a template may call but not inspect."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __repr__(self) -> str:
        return "<function>"


class _Namespace(utils.Namespace):
    """It stores no private names, with which it could pose as an object of another class."""

    def __init__(self, /, *arguments: Any, **values: Any) -> None:
        utils.Namespace.__init__(self)
        for name, value in dict(*arguments, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(f"the name {name!r} is unsafe in a namespace")
        utils.Namespace.__setitem__(self, name, value)


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Its body renders as it is."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: parser.Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, it neither escapes for HTML nor sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
