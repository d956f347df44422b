"""Emits the kernels of a convolution, from the input's activation to the moments."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
from llvmlite import ir

from omni_serve.kernels import int16
from omni_serve.kernels.code import F32, I32, I64, POINTER, Array, Code, Value, Variable, exp2
from omni_serve.kernels.processor import Processor
from omni_serve.kernels.tiles import Direct, Tiling

PROCESSOR = Processor.host()
LANES = 16 if "+avx512f" in PROCESSOR.features else 8
PANEL = 2 * LANES
"""The output channels that are summed at once. For six tiles, they fill 12 of AVX2's registers."""

ARRAY_ARGUMENTS = (
    "x",  # [length, in_channels]: the whole input
    "activation",  # [4, in_channels]: the scale, the shift and the activation's two parameters
    "weights",
    "bias",
    "y",  # the call's first output row
    "residual_a",  # the same row of a signal that is added
    "residual_b",
    "moments",  # [2, out_channels]: sums, and sums of squares, of the rows less the first row
    "scratch",
)
INTEGER_ARGUMENTS = (
    "first_row",  # of the input, negative within the padding
    "input_length",
    "rows_left",  # of the output, from the call's first
    "num_groups",
    "dilation",
    "stride_a",  # between the rows of residual_a
    "stride_b",
    "first_column",  # the output channels that this call computes
    "end_column",
    "wants_moments",  # 1 or 0
)
MAX_DILATION = 30

Activation = Literal["leaky_relu", "snake", "gate", "elu"]

_CACHE_LINE_FLOATS = 16
_INPUT_PREFETCH_FLOATS = 1_024
"""How far ahead of the activation its input is asked for."""
_BLOCK_FLOATS = 220_000
"""The size of a block's transformed tiles, if it can be so small."""
_BLOCK_ROWS = 1_600
"""The most rows of transformed tiles. Narrow rows meet few weights, and gain nothing by more."""
_UNROLL = 4
_DIRECT_GROUP_ROWS = 192
_DIRECT_HEIGHT = 6
"""The rows that the plain sum multiplies at once. It divides the rows of a group."""
_SINE_SQUARED = np.polynomial.Chebyshev.interpolate(
    lambda square: (np.pi * np.sinc(np.sqrt(square))) ** 2, 5, (0, 1 / 4)
).convert(kind=np.polynomial.Polynomial)
"""Of x * x, this is (sin(pi * x) / x) ** 2 to float32's precision, for x between -0.5 and 0.5."""

_Columns = tuple[Value, Value]


_Sums = dict[tuple[int, int], Variable]
"""A vector of sums for each row's offset in the input, and each half of a panel."""


