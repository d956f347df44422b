"""Quantises a weight matrix to 8 bits, and lays it out in panels for the matmul kernel.

Outlier channels would waste the 8 bits. So both the weights and the activations are rotated by a
Hadamard matrix, which spreads the outliers and leaves their product as it is.
"""

import functools
import math

import numpy as np

from omni_serve.kernels.code import LANES

HADAMARD_SIZE = 64
"""This many inputs are rotated together. Rows are padded with zeros to a multiple of it."""

# AVX2 multiplies unsigned weights by signed activations into 16 bits, and widening the results
# costs as much again. The same holds for ARM without dot products. The bounds below let both
# first add up a group of eight products, exactly.
# Of each 16 inputs, those at 0, 1, 4, 5, 8, 9, 12 and 13 are one group, and the rest another.
MAX_WEIGHT = 100
MAX_ACTIVATION_PAIR = (2**15 - 1) // (2 * MAX_WEIGHT)
"""Bounds the sum of two adjacent activations, whose products are added with saturation."""
MAX_WEIGHT_NORM = 160
MAX_ACTIVATION_NORM = (2**15 - 1) // MAX_WEIGHT_NORM
"""A group's sum is at most the product of its weights' norm and its activations' norm."""
NORM_ROUNDING = 1.5
"""Rounding adds less than this to a group's norm."""

_ROWS_AT_A_TIME = 1024


def padded(size: int) -> int:
    return math.ceil(size / HADAMARD_SIZE) * HADAMARD_SIZE


def packed_matrix(out_features: int, in_features: int) -> np.dtype:
    """Returns the type of a quantised matrix: panels of 16 outputs, with four inputs at a time."""
    panel = np.dtype(
        [
            ("weights", np.uint8, (padded(in_features) // 4, LANES, 4)),
            ("scales", np.float32, LANES),
            ("biases", np.float32, LANES),
        ]
    )
    return np.dtype((panel, padded(out_features) // LANES))


def pack_matrix(
    panels: np.ndarray, weight: np.ndarray, bias: np.ndarray, zero_point: int, rotated: bool = False
) -> None:
    """Quantises `weight`, [out_features, in_features], into zeroed `panels`.

    `zero_point` is added to each integer. `rotated` says that the caller has done the rotation.
    """
    for start in range(0, len(weight), _ROWS_AT_A_TIME):
        rows = weight[start : start + _ROWS_AT_A_TIME].astype(np.float32)
        rows = np.pad(rows, [(0, padded(size) - size) for size in rows.shape])
        if not rotated:
            rows = hadamard_rotate(rows, HADAMARD_SIZE)
        signed, scales = quantize_weights(rows)
        unsigned = signed.view(np.uint8) + np.uint8(zero_point)
        num_panels = len(rows) // LANES
        fours = unsigned.view(np.uint32).reshape(num_panels, LANES, -1)
        target = panels[start // LANES :][:num_panels]
        target["weights"].view(np.uint32)[..., 0] = fours.mT
        target["scales"] = scales.reshape(-1, LANES)
    panels["biases"].flat[: len(bias)] = bias


def quantize_weights(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns signed integers, and for each row the finest scale that keeps the bounds above."""
    group_of_input = np.tile(np.repeat(np.eye(2, dtype=np.float32), 2, axis=0), (4, 1))
    group_squares = np.square(matrix).reshape(-1, LANES) @ group_of_input
    largest_norms = np.sqrt(group_squares.reshape(len(matrix), -1).max(axis=1))
    peaks = np.abs(matrix).max(axis=1, initial=1e-30)
    scales = np.maximum(peaks / MAX_WEIGHT, largest_norms / (MAX_WEIGHT_NORM - NORM_ROUNDING))
    return np.rint(matrix / scales[:, None]).astype(np.int8), scales


def hadamard_rotate(matrix: np.ndarray, size: int) -> np.ndarray:
    """Multiplies each run of `size` columns by the orthonormal Hadamard matrix."""
    return (matrix.reshape(-1, size) @ _hadamard(size)).reshape(matrix.shape)


@functools.cache
def _hadamard(size: int) -> np.ndarray:
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = _hadamard(size // 2)
    return np.block([[half, half], [half, -half]]) / np.float32(math.sqrt(2))
