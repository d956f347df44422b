"""Emits grouped-query attention over the caches that `kv_cache` describes.

Each query's sums run in one order, so its result does not depend on the queries beside it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

import numpy as np

from omni_serve.kernels.code import F16, F32, I32, LANES, Array, Value, Variable, exp2
from omni_serve.kernels.int8.quantize import padded
from omni_serve.kernels.int8.target import Int8Target

LOG2_E = math.log2(math.e)
"""Scores are multiplied by this, so that the softmax can use powers of 2."""
_MAX_FLOAT16 = 65504
_PREFETCH_DISTANCE = 1024
"""Keys and values are prefetched this many numbers before they are needed."""

# The columns of `SlotMapping.table`.
_POSITION = 0
_CACHE_ADDRESS = 1
_NUM_BLOCKS = 2
_BIAS_ADDRESS = 3


@dataclass(frozen=True)
class HeadSizes:
    num_heads: int
    num_kv_heads: int
    head_dim: int


class AttentionKernel:
    """Emits one layer's attention.

    `slots` is a SlotMapping's table. A token's keys and values go to its position there, and its
    queries see as far as that position. The table's biases are read only if `biased` is set.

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
        biased: bool = False,
    ) -> None:
        self.sizes = sizes
        self._code = layer.code
        self._layer = layer
        self._num_tokens = num_tokens
        self._slots = slots
        self._queries = queries
        self._biased = biased
        self._kv_dtype = F16 if cpu.kv_dtype is np.float16 else F32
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

    def store_kv(self, token: Value, keys_and_values: Array) -> None:
        """Writes a token's keys, which its values follow, to its position in its cache."""
        head_dim = self.sizes.head_dim
        num_kv_heads = self.sizes.num_kv_heads
        position = self._slot(token)[_POSITION]
        block_start = position // LANES * (LANES * head_dim)
        in_block = position % LANES
        for head in self._code.range(0, num_kv_heads):
            keys, values = self._kv_cache(token, head)
            keys += block_start
            values += block_start
            for at in self._code.range(0, head_dim, LANES):
                key = self._to_kv_dtype(keys_and_values.vector(head * head_dim + at))
                value = keys_and_values.vector((head + num_kv_heads) * head_dim + at)
                values[(at + in_block) * LANES] = self._to_kv_dtype(value)
                for lane in range(LANES):
                    keys[(at + lane) * LANES + in_block] = key.lane(lane)

    def attend(
        self, kv_head: Value, first_row: Value, num_rows: Value, scratch: Array, out: Array
    ) -> None:
        """Attends for a tile of one sequence's query rows. A spare row repeats the last."""
        smaller = 0
        for height in self._tile_heights:
            with self._code.when((num_rows > smaller) & (num_rows < height + 1)):
                rows = [first_row + (num_rows - 1).min(offset) for offset in range(height)]
                self._attend_tile(kv_head, rows, scratch, out)
            smaller = height

    def _attend_tile(
        self, kv_head: Value, rows: Sequence[Value], scratch: Array, out: Array
    ) -> None:
        code = self._code
        head_dim = self.sizes.head_dim
        group_size = self._group_size
        height = len(rows)
        results = scratch  # [rows, head_dim]
        totals = scratch + height * head_dim  # [rows]: the softmax's denominators
        scores = scratch + height * (head_dim + LANES)  # [blocks, rows, 16]
        block_stride = height * LANES
        keys, values = self._kv_cache(rows[0] // group_size, kv_head)
        num_blocks = self._slot(rows[-1] // group_size)[_POSITION] // LANES + 1
        queries = self._query_row(kv_head, rows[0])
        bias = Array.from_address(self._slot(rows[0] // group_size)[_BIAS_ADDRESS], F32)

        # scores = queries @ keys + bias
        for block in code.range(0, num_blocks):
            initial = code.zeros()
            if self._biased:
                initial = bias.vector(block * LANES) * LOG2_E
            sums = [Variable(initial) for _ in rows]
            for at in code.range(0, head_dim, 8):
                block_keys = keys + (block * head_dim + at) * LANES
                self._accumulate(sums, queries + at, head_dim, block_keys)
            for index, total in enumerate(sums):
                scores[block * block_stride + index * LANES] = total.value

        for row in code.range(0, height):
            position = self._slot((rows[0] + row).min(rows[-1]) // group_size)[_POSITION]
            totals[row] = self._softmax(scores + row * LANES, block_stride, num_blocks, position)

        # results = scores @ values
        for at in code.range(0, height * head_dim, LANES):
            results[at] = code.zeros()
        for block in code.range(0, num_blocks):
            for at in code.range(0, head_dim, LANES):
                sums = [Variable(results.vector(at + index * head_dim)) for index in range(height)]
                for half in code.range(0, LANES, 8):
                    block_values = values + (block * head_dim + at + half) * LANES
                    weights = scores + block * block_stride + half
                    self._accumulate(sums, weights, LANES, block_values)
                for index, total in enumerate(sums):
                    results[at + index * head_dim] = total.value

        for row in code.range(rows[0], rows[-1] + 1):
            token_out = out + row // group_size * padded(self.sizes.num_heads * head_dim)
            head_out = token_out + (kv_head * group_size + row % group_size) * head_dim
            for at in code.range(0, head_dim, LANES):
                result = results.vector((row - rows[0]) * head_dim + at)
                head_out[at] = result / totals[row - rows[0]]

    def _accumulate(
        self, sums: Sequence[Variable], factors: Array, row_stride: int, cached: Array
    ) -> None:
        """Adds to each row's sum eight vectors of the cache, times that row's eight factors."""
        for at in range(8):
            if at % 2 == 0:
                (cached + (at * LANES + _PREFETCH_DISTANCE)).prefetch()
            vector = cached.vector(at * LANES).convert(F32, "fpext")
            for row, total in enumerate(sums):
                total.value = vector.fma(factors[row * row_stride + at], total.value)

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

    def _query_row(self, kv_head: Value, row: Value) -> Array:
        first_row = kv_head * self._num_tokens * self._group_size
        return self._queries + (first_row + row) * self.sizes.head_dim

    def _slot(self, token: Value) -> Array:
        return self._slots + 4 * token

    def _kv_cache(self, token: Value, kv_head: Value) -> tuple[Array, Array]:
        """Returns where a head's keys and its values start, in the cache of a token's sequence."""
        head_length = self._slot(token)[_NUM_BLOCKS] * (LANES * self.sizes.head_dim)
        cache = Array.from_address(self._slot(token)[_CACHE_ADDRESS], self._kv_dtype)
        keys = cache + (self._layer * self.sizes.num_kv_heads + kv_head) * 2 * head_length
        return keys, keys + head_length

    def _to_kv_dtype(self, x: Value) -> Value:
        # A masked position is still multiplied by its weight of zero, so it must stay finite.
        return x.max(-_MAX_FLOAT16).min(_MAX_FLOAT16).convert(self._kv_dtype, "fptrunc")