@dataclass(frozen=True)
class ConvolutionKernel(ABC):
    """What the kernels share. A call computes any number of groups of output rows."""

    in_channels: int
    out_channels: int
    activation: Activation
    int16_instruction: str | None
    """None for products in float32."""

    @property
    def x_channels(self) -> int:
        """The channels of the input. A gate makes one channel of two."""
        if self.activation == "gate":
            return 2 * self.in_channels
        return self.in_channels

    @property
    @abstractmethod
    def scratch_floats(self) -> int:
        """The size of the scratch memory that a call needs."""

    @abstractmethod
    def group_rows(self, dilation: int) -> int:
        """The output rows of a group."""

    @abstractmethod
    def num_blocks(self, num_groups: int, dilation: int) -> int:
        """Into how many calls so many groups are worth cutting. The rows are the same anyhow."""

    @abstractmethod
    def panels(self, by_tap: np.ndarray) -> np.ndarray:
        """Turns weights of [taps, panels, in_channels, PANEL] into the matrices that it reads."""

    @abstractmethod
    def _emit(self, code: Code, arrays: dict[str, Array], integers: dict[str, Value]) -> None:
        """Emits the kernel's body."""

    def source(self) -> str:
        types = [POINTER] * len(ARRAY_ARGUMENTS) + [I64] * len(INTEGER_ARGUMENTS)
        code = Code(ir.Module(), "block", types)
        raw = dict(zip(ARRAY_ARGUMENTS + INTEGER_ARGUMENTS, code.function.args, strict=True))
        arrays = {name: Array(code, raw[name], F32) for name in ARRAY_ARGUMENTS}
        integers = {name: Value(code, raw[name]) for name in INTEGER_ARGUMENTS}
        self._emit(code, arrays, integers)
        return code.finish()

    @property
    def _row_words(self) -> int:
        """The 32-bit words of a row that is multiplied."""
        if self.int16_instruction:
            return self.in_channels // 2
        return self.in_channels

    def _activate(
        self,
        arrays: dict[str, Array],
        input_length: Value,
        first_row: Value,
        num_rows: Value,
        rows: Array,
        stride: int,
    ) -> None:
        """Fills `rows` with the input's activation from `first_row`, and with zeros around it."""
        code = rows.code
        x = arrays["x"] + first_row * self.x_channels
        start = (first_row * -1).max(0).min(num_rows)
        stop = (input_length - first_row).max(0).min(num_rows)
        for begin, end in [(start.like(0), start), (stop, num_rows)]:
            for row in code.range(begin, end):
                for at in code.range(0, self.in_channels, LANES):
                    rows[row * stride + at] = code.zeros(lanes=LANES)
        for row in code.range(start, stop):
            for at in code.range(0, self.in_channels, LANES):
                inputs = x + row * self.x_channels + at
                (inputs + _INPUT_PREFETCH_FLOATS).prefetch()
                rows[row * stride + at] = self._activated(inputs, arrays["activation"] + at)

    def _activated(self, x: Array, parameters: Array) -> Value:
        channels = self.in_channels
        scale, shift, first, second = [parameters.vector(n * channels, LANES) for n in range(4)]
        value = x.vector(0, LANES).fma(scale, shift)
        if self.activation == "gate":
            return _gate(value, x.vector(channels, LANES))
        if self.activation == "snake":
            return _snake(value, alpha_over_pi=first, inverse_alpha=second)
        if self.activation == "elu":
            return value.where(value > 0, exp2(value * math.log2(math.e)) - 1)
        return value.max(value * first)

    def _zero_sums(self, code: Code, height: int, stride: int) -> _Sums:
        zeros = code.zeros(I32 if self.int16_instruction else F32, LANES)
        starts = range(0, height * stride, stride)
        return {(row, half): Variable(zeros) for row in starts for half in (0, LANES)}

    def _accumulate(self, sums: _Sums, inputs: Array, weights: Array) -> None:
        """Adds the products of `_UNROLL` words of each row with as many rows of a panel."""
        for k in range(_UNROLL):
            vectors = {half: weights.vector(k * PANEL + half, LANES) for half in (0, LANES)}
            for (row, half), total in sums.items():
                factor = inputs[row + k].splat(LANES)
                total.value = self._multiply_add(vectors[half], factor, total.value)

    def _multiply_add(self, weights: Value, inputs: Value, total: Value) -> Value:
        if self.int16_instruction:
            return int16.dot_accumulate(self.int16_instruction, weights, inputs, total)
        return weights.fma(inputs, total)

    def _prefetch_output_row(
        self, row: Value, arrays: dict[str, Array], integers: dict[str, Value]
    ) -> None:
        """Asks for a row of the output and of the residuals, which are seldom in a near cache."""
        starts = [
            arrays["y"] + row * self.out_channels,
            arrays["residual_a"] + row * integers["stride_a"],
            arrays["residual_b"] + row * integers["stride_b"],
        ]
        for at in row.code.range(
            integers["first_column"], integers["end_column"], _CACHE_LINE_FLOATS
        ):
            for start in starts:
                (start + at).prefetch()

    def _add_to_moments(self, value: Value, at: Value, arrays: dict[str, Array]) -> None:
        # The moments are about the first row. About zero, a large mean would round them away.
        deviation = value - arrays["y"].vector(at, LANES)
        sums = arrays["moments"]
        squares = sums + self.out_channels
        sums[at] = sums.vector(at, LANES) + deviation
        squares[at] = deviation.fma(deviation, squares.vector(at, LANES))


