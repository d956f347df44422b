"""Cuts a batch's output into per-request payloads, by declaration and never by shape."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from omni_serve.errors import PayloadError
from omni_serve.payload.chunk import Payload
from omni_serve.payload.fields import Field
from omni_serve.payload.tensors import is_tensor, to_numpy


def extract(
    stage: str,
    declared: Mapping[str, Field],
    ids: Sequence[str],
    fields: Mapping[str, Any],
    rows: Sequence[int] | None = None,
    *,
    first: Collection[str] = (),
    wanted: Mapping[str, Collection[str]] | None = None,
) -> dict[str, Payload | PayloadError]:
    """Return each request's payload on the CPU, or the error that is that request's alone.

    `first` holds the requests for which this is the first chunk, and `wanted` the fields that
    anyone reads of each request (by default, all). Raises PayloadError where the output cannot be
    divided at all.
    """

    def problem(requests: Sequence[str], name: str, what: str) -> PayloadError:
        return PayloadError(
            f"stage {stage!r}, request {', '.join(requests)}: field {name!r} {what}"
        )

    columns: dict[str, Sequence[Any]] = {}
    for name, value in fields.items():
        if name not in declared:
            what = f"is not declared: expected one of {sorted(declared)}, got {_shape(value)}"
            raise problem(ids, name, what)
        if value is not None:
            try:
                columns[name] = _divide(declared[name], value, len(ids), rows)
            except ValueError as error:
                raise problem(ids, name, str(error)) from None

    def payload_of(index: int, request: str) -> Payload | PayloadError:
        payload = {}
        for name, field in declared.items():
            if wanted is not None and name not in wanted[request]:
                continue
            value = columns[name][index] if name in columns else None
            if value is not None:
                payload[name] = _own_copy(value)
            elif field.when == "always" or (field.when == "first" and request in first):
                expected = _expected(field, len(ids), rows)
                return problem([request], name, f"is missing: expected {expected}, got nothing")
        return payload

    return {request: payload_of(index, request) for index, request in enumerate(ids)}


def _divide(field: Field, value: Any, size: int, rows: Sequence[int] | None) -> Sequence[Any]:
    if field.owner == "all":
        return [value] * size
    is_list = isinstance(value, list | tuple)
    if field.owner == "request":
        # A tensor is refused even where its first dimension fits: that could be a coincidence.
        if is_list and len(value) == size:
            return value
    elif rows is None or len(rows) != size or any(count < 0 for count in rows):
        raise ValueError(f"has a row per token: expected {size} row counts, got rows={rows}")
    elif (is_list or (is_tensor(value) and value.ndim > 0)) and len(value) == sum(rows):
        whole = value if is_list else to_numpy(value)
        return [whole[start:end] for start, end in pairwise(accumulate(rows, initial=0))]
    expected = _expected(field, size, rows)
    raise ValueError(f"has the wrong shape: expected {expected}, got {_shape(value)}")


def _expected(field: Field, size: int, rows: Sequence[int] | None) -> str:
    if field.owner == "token":
        return f"{sum(rows or ())} rows, one per token"
    return f"a list of {size}, one per request" if field.owner == "request" else "a shared value"


def _shape(value: Any) -> str:
    if is_tensor(value):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return f"a {type(value).__name__}"


def _own_copy(value: Any) -> Any:
    """Engines reuse their buffers, so a payload must not be a view of one."""
    if is_tensor(value):
        return np.array(to_numpy(value))
    if isinstance(value, list | tuple):
        return [_own_copy(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _own_copy(item) for key, item in value.items()}
    return value
