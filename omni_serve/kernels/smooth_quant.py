"""A Llama-like layer's matrices, with channels rescaled to suit 8 bits. Its result is the same."""

import numpy as np

from omni_serve.kernels.quantize import balance, block_for, norms, rotate
from omni_serve.loading.weights import Shape, Weights

Linear = tuple[np.ndarray, np.ndarray]
"""A matrix of [outputs, inputs], and a bias."""


class Balanced:
    def __init__(self, shape: Shape, weights: Weights) -> None:
        self._shape, self._stored = shape, weights

    def qkv(self, layer: int) -> Linear:
        """Queries, keys and values, one after the other."""
        name = f"model.layers.{layer}.self_attn"
        (q, q_bias), (k, k_bias), (v, v_bias) = (self._linear(f"{name}.{p}_proj") for p in "qkv")
        factors, block = self._value_factors(layer), block_for(self._shape.head_size)
        v, v_bias = rotate(v.T / factors, block).T, rotate(v_bias / factors, block)
        return np.concatenate([q, k, v]), np.concatenate([q_bias, k_bias, v_bias])

    def o(self, layer: int) -> Linear:
        """It is rotated already, and so is its input."""
        shape, (o, bias) = self._shape, self._linear(f"model.layers.{layer}.self_attn.o_proj")
        o_by_head = o.reshape(len(o), shape.kv_heads, -1, shape.head_size)
        o_by_head *= self._value_factors(layer).reshape(shape.kv_heads, 1, -1)
        return rotate(o, block_for(shape.head_size)), bias

    def mlp(self, layer: int) -> tuple[Linear, Linear, Linear]:
        """Gate, up and down."""
        name = f"model.layers.{layer}"
        gains = self._stored.floats(f"{name}.post_attention_layernorm.weight")
        (gate, gate_bias), (up, up_bias), (down, down_bias) = (
            self._linear(f"{name}.mlp.{part}_proj") for part in ("gate", "up", "down")
        )
        factors = balance(norms(gate, gains) * norms(up, gains), norms(down.T))
        up /= factors[:, None]
        down *= factors
        return (gate, gate_bias), (up, up_bias / factors), (down, down_bias)

    def _value_factors(self, layer: int) -> np.ndarray:
        """Attention only averages values, so the scaling and rotation that `o` wants of its input
        can be part of `v`, and cost nothing in a step.
        """
        gains, v, o = (
            self._stored.floats(f"model.layers.{layer}.{part}.weight")
            for part in ("input_layernorm", "self_attn.v_proj", "self_attn.o_proj")
        )
        o_by_head = o.reshape(len(o), self._shape.kv_heads, -1, self._shape.head_size)
        return balance(norms(v, gains), np.sqrt(np.square(o_by_head).sum(axis=(0, 2))).ravel())

    def _linear(self, name: str) -> Linear:
        matrix, bias = self._stored.floats(f"{name}.weight"), f"{name}.bias"
        zeros = np.zeros(len(matrix), np.float32)
        return matrix, self._stored.floats(bias) if bias in self._stored else zeros
