"""The matrices of Winograd's fast convolution.

The method cuts time into tiles. A kernel of `k` taps then makes a tile of `m` rows with
`m + k - 1` products instead of `m * k`, between two cheap transforms. The result differs from the
plain sum only by rounding: a few millionths of the signal with the points below.
"""

from typing import NamedTuple

import numpy as np

POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -4 / 3, 3 / 4, -3 / 4)
"""Where the polynomials are evaluated, besides infinity. More points would round much worse."""


class WinogradTransforms(NamedTuple):
    """`output @ ((kernel @ g) * (input @ x))` is the filter `g` slid along the signal `x`."""

    input: np.ndarray
    kernel: np.ndarray
    output: np.ndarray


def winograd_transforms(tile: int, taps: int) -> WinogradTransforms:
    """Returns the transforms that make `tile` output rows with a kernel of `taps` taps.

    They are the transpose of multiplying two polynomials by evaluation and interpolation.
    """
    num_points = tile + taps - 1

    def evaluation_matrix(num_terms: int) -> np.ndarray:
        at_finite_points = np.vander(POINTS[: num_points - 1], num_terms, increasing=True)
        at_infinity = np.eye(num_terms)[-1]
        return np.vstack([at_finite_points, at_infinity])

    return WinogradTransforms(
        input=np.linalg.inv(evaluation_matrix(num_points)).T,
        kernel=evaluation_matrix(taps),
        output=evaluation_matrix(tile).T,
    )
