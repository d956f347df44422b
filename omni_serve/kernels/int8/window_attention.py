"""Emits attention in which every query sees all keys of a window, and computes it in integers.

An encoder's attention is bound by its multiplications, and a decoder's cross-attention by reading
the keys and values. So those are stored in 8 bits, with a scale for each position, and are
multiplied by queries and softmax weights of 16 bits.

A window's cache is an array of [layers * heads * 2, blocks, bytes], in which a head's keys come
before its values. `block_dtype` describes a block of 16 positions.
"""

import math
from operator import add

import numpy as np

from omni_serve.kernels.code import F32, I8, I16, I32, LANES, ROUNDING, Array, Value, Variable, exp2
from omni_serve.kernels.int8.attention import (
    BIAS_ADDRESS,
    LOG2_E,
    NUM_BLOCKS,
    POSITION,
    STEP_VECTORS,
    AttentionKernel,
    HeadBlocks,
    TileScratch,
)
from omni_serve.kernels.int8.matmul import dot_pairs

_MAX_INT8 = 127
_MAX_INT16 = 32_760
"""This leaves room for the rounding errors of the floats that are scaled to it."""
MAX_TERMS = 512
"""This many products of an int8 and an int16 fit in 32 bits. No head may be larger."""
_BLOCKS_PER_SUM = MAX_TERMS // LANES


