"""The code for one block of a convolution, from its input's activation to its output's moments.

A block is few enough rows to stay in the cache through its five passes. With a dilation, each phase
of time has its own tiles: a group is one tile of each phase.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path

import llvmlite
import numpy as np
from llvmlite import ir

from omni_serve.kernels import int16
from omni_serve.kernels.code import F32, I32, I64, POINTER, Array, Code, Value, Variable
from omni_serve.kernels.processor import Processor
from omni_serve.kernels.tiles import Tiling
from omni_serve.loading import disk_cache

PROCESSOR = Processor.here()
LANES = 16 if "+avx512f" in PROCESSOR.features else 8
PANEL = 2 * LANES
"""The outputs that are summed at once. For six tiles that fills 12 of AVX2's 16 registers."""
_LINE = 16
"""The floats of a cache line."""
_BLOCK = 220_000
"""The floats of a block's transformed tiles, if it can be so small."""
_UNROLLED = 4
_ARRAYS, _INTEGERS = 9, 9
_SINE = np.polynomial.Chebyshev.interpolate(
    lambda square: (np.pi * np.sinc(np.sqrt(square))) ** 2, 5, (0, 1 / 4)
).convert(kind=np.polynomial.Polynomial)
"""Of x * x, this is (sin(pi * x) / x) ** 2 to float32's precision, for x within a half."""

_Bounds = tuple[Value, Value]


