import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.loading.onnx.builder import float_value_info
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.piper.convolution import Conv1dBuilder


def layer(outputs, inputs, width, rows):
    random = np.random.default_rng([width, rows])
    kernel = random.standard_normal((outputs, inputs, width), np.float32) / (inputs * width) ** 0.5
    bias = random.standard_normal(outputs, np.float32)
    return random.standard_normal((rows, inputs), np.float32), kernel, bias


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(1, 15), st.integers(1, 90))
def test_a_convolution_gives_the_plain_sum_at_any_width_and_length(width, length):
    x, kernel, bias = layer(3, 5, width, length + width - 1)
    builder = Conv1dBuilder()
    output = builder.convolve("x", kernel, bias)
    model = builder.assemble([float_value_info("x", ["time", 5])], [float_value_info(output)])
    plain = bias + sum(x[n:][:length] @ tap for n, tap in enumerate(kernel.T.astype(np.float64)))
    np.testing.assert_allclose(open_session(model).run(None, {"x": x})[0], plain, atol=1e-4)
