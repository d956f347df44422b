"""How a matrix is brought to 8 bits and laid out for the kernels."""

import numpy as np

from omni_serve.kernels.code import LANES
from omni_serve.kernels.quantize import rotate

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
_ROWS = 1024
"""So many are converted at a time."""


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def panels(outputs: int, inputs: int) -> tuple[np.dtype, int]:
    """A matrix, in the order in which it is read: four inputs at a time for 16 outputs."""
    codes = "codes", np.uint8, (padded(inputs) // 4, LANES, 4)
    floats = [(name, np.float32, LANES) for name in ("scales", "biases")]
    return np.dtype([codes, *floats]), padded(outputs) // LANES


def fill(
    panels: np.ndarray, matrix: np.ndarray, bias: np.ndarray, zero: int, rotated: bool = False
) -> None:
    """`zero` is added to each weight's code."""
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
    """Signed codes, and for each row the finest scale that keeps the bounds above."""
    groups = np.tile(np.repeat(np.eye(2, dtype=np.float32), 2, axis=0), (4, 1))
    squares = (np.square(matrix).reshape(-1, LANES) @ groups).reshape(len(matrix), -1)
    scales = np.maximum(
        np.abs(matrix).max(axis=1, initial=1e-30) / LARGEST_WEIGHT,
        np.sqrt(squares.max(axis=1)) / (WEIGHTS_NORM - NORM_ROUNDING),
    )
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales
