"""Kokoro's ONNX graph, as `onnx-community` exports it: its encoder, and the rest's weights."""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.utils import Extractor

from omni_serve.loading.onnx.builder import attributes

_CUT = {
    "encoded": "/decoder/decoder/Concat_output_0",
    "phonemes": "/decoder/decoder/asr_res/asr_res.0/Conv_output_0",
    "source": "/decoder/decoder/generator/Transpose_1_output_0",
    "durations": "/encoder/Gather_output_0",
    "energy": "/encoder/N_proj/Conv_output_0",
}


class Graph:
    """Nodes and weights are named as within the decoder, which holds the generator."""

    def __init__(self, path: Path) -> None:
        self._model = onnx.load(path)
        graph = self._model.graph
        if not set(_CUT.values()) <= {value.name for value in graph.value_info}:
            raise ValueError("it is not the float32 graph of onnx-community/Kokoro-82M-v1.0-ONNX")
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes = {node.name.removeprefix("/decoder/decoder/"): node for node in graph.node}

    def encoder(self) -> bytes:
        """`input_ids`, `style` and `speed` in; the values of `_CUT` out.

        It stays as exported: the source's phase sums the pitch, and so any change in its rounding.
        """
        inputs = ["input_ids", "style", "speed"]
        return Extractor(self._model).extract_model(inputs, [*_CUT.values()]).SerializeToString()

    def input(self, node: str, n: int) -> np.ndarray:
        return numpy_helper.to_array(self._weights[self._nodes[node].input[n]])

    def weights(self, node: str) -> tuple[np.ndarray, np.ndarray]:
        """A kernel or matrix, and its bias."""
        return self.input(node, 1), self.input(node, 2)

    def named(self, weight: str) -> np.ndarray:
        name = f"decoder.decoder.{weight.replace('/', '.')}"
        return numpy_helper.to_array(self._weights[name])

    def dilation(self, node: str) -> int:
        return attributes(self._nodes[node])["dilations"][0]


class Norm:
    """Adaptive instance normalisation: over time, then to the size and level that a style sets."""

    def __init__(self, graph: Graph, name: str) -> None:
        self._matrix, self._bias = graph.weights(f"{name}/fc/Gemm")

    def __call__(
        self, mean: np.ndarray, variance: np.ndarray, style: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As one scale and one shift for each channel. A style's first half is the timbre."""
        gain, level = (self._matrix @ style[:128] + self._bias).reshape(2, -1)
        scale = (1 + gain) / np.sqrt(variance + 1e-5)
        return scale, level - mean * scale
