"""Splits a batch's output into one payload per request, by declaration and never by shape."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np

from omni_serve.errors import PayloadError
from omni_serve.payload.chunk import Payload
from omni_serve.payload.fields import Field
from omni_serve.payload.tensors import is_tensor, to_numpy


def extract(
    stage: str,
    declared: Mapping[str, Field],
    ids: Sequence[str],
    fields: Mapping[str, object],
    rows: Sequence[int] | None = None,
    *,
    first: Collection[str] = (),
    wanted: Mapping[str, Collection[str]] | None = None,
) -> dict[str, Payload | PayloadError]:
    """Returns each request's payload on the CPU, or an error that concerns that request alone.

    `rows` holds each request's number of tokens, and `first` the requests for which this is the
    first chunk. `wanted` holds, for each request, the fields that anyone reads; the default is all
    of them. Raises PayloadError if the output cannot be split at all.
    """
    batch_size = len(ids)
    columns: dict[str, Sequence[object]] = {}
    for name, value in fields.items():
        if name not in declared:
            problem = f"is not declared: expected one of {sorted(declared)}, got {_describe(value)}"
            raise _field_error(stage, ids, name, problem)
        if value is not None:
            try:
                columns[name] = _split(declared[name], value, batch_size, rows)
            except ValueError as error:
                raise _field_error(stage, ids, name, str(error)) from None

    def payload_of(index: int, request_id: str) -> Payload | PayloadError:
        payload = {}
        for name, field in declared.items():
            if wanted is not None and name not in wanted[request_id]:
                continue
            if name in columns and columns[name][index] is not None:
                payload[name] = _deep_copy(columns[name][index])
            elif field.when == "always" or (field.when == "first" and request_id in first):
                problem = f"is missing: expected {_expected(field, batch_size, rows)}, got nothing"
                return _field_error(stage, [request_id], name, problem)
        return payload

    return {request_id: payload_of(index, request_id) for index, request_id in enumerate(ids)}


def _split(
    field: Field, value: object, batch_size: int, rows: Sequence[int] | None
) -> Sequence[object]:
    """Returns each request's share of one field, or raises ValueError if its shape is wrong."""
    if field.owner == "all":
        return [value] * batch_size
    if field.owner == "request":
        # A tensor is refused even if its first dimension fits, which could be a coincidence.
        if isinstance(value, list | tuple) and len(value) == batch_size:
            return value
    else:
        if rows is None or len(rows) != batch_size or any(count < 0 for count in rows):
            raise ValueError(
                f"has a row per token: expected {batch_size} row counts, got rows={rows}"
            )
        bounds = pairwise(accumulate(rows, initial=0))
        if isinstance(value, list | tuple) and len(value) == sum(rows):
            return [value[start:end] for start, end in bounds]
        if is_tensor(value) and value.ndim > 0 and len(value) == sum(rows):
            array = to_numpy(value)
            return [array[start:end] for start, end in bounds]
    expected = _expected(field, batch_size, rows)
    raise ValueError(f"has the wrong shape: expected {expected}, got {_describe(value)}")


def _deep_copy(value: object) -> object:
    """Copies a value's tensors to NumPy, since engines reuse the buffers that they return."""
    if is_tensor(value):
        return np.array(to_numpy(value))
    if isinstance(value, list | tuple):
        return [_deep_copy(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _deep_copy(item) for key, item in value.items()}
    return value


def _field_error(stage: str, ids: Sequence[str], name: str, problem: str) -> PayloadError:
    return PayloadError(f"stage {stage!r}, request {', '.join(ids)}: field {name!r} {problem}")


def _expected(field: Field, batch_size: int, rows: Sequence[int] | None) -> str:
    if field.owner == "token":
        return f"{sum(rows or ())} rows, one per token"
    if field.owner == "request":
        return f"a list of {batch_size}, one per request"
    return "a shared value"


def _describe(value: object) -> str:
    if is_tensor(value):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return f"a {type(value).__name__}"
