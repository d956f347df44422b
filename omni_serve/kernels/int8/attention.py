"""Emits grouped-query attention over the caches that `kv_cache` describes.

Each query's sums run in one order, so its result does not depend on the queries beside it.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from omni_serve.kernels.code import F16, F32, I32, LANES, Array, Value, Variable, exp2
from omni_serve.kernels.int8.quantize import padded
from omni_serve.kernels.int8.target import Int8Target

LOG2_E = math.log2(math.e)
"""Scores are multiplied by this, so that the softmax can use powers of 2."""
STEP_VECTORS = 8
"""`AttentionKernel._accumulate` reads this many vectors from each place in the cache."""
_MAX_FLOAT16 = 65504
_MAX_TILE_BLOCKS = 4
"""A tile reads at most this many blocks of keys side by side. More would waste a short context."""
_PREFETCH_BLOCKS = 8
"""Keys and values are prefetched this many blocks before they are needed."""

# The columns of `SlotMapping.table`.
POSITION = 0
CACHE_ADDRESS = 1
NUM_BLOCKS = 2
BIAS_ADDRESS = 3


@dataclass(frozen=True)
class HeadSizes:
    num_heads: int
    num_kv_heads: int
    head_dim: int


class CacheCursor(NamedTuple):
    """A place in the cache, with the place to prefetch while it is read."""

    current: Array
    upcoming: Array

    def moved(self, offset: Value | int) -> "CacheCursor":
        return CacheCursor(self.current + offset, self.upcoming + offset)


@dataclass(frozen=True)
class HeadBlocks:
    """One head's keys, or its values, in one sequence's cache."""

    start: Array
    block_length: int
    capacity: Value
    """The blocks that there is room for. The values follow the keys, and the next head follows."""
    num_used: Value

    def block(self, index: Value) -> Array:
        return self.start + index * self.block_length

    def cursor(self, index: Value) -> CacheCursor:
        """Returns a block, or the last one if `index` is beyond it. Prefetching skips the spare."""
        index = index.min(self.num_used - 1)
        ahead = index + self.num_used.min(_PREFETCH_BLOCKS)
        ahead = ahead.where(ahead < self.num_used, ahead + self.capacity - self.num_used)
        return CacheCursor(self.block(index), self.block(ahead))


class TileScratch(NamedTuple):
    """A thread's memory for the tile that it works on."""

    results: Array
    """[rows, head_dim]"""
    row_numbers: Array
    """[16, rows], of which the first are the softmax's denominators."""
    scores: Array
    """[blocks, rows, 16]"""


