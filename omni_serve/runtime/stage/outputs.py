"""Checks the types in what a step returns, so that an engine's mistake gets an error naming it."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any, NamedTuple

from omni_serve.engines import Output
from omni_serve.errors import PayloadError
from omni_serve.payload import Payload
from omni_serve.payload.tensors import is_tensor

Predicate = Callable[[Any], bool]


class _Expectation(NamedTuple):
    accepts: Predicate
    description: str


def _instance_of(kind: type) -> Predicate:
    return lambda value: isinstance(value, kind)


def _optional(accepts: Predicate) -> Predicate:
    return lambda value: value is None or accepts(value)


def _collection_of(accepts_item: Predicate) -> Predicate:
    def accepts(value: object) -> bool:
        if isinstance(value, str) or not isinstance(value, Collection):
            return False
        return all(map(accepts_item, value))

    return accepts


def _mapping_of(accepts_value: Predicate) -> Predicate:
    return lambda value: isinstance(value, Mapping) and all(map(accepts_value, value.values()))


def _is_number(value: Any) -> bool:
    if is_tensor(value) and math.prod(value.shape) == 1:
        value = value.item()
    return isinstance(value, Real) and math.isfinite(value)


def _is_sample_rate(value: Any) -> bool:
    return _is_number(value) and value > 0


def _is_audio(value: Any) -> bool:
    # Booleans, integers and complex numbers are refused. NumPy gives bfloat16 no kind of its own.
    return is_tensor(value) and value.ndim == 1 and value.dtype.kind not in "biuc"


def _is_timed_word(value: object) -> bool:
    if not isinstance(value, list) or len(value) != 3:
        return False
    text, start, end = value
    return isinstance(text, str) and _is_number(start) and _is_number(end)


_is_string = _instance_of(str)
_is_mapping = _instance_of(Mapping)
_STRING = _Expectation(_is_string, "a string")
_STRINGS = _Expectation(_collection_of(_is_string), "a list of strings")
_DICTS = _Expectation(_collection_of(_is_mapping), "a list of dicts")

_OUTPUT_ATTRIBUTES = {
    "ids": _Expectation(_collection_of(_is_string), "a list of request ids"),
    "fields": _Expectation(_is_mapping, "a dict by field name"),
    "rows": _Expectation(_optional(_collection_of(_is_number)), "a list of row counts"),
    "finished": _Expectation(
        _mapping_of(_optional(_is_string)), 'a dict from request id to a reason, such as "stop"'
    ),
    "failed": _Expectation(
        _mapping_of(_optional(_instance_of(Exception))), "a dict from request id to an exception"
    ),
    "seconds": _Expectation(_mapping_of(_is_number), "a dict from request id to a number"),
    "marks": _Expectation(_is_mapping, "a dict by request id"),
    "resting": _Expectation(_collection_of(_is_string), "a set of request ids"),
}
_CLIENT_FIELDS: dict[str | None, dict[str, _Expectation]] = {
    "text": {
        "text": _STRING,
        "reasoning": _STRING,
        "token_ids": _Expectation(_collection_of(_is_number), "a list of integers"),
        "tool_calls": _DICTS,
        "warnings": _STRINGS,
    },
    "audio": {
        "audio": _Expectation(_is_audio, "1-D floats"),
        "sample_rate": _Expectation(_is_sample_rate, "a number above 0"),
        "words": _Expectation(_collection_of(_is_timed_word), "a list of [text, start, end]"),
        "warnings": _STRINGS,
    },
    "transcript": {"segments": _DICTS, "warnings": _STRINGS},
}


def check_output(output: object, batch_ids: Collection[str]) -> None:
    """Raise PayloadError unless `output` is a sound `Output` for the requests that were stepped."""
    if not isinstance(output, Output):
        raise PayloadError(f"step must return an Output, not {_describe_type(output)}")
    for name, (accepts, expected) in _OUTPUT_ATTRIBUTES.items():
        value = getattr(output, name)
        if not accepts(value):
            raise PayloadError(f"Output.{name} must be {expected}, not {_describe_type(value)}")
    answered_ids = {*output.ids, *output.finished, *output.failed}
    has_duplicates = len(set(output.ids)) != len(output.ids)
    if has_duplicates or not answered_ids <= set(batch_ids):
        raise PayloadError(f"a step of {list(batch_ids)} answered for {output.ids or answered_ids}")


def check_chunk(payload: Payload, stage_output: str | None) -> None:
    """Raise PayloadError if a field that the client will read has the wrong type."""
    for name, (accepts, expected) in _CLIENT_FIELDS.get(stage_output, {}).items():
        if name in payload and not accepts(payload[name]):
            found = _describe_type(payload[name])
            raise PayloadError(f"field {name!r} must be {expected}, not {found}")
    if stage_output == "audio" and "audio" in payload and "sample_rate" not in payload:
        raise PayloadError("field 'audio' came without a 'sample_rate'")


def _describe_type(value: Any) -> str:
    """Name a value's type and those of its items. The value itself may be a user's text."""
    if is_tensor(value):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    items: Collection[object] = ()
    if isinstance(value, Mapping):
        items = value.values()
    elif isinstance(value, list | tuple | set):
        items = value
    if not items:
        return type(value).__name__
    item_types = sorted({type(item).__name__ for item in items})
    return f"{type(value).__name__} of {' and '.join(item_types)}"
