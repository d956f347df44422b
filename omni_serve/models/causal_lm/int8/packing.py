"""Quantises a checkpoint into the kernels' layout, a few thousand rows at a time."""

import numpy as np

from omni_serve.backends.jit.code import LANES
from omni_serve.backends.onnx.balanced import Balanced
from omni_serve.backends.onnx.int8 import rotate
from omni_serve.backends.onnx.weights import Weights
from omni_serve.models.causal_lm.int8 import layout
from omni_serve.models.causal_lm.int8.checkpoint import Architecture
from omni_serve.models.causal_lm.int8.layout import BLOCK, padded

_ROWS = 1024


def pack(model: Architecture, weights: Weights, zero: int, memory: np.ndarray) -> None:
    """Fill the bytes of `memory`. `zero` is added to each weight's code."""
    memory[:] = 0
    end = model.layers * layout.layer(model).itemsize
    balanced = Balanced(model, weights)
    for index, own in enumerate(memory[:end].view(layout.layer(model))):
        layer = f"model.layers.{index}"
        for name in ("input_layernorm", "post_attention_layernorm"):
            own[name][: model.width] = weights.floats(f"{layer}.{name}.weight")
        for name in ("q_norm", "k_norm") if model.kind == "qwen3" else ():
            own[name] = weights.floats(f"{layer}.self_attn.{name}.weight")
        _fill(own["qkv"], *balanced.qkv(index), zero)
        _fill(own["o"], *balanced.o(index), zero, rotated=True)
        gate, up, down = balanced.mlp(index)
        for panels, part in zip(np.split(own["gate_up"], 2), (gate, up), strict=True):
            _fill(panels, *part, zero)
        _fill(own["down"], *down, zero)
    (own,) = memory[end:].view(layout.ending(model))
    own["norm"][: model.width] = weights.floats("model.norm.weight")
    head = weights.stored(f"{'model.embed_tokens' if model.tied else 'lm_head'}.weight")
    _fill(own["head"], head, np.zeros(len(head)), zero)


def _fill(
    panels: np.ndarray, matrix: np.ndarray, bias: np.ndarray, zero: int, rotated: bool = False
) -> None:
    for start in range(0, len(matrix), _ROWS):
        rows = matrix[start : start + _ROWS].astype(np.float32)
        rows = np.pad(rows, [(0, padded(size) - size) for size in rows.shape])
        signed, scales = codes(rows if rotated else rotate(rows, BLOCK))
        own = panels[start // LANES :][: len(rows) // LANES]
        stored = signed.view(np.uint8) + np.uint8(zero)
        own["codes"].view(np.uint32)[..., 0] = (
            stored.view(np.uint32).reshape(len(own), LANES, -1).mT
        )
        own["scales"] = scales.reshape(-1, LANES)
    panels["biases"].flat[: len(bias)] = bias


def codes(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Signed codes, and for each row the finest scale that keeps the bounds in `layout`."""
    groups = np.tile(np.repeat(np.eye(2, dtype=np.float32), 2, axis=0), (4, 1))
    squares = (np.square(matrix).reshape(-1, LANES) @ groups).reshape(len(matrix), -1)
    scales = np.maximum(
        np.abs(matrix).max(axis=1, initial=1e-30) / layout.LARGEST_WEIGHT,
        np.sqrt(squares.max(axis=1)) / (layout.WEIGHTS_NORM - layout.NORM_ROUNDING),
    )
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales
