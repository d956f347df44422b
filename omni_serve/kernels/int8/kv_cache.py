"""Keys and values as the attention kernel reads them.

A sequence's cache is an array of [layers * KV heads * 2, blocks, 16 * head_dim], in which a head's
keys come before its values. A block holds 16 positions: keys as [head_dim, positions], and values
as [head_dim / 16, positions, 16].
"""

import math
from collections.abc import Sequence

import numpy as np

from omni_serve.kernels.code import LANES
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.processor import aligned_zeros

BLOCK_POSITIONS = LANES
_SPARE_POSITIONS = 96
"""A cache grows by a quarter and by this many positions, so that it is seldom copied."""


def count_blocks(positions: int) -> int:
    return math.ceil(positions / BLOCK_POSITIONS)


def empty_blocks(num_layers: int, num_kv_heads: int, head_dim: int, cpu: Int8Target) -> np.ndarray:
    """Returns the array of a cache that has no blocks yet."""
    return np.zeros((2 * num_layers * num_kv_heads, 0, BLOCK_POSITIONS * head_dim), cpu.kv_dtype)


def zeroed_blocks(like: np.ndarray, num_blocks: int) -> np.ndarray:
    """Returns an aligned array with the layout of `like` and another number of blocks."""
    shape = (like.shape[0], num_blocks, like.shape[2])
    return aligned_zeros(math.prod(shape) * like.itemsize).view(like.dtype).reshape(shape)


class BlockKVCache:
    """One sequence's keys and values."""

    def __init__(self, like: np.ndarray, expected_length: int = 0) -> None:
        """Starts empty, with the layout of `like`."""
        self.blocks = like[:, :0]
        self.length = 0
        self._expected_length = expected_length
        self._capacity = 0

    def reserve(self, positions: int) -> None:
        """Makes room in `blocks` for so many positions."""
        if positions <= self._capacity:
            return
        wanted = max(positions * 5 // 4, self._expected_length) + _SPARE_POSITIONS
        grown = zeroed_blocks(self.blocks, count_blocks(wanted))
        grown[:, : self.blocks.shape[1]] = self.blocks
        self.blocks = grown
        self._capacity = grown.shape[1] * BLOCK_POSITIONS

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` positions, and keeps the memory."""
        self._check_holds(length)
        self.length = length

    def copy_block(self, index: int) -> np.ndarray:
        """Returns a copy of one block, of which the cache holds at least one position."""
        self._check_holds(index * BLOCK_POSITIONS + 1)
        return self.blocks[:, index].copy()

    def append_blocks(self, blocks: Sequence[np.ndarray], count: int) -> None:
        """Adds the first `count` positions of blocks that were copied from a cache like this."""
        if self.length % BLOCK_POSITIONS or count_blocks(count) != len(blocks):
            raise ValueError(f"{len(blocks)} blocks cannot add {count} positions to {self.length}")
        self.reserve(self.length + count)
        for index, block in enumerate(blocks, self.length // BLOCK_POSITIONS):
            self.blocks[:, index] = block
        self.length += count

    def fill(self, keys: np.ndarray, values: np.ndarray) -> None:
        """Makes the cache hold just these: [layers, positions, KV heads, head_dim] of each."""
        num_layers, positions, num_heads, head_dim = keys.shape
        num_blocks = count_blocks(positions)
        largest = np.finfo(self.blocks.dtype).max
        padding = [(0, 0), (0, 0), (0, num_blocks * BLOCK_POSITIONS - positions), (0, 0), (0, 0)]
        states = np.pad(np.stack([keys, values]).clip(-largest, largest), padding)
        states = states.reshape(2, num_layers, num_blocks, BLOCK_POSITIONS, num_heads, -1, LANES)
        by_head = (num_layers * num_heads, num_blocks, BLOCK_POSITIONS * head_dim)
        self.reserve(positions)
        self.blocks[0::2, :num_blocks] = states[0].transpose(0, 3, 1, 4, 5, 2).reshape(by_head)
        self.blocks[1::2, :num_blocks] = states[1].transpose(0, 3, 1, 4, 2, 5).reshape(by_head)
        self.length = positions

    def has_layout_of(self, blocks: np.ndarray) -> bool:
        """Whether the cache is for the same layers, heads and number type as `blocks`."""
        return self.blocks.dtype == blocks.dtype and self.blocks.shape[::2] == blocks.shape[::2]

    def _check_holds(self, length: int) -> None:
        if not 0 <= length <= self.length:
            raise ValueError(f"the cache holds {self.length} positions, not {length}")


class SlotMapping:
    """Tells the attention kernel, for each token of a pass, its position and its cache.

    The kernel gets raw addresses. This object keeps the arrays at those addresses alive.
    """

    def __init__(self) -> None:
        self.positions: list[int] = []
        self._caches: list[tuple[int, int, int]] = []
        self._token_counts: list[int] = []
        self._arrays: list[np.ndarray] = []

    def __len__(self) -> int:
        return len(self.positions)

    def add(
        self, blocks: np.ndarray, positions: Sequence[int], bias: np.ndarray | None = None
    ) -> None:
        """Adds a token for each position. `bias` has a number to add to the score of each key."""
        num_blocks = blocks.shape[1]
        capacity = num_blocks * BLOCK_POSITIONS
        if not blocks.flags.c_contiguous or max(positions) >= capacity:
            raise ValueError("the KV cache has no room for these positions")
        self._arrays.append(blocks)
        bias_address = 0
        if bias is not None:
            if bias.size != capacity or bias.dtype != np.float32 or not bias.flags.c_contiguous:
                raise ValueError(f"the attention bias must be {capacity} contiguous float32s")
            self._arrays.append(bias)
            bias_address = bias.ctypes.data
        self.positions += positions
        self._caches.append((blocks.ctypes.data, num_blocks, bias_address))
        self._token_counts.append(len(positions))

    def table(self) -> np.ndarray:
        """Returns [tokens, 4]: the position, the cache's address and blocks, the bias's address."""
        table = np.empty((len(self), 4), np.int64)
        table[:, 0] = self.positions
        table[:, 1:] = np.array(self._caches, np.int64).repeat(self._token_counts, axis=0)
        return table