@dataclass(frozen=True)
class Block:
    inputs: int
    outputs: int
    tiling: Tiling
    snake: bool
    pairs: str | None
    """The instruction for `short` products, or None for float32."""

    @cached_property
    def points(self) -> int:
        """The products for a tile and a pair of channels."""
        return len(self.tiling.for_kernel())

    @property
    def tile(self) -> int:
        return self.tiling.span - self.tiling.taps + 1

    @cached_property
    def most_tiles(self) -> int:
        """In a block: whole sixes, and whole groups for the usual dilations."""
        return 30 * max(1, _BLOCK // (30 * self.points * self._row))

    @property
    def _row(self) -> int:
        """Strides are no power of two, or their rows would compete for a few sets of the cache."""
        return max(self.inputs, self.outputs) + _LINE

    @property
    def _point(self) -> int:
        return (self.most_tiles | 1) * self._row

    @property
    def _depth(self) -> int:
        """The 32-bit words of a row that is multiplied."""
        return self.inputs // 2 if self.pairs else self.inputs

    @property
    def _column(self) -> int:
        """The words of a column of weights, with its scale."""
        return self._depth + bool(self.pairs)

    @property
    def _steps(self) -> int:
        return self._depth // _UNROLLED

    @cached_property
    def room(self) -> int:
        """The floats of scratch memory that a block needs."""
        return (self.points + 1) * self._point + self.most_tiles * self.tiling.span * self._row

    def source(self) -> str:
        code = Code(module := ir.Module(), "block", [POINTER] * _ARRAYS + [I64] * _INTEGERS)
        arrays = [Array(code, raw, F32) for raw in code.function.args[:_ARRAYS]]
        integers = [Value(code, raw) for raw in code.function.args[_ARRAYS:]]
        x, factors, weights, bias, y, one, other, moments, scratch = arrays
        first, length, made, groups, dilation, one_stride, other_stride, left, right = integers
        # Each point's products take the place of the point before, which has been used.
        products, points, columns = scratch, scratch + self._point, (left, right)
        rows = points + self.points * self._point
        group = dilation * self.tile

        needed = groups * group + dilation * (self.tiling.taps - 1)
        self._activate(x + first * self.inputs, factors, rows, first * -1, length - first, needed)
        for g in code.range(0, groups):
            for phase in code.range(0, dilation):
                tile = rows + (g * group + phase) * self._row
                self._into(tile, dilation, points + (g * dilation + phase) * self._row)
        for point in code.range(0, self.points):
            at, matrix = point * self._point, weights + point * self._column * self.outputs
            if self.pairs:
                int16.shorten(points + at, groups * dilation, self._row, self.inputs, LANES)
            self._multiply(points + at, matrix, products + at, groups * dilation, columns)
        for g in code.range(0, groups):
            for phase in code.range(0, dilation):
                tile = products + (g * dilation + phase) * self._row
                self._back(tile, dilation, rows + phase * self._row, columns)
            for row in code.range(g * group, ((g + 1) * group).min(made)):
                terms = rows + (row - g * group) * self._row, one + row * one_stride
                self._finish([*terms, other + row * other_stride, bias], y, row, moments, columns)
        code.builder.ret_void()
        return str(module)

    def _activate(
        self, x: Array, factors: Array, rows: Array, start: Value, stop: Value, needed: Value
    ) -> None:
        """Fills `needed` rows: from `x` between `start` and `stop`, and elsewhere with zeros."""
        code, start, stop = x.code, start.max(0).min(needed), stop.max(0).min(needed)
        for begin, end in (start.like(0), start), (stop, needed):
            for row in code.range(begin, end):
                for c in code.range(0, self.inputs, LANES):
                    rows[row * self._row + c] = _zeros(code)
        for row in code.range(start, stop):
            for c in code.range(0, self.inputs, LANES):
                scale, shift, a, b = (factors.vector(c + n * self.inputs, LANES) for n in range(4))
                value = x.vector(row * self.inputs + c, LANES).fma(scale, shift)
                value = _snake(value, a, b) if self.snake else value.max(value * a)
                rows[row * self._row + c] = value

    def _into(self, rows: Array, dilation: Value, points: Array) -> None:
        for c in rows.code.range(0, self.inputs, LANES):
            starts = [dilation * (n * self._row) for n in range(self.tiling.span)]
            tile = [(rows + c).vector(start, LANES) for start in starts]
            for n, value in enumerate(self.tiling.into(tile)):
                (points + c)[n * self._point] = value

    def _multiply(self, x: Array, weights: Array, y: Array, tiles: Value, columns: _Bounds) -> None:
        """Six tiles at a time, then four or two. An odd tile takes a spare row along."""
        tiles = (tiles + 1) // 2 * 2
        sixes = tiles // 6 * 6
        fours = sixes + (tiles - sixes) // 4 * 4
        # The passes over a panel share the fetching of the next, which hides the memory's delay.
        passes = (tiles + 5) // 6
        share = (passes + (_UNROLLED * PANEL - 1)) // passes
        for column in x.code.range(*columns, PANEL):
            panel = weights + column * self._column
            for height, start, stop in (6, 0, sixes), (4, sixes, fours), (2, fours, tiles):
                for tile in x.code.range(start, stop, height):
                    ahead = panel + self._column * PANEL + tile // 6 * share * self._steps
                    at = tile * self._row
                    self._sum(x + at, panel, y + at + column, height, ahead, share)

    def _sum(
        self, x: Array, panel: Array, y: Array, height: int, ahead: Array, share: Value
    ) -> None:
        places = [(row * self._row, half) for row in range(height) for half in (0, LANES)]
        zeros = _zeros(x.code).bits(I32 if self.pairs else F32, LANES)
        sums = {place: Variable(zeros) for place in places}
        product = partial(int16.pairs_plus, self.pairs) if self.pairs else Value.fma
        for step in x.code.range(0, self._steps):
            for line in range(0, _UNROLLED * PANEL // 2, _LINE):
                (ahead + step * share + line).prefetch()
            left, right = x + step * _UNROLLED, panel + step * (_UNROLLED * PANEL)
            for k in range(_UNROLLED):
                weights = {half: right.vector(k * PANEL + half, LANES) for half in (0, LANES)}
                for row in range(0, height * self._row, self._row):
                    factor = left[row + k].spread(LANES)
                    for half, weight in weights.items():
                        sums[row, half].value = product(weight, factor, sums[row, half].value)
        for (row, half), total in sums.items():
            value = total.value
            if self.pairs:
                scales = panel.vector(self._depth * PANEL + half, LANES) * x[row + self.inputs]
                value = value.to(F32, "sitofp") * scales
            y[row + half] = value

    def _back(self, products: Array, dilation: Value, rows: Array, columns: _Bounds) -> None:
        for c in rows.code.range(*columns, LANES):
            tile = [(products + c).vector(n * self._point, LANES) for n in range(self.points)]
            for n, value in enumerate(self.tiling.back(tile)):
                (rows + c)[dilation * (n * self._row)] = value

    def _finish(
        self, terms: list[Array], y: Array, row: Value, moments: Array, columns: _Bounds
    ) -> None:
        for c in y.code.range(*columns, LANES):
            first, *others = (term.vector(c, LANES) for term in terms)
            y[row * self.outputs + c] = value = sum(others, first)
            # Moments are about the first row. About zero, a large mean would round them away.
            change, squares = value - y.vector(c, LANES), moments + self.outputs
            moments[c] = moments.vector(c, LANES) + change
            squares[c] = change.fma(change, squares.vector(c, LANES))


@cache
def compiled(block: Block) -> Callable[..., None]:
    description = f"{block} {PROCESSOR} {llvmlite.__version__}"
    key = disk_cache.key(description, [], Path(__file__).parent)
    code = disk_cache.remembered(key, lambda: PROCESSOR.compile(block.source()), however_small=True)
    return PROCESSOR.load(code, "block", _ARRAYS + _INTEGERS)  # both are passed as 64 bits


def _zeros(code: Code) -> Value:
    return code.constant(F32, [0] * LANES)


def _snake(x: Value, alpha_by_pi: Value, over_alpha: Value) -> Value:
    rest = x * alpha_by_pi - (x * alpha_by_pi).apply("rint")
    square, (*lower, highest) = rest * rest, map(float, _SINE.coef)
    series = x.like(highest)
    for coefficient in reversed(lower):
        series = series.fma(square, coefficient)
    return series.fma(square * over_alpha, x)
