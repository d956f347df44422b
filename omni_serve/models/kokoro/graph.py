"""The two halves of Kokoro's ONNX graph, as `onnx-community` exports it."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.utils import Extractor

from omni_serve.backends.onnx.builder import attributes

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


class Weights:
    """The generator's weights, by the names of its nodes."""

    def __init__(self, path: Path) -> None:
        graph = _load(path).graph
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes = {n.name.removeprefix("/decoder/decoder/generator/"): n for n in graph.node}

    def input(self, node: str, n: int) -> np.ndarray:
        return numpy_helper.to_array(self._tensors[self._nodes[node].input[n]])

    def of(self, node: str) -> tuple[np.ndarray, np.ndarray]:
        """A kernel or matrix, and its bias."""
        return self.input(node, 1), self.input(node, 2)

    def named(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._tensors[f"decoder.decoder.generator.{name}"])

    def dilation(self, node: str) -> int:
        return attributes(self._nodes[node])["dilations"][0]
