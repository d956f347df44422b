"""Kernels that quantise a token's activations to 8 bits, and multiply them by packed weights.

The sums are of integers and exact, so they depend on neither the batch nor the instruction set.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from operator import add
from typing import NamedTuple

from llvmlite import ir

from omni_serve.kernels import int16
from omni_serve.kernels.code import (
    F32,
    I8,
    I16,
    I32,
    I64,
    LANES,
    ROUNDING,
    Array,
    Code,
    Value,
    Variable,
)
from omni_serve.kernels.int8.quantize import (
    HADAMARD_SIZE,
    MAX_ACTIVATION_NORM,
    MAX_ACTIVATION_PAIR,
    NORM_ROUNDING,
)
from omni_serve.kernels.int8.target import Int8Target

NUM_STREAMS = 4
"""A core reads memory half as fast again from four places at once as from one."""
MAX_TILE_TOKENS = 8

_VECTOR_BYTES = 4 * LANES
_TILE_TOKENS = {"avx512vnni": [MAX_TILE_TOKENS, 4], "avxvnni": [4, 2]}
"""How many tokens share a reading of a panel, where more than two are needed to fill the core."""
_TILE_PANELS = {"avx512vnni": 2}
"""How many panels share a reading of a token, where the registers hold more than one."""
_PREFETCH_MARGIN = 4096
"""Weights are prefetched at least this many bytes before they are needed."""


class _DotInstruction(NamedTuple):
    """An instruction that adds four 8-bit products to each 32-bit lane."""

    intrinsic: str
    registers_per_vector: int
    operand_dtype: ir.IntType


_DOT_INSTRUCTIONS = {
    "avx512vnni": _DotInstruction("llvm.x86.avx512.vpdpbusd.512", 1, I32),
    "avxvnni": _DotInstruction("llvm.x86.avx512.vpdpbusd.256", 2, I32),
    "dotprod": _DotInstruction("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, I8),
}


class QuantizedRows(NamedTuple):
    """The input of a linear layer, with a row for each token.

    The weights' zero point adds to each sum. The corrections take that off again.
    """

    integers: Array
    group_corrections: Array
    """For each 16 inputs, two int16: one for each group. Only AVX2 needs them."""
    scales: Array
    """For each token, its scale as a float, and its whole row's correction as an int32."""


class _Panel(NamedTuple):
    weights: Array
    outputs: Array


def hadamard_rotate(code: Code, row: Array, size: Value) -> None:
    """Multiplies each 64 numbers of a row by the Hadamard matrix, in place."""
    for at in code.range(0, size, HADAMARD_SIZE):
        offsets = range(0, HADAMARD_SIZE, LANES)
        a, b, c, d = (row.vector(at + offset) * HADAMARD_SIZE**-0.5 for offset in offsets)
        first_sum = a + b
        first_difference = a - b
        second_sum = c + d
        second_difference = c - d
        vectors = [
            first_sum + second_sum,
            first_difference + second_difference,
            first_sum - second_sum,
            first_difference - second_difference,
        ]
        for offset, x in zip(offsets, vectors, strict=True):
            for distance in (1, 2, 4, 8):
                signs = [-1 if lane & distance else 1 for lane in range(LANES)]
                x = x.fma(code.constant(F32, signs), x.butterfly(distance))
            row[at + offset] = x


