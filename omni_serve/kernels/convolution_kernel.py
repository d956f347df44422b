"""Emits the kernel for one block of a convolution, from the input's activation to the moments.

A block has few enough rows to stay in the cache through five passes: activation, input transform,
products, output transform, and the sum with the bias and the residuals. With a dilation, each phase
of time has its own tiles, and a group is one tile of each phase.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from llvmlite import ir

from omni_serve.kernels import int16
from omni_serve.kernels.code import F32, I32, I64, POINTER, Array, Code, Value, Variable
from omni_serve.kernels.processor import Processor
from omni_serve.kernels.tiles import Tiling

PROCESSOR = Processor.host()
LANES = 16 if "+avx512f" in PROCESSOR.features else 8
PANEL = 2 * LANES
"""The output channels that are summed at once. For six tiles, they fill 12 of AVX2's registers."""

ARRAY_ARGUMENTS = (
    "x",  # [length, in_channels]: the whole input
    "activation",  # [4, in_channels]: the scale, the shift and the activation's two parameters
    "weights",
    "bias",
    "y",  # the block's first output row
    "residual_a",  # the same row of a signal that is added
    "residual_b",
    "moments",  # [2, out_channels]: sums, and sums of squares, of the rows less the first row
    "scratch",
)
INTEGER_ARGUMENTS = (
    "first_row",  # of the input, negative within the padding
    "input_length",
    "rows_left",  # of the output, from the block's first
    "num_groups",
    "dilation",
    "stride_a",  # between the rows of residual_a
    "stride_b",
    "first_column",  # the output channels that this call computes
    "end_column",
)

_CACHE_LINE_FLOATS = 16
_BLOCK_FLOATS = 220_000
"""The size of a block's transformed tiles, if it can be so small."""
_UNROLL = 4
_SINE_SQUARED = np.polynomial.Chebyshev.interpolate(
    lambda square: (np.pi * np.sinc(np.sqrt(square))) ** 2, 5, (0, 1 / 4)
).convert(kind=np.polynomial.Polynomial)
"""Of x * x, this is (sin(pi * x) / x) ** 2 to float32's precision, for x between -0.5 and 0.5."""

_Columns = tuple[Value, Value]


