"""Products of 16-bit integers, which x86 does two to a lane where it does one of floats.

Each row and each column has a scale, which brings it to a fixed length. A sum is at most the
product of the two lengths, so it fits in 32 bits. A word holds two integers whose channels are a
vector apart, so that packing them crosses no lanes.
"""

from functools import reduce
from operator import add

import numpy as np

from omni_serve.kernels.code import F32, I16, I32, ROUNDING, Array, Value
from omni_serve.kernels.processor import Processor

_ROW_LENGTH, _COLUMN_LENGTH = 32_700, 65_000
"""Their product leaves room for the rounding of 40,000 channels."""
_PLAIN = "llvm.x86.avx2.pmadd.wd"


def instruction(processor: Processor) -> str | None:
    """None where floats are as fast: without VNNI, AVX-512 takes two turns for the two products."""
    has = processor.features
    # No sum saturates, but for Intel's processors LLVM splits the plain form into two instructions.
    if "+avx512f" in has:
        return "llvm.x86.avx512.vpdpwssds.512" if "+avx512vnni" in has else None
    if "+avxvnni" in has:
        return "llvm.x86.avx512.vpdpwssds.256"
    return _PLAIN if "+avx2" in has else None


def pairs_plus(name: str, weights: Value, pair: Value, total: Value) -> Value:
    code, kind, lanes = total.code, total.raw.type, total.lanes
    if name == _PLAIN:
        both = (one.bits(I16, 2 * lanes) for one in (weights, pair))
        return (total + code.external(name, kind, *both)).held()
    return code.external(name, kind, total, weights.bits(I32, lanes), pair.bits(I32, lanes))


def shorten(rows: Array, count: Value, stride: int, size: int, lanes: int) -> None:
    """Rewrites rows of floats in place. Each one's scale goes after its floats."""
    code = rows.code
    # In two passes, so that one row's root and division are done while the next is read.
    for n in code.range(0, count):
        row, squares = rows + n * stride, [code.constant(F32, [0] * lanes)] * 4
        for c in range(0, size, lanes):
            x = row.vector(c, lanes)
            squares = [*squares[1:], x.fma(x, squares[0])]
        scale = reduce(add, squares).fold(add).apply("sqrt") * (1 / _ROW_LENGTH) + 1e-20
        row[size], row[size + 1] = scale, scale.like(1) / scale
    for n in code.range(0, count):
        row = rows + n * stride
        inverse = row[size + 1]
        for c in range(0, size, 2 * lanes):
            low, high = (row.vector(c + at, lanes).fma(inverse, ROUNDING) for at in (0, lanes))
            low, high = (x.bits(I16, 2 * lanes) for x in (low, high.bits(I32, lanes) * 65_536))
            row.of(I16)[c] = low.pick((n + n % 2 * 2 * lanes for n in range(2 * lanes)), high)


def pack(panels: np.ndarray, made: np.ndarray) -> None:
    """Writes each of `panels` [inputs, outputs] as rows of words, and a last row of scales."""
    count, _, outputs = panels.shape
    lengths = np.sqrt(np.einsum("pio,pio->po", panels, panels))
    scales = np.maximum(lengths / _COLUMN_LENGTH, np.abs(panels).max(axis=1) / 32_767) + 1e-15
    whole = np.rint(panels / scales[:, None]).reshape(count, -1, 2, outputs // 2, outputs)
    made[:, -1] = scales
    pairs = made[:, :-1].view(np.int16).reshape(count, -1, outputs // 2, outputs, 2)
    pairs[...] = whole.transpose(0, 1, 3, 4, 2)
