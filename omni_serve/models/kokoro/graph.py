"""The two halves of Kokoro's ONNX graph, as `onnx-community` exports it."""

from pathlib import Path

import onnx
from onnx import TensorProto, helper
from onnx.utils import Extractor

from omni_serve.models.kokoro.convolution import speed_up_convolutions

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
    speed_up_convolutions(graph)
    graph.input.append(helper.make_tensor_value_info("fixed", TensorProto.BOOL, [1]))
    nodes = []
    for node in graph.node:
        nodes.append(node)
        if node.op_type == "ReduceMean" and "/adain" in node.name:
            used = node.output[0]
            node.output[0], given = f"{used}/measured", f"{used}/given"
            nodes.append(helper.make_node("Where", ["fixed", given, node.output[0]], [used]))
            graph.input.append(helper.make_tensor_value_info(given, TensorProto.FLOAT, None))
            graph.output.append(helper.make_tensor_value_info(used, TensorProto.FLOAT, None))
    graph.ClearField("node")
    graph.node.extend(nodes)
    return model.SerializeToString()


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