@dataclass(frozen=True)
class ConvolutionKernel:
    in_channels: int
    out_channels: int
    tiling: Tiling
    snake: bool
    """Whether the activation is Snake. Otherwise it is a leaky ReLU."""
    int16_instruction: str | None
    """None for products in float32."""

    @cached_property
    def num_points(self) -> int:
        """The products for one tile and one pair of channels."""
        return len(self.tiling.kernel_transform())

    @property
    def tile_rows(self) -> int:
        """The output rows of a tile."""
        return self.tiling.span - self.tiling.taps + 1

    @cached_property
    def max_tiles(self) -> int:
        """The tiles in a block: a multiple of six, and of the usual dilations."""
        return 30 * max(1, _BLOCK_FLOATS // (30 * self.num_points * self._row_stride))

    @cached_property
    def scratch_floats(self) -> int:
        activated = self.max_tiles * self.tiling.span * self._row_stride
        return (self.num_points + 1) * self._point_stride + activated

    @property
    def _row_stride(self) -> int:
        # With a power of two as the stride, rows would compete for a few sets of the cache.
        return max(self.in_channels, self.out_channels) + _CACHE_LINE_FLOATS

    @property
    def _point_stride(self) -> int:
        return (self.max_tiles | 1) * self._row_stride

    @property
    def _row_words(self) -> int:
        """The 32-bit words of a row that is multiplied."""
        if self.int16_instruction:
            return self.in_channels // 2
        return self.in_channels

    @property
    def _column_words(self) -> int:
        """The 32-bit words of a column of weights. In int16, the last is its scale."""
        if self.int16_instruction:
            return self._row_words + 1
        return self._row_words

    def source(self) -> str:
        types = [POINTER] * len(ARRAY_ARGUMENTS) + [I64] * len(INTEGER_ARGUMENTS)
        code = Code(ir.Module(), "block", types)
        raw = dict(zip(ARRAY_ARGUMENTS + INTEGER_ARGUMENTS, code.function.args, strict=True))
        arrays = {name: Array(code, raw[name], F32) for name in ARRAY_ARGUMENTS}
        integers = {name: Value(code, raw[name]) for name in INTEGER_ARGUMENTS}
        first_row = integers["first_row"]
        num_groups = integers["num_groups"]
        dilation = integers["dilation"]
        columns = (integers["first_column"], integers["end_column"])
        stride = self._row_stride

        # Each point's products take the place of the point before it, which has been used.
        products = arrays["scratch"]
        points = products + self._point_stride
        rows = points + self.num_points * self._point_stride
        group_rows = dilation * self.tile_rows

        num_rows = num_groups * group_rows + dilation * (self.tiling.taps - 1)
        x = arrays["x"] + first_row * self.in_channels
        start = first_row * -1
        stop = integers["input_length"] - first_row
        self._activate(x, arrays["activation"], rows, start, stop, num_rows)

        for group in code.range(0, num_groups):
            for phase in code.range(0, dilation):
                tile = rows + (group * group_rows + phase) * stride
                self._transform_input(tile, dilation, points + (group * dilation + phase) * stride)

        for point in code.range(0, self.num_points):
            at = point * self._point_stride
            matrix = arrays["weights"] + point * self._column_words * self.out_channels
            num_tiles = num_groups * dilation
            if self.int16_instruction:
                int16.quantize_rows(points + at, num_tiles, stride, self.in_channels, LANES)
            self._matmul(points + at, matrix, products + at, num_tiles, columns)

        for group in code.range(0, num_groups):
            for phase in code.range(0, dilation):
                tile = products + (group * dilation + phase) * stride
                self._transform_output(tile, dilation, rows + phase * stride, columns)
            group_start = group * group_rows
            group_end = ((group + 1) * group_rows).min(integers["rows_left"])
            for row in code.range(group_start, group_end):
                terms = [
                    rows + (row - group_start) * stride,
                    arrays["residual_a"] + row * integers["stride_a"],
                    arrays["residual_b"] + row * integers["stride_b"],
                    arrays["bias"],
                ]
                self._write_row(terms, arrays["y"], row, arrays["moments"], columns)
        return code.finish()

    def _activate(
        self, x: Array, parameters: Array, rows: Array, start: Value, stop: Value, num_rows: Value
    ) -> None:
        """Fills `rows` with the activation of `x` from `start` to `stop`, and with zeros around."""
        code = x.code
        channels = self.in_channels
        start = start.max(0).min(num_rows)
        stop = stop.max(0).min(num_rows)
        for begin, end in [(start.like(0), start), (stop, num_rows)]:
            for row in code.range(begin, end):
                for at in code.range(0, channels, LANES):
                    rows[row * self._row_stride + at] = code.zeros(lanes=LANES)
        for row in code.range(start, stop):
            for at in code.range(0, channels, LANES):
                scale = parameters.vector(at, LANES)
                shift = parameters.vector(at + channels, LANES)
                first = parameters.vector(at + 2 * channels, LANES)
                second = parameters.vector(at + 3 * channels, LANES)
                value = x.vector(row * channels + at, LANES).fma(scale, shift)
                if self.snake:
                    value = _snake(value, alpha_over_pi=first, inverse_alpha=second)
                else:
                    value = value.max(value * first)
                rows[row * self._row_stride + at] = value

    def _transform_input(self, rows: Array, dilation: Value, points: Array) -> None:
        for at in rows.code.range(0, self.in_channels, LANES):
            starts = [dilation * (row * self._row_stride) for row in range(self.tiling.span)]
            tile = [(rows + at).vector(start, LANES) for start in starts]
            for point, value in enumerate(self.tiling.transform_input(tile)):
                (points + at)[point * self._point_stride] = value

    def _matmul(
        self, x: Array, weights: Array, y: Array, num_tiles: Value, columns: _Columns
    ) -> None:
        """Multiplies six tiles at a time, then four or two. An odd tile takes a spare row along."""
        num_tiles = (num_tiles + 1) // 2 * 2
        end_of_sixes = num_tiles // 6 * 6
        end_of_fours = end_of_sixes + (num_tiles - end_of_sixes) // 4 * 4
        runs: list[tuple[int, Value | int, Value]] = [
            (6, 0, end_of_sixes),
            (4, end_of_sixes, end_of_fours),
            (2, end_of_fours, num_tiles),
        ]
        # The passes over a panel share the prefetching of the next, which hides memory's latency.
        num_passes = (num_tiles + 5) // 6
        prefetch_step = (num_passes + (_UNROLL * PANEL - 1)) // num_passes
        num_steps = self._row_words // _UNROLL
        for column in x.code.range(*columns, PANEL):
            panel = weights + column * self._column_words
            for height, start, stop in runs:
                for tile in x.code.range(start, stop, height):
                    next_panel = panel + self._column_words * PANEL
                    prefetch = next_panel + tile // 6 * prefetch_step * num_steps
                    at = tile * self._row_stride
                    out = y + at + column
                    self._microkernel(x + at, panel, out, height, prefetch, prefetch_step)

    def _microkernel(
        self, x: Array, panel: Array, y: Array, height: int, prefetch: Array, prefetch_step: Value
    ) -> None:
        """Multiplies `height` rows by a panel, with all the sums in registers."""
        code = x.code
        row_starts = [row * self._row_stride for row in range(height)]
        halves = (0, LANES)
        zeros = code.zeros(I32 if self.int16_instruction else F32, LANES)
        sums = {(row, half): Variable(zeros) for row in row_starts for half in halves}

        for step in code.range(0, self._row_words // _UNROLL):
            for line in range(0, _UNROLL * PANEL // 2, _CACHE_LINE_FLOATS):
                (prefetch + step * prefetch_step + line).prefetch()
            inputs = x + step * _UNROLL
            weights = panel + step * (_UNROLL * PANEL)
            for k in range(_UNROLL):
                vectors = {half: weights.vector(k * PANEL + half, LANES) for half in halves}
                for row in row_starts:
                    factor = inputs[row + k].splat(LANES)
                    for half, vector in vectors.items():
                        total = sums[row, half]
                        total.value = self._multiply_add(vector, factor, total.value)

        for (row, half), total in sums.items():
            value = total.value
            if self.int16_instruction:
                column_scales = panel.vector(self._row_words * PANEL + half, LANES)
                scales = column_scales * x[row + self.in_channels]
                value = value.convert(F32, "sitofp") * scales
            y[row + half] = value

    def _multiply_add(self, weights: Value, inputs: Value, total: Value) -> Value:
        if self.int16_instruction:
            return int16.dot_accumulate(self.int16_instruction, weights, inputs, total)
        return weights.fma(inputs, total)

    def _transform_output(
        self, products: Array, dilation: Value, rows: Array, columns: _Columns
    ) -> None:
        starts = [point * self._point_stride for point in range(self.num_points)]
        for at in rows.code.range(*columns, LANES):
            tile = [(products + at).vector(start, LANES) for start in starts]
            for row, value in enumerate(self.tiling.transform_output(tile)):
                (rows + at)[dilation * (row * self._row_stride)] = value

    def _write_row(
        self, terms: list[Array], y: Array, row: Value, moments: Array, columns: _Columns
    ) -> None:
        """Writes the sum of `terms` as a row of `y`, and adds it to the moments."""
        for at in y.code.range(*columns, LANES):
            vectors = [term.vector(at, LANES) for term in terms]
            value = sum(vectors[1:], vectors[0])
            y[row * self.out_channels + at] = value
            # The moments are about the first row. About zero, a large mean would round them away.
            deviation = value - y.vector(at, LANES)
            squares = moments + self.out_channels
            moments[at] = moments.vector(at, LANES) + deviation
            squares[at] = deviation.fma(deviation, squares.vector(at, LANES))


@cache
def compiled(kernel: ConvolutionKernel) -> Callable[..., None]:
    """Returns the kernel as a function of ARRAY_ARGUMENTS' addresses and INTEGER_ARGUMENTS."""
    object_code = PROCESSOR.compile_cached(str(kernel), kernel.source)
    return PROCESSOR.load(object_code, "block", len(ARRAY_ARGUMENTS) + len(INTEGER_ARGUMENTS))


def _snake(x: Value, alpha_over_pi: Value, inverse_alpha: Value) -> Value:
    """Returns `x + sin(alpha * x) ** 2 / alpha`."""
    half_turns = x * alpha_over_pi
    fraction = half_turns - half_turns.round()
    square = fraction * fraction
    coefficients = [float(coefficient) for coefficient in _SINE_SQUARED.coef]
    series = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        series = series.fma(square, coefficient)
    return series.fma(square * inverse_alpha, x)
