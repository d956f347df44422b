"""Where the kernels find the weights, and the arrays of a pass."""

import numpy as np

from omni_serve.backends.jit.code import LANES
from omni_serve.models.causal_lm.int8.checkpoint import Architecture

BLOCK = 64
"""So many inputs of a product are rotated together. Rows are padded with zeros to whole blocks."""

# AVX2 multiplies unsigned weights by signed activations into 16 bits, and widening the results
# costs as much again. These bounds let it first add up a group of eight products, exactly.
LARGEST_WEIGHT = 100
LARGEST_PAIR = (2**15 - 1) // (2 * LARGEST_WEIGHT)
"""Of the sum of two adjacent activations, whose products are added with saturation."""
WEIGHTS_NORM = 160
ACTIVATIONS_NORM = (2**15 - 1) // WEIGHTS_NORM
"""A group's sum is at most the product of the two lengths. Of each 16 inputs, those at 0, 1, 4, 5,
8, 9, 12 and 13 are one group, and the rest another."""
NORM_ROUNDING = 1.5
"""Rounding lengthens a group by less than this."""

ARGUMENTS = (
    *("tokens", "sampled", "tiles", "threads"),
    *("weights", "states", "angles", "places", "last", "tile_rows", "logits"),
    *("change", "wide", "queries", "attended", "codes", "excess", "scales"),
)
"""The numbers and addresses in the table that a pass is given."""


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def panels(outputs: int, inputs: int) -> tuple[np.dtype, int]:
    """A matrix, in the order in which it is read: four inputs at a time for 16 outputs."""
    codes = "codes", np.uint8, (padded(inputs) // 4, LANES, 4)
    floats = [(name, np.float32, LANES) for name in ("scales", "biases")]
    return np.dtype([codes, *floats]), padded(outputs) // LANES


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