def block_dtype(head_dim: int) -> np.dtype:
    """Returns the type of a block of keys.

    A block of values has the same size. Its integers are [head_dim / 16, positions / 2, 16, 2], and
    its scales are kept with the keys, because the softmax needs them.
    """
    return np.dtype(
        [
            ("integers", np.int8, (head_dim // 2, LANES, 2)),
            ("key_scales", np.float32, LANES),
            ("value_scales", np.float32, LANES),
        ]
    )


def empty_window_blocks(num_layers: int, num_heads: int, head_dim: int) -> np.ndarray:
    """Returns the array of a window's cache that has no blocks yet."""
    return np.zeros((2 * num_layers * num_heads, 0, block_dtype(head_dim).itemsize), np.uint8)


def dequantize_keys(blocks: np.ndarray, head_dim: int) -> np.ndarray:
    """Returns one head's blocks of keys as floats, [head_dim, positions]."""
    structs = blocks.view(block_dtype(head_dim))[:, 0]
    integers = structs["integers"].transpose(1, 3, 0, 2).reshape(head_dim, -1)
    return integers * structs["key_scales"].ravel()


class WindowAttention(AttentionKernel):
    """A token sees every position of its cache, and its slot's bias is added to the scores.

    The cache is read as an array of pairs of bytes, so that a vector has a pair in each lane.
    """

    def store_kv(self, token: Value, keys_and_values: Array) -> None:
        head_dim = self.sizes.head_dim
        num_kv_heads = self.sizes.num_kv_heads
        position = self._slot(token)[POSITION]
        in_block = position % LANES
        for head in self._code.range(0, num_kv_heads):
            all_keys, all_values = self._all_blocks(token, head)
            keys = all_keys.block(position // LANES)
            values = all_values.block(position // LANES).view(I8)
            values += in_block // 2 * (2 * LANES) + in_block % 2
            key = keys_and_values + head * head_dim
            value = key + num_kv_heads * head_dim
            key_scale = self._peak(key) / _MAX_INT8
            value_scale = self._peak(value) / _MAX_INT8
            self._scales(keys)[in_block] = key_scale
            self._scales(keys)[in_block + LANES] = value_scale

            for at in self._code.range(0, head_dim, LANES):
                key_bytes = _rounded(key.vector(at), key_scale.reciprocal()).convert(I8, "trunc")
                pairs = key_bytes.bitcast(I16, LANES // 2)
                for lane in range(LANES // 2):
                    keys[(at // 2 + lane) * LANES + in_block] = pairs.lane(lane)
                # The bytes between these are another token's, which another thread may be writing.
                integers = _rounded(value.vector(at), value_scale.reciprocal())
                value_bytes = integers.convert(I8, "trunc")
                for lane in range(LANES):
                    values[at * LANES + 2 * lane] = value_bytes.lane(lane)

    def _attend_tile(
        self, kv_head: Value, first_row: Value, last_row: Value, height: int, tile: TileScratch
    ) -> None:
        code = self._code
        head_dim = self.sizes.head_dim
        token = first_row // self._group_size
        keys, values = self._all_blocks(token, kv_head)

        queries = tile.results.view(I16)  # The results are written after the queries' last use.
        query_scales = tile.row_numbers + height
        for row in code.range(0, height):
            query = self._query_row(kv_head, (first_row + row).min(last_row))
            scale = self._peak(query) / _MAX_INT16
            query_scales[row] = scale
            for at in code.range(0, head_dim, LANES):
                integers = _rounded(query.vector(at), scale.reciprocal())
                queries[row * head_dim + at] = integers.convert(I16, "trunc")

        bias = Array.from_address(self._slot(token)[BIAS_ADDRESS], F32)
        self._score(queries.view(I32), query_scales, keys, bias, height, tile)
        self._softmax(keys, height, tile)
        self._weigh_values(values, height, tile)

    def _score(
        self,
        query_pairs: Array,
        query_scales: Array,
        keys: HeadBlocks,
        bias: Array,
        height: int,
        tile: TileScratch,
    ) -> None:
        num_pairs = self.sizes.head_dim // 2
        width = self._key_tile_width(height)
        for first_block in self._code.range(0, keys.num_used, width):
            blocks = [keys.cursor(first_block + offset) for offset in range(width)]
            sums = self._new_sums(I32, height, width)
            for at in self._code.range(0, num_pairs, STEP_VECTORS):
                cursors = [cursor.moved(at * LANES) for cursor in blocks]
                self._accumulate(sums, query_pairs + at, num_pairs, cursors)

            for offset, cursor in enumerate(blocks):
                self._scales(cursor.upcoming).prefetch()
                (self._scales(cursor.upcoming) + LANES).prefetch()
                block = (first_block + offset).min(keys.num_used - 1)
                key_scales = self._scales(cursor.current).vector(0)
                biases = bias.vector(block * LANES) * LOG2_E
                scores = tile.scores + block * (height * LANES)
                for row, totals in enumerate(sums):
                    products = totals[offset].value.convert(F32, "sitofp") * key_scales
                    scores[row * LANES] = products.fma(query_scales[row], biases)

    def _softmax(self, keys: HeadBlocks, height: int, tile: TileScratch) -> None:
        """Overwrites each vector of scores with 16-bit weights that include the values' scales."""
        code = self._code
        largest_scales = Variable(code.zeros())
        peaks = [Variable(code.zeros() - math.inf) for _ in range(height)]
        for block in code.range(0, keys.num_used):
            value_scales = self._scales(keys.block(block)).vector(LANES)
            largest_scales.value = largest_scales.value.max(value_scales)
            for row, peak in enumerate(peaks):
                peak.value = peak.value.max(tile.scores.vector((block * height + row) * LANES))
        gain = largest_scales.value.reduce(Value.max).reciprocal() * _MAX_INT16
        row_peaks = tile.row_numbers + height
        for row, peak in enumerate(peaks):
            row_peaks[row] = peak.value.reduce(Value.max)

        totals = [Variable(code.zeros()) for _ in range(height)]
        for block in code.range(0, keys.num_used):
            factors = self._scales(keys.block(block)).vector(LANES) * gain
            for row, total in enumerate(totals):
                scores = tile.scores + (block * height + row) * LANES
                weights = exp2(scores.vector(0) - row_peaks[row])
                total.value += weights
                scores.view(I16)[0] = _rounded(weights, factors).convert(I16, "trunc")
        for row, total in enumerate(totals):
            tile.row_numbers[row] = total.value.reduce(add) * gain

    def _weigh_values(self, values: HeadBlocks, height: int, tile: TileScratch) -> None:
        code = self._code
        head_dim = self.sizes.head_dim
        width = self._value_tile_width(height)
        columns = range(0, width * LANES, LANES)
        for at in code.range(0, height * head_dim, LANES):
            tile.results[at] = code.zeros()
        for first_block in code.range(0, values.num_used, _BLOCKS_PER_SUM):
            end_block = values.num_used.min(first_block + _BLOCKS_PER_SUM)
            for at in code.range(0, head_dim, width * LANES):
                sums = self._new_sums(I32, height, width)
                for block in code.range(first_block, end_block):
                    start = values.cursor(block)
                    cursors = [start.moved((at + column) * STEP_VECTORS) for column in columns]
                    weight_pairs = tile.scores.view(I32) + block * (height * LANES)
                    self._accumulate(sums, weight_pairs, LANES, cursors)
                for row, totals in enumerate(sums):
                    for column, total in zip(columns, totals, strict=True):
                        result = tile.results + (at + row * head_dim + column)
                        result[0] = result.vector(0) + total.value.convert(F32, "sitofp")

    def _widen(self, cached: Value) -> Value:
        return cached.bitcast(I8, 2 * LANES).convert(I16, "sext")

    def _multiply_add(self, vector: Value, factor: Value, total: Value) -> Value:
        return dot_pairs(self._cpu, total, vector, factor.splat().bitcast(I16, 2 * LANES))

    def _all_blocks(self, token: Value, kv_head: Value) -> tuple[HeadBlocks, HeadBlocks]:
        block_pairs = block_dtype(self.sizes.head_dim).itemsize // 2
        return self._head_blocks(token, kv_head, I16, block_pairs, self._slot(token)[NUM_BLOCKS])

    def _scales(self, key_block: Array) -> Array:
        """Returns the keys' 16 scales, which the values' follow."""
        return (key_block.view(I8) + LANES * self.sizes.head_dim).view(F32)

    def _peak(self, head: Array) -> Value:
        """Returns the largest magnitude among a head's numbers, and never zero."""
        peaks = self._code.zeros() + 1e-10
        for at in range(0, self.sizes.head_dim, LANES):
            peaks = peaks.max(head.vector(at).abs())
        return peaks.reduce(Value.max)


def _rounded(x: Value, factor: Value) -> Value:
    """Returns 32-bit lanes whose low bits hold the nearest integer to `x * factor`."""
    return x.fma(factor, ROUNDING).bitcast(I32, LANES)
