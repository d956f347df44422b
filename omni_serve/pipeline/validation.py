"""Turns pydantic's findings into messages with file, line and the nearest right spelling."""

import re
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from omni_serve.errors import ConfigError
from omni_serve.pipeline.document import Document, Key, nearest

M = TypeVar("M", bound=BaseModel)
_MOST_SHOWN = 10


def validate(schema: type[M], data: Any, document: Document, at: Key = ()) -> M:
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        # A misspelt key is also a missing one, and the spelling is what helps.
        found = sorted(error.errors(), key=lambda one: one["type"] != "extra_forbidden")
        lines = [
            str(document.error((*at, *one["loc"]), _explain(schema, one)))
            for one in found[:_MOST_SHOWN]
        ]
        raise ConfigError("\n".join(lines)) from None


def _explain(schema: type[BaseModel], finding: Any) -> str:
    kind, key, value = finding["type"], finding["loc"], finding["input"]
    if kind == "extra_forbidden":
        known = _fields(_schema_at(schema, key[:-1]))
        for name, annotation in known.items():
            if key[-1] in _fields(annotation):
                return f"unknown key here. It belongs under {name!r}."
        if key[-1] in _fields(_schema_at(schema, key[:-2])):
            return f"unknown key here. It belongs beside {key[-2]!r}, not under it."
        return f"unknown key. {nearest(key[-1], known)}"
    if kind == "missing":
        return "this key is required"
    shown = repr(value) if len(repr(value)) <= 60 else repr(value)[:57] + "..."
    if kind == "literal_error":
        choices = re.findall(r"'([^']*)'", finding["ctx"]["expected"])
        if choices and not finding["ctx"]["expected"].endswith("False"):
            return f"{shown} is not a choice. {nearest(value, choices)}"
    if kind in ("model_type", "dict_type"):
        return f"expected a mapping, not {shown}"
    if kind == "string_type":
        return f"expected text, not {shown}. Put it in quotes"
    if kind == "string_pattern_mismatch" and {"devices", "replica_devices"} & set(key[-2:]):
        return f'expected auto, cpu, mps or GPU numbers such as "0,1", not {shown}'
    return f"{finding['msg'].removeprefix('Input ').removeprefix('Value error, ')}, not {shown}"


def _fields(annotation: Any) -> dict[str, Any]:
    for option in (annotation, *(a for a in get_args(annotation) if a is not str)):
        if isinstance(option, type) and issubclass(option, BaseModel):
            return {f.alias or name: f.annotation for name, f in option.model_fields.items()}
        if type(None) not in get_args(annotation):
            break
    return {}


def _schema_at(annotation: Any, key: Key) -> Any:
    for name in key:
        if fields := _fields(annotation):
            annotation = fields.get(str(name))
        else:  # an item of a list or of a mapping
            annotation = (get_args(annotation) or [None])[-1]
    return annotation
