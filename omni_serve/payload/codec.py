"""Payloads as MessagePack. Arrays travel as raw bytes; nothing is pickled."""

import struct
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from omni_serve.errors import PayloadError
from omni_serve.payload.chunk import Payload
from omni_serve.payload.tensors import is_tensor, to_numpy

_ARRAY = 1
_HEADER_SIZE = struct.Struct("<I")


def _pack(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not is_tensor(value):
        raise TypeError(f"a {type(value).__name__} is not a tensor or plain data")
    array = to_numpy(value)
    bfloat16 = array.dtype == ml_dtypes.bfloat16
    if not bfloat16 and array.dtype.kind not in "biufc":
        raise TypeError(f"an array of {array.dtype} is not numeric")
    header = msgspec.msgpack.encode(("bfloat16" if bfloat16 else array.dtype.str, array.shape))
    return msgspec.msgpack.Ext(_ARRAY, _HEADER_SIZE.pack(len(header)) + header + array.tobytes())


def _unpack(code: int, data: memoryview) -> np.ndarray:
    start = _HEADER_SIZE.size + _HEADER_SIZE.unpack_from(data)[0]
    dtype, shape = msgspec.msgpack.decode(data[_HEADER_SIZE.size : start])
    # bytes() makes an aligned copy that does not keep the whole message alive.
    return np.frombuffer(bytes(data[start:]), np.dtype(dtype)).reshape(shape)


_encoder = msgspec.msgpack.Encoder(enc_hook=_pack)
_decoder = msgspec.msgpack.Decoder(ext_hook=_unpack)


def encode(payload: Payload) -> dict[str, bytes]:
    """Each field on its own, so that a router can pick fields without decoding any."""
    encoded = {}
    for name, value in payload.items():
        try:
            encoded[name] = _encoder.encode(value)
        except (TypeError, OverflowError, UnicodeEncodeError) as error:
            raise PayloadError(f"field {name!r} cannot be sent: {error}") from error
    return encoded


def decode(encoded: dict[str, bytes]) -> Payload:
    return {name: _decoder.decode(data) for name, data in encoded.items()}
