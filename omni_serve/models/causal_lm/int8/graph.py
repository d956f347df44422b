"""Builds the ONNX graph of a Llama-like decoder, quantised as it is read from the checkpoint."""

from typing import Any

import numpy as np
from onnx import TensorProto, helper

from omni_serve.backends.onnx.builder import CONTRIB, floats
from omni_serve.backends.onnx.int8 import Int8, balance, block_for, norms, rotate
from omni_serve.models.causal_lm.int8.checkpoint import Architecture, Weights


def build(architecture: Architecture, weights: Weights) -> bytes:
    """Inputs: `embeddings` [tokens, width]; `shape`, (requests, tokens each, -1); `last`, the rows
    that get logits; `lengths`, each request's last position; `longest`; and `past_0`, `past_1`,
    ...: keys and values by turns, which the outputs `present_N` overwrite in place.
    """
    return _Decoder(architecture, weights).model()


class _Decoder(Int8):
    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        super().__init__()
        self._model, self._stored = architecture, weights
        frequencies = architecture.rope_theta ** -np.arange(0, 1, 2 / architecture.head_size)
        angles = np.outer(np.arange(architecture.positions), frequencies)
        self._rotary = [self.weight(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]

    def model(self) -> bytes:
        model, x = self._model, "embeddings"
        for layer in range(model.layers):
            x = self.op("Add", x, self._attention(x, layer))
            if layer == model.layers - 1:
                x = self.op("Gather", x, "last")
            x = self.op("Add", x, self._mlp(x, f"model.layers.{layer}"))
        head = self._stored.floats(f"{'model.embed_tokens' if model.tied else 'lm_head'}.weight")
        self.linear(self._norm(x, self._stored.floats("model.norm.weight")), head)
        self.nodes[-1].output[0] = "logits"

        caches, value = range(2 * model.layers), helper.make_tensor_value_info
        cache_shape: list[str | int] = ["requests", model.kv_heads, "capacity", model.head_size]
        inputs = [
            value("embeddings", TensorProto.FLOAT, ["tokens", model.width]),
            value("shape", TensorProto.INT64, [3]),
            value("last", TensorProto.INT64, ["sampled"]),
            value("lengths", TensorProto.INT32, ["requests"]),
            value("longest", TensorProto.INT32, [1]),
            *(value(f"past_{n}", TensorProto.FLOAT, cache_shape) for n in caches),
        ]
        names = ["logits", *(f"present_{n}" for n in caches)]
        return self.assemble(inputs, [floats(name) for name in names])

    def _attention(self, x: str, layer: int) -> str:
        model, name = self._model, f"model.layers.{layer}.self_attn"
        gains = self._stored.floats(f"model.layers.{layer}.input_layernorm.weight")
        (q, q_bias), (k, k_bias), (v, v_bias), (o, o_bias) = (
            self._layer(f"{name}.{part}_proj") for part in "qkvo"
        )
        # Attention only averages values, so the scaling and rotation that `o` wants of its input
        # can be part of `v`, and cost nothing in a step.
        o_by_head = o.reshape(len(o), model.kv_heads, -1, model.head_size)
        columns = np.sqrt(np.square(o_by_head).sum(axis=(0, 2))).ravel()
        factors = balance(norms(v, gains), columns)
        o_by_head *= factors.reshape(model.kv_heads, 1, -1)
        block = block_for(model.head_size)
        v, v_bias = rotate(v.T / factors, block).T, rotate(v_bias / factors, block)

        qkv = self.linear(self._norm(x, gains), np.concatenate([q, k, v]))
        qkv = self.biased(qkv, np.concatenate([q_bias, k_bias, v_bias]))
        if model.kind == "qwen3":
            by_head = self.op("Reshape", qkv, self.ints(0, -1, model.head_size))
            sizes = self.ints(model.heads, model.kv_heads, model.kv_heads)
            parts = self.ops("Split", 3, by_head, sizes, axis=1)
            for n, norm in enumerate(("q_norm", "k_norm")):
                parts[n] = self._norm(parts[n], self._stored.floats(f"{name}.{norm}.weight"))
            qkv = self.op("Concat", *parts, axis=1)
        caches = (2 * layer, 2 * layer + 1)
        inputs = [self.op("Reshape", qkv, "shape"), "", "", *(f"past_{n}" for n in caches)]
        inputs += ["lengths", "longest", *self._rotary]
        outputs = [f"attended_{layer}", *(f"present_{n}" for n in caches)]
        options: dict[str, Any] = {
            "num_heads": model.heads,
            "kv_num_heads": model.kv_heads,
            "do_rotary": 1,
        }
        self.nodes.append(
            helper.make_node("GroupQueryAttention", inputs, outputs, domain=CONTRIB, **options)
        )
        attended = self.op("Reshape", outputs[0], self.ints(-1, o.shape[1]))
        return self.biased(self.rotated(attended, rotate(o, block)), o_bias)

    def _mlp(self, x: str, layer: str) -> str:
        gains = self._stored.floats(f"{layer}.post_attention_layernorm.weight")
        (gate, gate_bias), (up, up_bias), (down, down_bias) = (
            self._layer(f"{layer}.mlp.{part}_proj") for part in ("gate", "up", "down")
        )
        factors = balance(norms(gate, gains) * norms(up, gains), norms(down.T))
        both = self.linear(self._norm(x, gains), np.concatenate([gate, up / factors[:, None]]))
        both = self.biased(both, np.concatenate([gate_bias, up_bias / factors]))
        gated, linear = self.ops("Split", 2, both, axis=1)
        silu = self.op("QuickGelu", gated, alpha=1.0, domain=CONTRIB)
        return self.biased(self.linear(self.op("Mul", silu, linear), down * factors), down_bias)

    def _norm(self, x: str, gains: np.ndarray) -> str:
        options = {"axis": -1, "epsilon": self._model.epsilon}
        return self.op("SimplifiedLayerNormalization", x, self.weight(gains), **options)

    def _layer(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        matrix, bias = self._stored.floats(f"{name}.weight"), f"{name}.bias"
        zeros = np.zeros(len(matrix), np.float32)
        return matrix, self._stored.floats(bias) if bias in self._stored else zeros
