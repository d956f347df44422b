"""Quantises a checkpoint into the kernels' layout."""

import numpy as np

from omni_serve.kernels.int8.layout import fill
from omni_serve.kernels.llama import layout
from omni_serve.kernels.llama.checkpoint import Architecture
from omni_serve.kernels.smooth_quant import Balanced
from omni_serve.loading.weights import Weights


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
        fill(own["qkv"], *balanced.qkv(index), zero)
        fill(own["o"], *balanced.o(index), zero, rotated=True)
        gate, up, down = balanced.mlp(index)
        for panels, part in zip(np.split(own["gate_up"], 2), (gate, up), strict=True):
            fill(panels, *part, zero)
        fill(own["down"], *down, zero)
    (own,) = memory[end:].view(layout.ending(model))
    own["norm"][: model.width] = weights.floats("model.norm.weight")
    head = weights.stored(f"{'model.embed_tokens' if model.tied else 'lm_head'}.weight")
    fill(own["head"], head, np.zeros(len(head)), zero)