@dataclass(frozen=True)
class DirectKernel(ConvolutionKernel):
    """The plain sum. In int16, all the input rows of a group share one scale."""

    tiling: Direct

    @cached_property
    def scratch_floats(self) -> int:
        return self._max_input_rows * (self.in_channels + self._row_words)

    @property
    def _max_input_rows(self) -> int:
        return _DIRECT_GROUP_ROWS + MAX_DILATION * (self.tiling.taps - 1)

    def group_rows(self, dilation: int) -> int:
        return _DIRECT_GROUP_ROWS

    def num_blocks(self, num_groups: int, dilation: int) -> int:
        return num_groups

    def panels(self, by_tap: np.ndarray) -> np.ndarray:
        return by_tap.transpose(1, 0, 2, 3).reshape(by_tap.shape[1], -1, PANEL)

    def _emit(self, code: Code, arrays: dict[str, Array], integers: dict[str, Value]) -> None:
        taps = self.tiling.taps
        channels = self.in_channels
        columns = (integers["first_column"], integers["end_column"])
        for group in code.range(0, integers["num_groups"]):
            start = group * _DIRECT_GROUP_ROWS
            count = (integers["rows_left"] - start).min(_DIRECT_GROUP_ROWS)
            num_passes = (count + (_DIRECT_HEIGHT - 1)) // _DIRECT_HEIGHT
            num_rows = num_passes * _DIRECT_HEIGHT + integers["dilation"] * (taps - 1)
            rows = arrays["scratch"]
            first_row = integers["first_row"] + start
            self._activate(arrays, integers["input_length"], first_row, num_rows, rows, channels)
            scale = None
            if self.int16_instruction:
                words = rows + self._max_input_rows * channels
                scale = int16.quantize_block(rows, words, num_rows, channels, taps, LANES)
                rows = words

            for column in code.range(*columns, PANEL):
                for row in code.range(0, count, _DIRECT_HEIGHT):
                    x = rows + row * self._row_words
                    products = self._multiply(x, arrays["weights"], column, integers, scale)
                    self._write(products, start + row, column, arrays, integers)

            with code.when(integers["wants_moments"] > 0):
                for row in code.range(start, start + count):
                    for at in code.range(*columns, LANES):
                        value = arrays["y"].vector(row * self.out_channels + at, LANES)
                        self._add_to_moments(value, at, arrays)

    def _multiply(
        self,
        x: Array,
        weights: Array,
        column: Value,
        integers: dict[str, Value],
        scale: Value | None,
    ) -> list[Value]:
        """Returns two vectors for each of `_DIRECT_HEIGHT` rows: their products with one panel."""
        code = x.code
        words = self._row_words
        depth = self.tiling.taps * words
        # In int16, the last word of a column of weights is its scale.
        panel = weights + column * (depth + bool(self.int16_instruction))
        sums = self._zero_sums(code, _DIRECT_HEIGHT, words)
        for tap in code.range(0, self.tiling.taps):
            inputs = x + tap * integers["dilation"] * words
            for word in code.range(0, words, _UNROLL):
                self._accumulate(sums, inputs + word, panel + (tap * words + word) * PANEL)
        if scale is None:
            return [total.value for total in sums.values()]
        scales = {half: panel.vector(depth * PANEL + half, LANES) * scale for half in (0, LANES)}
        return [sums[row, half].value.convert(F32, "sitofp") * scales[half] for row, half in sums]

    def _write(
        self,
        products: list[Value],
        first_row: Value,
        column: Value,
        arrays: dict[str, Array],
        integers: dict[str, Value],
    ) -> None:
        """Writes the rows of `products` that are within the output, with their other terms."""
        for index in range(_DIRECT_HEIGHT):
            row = first_row + index
            with row.code.when(row < integers["rows_left"]):
                for half in range(2):
                    at = column + half * LANES
                    value = _plus_terms(products[2 * index + half], row, at, arrays, integers)
                    arrays["y"][row * self.out_channels + at] = value


