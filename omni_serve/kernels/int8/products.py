"""Kernels that bring a token's activations to 8 bits, and multiply them by weights.

The sums are of integers and exact, so they depend on neither the batch nor the instructions.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from llvmlite import ir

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
from omni_serve.kernels.int8 import layout
from omni_serve.kernels.int8.layout import BLOCK
from omni_serve.kernels.int8.target import Target

STREAMS = 4
"""A core reads memory half as fast again from four places at once as from one."""
_TOKENS = {"avx512vnni": [8, 4, 2], "avxvnni": [4, 2]}
"""How many share a reading of a panel, where it takes more than two to keep the core busy."""
_DOTS = {
    "avx512vnni": ("llvm.x86.avx512.vpdpbusd.512", 1, I32),
    "avxvnni": ("llvm.x86.avx512.vpdpbusd.256", 2, I32),
    "dotprod": ("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, I8),
}
"""Instructions that add four products to each lane: their registers to a vector, and what LLVM
calls their operands."""


def rotate(code: Code, row: Array, size: Value) -> None:
    """Multiply each block by a Hadamard matrix, in place."""
    for at in code.range(0, size, BLOCK):
        a, b, c, d = (row.vector(at + n) * BLOCK**-0.5 for n in range(0, BLOCK, LANES))
        a, b, c, d = a + b, a - b, c + d, c - d
        for n, x in enumerate([a + c, b + d, a - c, b - d]):
            for distance in (1, 2, 4, 8):
                signs = code.constant(F32, [-1 if lane & distance else 1 for lane in range(LANES)])
                x = x.fma(signs, x.swapped(distance))
            row[at + n * LANES] = x


def quantise(
    code: Code, cpu: Target, row: Array, size: Value, codes: Array, excess: Array, scale: Array
) -> None:
    """Write a row's `codes`, at the finest scale that keeps the bounds in `layout`.

    The weights' zero adds to each sum. `excess` takes that off each group's, and `scale[1]` off
    the whole row's.
    """
    peak, squares = Variable(code.zeros()), Variable(code.zeros())
    for at in code.range(0, size, LANES):
        x = row.vector(at)
        pairs = (x + x.swapped(1)).apply("fabs") * (127 / (layout.LARGEST_PAIR - 1))
        peak.value = peak.value.max(pairs.max(x.apply("fabs")))
        squares.value = squares.value.max(_by_group(x * x))
    longest = squares.value.fold(Value.max).apply("sqrt")
    step = longest / (layout.ACTIVATIONS_NORM - layout.NORM_ROUNDING)
    scale[0] = step = step.max(peak.value.fold(Value.max) / 127) + 1e-30
    inverse, total = step.like(1) / step, Variable(code.zeros(I32))
    for at in code.range(0, size, LANES):
        small = row.vector(at).fma(inverse, ROUNDING).bits(I32, LANES).to(I8, "trunc")
        codes[at] = small
        amounts = small.to(I32, "sext") * -cpu.zero
        total.value += amounts
        excess[at // LANES] = _by_group(amounts).pick([0, 2]).to(I16, "trunc")
    scale.of(I32)[1] = total.value.fold(add)


def _by_group(x: Value) -> Value:
    """In each lane, the sum of its group."""
    return reduce(lambda x, distance: x + x.swapped(distance), (1, 4, 8), x)


@dataclass(frozen=True)
class Inputs:
    """What `quantise` has written for some tokens."""

    codes: Array
    excess: Array
    scales: Array
    size: Value


def multiply(
    code: Code,
    cpu: Target,
    first: Array,
    apart: Value,
    tokens: Value,
    results: Array,
    *rest: Any,
) -> None:
    """A panel from each quarter of a matrix, `apart` panels apart, by the `Inputs` in `rest`."""
    inputs, stride = Inputs(*rest), apart * (STREAMS * LANES)
    length = (inputs.size + 8) * LANES  # in bytes, with its scales and biases

    def panel(stream: Value | int) -> tuple[Array, Array]:
        return first + apart * stream * length, results + apart * stream * LANES

    # The next panels are fetched at an even pace meanwhile, or memory would stand idle.
    ahead, done = Variable(length), code.constant(I64, 0)
    for count in _TOKENS.get(cpu.products, [2]):
        pace, end = (tokens + (64 * count - 1)) // tokens, tokens - tokens % count
        for stream in code.range(0, STREAMS):
            for token in code.range(done, end, count):
                for _ in _tile(
                    cpu, [panel(stream)], [token + n for n in range(count)], inputs, stride
                ):
                    for n in range(STREAMS):
                        (panel(n)[0] + ahead.value).prefetch()
                    ahead.value += pace
        done = end
    with code.when(done < tokens):
        for _ in _tile(cpu, [panel(n) for n in range(STREAMS)], [done], inputs, stride):
            pass


def _tile(
    cpu: Target,
    panels: Sequence[tuple[Array, Array]],
    tokens: Sequence[Value],
    inputs: Inputs,
    stride: Value,
) -> Iterator[None]:
    """Each panel, given with its results, by each token. It yields within the loop over inputs."""
    code, size = stride.code, inputs.size
    starts = [inputs.scales.of(I32)[2 * token + 1].spread() for token in tokens]
    starts = [code.zeros(I32)] * len(tokens) if cpu.products == "avx2" else starts
    sums = [[Variable(start) for start in starts] for _ in panels]
    for at in code.range(0, size // LANES):
        yield
        for (panel, _), totals in zip(panels, sums, strict=True):
            weights = [(panel + at * 256).vector(64 * n, 64) for n in range(4)]
            for token, total in zip(tokens, totals, strict=True):
                own = (inputs.codes + token * size).of(I32) + at * 4
                fours = [own[n].spread().bits(I8, 64) for n in range(4)]
                excess = inputs.excess[token * (size // LANES) + at]
                total.value = dot(cpu, total.value, weights, fours, excess)
    for (panel, results), totals in zip(panels, sums, strict=True):
        scales, biases = ((panel + size * LANES).of(F32).vector(n) for n in (0, LANES))
        for token, total in zip(tokens, totals, strict=True):
            scaled = total.value.to(F32, "sitofp") * inputs.scales[2 * token]
            results[token * stride] = scaled.fma(scales, biases)


def dot(
    cpu: Target, total: Value, weights: Sequence[Value], inputs: Sequence[Value], excess: Value
) -> Value:
    """Add 16 products to each lane of `total`."""
    if cpu.products == "avx2":
        short = excess.spread().bits(I16, 32)
        for pair in zip(weights, inputs, strict=True):
            short += _in_registers("llvm.x86.avx2.pmadd.ub.sw", 2, ir.VectorType(I16, 16), *pair)
        wide = ir.VectorType(I32, 8)
        return total + _in_registers("llvm.x86.avx2.pmadd.wd", 2, wide, short, short.like(1))
    for pair in zip(weights, inputs, strict=True):
        if cpu.products in _DOTS:
            name, registers, kind = _DOTS[cpu.products]
            operands = (one.bits(kind, 512 // kind.width) for one in pair)
            result = ir.VectorType(I32, LANES // registers)
            total = _in_registers(name, registers, result, total, *operands)
        else:
            each = pair[0].to(I32, "zext" if cpu.zero else "sext") * pair[1].to(I32, "sext")
            total = reduce(add, (each.pick(range(n, 64, 4)) for n in range(4)), total)
    return total


def _in_registers(name: str, count: int, result: ir.Type, *vectors: Value) -> Value:
    """An instruction on each of `count` equal parts of the vectors."""
    parts = []
    for n in range(count):
        cut = (v.pick(range(n * v.lanes // count, (n + 1) * v.lanes // count)) for v in vectors)
        parts.append(vectors[0].code.external(name, result, *cut))
    while len(parts) > 1:
        parts = [
            a.pick(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2], strict=True)
        ]
    return parts[0]
