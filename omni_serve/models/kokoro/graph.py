"""Reads Kokoro's ONNX graph, as `onnx-community` exports it.

The graph's first part, the encoder, runs as exported. Of the decoder and the generator only the
weights are taken, and those networks are built anew on our kernels.
"""

import re
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.utils import Extractor

from omni_serve.errors import ConfigError
from omni_serve.loading.onnx.builder import attributes

_EXPECTED = "the float32 graph of onnx-community/Kokoro-82M-v1.0-ONNX"
_ENCODER_INPUTS = ["input_ids", "style", "speed"]
_ENCODER_OUTPUTS = [
    "/decoder/decoder/Concat_output_0",
    "/decoder/decoder/asr_res/asr_res.0/Conv_output_0",
    "/decoder/decoder/generator/Transpose_1_output_0",
    "/encoder/Gather_output_0",
    "/encoder/N_proj/Conv_output_0",
]
_LAYER_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_TIMBRE_SIZE = 128
"""A style vector's first half is the timbre, and its second half the prosody."""


class KokoroGraph:
    """Its methods take the names of nodes and weights from within the decoder module."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._model = onnx.load(path)
        graph = self._model.graph
        if not set(_ENCODER_OUTPUTS) <= {value.name for value in graph.value_info}:
            raise ValueError(f"it is not {_EXPECTED}")
        self._weights = {tensor.name: tensor for tensor in graph.initializer}
        self._nodes = {node.name.removeprefix("/decoder/decoder/"): node for node in graph.node}
        self._inputs_read: set[tuple[str, int]] = set()

    def encoder(self) -> bytes:
        """The serialized encoder. It takes `input_ids`, `style` and `speed`.

        Its outputs are the decoder's input, the phoneme features that the decoder's blocks read
        again, the source signal, each phoneme's duration, and the energy.

        It is not rewritten, since the source's phase sums the pitch, and with it any change in how
        the pitch is rounded.
        """
        model = Extractor(self._model).extract_model(_ENCODER_INPUTS, _ENCODER_OUTPUTS)
        return model.SerializeToString()

    def node_input(self, node: str, index: int) -> np.ndarray:
        if node not in self._nodes or index >= len(self._nodes[node].input):
            raise ConfigError(f"{self._path} is not {_EXPECTED}: it lacks a weight of {node}")
        self._inputs_read.add((node, index))
        return numpy_helper.to_array(self._weights[self._nodes[node].input[index]])

    def weight_and_bias(self, node: str) -> tuple[np.ndarray, np.ndarray]:
        return self.node_input(node, 1), self.node_input(node, 2)

    def named_weight(self, name: str) -> np.ndarray:
        full_name = f"decoder.decoder.{name.replace('/', '.')}"
        return numpy_helper.to_array(self._weights[full_name])

    def dilation(self, node: str) -> int:
        return attributes(self._nodes[node])["dilations"][0]

    def check_all_read(self, pattern: str) -> None:
        """Refuse the graph if a layer whose name matches has a weight that has not been read.

        A variant with more layers or biases would otherwise load, and sound wrong.
        """
        for name, node in self._nodes.items():
            if node.op_type not in _LAYER_OPS or not re.match(pattern, name):
                continue
            for index in range(1, len(node.input)):
                if (name, index) not in self._inputs_read:
                    raise ConfigError(
                        f"{self._path} is not {_EXPECTED}: {name} has a weight, "
                        f"{node.input[index]}, that Kokoro has no place for"
                    )


class AdaIN:
    """Adaptive instance normalisation: over time, then to the size and level that a style sets."""

    def __init__(self, graph: KokoroGraph, name: str) -> None:
        self._weight, self._bias = graph.weight_and_bias(f"{name}/fc/Gemm")

    def __call__(
        self, mean: np.ndarray, variance: np.ndarray, style: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return it as a scale and a shift for each channel, which a convolution applies."""
        gamma, beta = (self._weight @ style[:_TIMBRE_SIZE] + self._bias).reshape(2, -1)
        scale = (1 + gamma) / np.sqrt(variance + 1e-5)
        return scale, beta - mean * scale
