"""The reference of a pipeline's YAML keys, made from the schemas that validate them."""

import ast
import inspect
import itertools
import json
import textwrap
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from omni_serve.config.schema import Pipeline
from omni_serve.engines.processor import declaration_of
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.pipeline.validation import model_in

_LINE_WIDTH = 100
_TYPE_NAMES: dict[object, str] = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    NoneType: "null",
    dict: "mapping",
    list: "list",
}


class KeyReference(NamedTuple):
    """One YAML key. `NAME` in its dotted path stands for a name that the user chooses."""

    path: str
    type: str
    default: str
    """This is "required", or "default" and a value. It is empty for a mapping of further keys."""
    description: str


_EXTENDS = KeyReference(
    "extends",
    "string",
    "default null",
    "A shipped pipeline's name, or the path of a YAML file, on which this file builds. Mappings "
    "are merged key by key, and any other value replaces the inherited one. `null` removes an "
    "inherited stage, or takes a top-level key or a stage's key back to its default.",
)
"""The loader consumes this key before validation, so it is in no schema."""


def key_reference(pipeline: Pipeline) -> str:
    """Describe every key of the schema, and the arguments of this pipeline's own stages."""
    sections = [_format("Keys of every pipeline", [_EXTENDS, *keys_of(Pipeline)])]
    for name, stage in pipeline.stages.items():
        keys = keys_of(load_engine(stage.engine).Args, f"stages.{name}.engine_args.")
        sections.append(_format(f"Arguments of {name}'s engine, {stage.engine}", list(keys)))
        processor = stage.input.processor
        if processor:
            schema = declaration_of(load_processor(processor)).args
            keys = keys_of(schema, f"stages.{name}.input.processor_args.")
            sections.append(_format(f"Arguments of {name}'s processor, {processor}", list(keys)))
    return "\n".join(sections)


def keys_of(
    schema: type[BaseModel], prefix: str = "", outer: tuple[type[BaseModel], ...] = ()
) -> Iterator[KeyReference]:
    """Yield a schema's keys, each followed by those under it. `outer` stops a recursive schema."""
    if schema in outer:
        return
    docstrings = _attribute_docstrings(schema)
    for name, field in schema.model_fields.items():
        path = prefix + (field.alias or name)
        description = " ".join((field.description or docstrings.get(name, "")).split())
        yield KeyReference(path, _type_name(field.annotation), _default_of(field), description)

        inner = model_in(field.annotation)
        if get_origin(field.annotation) is dict:
            inner = model_in(get_args(field.annotation)[-1])
            path += ".NAME"
        if inner:
            yield from keys_of(inner, f"{path}.", (*outer, schema))


def _format(title: str, keys: list[KeyReference]) -> str:
    lines = [f"# {title}", ""]
    for key in keys:
        facts = "; ".join(fact for fact in (key.type, key.default) if fact)
        lines.append(f"{key.path} ({facts})")
        lines += textwrap.wrap(
            key.description,
            _LINE_WIDTH,
            initial_indent="    ",
            subsequent_indent="    ",
            break_on_hyphens=False,
        )
    if not keys:
        lines.append("It takes none.")
    return "\n".join(lines) + "\n"


def _default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if isinstance(default, BaseModel):
        return ""
    return f"default {json.dumps(default, default=str, ensure_ascii=False)}"


def _type_name(annotation: object) -> str:
    """Name a type as someone who writes YAML would, such as "list of string"."""
    origin = get_origin(annotation)
    args = get_args(annotation)
    if origin is Annotated:
        return _type_name(args[0])
    if origin is Literal:
        return " or ".join(json.dumps(choice) for choice in args)
    if origin in (Union, UnionType):
        return " or ".join(_type_name(option) for option in args)
    if origin is list:
        return f"list of {_type_name(args[0])}"
    if origin is dict:
        return f"mapping of names to {_type_name(args[1])}"
    if model_in(annotation):
        return "mapping"
    return _TYPE_NAMES.get(annotation, "any value")


def _attribute_docstrings(schema: type[BaseModel]) -> dict[str, str]:
    """The string that follows each field in the source of a schema or of its bases.

    Pydantic can read these too, but it would do so on import, in every process.
    """
    docstrings = {}
    for cls in reversed(schema.__mro__):
        if cls in BaseModel.__mro__:
            continue
        try:
            source = inspect.getsource(cls)
        except (OSError, TypeError):  # A class that was made at run time has no source to read.
            continue
        definition = ast.parse(textwrap.dedent(source)).body[0]
        assert isinstance(definition, ast.ClassDef)
        for statement, following in itertools.pairwise(definition.body):
            match statement, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = text
    return docstrings
