"""Validates data with pydantic, and reports each error with its file, line and likely cure."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from omni_serve.errors import ConfigError
from omni_serve.pipeline.document import Document, Key, suggest

ModelT = TypeVar("ModelT", bound=BaseModel)

_MAX_ERRORS_SHOWN = 10
_MAX_VALUE_CHARS = 60
"""These keep a report on a wholly wrong file within one screen."""


def validate(schema: type[ModelT], data: object, document: Document, key: Key = ()) -> ModelT:
    """Validate `data`, which is at `key` in `document`, or raise ConfigError."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelt key is also a missing one, and it is the spelling that helps, so that is first.
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        lines = []
        for problem in problems[:_MAX_ERRORS_SHOWN]:
            lines.append(str(document.error((*key, *problem["loc"]), _explain(schema, problem))))
        raise ConfigError("\n".join(lines)) from None


def _explain(schema: type[BaseModel], problem: Mapping[str, Any]) -> str:
    kind = problem["type"]
    key = problem["loc"]
    if kind == "extra_forbidden":
        return _explain_unknown_key(schema, key)
    if kind == "missing":
        return "this key is required"

    value = repr(problem["input"])
    if len(value) > _MAX_VALUE_CHARS:
        value = value[: _MAX_VALUE_CHARS - 3] + "..."
    if kind == "literal_error":
        expected = problem["ctx"]["expected"]
        choices = re.findall(r"'([^']*)'", expected)
        if choices and not expected.endswith("False"):
            return f"{value} is not a choice. {suggest(problem['input'], choices)}"
    if kind in ("model_type", "dict_type"):
        return f"expected a mapping, not {value}"
    if kind == "string_type":
        return f"expected text, not {value}. Put it in quotes"
    if kind == "string_pattern_mismatch" and {"devices", "replica_devices"} & set(key[-2:]):
        return f'expected auto, cpu, mps or GPU numbers such as "0,1", not {value}'
    message = problem["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{message}, not {value}"


def _explain_unknown_key(schema: type[BaseModel], key: Key) -> str:
    """Most unknown keys are misspelt, or indented by one level too few or too many."""
    name = key[-1]
    siblings = _fields_of(_annotation_at(schema, key[:-1]))
    for sibling, annotation in siblings.items():
        if name in _fields_of(annotation):
            return f"unknown key here. It belongs under {sibling!r}."
    if name in _fields_of(_annotation_at(schema, key[:-2])):
        return f"unknown key here. It belongs beside {key[-2]!r}, not under it."
    return f"unknown key. {suggest(name, siblings)}"


def model_in(annotation: object) -> type[BaseModel] | None:
    """The model that a type annotation names, alone or as `Model | None`."""
    options = [annotation]
    if type(None) in get_args(annotation):
        options = list(get_args(annotation))
    for option in options:
        if isinstance(option, type) and issubclass(option, BaseModel):
            return option
    return None


def _fields_of(annotation: object) -> dict[str, object]:
    """The YAML keys of a model, each with its type annotation. Other types have none."""
    model = model_in(annotation)
    if model is None:
        return {}
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _annotation_at(annotation: object, key: Key) -> object:
    """The type of the value at `key`, within a value of the given type."""
    for name in key:
        fields = _fields_of(annotation)
        if fields:
            annotation = fields.get(str(name))
        elif get_args(
            annotation
        ):  # It is a list or a dict, whose last argument is its items' type.
            annotation = get_args(annotation)[-1]
        else:
            return None
    return annotation
