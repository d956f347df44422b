"""Lays out a decoder's weights for the kernel, and quantises a checkpoint into that layout.

Outlier channels would waste the 8 bits. So, as in SmoothQuant but with no calibration text, the
channels between two matrices are rescaled to even them out. The layer's result stays the same.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from omni_serve.kernels.int8.quantize import (
    HADAMARD_SIZE,
    hadamard_rotate,
    pack_matrix,
    packed_matrix,
    padded,
)
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.loading.weights import Weights


class LinearWeights(NamedTuple):
    weight: np.ndarray
    """[out_features, in_features]"""
    bias: np.ndarray


@dataclass(frozen=True)
class DecoderLayout:
    """All the sizes that the kernel is compiled for."""

    config: DecoderConfig
    num_output_heads: int
    vocab_size: int
    """The outputs of each head."""
    projected_size: int
    """The width of the inputs if a linear layer takes them to the hidden size, and else 0."""

    def dtype(self) -> np.dtype:
        """Returns the structure of the packed weights."""
        config = self.config
        hidden = config.hidden_size
        qkv_size = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
        norm_shape = (2, padded(hidden))  # The gains, and a LayerNorm's biases.
        up_size = padded(config.intermediate_size)
        if not config.gelu_mlp:
            up_size *= 2  # The gate's outputs come first.
        layer = [
            ("input_layernorm", np.float32, norm_shape),
            ("qkv_proj", packed_matrix(qkv_size, hidden)),
            ("qk_norm", np.float32, (2, config.head_dim)),
            ("value_factors", np.float32, config.num_kv_heads * config.head_dim),
            ("o_proj", packed_matrix(hidden, config.num_heads * config.head_dim)),
            ("post_attention_layernorm", np.float32, norm_shape),
            ("up_proj", packed_matrix(up_size, hidden)),
            ("down_proj", packed_matrix(hidden, config.intermediate_size)),
        ]
        fields: list[tuple] = [("layers", layer, (config.num_layers,))]
        fields.append(("norm", np.float32, norm_shape))
        if self.num_output_heads:
            head = [("proj", packed_matrix(self.vocab_size, hidden))]
            fields.append(("heads", head, (self.num_output_heads,)))
        if self.projected_size:
            fields.append(("input_proj", packed_matrix(hidden, self.projected_size)))
        return np.dtype(fields)


@dataclass(frozen=True)
class TensorNames:
    """Where a decoder's parts are in a checkpoint."""

    prefix: str
    heads: tuple[str, ...]
    input_projection: str | None
    head_rows: tuple[tuple[int, ...], ...] = ()
    """If there are any, each makes an output head from those rows of the only one in `heads`."""

    @property
    def num_heads(self) -> int:
        return len(self.head_rows or self.heads)


def pack_weights(
    layout: DecoderLayout, weights: Weights, names: TensorNames, zero_point: int, memory: np.ndarray
) -> None:
    """Quantises the weights into the bytes of `memory`."""
    config = layout.config
    memory[:] = 0
    (packed,) = memory.view(layout.dtype())
    for index, layer in enumerate(packed["layers"]):
        name = f"{names.prefix}layers.{index}"
        _pack_attention(config, weights, name, zero_point, layer)
        if config.gelu_mlp:
            _pack_gelu_mlp(weights, name, zero_point, layer)
        else:
            _pack_gated_mlp(weights, name, zero_point, layer)
    _pack_norm(weights, f"{names.prefix}norm", packed["norm"])
    for index in range(names.num_heads):
        pack_matrix(packed["heads"][index]["proj"], *_read_head(weights, names, index), zero_point)
    if names.input_projection:
        pack_matrix(
            packed["input_proj"], *_read_linear(weights, names.input_projection), zero_point
        )


def as_cached_values(values: np.ndarray, factors: np.ndarray, head_dim: int) -> np.ndarray:
    """Scales and rotates `[..., KV heads * head_dim]` values as a layer's KV cache holds them."""
    return hadamard_rotate(values / factors, math.gcd(head_dim, HADAMARD_SIZE))


def _pack_norm(weights: Weights, name: str, norm: np.ndarray) -> np.ndarray:
    """Returns the norm's gains."""
    gains = weights.floats(f"{name}.weight")
    norm[:, : len(gains)] = [gains, _read_bias(weights, name)]
    return gains


