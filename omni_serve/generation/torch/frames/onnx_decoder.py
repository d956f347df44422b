"""A Llama-like decoder's layers as ONNX nodes, quantised as they are read from a checkpoint."""

from functools import cached_property
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from omni_serve.kernels.quantize import Int8
from omni_serve.kernels.smooth_quant import Balanced
from omni_serve.loading.onnx.builder import CONTRIB, floats
from omni_serve.loading.weights import Shape, Weights


class Decoder(Int8):
    """A layer adds to its input the `merged` attention of `projected`, and then `mlp`."""

    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__()
        self._shape, self._stored = shape, weights
        self._balanced = Balanced(shape, weights)

    def states(self) -> str:
        """All layers over `embeddings`, [tokens, width]: the final states of the rows `last`."""
        x = "embeddings"
        for layer in range(self._shape.layers):
            attended = self._attended(self.projected(x, layer), layer)
            x = self.op("Add", x, self.merged(attended, layer))
            if layer == self._shape.layers - 1:
                x = self.op("Gather", x, "last")
            x = self.op("Add", x, self.mlp(x, layer))
        return self.norm(x, self._stored.floats("model.norm.weight"))

    def whole(self, output: str) -> bytes:
        """The graph of `states`. It also takes `shape`, (requests, tokens each, -1); `lengths`,
        each request's last position; `longest`; and keys and values by turns as `past_N`, which
        follow `output` as `present_N`.
        """
        shape, value = self._shape, helper.make_tensor_value_info
        cache: list[str | int] = ["requests", shape.kv_heads, "capacity", shape.head_size]
        caches = range(2 * shape.layers)
        inputs = [
            floats("embeddings", ["tokens", shape.width]),
            value("shape", TensorProto.INT64, [3]),
            value("last", TensorProto.INT64, ["sampled"]),
            value("lengths", TensorProto.INT32, ["requests"]),
            value("longest", TensorProto.INT32, [1]),
            *(floats(f"past_{n}", cache) for n in caches),
        ]
        return self.assemble(inputs, [floats(output), *(floats(f"present_{n}") for n in caches)])

    def projected(self, x: str, layer: int) -> str:
        """Each token's queries, keys and values, one after the other."""
        shape, name = self._shape, f"model.layers.{layer}.self_attn"
        gains = self._stored.floats(f"model.layers.{layer}.input_layernorm.weight")
        matrix, bias = self._balanced.qkv(layer)
        qkv = self.biased(self.linear(self.norm(x, gains), matrix), bias)
        if f"{name}.q_norm.weight" not in self._stored:
            return qkv
        by_head = self.op("Reshape", qkv, self.ints(0, -1, shape.head_size))
        sizes = self.ints(shape.heads, shape.kv_heads, shape.kv_heads)
        parts = self.ops("Split", 3, by_head, sizes, axis=1)
        for n, norm in enumerate(("q_norm", "k_norm")):
            parts[n] = self.norm(parts[n], self._stored.floats(f"{name}.{norm}.weight"))
        return self.op("Concat", *parts, axis=1)

    def _attended(self, qkv: str, layer: int) -> str:
        caches = (2 * layer, 2 * layer + 1)
        inputs = [self.op("Reshape", qkv, "shape"), "", "", *(f"past_{n}" for n in caches)]
        inputs += ["lengths", "longest", *self._rotary]
        outputs = [f"attended_{layer}", *(f"present_{n}" for n in caches)]
        options: dict[str, Any] = {
            "num_heads": self._shape.heads,
            "kv_num_heads": self._shape.kv_heads,
            "do_rotary": 1,
        }
        self.nodes.append(
            helper.make_node("GroupQueryAttention", inputs, outputs, domain=CONTRIB, **options)
        )
        return outputs[0]

    def merged(self, attended: str, layer: int) -> str:
        o, bias = self._balanced.o(layer)
        attended = self.op("Reshape", attended, self.ints(-1, o.shape[1]))
        return self.biased(self.rotated(attended, o), bias)

    @cached_property
    def _rotary(self) -> list[str]:
        frequencies = self._shape.rope_theta ** -np.arange(0, 1, 2 / self._shape.head_size)
        angles = np.outer(np.arange(self._shape.positions), frequencies)
        return [self.weight(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]

    def mlp(self, x: str, layer: int) -> str:
        gains = self._stored.floats(f"model.layers.{layer}.post_attention_layernorm.weight")
        (gate, gate_bias), (up, up_bias), (down, down_bias) = self._balanced.mlp(layer)
        both = self.linear(self.norm(x, gains), np.concatenate([gate, up]))
        both = self.biased(both, np.concatenate([gate_bias, up_bias]))
        gated, linear = self.ops("Split", 2, both, axis=1)
        silu = self.op("QuickGelu", gated, alpha=1.0, domain=CONTRIB)
        return self.biased(self.linear(self.op("Mul", silu, linear), down), down_bias)

    def norm(self, x: str, gains: np.ndarray) -> str:
        options = {"axis": -1, "epsilon": self._shape.epsilon}
        return self.op("SimplifiedLayerNormalization", x, self.weight(gains), **options)
