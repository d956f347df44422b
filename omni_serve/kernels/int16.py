"""Products of 16-bit integers, of which x86 does two in a lane where it does one of floats.

Each row and each column has a scale that brings it to a fixed length. A sum is at most the product
of the two lengths, so it fits in 32 bits. A 32-bit word holds two integers whose channels are a
vector apart, so that packing them crosses no lanes.
"""

from functools import reduce
from operator import add

import numpy as np

from omni_serve.kernels.code import I16, I32, ROUNDING, Array, Value, Variable
from omni_serve.kernels.processor import Processor

# The product of these lengths leaves room for the rounding errors of 40,000 channels.
_ROW_LENGTH = 32_700
_COLUMN_LENGTH = 65_000
_AVX2_INSTRUCTION = "llvm.x86.avx2.pmadd.wd"


def instruction(processor: Processor) -> str | None:
    """Returns the processor's intrinsic for int16 products, or None if floats are as fast."""
    features = processor.features
    # No sum saturates. The saturating form is used because LLVM splits the plain one into two
    # instructions for Intel's processors.
    if "+avx512vnni" in features:
        return "llvm.x86.avx512.vpdpwssds.512"
    if "+avx512f" in features:  # Without VNNI, the two products take two instructions.
        return None
    if "+avxvnni" in features:
        return "llvm.x86.avx512.vpdpwssds.256"
    if "+avx2" in features:
        return _AVX2_INSTRUCTION
    return None


def dot_accumulate(intrinsic: str, weights: Value, inputs: Value, total: Value) -> Value:
    """Adds to each lane of `total` the products of the two int16 pairs in that lane."""
    code = total.code
    lanes = total.lanes
    if intrinsic == _AVX2_INSTRUCTION:
        weights = weights.bitcast(I16, 2 * lanes)
        inputs = inputs.bitcast(I16, 2 * lanes)
        return (total + code.external(intrinsic, total.raw.type, weights, inputs)).pin_to_register()
    weights = weights.bitcast(I32, lanes)
    inputs = inputs.bitcast(I32, lanes)
    return code.external(intrinsic, total.raw.type, total, weights, inputs)


def quantize_rows(
    rows: Array, count: Value, stride: int, size: int, lanes: int, spare: Array
) -> None:
    """Rewrites rows of `size` floats as int16, in place. A row's scale goes after its floats.

    `spare` is room for twice `count + lanes` floats.
    """
    code = rows.code
    scales = spare
    inverse_scales = spare + count + lanes
    for index in code.range(0, count):
        row = rows + index * stride
        vectors = [row.vector(at, lanes) for at in range(0, size, lanes)]
        squares = [x * x for x in vectors[:4]]
        for x in vectors[4:]:
            squares = [*squares[1:], x.fma(x, squares[0])]
        scales[index] = reduce(add, squares).reduce(add)

    # Roots and divisions are slow, so those of many rows are taken at once.
    for index in code.range(0, count, lanes):
        scale = scales.vector(index, lanes).sqrt() * (1 / _ROW_LENGTH) + 1e-20
        scales[index] = scale
        inverse_scales[index] = scale.reciprocal()

    for index in code.range(0, count):
        row = rows + index * stride
        row[size] = scales[index]
        _pack_row(row, row, inverse_scales[index], size, lanes)


def quantize_block(
    rows: Array, out: Array, count: Value, size: int, taps: int, lanes: int
) -> Value:
    """Writes contiguous rows of `size` floats to `out` as int16, and returns their one scale.

    The scale brings any `taps` of the rows together to no more than a row's fixed length.
    """
    code = rows.code
    # The sum of each lane's largest share bounds every row, with no sum across lanes for each.
    largest = Variable(code.zeros(lanes=lanes))
    for index in code.range(0, count):
        vectors = [rows.vector(index * size + at, lanes) for at in range(0, size, lanes)]
        largest.value = reduce(add, [x * x for x in vectors]).max(largest.value)
    scale = (largest.value.reduce(add) * taps).sqrt() * (1 / _ROW_LENGTH) + 1e-20
    inverse_scale = scale.reciprocal()
    for index in code.range(0, count):
        _pack_row(rows + index * size, out + index * (size // 2), inverse_scale, size, lanes)
    return scale


def _pack_row(row: Array, out: Array, inverse_scale: Value, size: int, lanes: int) -> None:
    # Even int16 lanes come from the first vector, and odd ones from the second.
    interleaved = [lane + lane % 2 * 2 * lanes for lane in range(2 * lanes)]
    for at in range(0, size, 2 * lanes):
        low = row.vector(at, lanes).fma(inverse_scale, ROUNDING)
        high = row.vector(at + lanes, lanes).fma(inverse_scale, ROUNDING)
        high = high.bitcast(I32, lanes) * 65_536
        low = low.bitcast(I16, 2 * lanes)
        out.view(I16)[at] = low.shuffle(interleaved, high.bitcast(I16, 2 * lanes))


def quantize_panels(panels: np.ndarray, out: np.ndarray) -> None:
    """Writes each of `panels`, [inputs, outputs], as rows of int16 pairs and a row of scales."""
    count, _, outputs = panels.shape
    lanes = outputs // 2
    lengths = np.sqrt(np.einsum("pio,pio->po", panels, panels))
    peaks = np.abs(panels).max(axis=1)
    scales = np.maximum(lengths / _COLUMN_LENGTH, peaks / 32_767) + 1e-15
    integers = np.rint(panels / scales[:, None]).reshape(count, -1, 2, lanes, outputs)
    out[:, -1] = scales
    pairs = out[:, :-1].view(np.int16).reshape(count, -1, lanes, outputs, 2)
    pairs[...] = integers.transpose(0, 1, 3, 4, 2)