def _pack_attention(
    config: DecoderConfig, weights: Weights, name: str, zero_point: int, layer: np.void
) -> None:
    gains = _pack_norm(weights, f"{name}.input_layernorm", layer["input_layernorm"])
    if config.qk_norm:
        layer["qk_norm"][0] = weights.floats(f"{name}.self_attn.q_norm.weight")
        layer["qk_norm"][1] = weights.floats(f"{name}.self_attn.k_norm.weight")

    q = _read_linear(weights, f"{name}.self_attn.q_proj")
    k = _read_linear(weights, f"{name}.self_attn.k_proj")
    v = _read_linear(weights, f"{name}.self_attn.v_proj")
    o = _read_linear(weights, f"{name}.self_attn.o_proj")

    # Attention only averages values. So the scaling and the rotation that `o` needs of its input
    # can be part of `v`, where they cost nothing in a step.
    o_by_head = o.weight.reshape(config.hidden_size, config.num_kv_heads, -1, config.head_dim)
    o_column_norms = np.sqrt(np.square(o_by_head).sum(axis=(0, 2))).ravel()
    factors = _smoothing_factors(_row_norms(v.weight * gains), o_column_norms)
    o_by_head *= factors.reshape(config.num_kv_heads, 1, -1)
    block = math.gcd(config.head_dim, HADAMARD_SIZE)
    v_weight = as_cached_values(v.weight.T, factors, config.head_dim).T
    v_bias = as_cached_values(v.bias, factors, config.head_dim)
    layer["value_factors"] = factors

    qkv_weight = np.concatenate([q.weight, k.weight, v_weight])
    qkv_bias = np.concatenate([q.bias, k.bias, v_bias])
    pack_matrix(layer["qkv_proj"], qkv_weight, qkv_bias, zero_point)
    pack_matrix(layer["o_proj"], hadamard_rotate(o.weight, block), o.bias, zero_point, rotated=True)


def _pack_gelu_mlp(weights: Weights, name: str, zero_point: int, layer: np.void) -> None:
    """No factor passes through a GELU unchanged, so these channels are not rescaled."""
    _pack_norm(weights, f"{name}.post_attention_layernorm", layer["post_attention_layernorm"])
    pack_matrix(layer["up_proj"], *_read_linear(weights, f"{name}.mlp.c_fc"), zero_point)
    pack_matrix(layer["down_proj"], *_read_linear(weights, f"{name}.mlp.c_proj"), zero_point)


def _pack_gated_mlp(weights: Weights, name: str, zero_point: int, layer: np.void) -> None:
    norm = layer["post_attention_layernorm"]
    gains = _pack_norm(weights, f"{name}.post_attention_layernorm", norm)
    gate = _read_linear(weights, f"{name}.mlp.gate_proj")
    up = _read_linear(weights, f"{name}.mlp.up_proj")
    down = _read_linear(weights, f"{name}.mlp.down_proj")

    activation_sizes = _row_norms(gate.weight * gains) * _row_norms(up.weight * gains)
    factors = _smoothing_factors(activation_sizes, _row_norms(down.weight.T))
    gate_panels, up_panels = np.split(layer["up_proj"], 2)
    pack_matrix(gate_panels, gate.weight, gate.bias, zero_point)
    pack_matrix(up_panels, up.weight / factors[:, None], up.bias / factors, zero_point)
    pack_matrix(layer["down_proj"], down.weight * factors, down.bias, zero_point)


def _smoothing_factors(input_sizes: np.ndarray, column_sizes: np.ndarray) -> np.ndarray:
    """Returns what to divide a matrix's inputs and multiply its columns by to equal their sizes."""

    def relative(sizes: np.ndarray) -> np.ndarray:
        # The constant keeps a dead channel from getting an infinite factor.
        return sizes / max(sizes.mean(), 1e-30) + np.float32(1e-4)

    return np.sqrt(relative(input_sizes) / relative(column_sizes))


def _row_norms(matrix: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))


def _read_linear(weights: Weights, name: str) -> LinearWeights:
    return LinearWeights(weights.floats(f"{name}.weight"), _read_bias(weights, name))


def _read_head(weights: Weights, names: TensorNames, index: int) -> LinearWeights:
    """A head is large, so it is left in its stored type, to be converted piece by piece."""
    rows: list[int] | slice = slice(None)
    if names.head_rows:
        (name,) = names.heads
        rows = list(names.head_rows[index])
    else:
        name = names.heads[index]
    return LinearWeights(weights.stored(f"{name}.weight")[rows], _read_bias(weights, name)[rows])


def _read_bias(weights: Weights, name: str) -> np.ndarray:
    if f"{name}.bias" in weights:
        return weights.floats(f"{name}.bias")
    return np.zeros(weights.shapes[f"{name}.weight"][0], np.float32)