class AttentionKernel(ABC):
    """Emits one layer's attention. A subclass knows how the keys and values are stored.

    `slots` is a SlotMapping's table. A token's keys and values go to its position there.

    `queries` is [KV heads, query rows, head_dim]. A token has a query row for each of the heads
    that share a KV head.
    """

    def __init__(
        self,
        sizes: HeadSizes,
        cpu: Int8Target,
        layer: Value,
        num_tokens: Value,
        slots: Array,
        queries: Array,
    ) -> None:
        self.sizes = sizes
        self._cpu = cpu
        self._code = layer.code
        self._layer = layer
        self._num_tokens = num_tokens
        self._slots = slots
        self._queries = queries
        self._group_size = sizes.num_heads // sizes.num_kv_heads
        # There is code for a full tile, and for the rows that one token leaves over.
        full = cpu.attention_tile_rows
        self._tile_heights = sorted({self._group_size % full or full, full})

    def store_queries(self, token: Value, queries: Array) -> None:
        """Scales a token's queries, and puts them among the query rows."""
        head_dim = self.sizes.head_dim
        for head in self._code.range(0, self.sizes.num_heads):
            kv_head = head // self._group_size
            row = self._query_row(kv_head, token * self._group_size + head % self._group_size)
            for at in self._code.range(0, head_dim, LANES):
                row[at] = queries.vector(head * head_dim + at) * (LOG2_E / math.sqrt(head_dim))

    @abstractmethod
    def store_kv(self, token: Value, keys_and_values: Array) -> None:
        """Writes a token's keys, which its values follow, to its position in its cache."""

    def attend(
        self, kv_head: Value, first_row: Value, num_rows: Value, scratch: Array, out: Array
    ) -> None:
        """Attends for a tile of one sequence's query rows."""
        head_dim = self.sizes.head_dim
        last_row = first_row + num_rows - 1
        smaller = 0
        for height in self._tile_heights:
            row_numbers = scratch + height * head_dim
            tile = TileScratch(scratch, row_numbers, row_numbers + height * LANES)
            with self._code.when((num_rows > smaller) & (num_rows < height + 1)):
                self._attend_tile(kv_head, first_row, last_row, height, tile)
                for row in self._code.range(0, num_rows):
                    head_out = self._output_row(out, kv_head, first_row + row)
                    for at in self._code.range(0, head_dim, LANES):
                        result = tile.results.vector(row * head_dim + at)
                        head_out[at] = result / tile.row_numbers[row]
            smaller = height

    @abstractmethod
    def _attend_tile(
        self, kv_head: Value, first_row: Value, last_row: Value, height: int, tile: TileScratch
    ) -> None:
        """Writes each row's result and its denominator. Rows after `last_row` are spare."""

    @abstractmethod
    def _widen(self, cached: Value) -> Value:
        """Converts a vector of the cache to the type in which it is multiplied."""

    @abstractmethod
    def _multiply_add(self, vector: Value, factor: Value, total: Value) -> Value: ...

    def _accumulate(
        self,
        sums: Sequence[Sequence[Variable]],
        factors: Array,
        row_stride: int,
        cursors: Sequence[CacheCursor],
    ) -> None:
        """Adds to `sums[row][n]` the eight vectors at cursor n, times that row's eight factors."""
        for at in range(STEP_VECTORS):
            vectors = []
            for cursor in cursors:
                if at % 2 == 0:
                    (cursor.upcoming + at * LANES).prefetch()
                vectors.append(self._widen(cursor.current.vector(at * LANES)))
            for row, totals in enumerate(sums):
                factor = factors[row * row_stride + at]
                for vector, total in zip(vectors, totals, strict=True):
                    total.value = self._multiply_add(vector, factor, total.value)

    def _new_sums(self, dtype: ir.Type, height: int, width: int) -> list[list[Variable]]:
        zeros = self._code.zeros(dtype)
        return [[Variable(zeros) for _ in range(width)] for _ in range(height)]

    def _key_tile_width(self, height: int) -> int:
        """Returns how many blocks of keys a tile reads side by side."""
        return min(_MAX_TILE_BLOCKS, self._cpu.max_sums // height)

    def _value_tile_width(self, height: int) -> int:
        """Returns how many vectors of each row's result a tile adds up side by side."""
        num_vectors = self.sizes.head_dim // LANES
        widths = range(1, self._cpu.max_sums // height + 1)
        return max(width for width in widths if num_vectors % width == 0)

    def _query_row(self, kv_head: Value, row: Value) -> Array:
        first_row = kv_head * self._num_tokens * self._group_size
        return self._queries + (first_row + row) * self.sizes.head_dim

    def _output_row(self, out: Array, kv_head: Value, row: Value) -> Array:
        head_dim = self.sizes.head_dim
        token_out = out + row // self._group_size * padded(self.sizes.num_heads * head_dim)
        return token_out + (kv_head * self._group_size + row % self._group_size) * head_dim

    def _slot(self, token: Value) -> Array:
        return self._slots + 4 * token

    def _head_blocks(
        self, token: Value, kv_head: Value, dtype: ir.Type, block_length: int, num_used: Value
    ) -> tuple[HeadBlocks, HeadBlocks]:
        """Returns a head's keys and its values, in the cache of a token's sequence."""
        capacity = self._slot(token)[NUM_BLOCKS]
        head_length = capacity * block_length
        cache = Array.from_address(self._slot(token)[CACHE_ADDRESS], dtype)
        start = cache + (self._layer * self.sizes.num_kv_heads + kv_head) * 2 * head_length
        keys = HeadBlocks(start, block_length, capacity, num_used)
        values = HeadBlocks(start + head_length, block_length, capacity, num_used)
        return keys, values


class CausalAttention(AttentionKernel):
    """A token sees as far as its own position. The keys and values are floats."""

    def store_kv(self, token: Value, keys_and_values: Array) -> None:
        head_dim = self.sizes.head_dim
        num_kv_heads = self.sizes.num_kv_heads
        position = self._slot(token)[POSITION]
        in_block = position % LANES
        for head in self._code.range(0, num_kv_heads):
            all_keys, all_values = self._visible_blocks(token, head)
            keys = all_keys.block(position // LANES)
            values = all_values.block(position // LANES)
            for at in self._code.range(0, head_dim, LANES):
                key = self._to_kv_dtype(keys_and_values.vector(head * head_dim + at))
                value = keys_and_values.vector((head + num_kv_heads) * head_dim + at)
                values[(at + in_block) * LANES] = self._to_kv_dtype(value)
                for lane in range(LANES):
                    keys[(at + lane) * LANES + in_block] = key.lane(lane)

    def _attend_tile(
        self, kv_head: Value, first_row: Value, last_row: Value, height: int, tile: TileScratch
    ) -> None:
        keys, values = self._visible_blocks(last_row // self._group_size, kv_head)
        self._score(self._query_row(kv_head, first_row), keys, height, tile)
        for row in self._code.range(0, height):
            token = (first_row + row).min(last_row) // self._group_size
            position = self._slot(token)[POSITION]
            scores = tile.scores + row * LANES
            tile.row_numbers[row] = self._softmax(scores, height * LANES, keys.num_used, position)
        self._weigh_values(values, height, tile)

    def _score(self, queries: Array, keys: HeadBlocks, height: int, tile: TileScratch) -> None:
        head_dim = self.sizes.head_dim
        width = self._key_tile_width(height)
        for block in self._code.range(0, keys.num_used, width):
            blocks = [keys.cursor(block + offset) for offset in range(width)]
            sums = self._new_sums(F32, height, width)
            for at in self._code.range(0, head_dim, STEP_VECTORS):
                cursors = [cursor.moved(at * LANES) for cursor in blocks]
                self._accumulate(sums, queries + at, head_dim, cursors)
            for offset in range(width):
                scores = tile.scores + (block + offset).min(keys.num_used - 1) * (height * LANES)
                for row, totals in enumerate(sums):
                    scores[row * LANES] = totals[offset].value

    def _softmax(self, scores: Array, stride: int, num_blocks: Value, position: Value) -> Value:
        """Turns a row's scores into weights, which are zero after `position`. Returns their sum."""
        code = self._code
        last_block = position // LANES
        lanes = code.constant(I32, list(range(LANES)))
        visible = lanes < (position % LANES + 1).convert(I32, "trunc")
        last_scores = scores.vector(last_block * stride).where(visible, -math.inf)

        peaks = Variable(last_scores)
        total = Variable(code.zeros())
        for block in code.range(0, last_block):
            peaks.value = peaks.value.max(scores.vector(block * stride))
        peak = peaks.value.reduce(Value.max)

        for block in code.range(0, last_block):
            weights = exp2(scores.vector(block * stride) - peak)
            scores[block * stride] = weights
            total.value += weights
        last_weights = exp2(last_scores - peak).where(visible, 0)
        scores[last_block * stride] = last_weights
        for block in code.range(last_block + 1, num_blocks):
            scores[block * stride] = code.zeros()
        return (total.value + last_weights).reduce(add)

    def _weigh_values(self, values: HeadBlocks, height: int, tile: TileScratch) -> None:
        head_dim = self.sizes.head_dim
        width = self._value_tile_width(height)
        columns = range(0, width * LANES, LANES)
        for at in self._code.range(0, head_dim, width * LANES):
            sums = self._new_sums(F32, height, width)
            for block in self._code.range(0, values.num_used):
                start = values.cursor(block)
                for half in self._code.range(0, LANES, STEP_VECTORS):
                    cursors = [start.moved((at + half + column) * LANES) for column in columns]
                    weights = tile.scores + block * (height * LANES) + half
                    self._accumulate(sums, weights, LANES, cursors)
            for row, totals in enumerate(sums):
                for column, total in zip(columns, totals, strict=True):
                    tile.results[at + row * head_dim + column] = total.value

    def _widen(self, cached: Value) -> Value:
        return cached.convert(F32, "fpext")

    def _multiply_add(self, vector: Value, factor: Value, total: Value) -> Value:
        return vector.fma(factor, total)

    @property
    def _kv_dtype(self) -> ir.Type:
        return F16 if self._cpu.kv_dtype is np.float16 else F32

    def _visible_blocks(self, token: Value, kv_head: Value) -> tuple[HeadBlocks, HeadBlocks]:
        num_used = self._slot(token)[POSITION] // LANES + 1
        block_length = LANES * self.sizes.head_dim
        return self._head_blocks(token, kv_head, self._kv_dtype, block_length, num_used)

    def _to_kv_dtype(self, x: Value) -> Value:
        # A masked position is still multiplied by its weight of zero, so it must stay finite.
        return x.max(-_MAX_FLOAT16).min(_MAX_FLOAT16).convert(self._kv_dtype, "fptrunc")
