import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from omni_serve.errors import PayloadError
from omni_serve.payload import codec
from omni_serve.payload.tensors import to_torch
from omni_serve.runtime.messages import InputChunk, MessageReader, ToStage, encode_frame

shapes = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
tensors = arrays.arrays(st.sampled_from(["f4", "f2", ">f8", "i8", "u1", "?", "c8"]), shapes)
bfloats = arrays.arrays("u2", shapes).map(lambda bits: bits.view(ml_dtypes.bfloat16))
plain = st.none() | st.text() | st.binary() | st.integers(-(2**63), 2**63) | st.floats(-9, 9)
nested = st.recursive(
    tensors | tensors.map(np.transpose) | bfloats | plain,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def exactly(value):
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return {key: exactly(item) for key, item in value.items()}
    return [exactly(item) for item in value] if isinstance(value, list) else value


@given(st.lists(nested, max_size=3), st.integers(1, 50))
def test_ragged_nested_tensors_cross_intact_however_the_bytes_are_cut(values, size):
    data = b"".join(
        encode_frame([InputChunk(1, 0, codec.encode({"x": value}), None)]) for value in values
    )
    decoder = MessageReader(ToStage)
    feeds = [f for at in range(0, len(data), size) for f in decoder.feed(data[at : at + size])]
    assert [exactly(codec.decode(feed.payload)["x"]) for feed in feeds] == exactly(values)


def test_a_bfloat16_torch_tensor_comes_back_equal():
    tensor = torch.randn(3, 5, dtype=torch.bfloat16).T
    assert torch.equal(to_torch(codec.decode(codec.encode({"x": [tensor]}))["x"][0]), tensor)


@pytest.mark.parametrize("value", [object(), np.array([object()]), 2**70, "\ud800"])
def test_what_is_not_plain_data_is_refused_by_name(value):
    with pytest.raises(PayloadError, match="field 'x' cannot be sent"):
        codec.encode({"x": [value]})
