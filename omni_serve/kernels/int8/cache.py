"""Keys and values, in blocks of positions as `attention` describes them."""

from collections.abc import Sequence

import numpy as np

from omni_serve.kernels.code import LANES
from omni_serve.kernels.processor import aligned

_SPARE = 96
"""A cache grows by these positions and a quarter, so it is seldom copied."""


def blocks(positions: int) -> int:
    return -(-positions // LANES)


class Cache:
    """One request's. It takes no memory before its first pass, and never writes to `known`."""

    def __init__(self, known: np.ndarray, prompt: Sequence[int]) -> None:
        self.array, self.prompt = known, list(prompt)
        self.address = self.blocks = 0

    def reserve(self, positions: int) -> None:
        if blocks(positions) <= self.blocks:
            return
        old, self.blocks = self.array, blocks(max(positions * 5 // 4, len(self.prompt)) + _SPARE)
        slabs, kept, size = old.shape
        grown = aligned(slabs * self.blocks * size * old.itemsize).view(old.dtype)
        self.array, self.address = grown.reshape(slabs, -1, size), grown.ctypes.data
        self.array[:, :kept] = old