def quantize_row(
    code: Code,
    cpu: Int8Target,
    row: Array,
    size: Value,
    integers: Array,
    group_corrections: Array,
    scales: Array,
) -> None:
    """Writes one token's QuantizedRows, at the finest scale that keeps the bounds in `quantize`."""
    peaks = Variable(code.zeros())
    squared_norms = Variable(code.zeros())
    for at in code.range(0, size, LANES):
        x = row.vector(at)
        pairs = (x + x.butterfly(1)).abs() * (127 / (MAX_ACTIVATION_PAIR - 1))
        peaks.value = peaks.value.max(pairs.max(x.abs()))
        squared_norms.value = squared_norms.value.max(_group_sums(x * x))
    largest_norm = squared_norms.value.reduce(Value.max).sqrt()
    scale = largest_norm / (MAX_ACTIVATION_NORM - NORM_ROUNDING)
    scale = scale.max(peaks.value.reduce(Value.max) / 127) + 1e-30
    scales[0] = scale

    inverse_scale = scale.reciprocal()
    row_correction = Variable(code.zeros(I32))
    for at in code.range(0, size, LANES):
        rounded = row.vector(at).fma(inverse_scale, ROUNDING)
        quantized = rounded.bitcast(I32, LANES).convert(I8, "trunc")
        integers[at] = quantized
        corrections = quantized.convert(I32, "sext") * -cpu.zero_point
        row_correction.value += corrections
        if cpu.dot_product == "avx2":
            by_group = _group_sums(corrections).shuffle([0, 2])
            group_corrections[at // LANES] = by_group.convert(I16, "trunc")
    scales.view(I32)[1] = row_correction.value.reduce(add)


def _group_sums(x: Value) -> Value:
    """Returns in each lane the sum of that lane's group of eight."""
    for distance in (1, 4, 8):
        x = x + x.butterfly(distance)
    return x


def multiply_panels(
    code: Code,
    cpu: Int8Target,
    matrix: Array,
    num_panels: Value,
    start: Value,
    end: Value,
    num_tokens: Value,
    outputs: Array,
    integers: Array,
    group_corrections: Array,
    scales: Array,
    in_features: Value,
) -> None:
    """Multiplies every token by a share of a matrix. `start` and `end` count panels in fours."""
    inputs = QuantizedRows(integers, group_corrections, scales)
    out_features = num_panels * LANES

    def panel(index: Value) -> _Panel:
        return _Panel(matrix + index * _panel_bytes(in_features), outputs + index * LANES)

    # A single token is bound by memory, so it reads from each quarter of the matrix at once.
    with code.when(num_tokens < 2):
        quarter = num_panels // NUM_STREAMS
        for index in code.range(start, end):
            panels = [panel(index + quarter * stream) for stream in range(NUM_STREAMS)]
            _multiply_tile(cpu, panels, [index.like(0)], inputs, in_features, out_features)

    # Several tokens prefetch the weights, and that is quickest with one panel from each half.
    with code.when(num_tokens > 1):
        for index in code.range(2 * start, 2 * end):
            pair = [panel(index), panel(index + num_panels // 2)]
            _multiply_pair(cpu, pair, num_tokens, inputs, in_features, out_features)


def _panel_bytes(in_features: Value) -> Value:
    return (in_features + 8) * LANES  # An output has a scale and a bias of 4 bytes each.


def _multiply_pair(
    cpu: Int8Target,
    pair: Sequence[_Panel],
    num_tokens: Value,
    inputs: QuantizedRows,
    in_features: Value,
    out_features: Value,
) -> None:
    """Multiplies every token by two panels, and prefetches what follows each at an even pace."""
    code = in_features.code
    tile_heights = _TILE_TOKENS.get(cpu.dot_product, [2, 1])
    tile_panels = _TILE_PANELS.get(cpu.dot_product, 1)
    # The first tile reads a whole panel, in which time only a share of one can be prefetched.
    panel_bytes = _panel_bytes(in_features)
    share = panel_bytes * num_tokens.min(tile_heights[0]) * tile_panels // (2 * num_tokens)
    prefetch_offset = Variable(panel_bytes - share + _PREFETCH_MARGIN)

    done = code.constant(I64, 0)
    for height, next_height in pairwise([*tile_heights, 0]):
        # This height also takes a remainder that the next cannot hold, and then repeats a token.
        num_tiles = (num_tokens - done + (height - 1 - next_height)) // height
        end = num_tokens.min(done + num_tiles * height)
        pace = ((end - done).min(height) * _VECTOR_BYTES + num_tokens - 1) // num_tokens

        def prefetch(pace: Value = pace) -> None:
            for _ in range(2):
                for panel in pair:
                    (panel.weights + prefetch_offset.value).prefetch()
                prefetch_offset.value += pace

        for first_panel in range(0, len(pair), tile_panels):
            panels = pair[first_panel : first_panel + tile_panels]
            for token in code.range(done, end, height):
                tokens = [(token + offset).min(end - 1) for offset in range(height)]
                _multiply_tile(cpu, panels, tokens, inputs, in_features, out_features, prefetch)
        done = end


def _multiply_tile(
    cpu: Int8Target,
    panels: Sequence[_Panel],
    tokens: Sequence[Value],
    inputs: QuantizedRows,
    in_features: Value,
    out_features: Value,
    prefetch: Callable[[], None] | None = None,
) -> None:
    """Multiplies each token by each panel. `prefetch` emits its code in the inner loop."""
    code = in_features.code
    if cpu.dot_product == "avx2":  # There, `dot` corrects each group's sum.
        initial = [code.zeros(I32)] * len(tokens)
    else:
        initial = [inputs.scales.view(I32)[2 * token + 1].splat() for token in tokens]
    sums = [[Variable(value) for value in initial] for _ in panels]

    for step in code.range(0, in_features // LANES):
        panel_weights = []
        for panel in panels:
            if prefetch:
                prefetch()
            start = panel.weights + step * (4 * _VECTOR_BYTES)
            panel_weights.append([start.vector(n * _VECTOR_BYTES, _VECTOR_BYTES) for n in range(4)])
        for index, token in enumerate(tokens):
            fours = (inputs.integers + token * in_features).view(I32) + step * 4
            activations = [fours[n].splat().bitcast(I8, _VECTOR_BYTES) for n in range(4)]
            corrections = inputs.group_corrections[token * (in_features // LANES) + step]
            for weights, totals in zip(panel_weights, sums, strict=True):
                total = totals[index]
                total.value = dot(cpu, total.value, weights, activations, corrections)

    for panel, totals in zip(panels, sums, strict=True):
        floats = (panel.weights + in_features * LANES).view(F32)
        weight_scales = floats.vector(0)
        biases = floats.vector(LANES)
        for token, total in zip(tokens, totals, strict=True):
            scaled = total.value.convert(F32, "sitofp") * inputs.scales[2 * token]
            panel.outputs[token * out_features] = scaled.fma(weight_scales, biases)


def dot(
    cpu: Int8Target,
    total: Value,
    weights: Sequence[Value],
    activations: Sequence[Value],
    group_corrections: Value,
) -> Value:
    """Adds 16 products to each lane of `total`, four from each pair of vectors."""
    pairs = zip(weights, activations, strict=True)
    if cpu.dot_product == "avx2":
        narrow = ir.VectorType(I16, 16)
        wide = ir.VectorType(I32, 8)
        sums = group_corrections.splat().bitcast(I16, 32)
        for weight, activation in pairs:
            sums += _per_register("llvm.x86.avx2.pmadd.ub.sw", 2, narrow, weight, activation)
        return total + _per_register("llvm.x86.avx2.pmadd.wd", 2, wide, sums, sums.like(1))

    if cpu.dot_product in _DOT_INSTRUCTIONS:
        intrinsic, num_registers, dtype = _DOT_INSTRUCTIONS[cpu.dot_product]
        result = ir.VectorType(I32, LANES // num_registers)
        for pair in pairs:
            operands = [vector.bitcast(dtype, 8 * _VECTOR_BYTES // dtype.width) for vector in pair]
            total = _per_register(intrinsic, num_registers, result, total, *operands)
        return total

    # The bounds in `quantize` keep a group's sum within 16 bits, so widening can wait until then.
    sums = total.code.zeros(I16, _VECTOR_BYTES)
    for weight, activation in pairs:
        sums += weight.convert(I16, "sext") * activation.convert(I16, "sext")
    return total + _add_neighbours(_add_neighbours(sums).convert(I32, "sext"))


def _add_neighbours(x: Value) -> Value:
    """Returns half as many lanes, each the sum of two adjacent ones."""
    return x.shuffle(range(0, x.lanes, 2)) + x.shuffle(range(1, x.lanes, 2))


def dot_pairs(cpu: Int8Target, total: Value, first: Value, second: Value) -> Value:
    """Adds two products to each lane of `total`, from two vectors of 16-bit integers."""
    intrinsic = int16.instruction(cpu)
    if intrinsic is None:
        return total + _add_neighbours(first.convert(I32, "sext") * second.convert(I32, "sext"))
    if "+avx512f" in cpu.features:
        return int16.dot_accumulate(intrinsic, first, second, total)
    halves = []
    for start in (0, LANES):
        factors = [vector.shuffle(range(start, start + LANES)) for vector in (first, second)]
        half = total.shuffle(range(start // 2, (start + LANES) // 2))
        halves.append(int16.dot_accumulate(intrinsic, factors[0], factors[1], half))
    return halves[0].shuffle(range(LANES), halves[1])


def _per_register(intrinsic: str, num_registers: int, result: ir.Type, *vectors: Value) -> Value:
    """Applies an intrinsic to each register's share of the vectors, and joins the results."""
    code = vectors[0].code
    parts = []
    for index in range(num_registers):
        operands = []
        for vector in vectors:
            lanes = vector.lanes // num_registers
            operands.append(vector.shuffle(range(index * lanes, (index + 1) * lanes)))
        parts.append(code.external(intrinsic, result, *operands))
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [low.shuffle(range(2 * low.lanes), high) for low, high in pairs]
    return parts[0]