@dataclass(frozen=True)
class TiledKernel(ConvolutionKernel):
    """Takes fewer products than the plain sum, by Winograd's or Fourier's tiles.

    A block has few enough rows to stay in the cache through five passes: activation, input
    transform, products, output transform, and the sum with the bias and the residuals. With a
    dilation, each phase of time has its own tiles, and a group is one tile of each phase.
    """

    tiling: Tiling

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
        block_rows = min(_BLOCK_FLOATS // self._row_stride, _BLOCK_ROWS)
        fitting = block_rows // (MAX_DILATION * self.num_points)
        return MAX_DILATION * max(1, fitting)

    @cached_property
    def scratch_floats(self) -> int:
        activated = MAX_DILATION * self.tiling.span * self._row_stride
        return (self.num_points + 1) * self._point_stride + activated

    @property
    def _row_stride(self) -> int:
        # With a power of two as the stride, rows would compete for a few sets of the cache.
        return max(self.in_channels, self.out_channels) + _CACHE_LINE_FLOATS

    @property
    def _point_stride(self) -> int:
        return (self.max_tiles | 1) * self._row_stride

    @property
    def _column_words(self) -> int:
        """The 32-bit words of a column of weights. In int16, the last is its scale."""
        if self.int16_instruction:
            return self._row_words + 1
        return self._row_words

    def group_rows(self, dilation: int) -> int:
        return self.tile_rows * dilation

    def num_blocks(self, num_groups: int, dilation: int) -> int:
        num_blocks = math.ceil(num_groups / (self.max_tiles // dilation))
        if 1 < num_blocks < num_groups:
            num_blocks += num_blocks % 2  # With an even number, two cores finish together.
        return num_blocks

    def panels(self, by_tap: np.ndarray) -> np.ndarray:
        transform = self.tiling.kernel_transform().astype(np.float32)
        by_point = transform @ by_tap.reshape(len(by_tap), -1)
        return by_point.reshape(-1, self.in_channels, PANEL)

    def _emit(self, code: Code, arrays: dict[str, Array], integers: dict[str, Value]) -> None:
        num_groups = integers["num_groups"]
        max_groups = num_groups.like(self.max_tiles) // integers["dilation"]
        num_blocks = (num_groups + max_groups - 1) // max_groups
        for block in code.range(0, num_blocks):
            first_group = num_groups * block // num_blocks
            end_group = num_groups * (block + 1) // num_blocks
            self._emit_block(first_group, end_group - first_group, arrays, integers)

    def _emit_block(
        self,
        first_group: Value,
        num_groups: Value,
        arrays: dict[str, Array],
        integers: dict[str, Value],
    ) -> None:
        code = num_groups.code
        dilation = integers["dilation"]
        columns = (integers["first_column"], integers["end_column"])
        stride = self._row_stride

        # Each point's products take the place of the point before it, which has been used.
        products = arrays["scratch"]
        points = products + self._point_stride
        rows = points + self.num_points * self._point_stride
        group_rows = dilation * self.tile_rows

        # One group is activated at a time, so that its rows are transformed from the nearest cache.
        overlap = dilation * (self.tiling.taps - 1)
        input_length = integers["input_length"]
        first_row = integers["first_row"] + first_group * group_rows
        self._activate(arrays, input_length, first_row, overlap, rows, stride)
        new_rows = rows + overlap * stride
        for group in code.range(0, num_groups):
            first_new_row = first_row + overlap + group * group_rows
            self._activate(arrays, input_length, first_new_row, group_rows, new_rows, stride)
            for phase in code.range(0, dilation):
                tile_points = points + (group * dilation + phase) * stride
                self._transform_input(rows + phase * stride, dilation, tile_points)
            # The next group begins with this one's last rows.
            for at in code.range(0, overlap * stride, LANES):
                rows[at] = rows.vector(group_rows * stride + at, LANES)

        for point in code.range(0, self.num_points):
            at = point * self._point_stride
            matrix = arrays["weights"] + point * self._column_words * self.out_channels
            num_tiles = num_groups * dilation
            if self.int16_instruction:
                int16.quantize_rows(
                    points + at, num_tiles, stride, self.in_channels, LANES, spare=products + at
                )
            self._matmul(points + at, matrix, products + at, num_tiles, columns)

        for group in code.range(0, num_groups):
            for phase in code.range(0, dilation):
                tile = products + (group * dilation + phase) * stride
                self._transform_output(tile, dilation, rows + phase * stride, columns)
            group_start = (first_group + group) * group_rows
            group_end = (group_start + group_rows).min(integers["rows_left"])
            for row in code.range(group_start, group_end):
                self._write_row(rows + (row - group_start) * stride, row, arrays, integers)
                self._prefetch_output_row(row + group_rows, arrays, integers)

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
        sums = self._zero_sums(code, height, self._row_stride)
        for step in code.range(0, self._row_words // _UNROLL):
            for line in range(0, _UNROLL * PANEL // 2, _CACHE_LINE_FLOATS):
                (prefetch + step * prefetch_step + line).prefetch()
            self._accumulate(sums, x + step * _UNROLL, panel + step * (_UNROLL * PANEL))

        for (row, half), total in sums.items():
            value = total.value
            if self.int16_instruction:
                column_scales = panel.vector(self._row_words * PANEL + half, LANES)
                scales = column_scales * x[row + self.in_channels]
                value = value.convert(F32, "sitofp") * scales
            y[row + half] = value

    def _transform_output(
        self, products: Array, dilation: Value, rows: Array, columns: _Columns
    ) -> None:
        starts = [point * self._point_stride for point in range(self.num_points)]
        for at in rows.code.range(*columns, LANES):
            tile = [(products + at).vector(start, LANES) for start in starts]
            for row, value in enumerate(self.tiling.transform_output(tile)):
                (rows + at)[dilation * (row * self._row_stride)] = value

    def _write_row(
        self, products: Array, row: Value, arrays: dict[str, Array], integers: dict[str, Value]
    ) -> None:
        code = products.code
        for at in code.range(integers["first_column"], integers["end_column"], LANES):
            value = _plus_terms(products.vector(at, LANES), row, at, arrays, integers)
            arrays["y"][row * self.out_channels + at] = value
            with code.when(integers["wants_moments"] > 0):
                self._add_to_moments(value, at, arrays)


@cache
def compiled(kernel: ConvolutionKernel) -> Callable[..., None]:
    """Returns the kernel as a function of ARRAY_ARGUMENTS' addresses and INTEGER_ARGUMENTS."""
    object_code = PROCESSOR.compile_cached(str(kernel), kernel.source)
    return PROCESSOR.load(object_code, "block", len(ARRAY_ARGUMENTS) + len(INTEGER_ARGUMENTS))


def _plus_terms(
    products: Value, row: Value, at: Value, arrays: dict[str, Array], integers: dict[str, Value]
) -> Value:
    """Adds the residuals and the bias to a vector of the output."""
    first = arrays["residual_a"].vector(row * integers["stride_a"] + at, LANES)
    second = arrays["residual_b"].vector(row * integers["stride_b"] + at, LANES)
    return products + first + second + arrays["bias"].vector(at, LANES)


def _gate(x: Value, gate: Value) -> Value:
    """Returns `tanh(x) * sigmoid(gate)`, with one division."""
    growth = exp2(x * (2 / math.log(2)))
    return (growth - 1) / ((growth + 1) * (exp2(gate * (-1 / math.log(2))) + 1))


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
