"""The code for one block of a convolution, from its input's activation to its output's moments.

A block is few enough rows to stay in the cache through its five passes. With a dilation, each phase
of time has its own tiles: a group is one tile of each phase.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from omni_serve.backends.jit.function import LANES, LINE, Floats, Function, Value
from omni_serve.backends.jit.tiles import Tiling

PANEL = 2 * LANES
"""The outputs that are summed at once. For six tiles that fills 12 of AVX2's 16 registers."""
_UNROLLED = 4
_BLOCK = 220_000
"""The floats of a block's transformed tiles, if it can be so small."""
_SINE = np.polynomial.Chebyshev.interpolate(
    lambda square: (np.pi * np.sinc(np.sqrt(square))) ** 2, 5, (0, 1 / 4)
).convert(kind=np.polynomial.Polynomial)
"""Of x * x, this is (sin(pi * x) / x) ** 2 to float32's precision, for x within a half."""

_Bounds = tuple[Value, Value]


@dataclass(frozen=True)
class Kernel:
    inputs: int
    outputs: int
    tiling: Tiling
    snake: bool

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
        return max(self.inputs, self.outputs) + LINE

    @property
    def _point(self) -> int:
        return (self.most_tiles | 1) * self._row

    @cached_property
    def room(self) -> int:
        """The floats of scratch memory that a block needs."""
        return (self.points + 1) * self._point + self.most_tiles * self.tiling.span * self._row

    def write(self) -> Function:
        f = Function(addresses=9, integers=9)
        x, factors, weights, bias, y, one, other, moments, scratch = f.addresses
        first, length, made, groups, dilation, one_stride, other_stride = f.integers[:7]
        columns = f.integers[7], f.integers[8]
        # Each point's products take the place of the point before, which has been used.
        products, points = scratch, scratch + self._point
        rows = points + self.points * self._point
        group = dilation * self.tile

        needed = groups * group + dilation * (self.tiling.taps - 1)
        self._activate(f, x, factors, rows, first, length, needed)
        for g in f.range(0, groups):
            for phase in f.range(0, dilation):
                tile = rows + (g * group + phase) * self._row
                self._into(f, tile, dilation, points + (g * dilation + phase) * self._row)
        for point in f.range(0, self.points):
            at, matrix = point * self._point, weights + point * self.inputs * self.outputs
            self._multiply(f, points + at, matrix, products + at, groups * dilation, columns)
        for g in f.range(0, groups):
            for phase in f.range(0, dilation):
                tile = products + (g * dilation + phase) * self._row
                self._back(f, tile, dilation, rows + phase * self._row, columns)
            for row in f.range(g * group, ((g + 1) * group).min(made)):
                plain = rows + (row - g * group) * self._row
                for c in f.range(*columns, LANES):
                    value = plain[c] + one[row * one_stride + c] + other[row * other_stride + c]
                    y[row * self.outputs + c] = value = value + bias[c]
                    # About the block's first row: about zero, a large mean would round them away.
                    moments[c] += (change := value - y[c])
                    moments[c + self.outputs] += change * change
        return f

    def _activate(
        self,
        f: Function,
        x: Floats,
        factors: Floats,
        rows: Floats,
        first: Value,
        length: Value,
        needed: Value,
    ) -> None:
        """Fills `needed` rows from row `first` of `x`, with zeros beyond its ends."""
        start, stop = (0 - first).max(0).min(needed), (length - first).min(needed).max(0)
        for bounds in (0, start), (stop, needed):
            for row in f.range(*bounds):
                for c in f.range(0, self.inputs, LANES):
                    rows[row * self._row + c] = 0
        for row in f.range(start, stop):
            for c in f.range(0, self.inputs, LANES):
                scale, shift, a, b = (factors[c + n * self.inputs] for n in range(4))
                value = x[(first + row) * self.inputs + c] * scale + shift
                if self.snake:
                    rest = value * a - (value * a).rounded()
                    square, series = rest * rest, _SINE.coef.tolist()
                    total = series.pop()
                    while series:
                        total = square * total + series.pop()
                    value += square * b * total
                else:
                    value = value.max(value * a)
                rows[row * self._row + c] = value

    def _into(self, f: Function, rows: Floats, dilation: Value, points: Floats) -> None:
        for c in f.range(0, self.inputs, LANES):
            tile = [(rows + c)[dilation * (n * self._row)] for n in range(self.tiling.span)]
            for n, value in enumerate(self.tiling.into(tile)):
                (points + c)[n * self._point] = value

    def _back(
        self, f: Function, products: Floats, dilation: Value, rows: Floats, columns: _Bounds
    ) -> None:
        for c in f.range(*columns, LANES):
            tile = [(products + c)[n * self._point] for n in range(self.points)]
            for n, value in enumerate(self.tiling.back(tile)):
                (rows + c)[dilation * (n * self._row)] = value

    def _multiply(
        self, f: Function, x: Floats, weights: Floats, y: Floats, tiles: Value, columns: _Bounds
    ) -> None:
        """Six tiles at a time, then four or two. An odd tile takes a spare row along."""
        tiles = (tiles + 1) // 2 * 2
        sixes = tiles // 6 * 6
        fours = sixes + (tiles - sixes) // 4 * 4
        # The passes over a panel share the fetching of the next, which hides the memory's delay.
        passes = (tiles + 5) // 6
        share = (passes + (_UNROLLED * PANEL - 1)) // passes
        for column in f.range(*columns, PANEL):
            panel = weights + column * self.inputs
            for height, start, stop in (6, 0, sixes), (4, sixes, fours), (2, fours, tiles):
                for tile in f.range(start, stop, height):
                    steps = self.inputs // _UNROLLED
                    ahead = panel + self.inputs * PANEL + tile // 6 * share * steps
                    sums = f.registers(2 * height)
                    for step in f.range(0, steps):
                        for line in range(0, _UNROLLED * PANEL // 2, LINE):
                            (ahead + step * share + line).prefetch()
                        left = x + tile * self._row + step * _UNROLLED
                        right = panel + step * (_UNROLLED * PANEL)
                        for k, row in np.ndindex(_UNROLLED, height):
                            factor = left.spread(row * self._row + k)
                            for half in 0, LANES:
                                sums[row * PANEL + half] += factor * right[k * PANEL + half]
                    for row in range(height):
                        for half in 0, LANES:
                            at = row * self._row + half
                            (y + tile * self._row + column)[at] = sums[row * PANEL + half]


@cache
def compiled(kernel: Kernel) -> Callable[..., None]:
    return kernel.write().compile()
