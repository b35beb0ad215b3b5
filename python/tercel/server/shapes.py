"""From `response_format`, and vLLM's `structured_outputs` and `guided_` fields, to the form of a reply."""

from tercel.server import bodies
from tercel.server.constraints import Shape
from tercel.server.forms import GenerationForm, ResponseFormat, StructuredOutputs
from tercel.server.refusal import Json, Refusal

_ANY_OBJECT = {"type": "object"}
_KINDS = "json", "json_object", "regex", "choice", "grammar"


def shape_of(form: GenerationForm, body: Json) -> tuple[str, Shape] | None:
    """With the field that asks for it."""
    guided = {
        name: value
        for name in (*_KINDS, "whitespace_pattern")
        if (value := body.get(f"guided_{name}")) is not None
    }
    shapes = [("response_format", _formatted(form.response_format))] if form.response_format else []
    for structured in (
        form.structured_outputs,
        bodies.convert(guided, StructuredOutputs, "structured_outputs"),
    ):
        shapes += [("structured_outputs", _structured(structured))] if structured else []
    match [(field, shape) for field, shape in shapes if shape]:
        case [only]:
            return only
        case [_, *_]:
            raise _more_than_one()
    return None


def _formatted(wanted: ResponseFormat) -> Shape | None:
    if wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return Shape(_ANY_OBJECT if wanted.schema is None else wanted.schema)
    if wanted.json_schema is None:
        raise Refusal("response_format lacks its json_schema", param="response_format")
    return Shape(_ANY_OBJECT if wanted.json_schema.schema is None else wanted.json_schema.schema)


def _structured(wanted: StructuredOutputs) -> Shape | None:
    for name in "structural_tag", "disable_additional_properties":
        if getattr(wanted, name):
            raise Refusal(f"structured_outputs.{name} is not supported", param=f"structured_outputs.{name}")
    kinds = [kind for kind in _KINDS if getattr(wanted, kind) not in (None, False)]
    if len(kinds) > 1:
        raise _more_than_one()
    schema = _ANY_OBJECT if wanted.json_object else wanted.json
    if isinstance(schema, str):
        schema = bodies.convert(bodies.parse(schema.encode(), "the schema"), Json, "structured_outputs.json")
    whitespace = None if wanted.disable_any_whitespace else wanted.whitespace_pattern
    return (
        Shape(schema, wanted.regex, wanted.choice, wanted.grammar, whitespace, binds_thoughts=True)
        if kinds
        else None
    )


def _more_than_one() -> Refusal:
    return Refusal(
        "a reply can obey only one constraint of response_format, structured_outputs and the guided_ fields",
        param="structured_outputs",
    )
