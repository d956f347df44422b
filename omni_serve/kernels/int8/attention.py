"""Kernels for attention. A request's cache is [layers, heads, 2, blocks, 16 x head size].

A block has 16 positions: keys as [head size, positions], and values as [head size / 16, positions,
16]. Each query's sums run in one order, so its result does not depend on the rows beside it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add

import numpy as np

from omni_serve.kernels.code import (
    F16,
    F32,
    I32,
    LANES,
    Array,
    Value,
    Variable,
    exp2,
)
from omni_serve.kernels.int8.layout import padded
from omni_serve.kernels.int8.target import Target

_LARGEST_HALF = 65504
_BITS = math.log2(math.e)
"""Scores are powers of 2."""
_AHEAD = 1024
"""Keys and values are fetched so many numbers before they are needed."""


@dataclass(frozen=True)
class Heads:
    count: int
    of_keys: int
    size: int


class Attention:
    """One layer's. `places` has for each token a position, its cache's address and blocks, and the
    address of what is added to its scores, which only a `biased` attention reads.

    A token's keys go to that position, and its queries see as far as that. `queries` is [heads of
    keys, rows, head size], where a token has a row for each head of queries that shares those keys.
    """

    def __init__(
        self,
        heads: Heads,
        cpu: Target,
        layer: Value,
        tokens: Value,
        places: Array,
        queries: Array,
        biased: bool = False,
    ) -> None:
        self.code, self.heads, self.size, self.biased = layer.code, heads, heads.size, biased
        self.layer, self.tokens, self.places, self.queries = layer, tokens, places, queries
        self.kind = F16 if cpu.cached is np.float16 else F32
        self.group = heads.count // heads.of_keys
        self.tile_sizes = sorted({self.group % cpu.rows or cpu.rows, cpu.rows})

    def ask(self, token: Value, queries: Array) -> None:
        code, size = self.code, self.size
        for head in code.range(0, self.heads.count):
            query = self._query(head // self.group, token * self.group + head % self.group)
            for at in code.range(0, size, LANES):
                query[at] = queries.vector(head * size + at) * (_BITS / math.sqrt(size))

    def store(self, token: Value, given: Array) -> None:
        """`given` is a token's keys, and then its values."""
        code, size, position = self.code, self.size, self._place(token)[0]
        block, within = position // LANES * (LANES * size), position % LANES
        for head in code.range(0, self.heads.of_keys):
            keys, values = (cache + block for cache in self._cache(token, head))
            for at in code.range(0, size, LANES):
                key, value = (
                    self._narrow(given.vector((head + first) * size + at))
                    for first in (0, self.heads.of_keys)
                )
                values[(at + within) * LANES] = value
                for lane in range(LANES):
                    keys[(at + lane) * LANES + within] = key.lane(lane)

    def attend(self, head: Value, first: Value, count: Value, room: Array, out: Array) -> None:
        """For `count` rows of one request. A tile with room to spare repeats the last."""
        for fewer, size in zip([0, *self.tile_sizes], self.tile_sizes, strict=False):
            with self.code.when((count.like(fewer) < count) * (count < size + 1)):
                rows = [first + (count - 1).min(n) for n in range(size)]
                self._tile(head, rows, room, out)

    def _tile(self, head: Value, rows: Sequence[Value], room: Array, out: Array) -> None:
        """`room` is for each row's result and total weight, and then scores: [blocks, rows, 16]."""
        code, size, tall = self.code, self.size, len(rows) * LANES
        results, totals, scores = (room + len(rows) * n for n in (0, size, size + LANES))
        keys, values = self._cache(rows[0] // self.group, head)
        blocks = self._place(rows[-1] // self.group)[0] // LANES + 1
        queries = self._query(head, rows[0])
        bias = Array.at(self._place(rows[0] // self.group)[3], F32)
        for block in code.range(0, blocks):
            start = bias.vector(block * LANES) * _BITS if self.biased else code.zeros()
            sums = [Variable(start) for _ in rows]
            for at in code.range(0, size, 8):
                self._add(sums, queries + at, size, keys + (block * size + at) * LANES)
            for n, total in enumerate(sums):
                scores[block * tall + n * LANES] = total.value
        for row in code.range(0, len(rows)):
            position = self._place((rows[0] + row).min(rows[-1]) // self.group)[0]
            totals[row] = self._soften(scores + row * LANES, tall, blocks, position)
        for at in code.range(0, len(rows) * size, LANES):
            results[at] = code.zeros()
        for block in code.range(0, blocks):
            for at in code.range(0, size, LANES):
                sums = [Variable(results.vector(at + n * size)) for n in range(len(rows))]
                for half in code.range(0, LANES, 8):
                    own = values + (block * size + at + half) * LANES
                    self._add(sums, scores + block * tall + half, LANES, own)
                for n, total in enumerate(sums):
                    results[at + n * size] = total.value
        for row in code.range(rows[0], rows[-1] + 1):
            own = out + row // self.group * padded(self.heads.count * size)
            own += (head * self.group + row % self.group) * size
            for at in code.range(0, size, LANES):
                own[at] = results.vector((row - rows[0]) * size + at) / totals[row - rows[0]]

    def _add(self, sums: Sequence[Variable], factors: Array, stride: int, cached: Array) -> None:
        """Eight vectors of the cache, each times a factor for each row."""
        for at in range(8):
            if at % 2 == 0:
                (cached + (at * LANES + _AHEAD)).prefetch()
            vector = cached.vector(at * LANES).to(F32, "fpext")
            for n, total in enumerate(sums):
                total.value = vector.fma(factors[n * stride + at], total.value)

    def _soften(self, scores: Array, stride: int, blocks: Value, position: Value) -> Value:
        """Turn one row's scores into weights, with none after `position`, and return their sum."""
        code, own = self.code, position // LANES
        past = code.constant(I32, list(range(LANES))) < (position % LANES + 1).to(I32, "trunc")
        last = scores.vector(own * stride).where(past, -math.inf)
        peaks, total = Variable(last), Variable(code.zeros())
        for block in code.range(0, own):
            peaks.value = peaks.value.max(scores.vector(block * stride))
        peak = peaks.value.fold(Value.max)
        for block in code.range(0, own):
            scores[block * stride] = weights = exp2(scores.vector(block * stride) - peak)
            total.value += weights
        scores[own * stride] = weights = exp2(last - peak).where(past, 0)
        for block in code.range(own + 1, blocks):
            scores[block * stride] = code.zeros()
        return (total.value + weights).fold(add)

    def _query(self, head: Value, row: Value) -> Array:
        return self.queries + (head * self.tokens * self.group + row) * self.size

    def _place(self, token: Value) -> Array:
        return self.places + 4 * token

    def _cache(self, token: Value, head: Value) -> tuple[Array, Array]:
        slab = self._place(token)[2] * (LANES * self.size)
        keys = Array.at(self._place(token)[1], self.kind)
        keys += (self.layer * self.heads.of_keys + head) * 2 * slab
        return keys, keys + slab

    def _narrow(self, x: Value) -> Value:
        """Never infinite, since a position that has no weight is still multiplied by that zero."""
        return x.max(-_LARGEST_HALF).min(_LARGEST_HALF).to(self.kind, "fptrunc")
