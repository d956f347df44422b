import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper

from omni_serve.loading.onnx.builder import float_value_info
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.piper.convolution import Conv2dBuilder


def run(builder, output, x):
    ends = [float_value_info("x", ["time", x.shape[1]])], [float_value_info(output)]
    graph = helper.make_graph(
        builder.nodes, "test", *ends, builder.weights, value_info=builder.value_info
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 15)], ir_version=8)
    return open_session(model.SerializeToString()).run(None, {"x": x})[0]


def layer(outputs, inputs, width, rows):
    random = np.random.default_rng([width, rows])
    kernel = random.standard_normal((outputs, inputs, width), np.float32) / (inputs * width) ** 0.5
    bias = random.standard_normal(outputs, np.float32)
    return random.standard_normal((rows, inputs), np.float32), kernel, bias


def plain(x, kernel, bias, dilation=1):
    length = len(x) - dilation * (kernel.shape[2] - 1)
    taps = enumerate(kernel.T.astype(np.float64))
    return bias + sum(x[n * dilation :][:length] @ tap for n, tap in taps)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.integers(1, 15), st.integers(1, 12), st.integers(1, 90), st.booleans())
def test_tiles_give_the_plain_sum_at_any_width_dilation_and_length(width, dilation, length, long):
    x, kernel, bias = layer(3, 5, width, length + dilation * (width - 1))
    builder = Conv2dBuilder()
    made = run(builder, builder.convolve("x", kernel, bias, dilation, long), x)
    np.testing.assert_allclose(made, plain(x, kernel, bias, dilation), atol=1e-4)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.sampled_from([3, 7]), st.integers(1, 40), st.sampled_from([4, 32]))
def test_an_image_becomes_one_sample_a_row_whatever_its_length(width, length, channels):
    x, kernel, bias = layer(1, channels, width, length)
    builder = Conv2dBuilder()
    image = builder.leaky_relu(builder.scale_image(builder.to_image("x", channels), 0.5), 0.1)
    made = run(builder, builder.convolve_to_samples(image, kernel, bias), x)
    padded = np.pad(np.maximum(x / 2, x / 20), [(width // 2, width // 2), (0, 0)])
    np.testing.assert_allclose(made, plain(padded, kernel, bias), atol=1e-5)
