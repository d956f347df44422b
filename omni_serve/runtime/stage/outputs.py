"""Holds what a step returns to its types, so that an engine's slip gets an error that names it."""

import math
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from typing import Any

from omni_serve.engines import Output
from omni_serve.errors import PayloadError
from omni_serve.payload import Payload
from omni_serve.payload.tensors import is_tensor

Test = Callable[[Any], bool]


def _is(kind: type) -> Test:
    return lambda value: isinstance(value, kind)


def _number(value: Any) -> bool:
    value = value.item() if is_tensor(value) and math.prod(value.shape) == 1 else value
    return isinstance(value, Real) and math.isfinite(value)


def _optional(test: Test) -> Test:
    return lambda value: value is None or test(value)


def _many(item: Test) -> Test:
    return lambda value: (
        isinstance(value, Collection) and not isinstance(value, str) and all(map(item, value))
    )


def _by_name(item: Test) -> Test:
    return lambda value: isinstance(value, Mapping) and all(map(item, value.values()))


def _word(value: Any) -> bool:
    whole = isinstance(value, list) and len(value) == 3
    return whole and isinstance(value[0], str) and all(map(_number, value[1:]))


def _samples(value: Any) -> bool:
    return is_tensor(value) and value.ndim == 1 and value.dtype.kind not in "biuc"


_PARTS: dict[str, tuple[Test, str]] = {
    "ids": (_many(_is(str)), "a list of request ids"),
    "fields": (_is(Mapping), "a dict by field name"),
    "rows": (_optional(_many(_number)), "a list of row counts"),
    "finished": (
        _by_name(_optional(_is(str))),
        'a dict from request id to a reason, such as "stop"',
    ),
    "failed": (_by_name(_optional(_is(Exception))), "a dict from request id to an exception"),
    "seconds": (_by_name(_number), "a dict from request id to a number"),
    "marks": (_is(Mapping), "a dict by request id"),
    "resting": (_many(_is(str)), "a set of request ids"),
}
_WARNINGS = _many(_is(str)), "a list of strings"
_FOR_THE_CALLER: dict[str | None, dict[str, tuple[Test, str]]] = {
    "text": {
        "text": (_is(str), "a string"),
        "reasoning": (_is(str), "a string"),
        "token_ids": (_many(_number), "a list of integers"),
        "tool_calls": (_many(_is(Mapping)), "a list of dicts"),
        "warnings": _WARNINGS,
    },
    "audio": {
        "audio": (_samples, "1-D floats"),
        "sample_rate": (lambda rate: _number(rate) and rate > 0, "a number above 0"),
        "words": (_many(_word), "a list of [text, start, end]"),
        "warnings": _WARNINGS,
    },
    "transcript": {"segments": (_many(_is(Mapping)), "a list of dicts"), "warnings": _WARNINGS},
}


def check_output(output: Any, stepped: Collection[str]) -> None:
    if not isinstance(output, Output):
        raise PayloadError(f"step must return an Output, not {_shown(output)}")
    for name, (fits, expected) in _PARTS.items():
        if not fits(value := getattr(output, name)):
            raise PayloadError(f"Output.{name} must be {expected}, not {_shown(value)}")
    named = {*output.ids, *output.finished, *output.failed}
    if len(set(output.ids)) != len(output.ids) or not named <= set(stepped):
        raise PayloadError(f"a step of {list(stepped)} answered for {output.ids or named}")


def check_chunk(payload: Payload, kind: str | None) -> None:
    """The fields that the caller reads, of a stage whose `output` is `kind`."""
    for name, (fits, expected) in _FOR_THE_CALLER.get(kind, {}).items():
        if name in payload and not fits(payload[name]):
            raise PayloadError(f"field {name!r} must be {expected}, not {_shown(payload[name])}")
    if kind == "audio" and "audio" in payload and "sample_rate" not in payload:
        raise PayloadError("field 'audio' came without a 'sample_rate'")


def _shown(value: Any) -> str:
    """Types only: the values may be a user's text."""
    if is_tensor(value):
        return f"{value.dtype} of shape {tuple(value.shape)}"
    items = value.values() if isinstance(value, Mapping) else value
    kinds = ""
    if isinstance(value, Mapping | list | tuple | set):
        kinds = " and ".join(sorted({type(item).__name__ for item in items}))
    return type(value).__name__ + (f" of {kinds}" if kinds else "")
