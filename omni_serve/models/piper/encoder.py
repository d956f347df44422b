"""Builds a voice's text encoder anew from its weights, for one sentence without padding.

The exported one spends half its time on masks, shapes, and relative positions spread over matrices
twice the sentence's length. Here tensors are [phonemes, channels] and every layer is a MatMul.
"""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, numpy_helper

from omni_serve.loading.onnx.convolution import Convolutions

_LAYERS = "enc_p.encoder"


class Encoder(Convolutions):
    """Raises KeyError for an export that has renamed or merged the weights."""

    def __init__(self, weights: Mapping[str, TensorProto], table: str) -> None:
        super().__init__()
        self._named = weights
        self._channels = weights[table].dims[1]
        _, self._band, self._head = self._array("attn_layers.0.emb_rel_k").shape
        ids = self.op("Reshape", "input", self.ints(-1))
        self._positions(ids)
        scaled = numpy_helper.to_array(weights[table]) * np.float32(math.sqrt(self._channels))
        x = self.op("Gather", self.weight(scaled), ids)
        for n in range(sum(name.endswith(".emb_rel_k") for name in weights)):
            x = self._norm(x, self._attention(x, f"attn_layers.{n}"), f"norm_layers_1.{n}")
            hidden = self.op("Relu", self._convolution(x, f"ffn_layers.{n}.conv_1"))
            fed = self._convolution(hidden, f"ffn_layers.{n}.conv_2")
            x = self._norm(x, fed, f"norm_layers_2.{n}")
        self.output = self.op("Unsqueeze", self.op("Transpose", x), self.ints(0))
        """[1, channels, phonemes], as the exported encoder gives it."""

    def _positions(self, ids: str) -> None:
        """Indices between a phoneme's band of neighbours and its row of the whole sentence."""
        count = self.op("Size", ids)
        columns = self.op("Range", self.scalar(np.int64(0)), count, self.scalar(np.int64(1)))
        rows, heads = self.op("Unsqueeze", columns, self.ints(1)), self._channels // self._head
        # A band has a zero at each end, which stands for everything farther away.
        offsets = self.op("Add", self.op("Sub", columns, rows), self.ints(self._band // 2 + 1))
        limits = self.scalar(np.int64(0)), self.scalar(np.int64(self._band + 1))
        self._in_band, self._in_row = (
            self.op("Expand", indices, self.ints(heads, 1, 1))
            for indices in (
                self.op("Clip", offsets, *limits),
                self.op("Add", rows, self.ints(*range(self._band))),
            )
        )

    def _attention(self, x: str, layer: str) -> str:
        def heads(part: str, order: list[int]) -> str:
            projected = self._convolution(x, f"{layer}.conv_{part}")
            split = self.op("Reshape", projected, self.ints(0, -1, self._head))
            return self.op("Transpose", split, perm=order)

        query = self.op("Mul", heads("q", [1, 0, 2]), self.scalar(np.float32(self._head**-0.5)))
        near_keys = np.pad(self._array(f"{layer}.emb_rel_k")[0], [(1, 1), (0, 0)]).T
        near = self.op("MatMul", query, self.weight(near_keys))
        near = self.op("GatherElements", near, self._in_band, axis=2)
        scores = self.op("Add", self.op("MatMul", query, heads("k", [1, 2, 0])), near)
        shares = self.op("Softmax", scores, axis=-1)
        padded = self.op("Pad", shares, self.ints(*[0, 0, self._band // 2] * 2))
        near = self.op("GatherElements", padded, self._in_row, axis=2)
        near = self.op("MatMul", near, self.weight(self._array(f"{layer}.emb_rel_v")[0]))
        mixed = self.op("Add", self.op("MatMul", shares, heads("v", [1, 0, 2])), near)
        mixed = self.op("Reshape", self.op("Transpose", mixed, perm=[1, 0, 2]), self.ints(0, -1))
        return self._convolution(mixed, f"{layer}.conv_o")

    def _convolution(self, x: str, layer: str) -> str:
        kernel = self._array(f"{layer}.weight")
        if (width := kernel.shape[2]) > 1:
            x = self.op("Pad", x, self.ints((width - 1) // 2, 0, width // 2, 0))
        return self.convolve(x, kernel, self._array(f"{layer}.bias"))

    def _norm(self, x: str, added: str, layer: str) -> str:
        scale, shift = (self.weight(self._array(f"{layer}.{name}")) for name in ("gamma", "beta"))
        return self.op("LayerNormalization", self.op("Add", x, added), scale, shift, epsilon=1e-5)

    def _array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._named[f"{_LAYERS}.{name}"])
