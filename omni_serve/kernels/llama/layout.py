"""Where the kernels find the weights, and the arrays of a pass."""

import numpy as np

from omni_serve.kernels.int8 import thread_pool
from omni_serve.kernels.int8.layout import padded, panels
from omni_serve.kernels.llama.checkpoint import Architecture

ARGUMENTS = (*thread_pool.ARGUMENTS, "sampled", "angles", "last", "logits")
"""The numbers and addresses in the table that a pass is given."""


def layer(model: Architecture) -> np.dtype:
    width, size = padded(model.width), model.head_size
    return np.dtype(
        [
            ("input_layernorm", np.float32, width),
            ("qkv", *panels((model.heads + 2 * model.kv_heads) * size, width)),
            ("q_norm", np.float32, size),
            ("k_norm", np.float32, size),
            ("o", *panels(width, model.heads * size)),
            ("post_attention_layernorm", np.float32, width),
            ("gate_up", *panels(2 * padded(model.inner), width)),
            ("down", *panels(width, model.inner)),
        ]
    )


def ending(model: Architecture) -> np.dtype:
    """What follows the layers."""
    norm = "norm", np.float32, padded(model.width)
    return np.dtype([norm, ("head", *panels(model.vocab_size, model.width))])
