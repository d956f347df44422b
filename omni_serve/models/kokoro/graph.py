"""The two halves of Kokoro's ONNX graph, as `onnx-community` exports it."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.utils import Extractor

from omni_serve.backends.onnx.builder import attributes, floats
from omni_serve.backends.onnx.convolution import Convolutions, fourier

_WIDE = 7
"""With fewer taps than this, moving a convolution's data costs more than is saved."""
_CUT = {
    "features": "/decoder/decoder/decode.3/Div_4_output_0",
    "source": "/decoder/decoder/generator/Transpose_1_output_0",
    "durations": "/encoder/Gather_output_0",
    "energy": "/encoder/N_proj/Conv_output_0",
}


def talker_graph(path: Path) -> bytes:
    """`input_ids`, `style` and `speed` in; `features`, `source`, `durations` and `energy` out."""
    model = _load(path).extract_model(["input_ids", "style", "speed"], list(_CUT))
    return model.SerializeToString()


def vocoder_graph(path: Path) -> bytes:
    """`features`, `source` and `style` in; `waveform`, then every mean and variance, out.

    The generator normalises each layer over time. If `fixed` is true it uses the means and
    variances among its inputs, not those of the frames at hand.
    """
    model = _load(path).extract_model(["features", "source", "style"], ["waveform"])
    graph = model.graph
    graph.input.append(helper.make_tensor_value_info("fixed", TensorProto.BOOL, [1]))
    weights, builder = {tensor.name: tensor for tensor in graph.initializer}, Convolutions()
    nodes = builder.nodes
    for node in graph.node:
        residual = "/resblocks." in node.name or "/noise_res." in node.name
        if residual and node.op_type == "Conv" and attributes(node)["kernel_shape"][0] >= _WIDE:
            _by_spectra(builder, node, *map(weights.pop, node.input[1:]))
            continue
        nodes.append(node)
        if node.op_type == "ReduceMean" and "/adain" in node.name:
            used = node.output[0]
            node.output[0], given = f"{used}/measured", f"{used}/given"
            nodes.append(helper.make_node("Where", ["fixed", given, node.output[0]], [used]))
            graph.input.append(floats(given))
            graph.output.append(floats(used))
    graph.ClearField("node")
    graph.node.extend(nodes)
    for at in reversed(range(len(graph.initializer))):
        if graph.initializer[at].name not in weights:
            del graph.initializer[at]
    graph.initializer.extend(builder.weights)
    return model.SerializeToString()


def _by_spectra(b: Convolutions, node: onnx.NodeProto, *weights: TensorProto) -> None:
    """For a convolution of [1, channels, time] that keeps its input's length."""
    kernel, bias = map(numpy_helper.to_array, weights)
    (dilation,), (pad, _) = attributes(node)["dilations"], attributes(node)["pads"]
    rows = b.op("Transpose", b.op("Squeeze", node.input[0], b.ints(0)))
    rows = b.op("Pad", rows, b.ints(pad, 0, pad, 0))
    rows = b.tiled(rows, kernel, bias, dilation, fourier(kernel.shape[2]), long=True)
    b.op("Unsqueeze", b.op("Transpose", rows), b.ints(0))
    b.nodes[-1].output[0] = node.output[0]


def _load(path: Path) -> Extractor:
    model = onnx.load(path)
    names = {theirs: ours for ours, theirs in _CUT.items()}
    if not names.keys() <= {value.name for value in model.graph.value_info}:
        raise ValueError("it is not the float32 graph of onnx-community/Kokoro-82M-v1.0-ONNX")
    for value in model.graph.value_info:
        value.name = names.get(value.name, value.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
    return Extractor(model)
