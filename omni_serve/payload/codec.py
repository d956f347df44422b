"""Serialises payloads as MessagePack. Arrays travel as raw bytes, and nothing is pickled."""

import struct

import ml_dtypes
import msgspec
import numpy as np

from omni_serve.errors import PayloadError
from omni_serve.payload.chunk import Payload
from omni_serve.payload.tensors import is_tensor, to_numpy

_ARRAY_EXTENSION = 1
"""An array is stored as the size of its header, the header (dtype and shape), and its bytes."""
_HEADER_SIZE = struct.Struct("<I")


def _encode_array(value: object) -> object:
    """Converts what MessagePack has no type for. Only tensors and NumPy scalars are accepted."""
    if isinstance(value, np.generic):
        return value.item()
    if not is_tensor(value):
        raise TypeError(f"a {type(value).__name__} is not a tensor or plain data")
    array = to_numpy(value)
    if array.dtype == ml_dtypes.bfloat16:
        dtype = "bfloat16"
    elif array.dtype.kind in "biufc":
        dtype = array.dtype.str
    else:
        raise TypeError(f"an array of {array.dtype} is not numeric")
    header = msgspec.msgpack.encode((dtype, array.shape))
    data = _HEADER_SIZE.pack(len(header)) + header + array.tobytes()
    return msgspec.msgpack.Ext(_ARRAY_EXTENSION, data)


def _decode_array(code: int, data: memoryview) -> np.ndarray:
    (header_size,) = _HEADER_SIZE.unpack_from(data)
    start = _HEADER_SIZE.size + header_size
    dtype, shape = msgspec.msgpack.decode(data[_HEADER_SIZE.size : start])
    # bytes() makes an aligned copy that does not keep the whole message alive.
    return np.frombuffer(bytes(data[start:]), np.dtype(dtype)).reshape(shape)


_encoder = msgspec.msgpack.Encoder(enc_hook=_encode_array)
_decoder = msgspec.msgpack.Decoder(ext_hook=_decode_array)


def encode(payload: Payload) -> dict[str, bytes]:
    """Encodes each field on its own, so that a router can pick fields without decoding any."""
    encoded = {}
    for name, value in payload.items():
        try:
            encoded[name] = _encoder.encode(value)
        except (TypeError, OverflowError, UnicodeEncodeError) as error:
            raise PayloadError(f"field {name!r} cannot be sent: {error}") from error
    return encoded


def decode(encoded: dict[str, bytes]) -> Payload:
    return {name: _decoder.decode(data) for name, data in encoded.items()}
