"""Builds the ONNX graph of a Llama-like decoder, quantised as it is read from the checkpoint.

Weights have a scale per output channel and activations a scale per token, so no request's numbers
touch another's. Outlier channels would waste those 8 bits; so both sides of each product are first
rotated by a Hadamard matrix, which spreads the outliers and leaves the product unchanged. That
needs no calibration text.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from omni_serve.engines.onnx_builder import Builder
from omni_serve.engines.onnx_session import open_session

MAX_WEIGHTS = 1_800_000_000
"""An ONNX graph holds 2 GB."""
CONTRIB = "com.microsoft"


def unsupported(config: Any) -> str | None:
    """Why this model cannot run here, or None."""
    if config.model_type not in ("llama", "qwen2", "qwen3") or config.hidden_act != "silu":
        return f"it is a {config.model_type} model, not llama, qwen2 or qwen3"
    if config.rope_parameters["rope_type"] != "default" or getattr(config, "sliding_window", None):
        return "it scales its positions or has a sliding window"
    if getattr(config, "quantization_config", None):
        return "it is quantised already"
    if head_size(config) % 16:
        return "the size of its heads is not a multiple of 16"
    heads = config.num_attention_heads + config.num_key_value_heads
    layer = 3 * config.intermediate_size + 2 * heads * head_size(config)
    if config.hidden_size * (config.num_hidden_layers * layer + config.vocab_size) > MAX_WEIGHTS:
        return f"it has more than {MAX_WEIGHTS:,} weights"
    return None


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def build(config: Any, weight: Callable[[str], np.ndarray | None]) -> onnx.ModelProto:
    """Inputs: `embeddings` [tokens, width]; `shape`, (requests, tokens each, -1); `last`, the rows
    that get logits; `lengths`, each request's last position; `longest`; and `past_0`, `past_1`,
    ...: keys and values by turns, which the outputs `present_N` overwrite in place.
    """
    return _Decoder(config, weight).model()


class _Decoder(Builder):
    def __init__(self, config: Any, weight: Callable[[str], np.ndarray | None]) -> None:
        super().__init__()
        self._config, self._read, self._head = config, weight, head_size(config)
        frequencies = config.rope_parameters["rope_theta"] ** -np.arange(0, 1, 2 / self._head)
        angles = np.outer(np.arange(config.max_position_embeddings), frequencies)
        self._rotary = [self.weight(f(angles).astype(np.float32)) for f in (np.cos, np.sin)]
        self._hadamards: dict[int, str] = {}

    def model(self) -> onnx.ModelProto:
        config, x = self._config, "embeddings"
        for layer in range(config.num_hidden_layers):
            name = f"model.layers.{layer}"
            attended = self._attention(self._norm(x, f"{name}.input_layernorm"), layer)
            x = self.op("Add", x, attended)
            if layer == config.num_hidden_layers - 1:
                x = self.op("Gather", x, "last")
            x = self.op(
                "Add", x, self._mlp(self._norm(x, f"{name}.post_attention_layernorm"), name)
            )
        head = "model.embed_tokens" if config.tie_word_embeddings else "lm_head"
        logits = self._linear(self._norm(x, "model.norm"), head)
        self.nodes.append(helper.make_node("Identity", [logits], ["logits"]))

        caches, value = range(2 * config.num_hidden_layers), helper.make_tensor_value_info
        cache_shape = ["requests", config.num_key_value_heads, "capacity", self._head]
        inputs = [
            value("embeddings", TensorProto.FLOAT, ["tokens", config.hidden_size]),
            value("shape", TensorProto.INT64, [3]),
            value("last", TensorProto.INT64, ["sampled"]),
            value("lengths", TensorProto.INT32, ["requests"]),
            value("longest", TensorProto.INT32, [1]),
            *(value(f"past_{n}", TensorProto.FLOAT, cache_shape) for n in caches),
        ]
        names = ["logits", *(f"present_{n}" for n in caches)]
        return _model(self, inputs, [value(name, TensorProto.FLOAT, None) for name in names])

    def _attention(self, x: str, layer: int) -> str:
        name = f"model.layers.{layer}.self_attn"
        heads, kv_heads = self._config.num_attention_heads, self._config.num_key_value_heads
        qkv = self._linear(x, *(f"{name}.{part}_proj" for part in "qkv"))
        if self._config.model_type == "qwen3":
            by_head = self.op("Reshape", qkv, self.ints(0, -1, self._head))
            q, k, v = self.ops("Split", 3, by_head, self.ints(heads, kv_heads, kv_heads), axis=1)
            normed = self._norm(q, f"{name}.q_norm"), self._norm(k, f"{name}.k_norm")
            qkv = self.op("Concat", *normed, v, axis=1)
        caches = (2 * layer, 2 * layer + 1)
        inputs = [self.op("Reshape", qkv, "shape"), "", "", *(f"past_{n}" for n in caches)]
        inputs += ["lengths", "longest", *self._rotary]
        outputs = [f"attended_{layer}", *(f"present_{n}" for n in caches)]
        options = {"num_heads": heads, "kv_num_heads": kv_heads, "do_rotary": 1, "domain": CONTRIB}
        self.nodes.append(helper.make_node("GroupQueryAttention", inputs, outputs, **options))
        return self._linear(outputs[0], f"{name}.o_proj")

    def _mlp(self, x: str, layer: str) -> str:
        both = self._linear(x, f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj")
        gate, up = self.ops("Split", 2, both, axis=1)
        silu = self.op("QuickGelu", gate, alpha=1.0, domain=CONTRIB)
        return self._linear(self.op("Mul", silu, up), f"{layer}.mlp.down_proj")

    def _norm(self, x: str, name: str) -> str:
        scale, epsilon = self.weight(self._floats(f"{name}.weight")), self._config.rms_norm_eps
        return self.op("SimplifiedLayerNormalization", x, scale, axis=-1, epsilon=epsilon)

    def _linear(self, x: str, *names: str) -> str:
        """One product for all the named layers, which read the same input."""
        matrix = np.concatenate([self._floats(f"{name}.weight") for name in names])
        width = matrix.shape[1]
        block = math.gcd(width, 64)
        if block not in self._hadamards:
            self._hadamards[block] = self.weight(_hadamard(block))
        matrix = (matrix.reshape(-1, block) @ _hadamard(block)).reshape(-1, width)
        scales = np.maximum(np.maximum(matrix.max(axis=1), -matrix.min(axis=1)), 1e-30) / 127
        matrix /= scales[:, None]
        codes = np.rint(matrix, out=matrix).astype(np.int8).T
        one, middle = self.scalar(np.float32(1 / 127)), self.scalar(np.uint8(128))
        if _signed_weights_are_exact():
            stored = self.weight(codes), ""
        else:
            stored = self.weight(codes.view(np.uint8) ^ 128), middle

        x = self.op("MatMul", self.op("Reshape", x, self.ints(-1, block)), self._hadamards[block])
        x = self.op("Reshape", x, self.ints(-1, width))
        peak = self.op("ReduceMax", self.op("Abs", x), axes=[1])
        x = self.op("QuantizeLinear", self.op("Div", x, peak), one, middle)
        factors = one, self.weight(scales.astype(np.float32))
        y = self.op(
            "MatMulIntegerToFloat", x, stored[0], *factors, middle, stored[1], domain=CONTRIB
        )
        y = self.op("Mul", y, peak)
        if self._read(f"{names[0]}.bias") is None:
            return y
        biases = np.concatenate([self._floats(f"{name}.bias") for name in names])
        return self.op("Add", y, self.weight(biases))

    def _floats(self, name: str) -> np.ndarray:
        if (found := self._read(name)) is None:
            raise ValueError(f"the checkpoint lacks the weight {name}")
        return found.astype(np.float32)


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = _hadamard(size // 2)
    return np.block([[half, half], [half, -half]]) / np.float32(math.sqrt(2))


@functools.cache
def _signed_weights_are_exact() -> bool:
    """They are the faster kind, but on x86 without VNNI their sums saturate at 16 bits."""
    probe = Builder()
    total = probe.op("MatMulInteger", "x", probe.weight(np.full((64, 16), 127, np.int8)))
    inputs = [helper.make_tensor_value_info("x", TensorProto.UINT8, [4, 64])]
    model = _model(probe, inputs, [helper.make_tensor_value_info(total, TensorProto.INT32, None)])
    (sums,) = open_session(model.SerializeToString()).run(None, {"x": np.full((4, 64), 255, "u1")})
    return bool((sums == 64 * 255 * 127).all())


def _model(
    builder: Builder, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]
) -> onnx.ModelProto:
    graph = helper.make_graph(builder.nodes, "decoder", inputs, outputs, builder.weights)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)
