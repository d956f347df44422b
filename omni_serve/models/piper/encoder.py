"""Builds a voice's text encoder anew from its weights, for one sentence without padding.

The exported encoder spends half its time on masks, on shapes, and on relative positions that are
spread over matrices twice the sentence's length. Here tensors are [phonemes, channels], and every
layer is a matrix product.
"""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, numpy_helper

from omni_serve.models.piper.convolution import Conv1dBuilder

_PREFIX = "enc_p.encoder."
_LAYER_WEIGHTS = (
    *(f"attn_layers.{{}}.conv_{part}.{kind}" for part in "qkvo" for kind in ("weight", "bias")),
    *(f"attn_layers.{{}}.emb_rel_{part}" for part in "kv"),
    *(f"ffn_layers.{{}}.conv_{part}.{kind}" for part in "12" for kind in ("weight", "bias")),
    *(f"norm_layers_{part}.{{}}.{kind}" for part in "12" for kind in ("gamma", "beta")),
)
"""The names of one layer's weights, with a place for the layer's number."""


def has_standard_weights(weights: Mapping[str, TensorProto]) -> bool:
    """Whether `weights` are exactly those that `TextEncoderBuilder` reads.

    They are not if an export has renamed or merged some, or if the model is a variant of VITS.
    """
    layers = range(_count_layers(weights))
    expected = {_PREFIX + name.format(layer) for layer in layers for name in _LAYER_WEIGHTS}
    return bool(expected) and weights.keys() == expected


def _count_layers(weights: Mapping[str, TensorProto]) -> int:
    return sum(name.endswith(".emb_rel_k") for name in weights)


class TextEncoderBuilder(Conv1dBuilder):
    """VITS's transformer, whose attention has relative positions within a band of neighbours."""

    def __init__(self, embedding: TensorProto, layer_weights: Mapping[str, TensorProto]) -> None:
        super().__init__()
        self._layer_weights = layer_weights
        channels = embedding.dims[1]
        _, self._band_width, self._head_dim = self._array("attn_layers.0.emb_rel_k").shape

        ids = self.op("Reshape", "input", self.ints(-1))
        self._band_indices, self._row_indices = self._relative_indices(ids, channels)
        table = numpy_helper.to_array(embedding) * np.float32(math.sqrt(channels))
        x = self.op("Gather", self.weight(table), ids)
        for layer in range(_count_layers(layer_weights)):
            attended = self._attention(x, f"attn_layers.{layer}")
            x = self._add_and_norm(x, attended, f"norm_layers_1.{layer}")
            hidden = self.op("Relu", self._convolution(x, f"ffn_layers.{layer}.conv_1"))
            hidden = self._convolution(hidden, f"ffn_layers.{layer}.conv_2")
            x = self._add_and_norm(x, hidden, f"norm_layers_2.{layer}")
        self.output = self.op("Unsqueeze", self.op("Transpose", x), self.ints(0))
        """The name of the result: [1, channels, phonemes], as the exported encoder gives it."""

    def _relative_indices(self, ids: str, channels: int) -> tuple[str, str]:
        """Indices that spread a phoneme's band over its row of the attention matrix, and indices
        that pick the band out of that row."""
        zero = self.scalar(np.int64(0))
        columns = self.op("Range", zero, self.op("Size", ids), self.scalar(np.int64(1)))
        rows = self.op("Unsqueeze", columns, self.ints(1))
        # The band is padded with a zero at each end, which stands for everything farther away.
        distances = self.op("Sub", columns, rows)
        in_band = self.op("Add", distances, self.ints(self._band_width // 2 + 1))
        in_band = self.op("Clip", in_band, zero, self.scalar(np.int64(self._band_width + 1)))
        in_row = self.op("Add", rows, self.ints(*range(self._band_width)))
        each_head = self.ints(channels // self._head_dim, 1, 1)
        return self.op("Expand", in_band, each_head), self.op("Expand", in_row, each_head)

    def _attention(self, x: str, layer: str) -> str:
        def heads(part: str, order: list[int]) -> str:
            projected = self._convolution(x, f"{layer}.conv_{part}")
            split = self.op("Reshape", projected, self.ints(0, -1, self._head_dim))
            return self.op("Transpose", split, perm=order)

        scale = self.scalar(np.float32(self._head_dim**-0.5))
        query = self.op("Mul", heads("q", [1, 0, 2]), scale)
        relative_keys = np.pad(self._array(f"{layer}.emb_rel_k")[0], [(1, 1), (0, 0)]).T
        band_scores = self.op("MatMul", query, self.weight(relative_keys))
        relative_scores = self.op("GatherElements", band_scores, self._band_indices, axis=2)
        scores = self.op("MatMul", query, heads("k", [1, 2, 0]))
        probabilities = self.op("Softmax", self.op("Add", scores, relative_scores), axis=-1)

        half_band = self._band_width // 2
        padded = self.op("Pad", probabilities, self.ints(0, 0, half_band, 0, 0, half_band))
        band_probabilities = self.op("GatherElements", padded, self._row_indices, axis=2)
        relative_values = self.weight(self._array(f"{layer}.emb_rel_v")[0])
        relative_output = self.op("MatMul", band_probabilities, relative_values)
        output = self.op("MatMul", probabilities, heads("v", [1, 0, 2]))
        output = self.op("Add", output, relative_output)
        output = self.op("Transpose", output, perm=[1, 0, 2])
        output = self.op("Reshape", output, self.ints(0, -1))
        return self._convolution(output, f"{layer}.conv_o")

    def _convolution(self, x: str, layer: str) -> str:
        kernel = self._array(f"{layer}.weight")
        width = kernel.shape[2]
        if width > 1:
            x = self.op("Pad", x, self.ints((width - 1) // 2, 0, width // 2, 0))
        return self.convolve(x, kernel, self._array(f"{layer}.bias"))

    def _add_and_norm(self, x: str, residual: str, layer: str) -> str:
        scale = self.weight(self._array(f"{layer}.gamma"))
        shift = self.weight(self._array(f"{layer}.beta"))
        total = self.op("Add", x, residual)
        return self.op("LayerNormalization", total, scale, shift, epsilon=1e-5)

    def _array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._layer_weights[_PREFIX + name])
