"""What all models' passes share. Each is one function, which any number of threads may enter."""

from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir

from omni_serve.kernels.code import (
    F32,
    I8,
    I32,
    I64,
    LANES,
    POINTER,
    Array,
    Code,
    Value,
    Variable,
)
from omni_serve.kernels.int8 import products
from omni_serve.kernels.int8.attention import Attention
from omni_serve.kernels.int8.layout import padded
from omni_serve.kernels.int8.target import Target

_SPINS = 2000
"""A thread that has looked this often for the others to finish offers its core between looks."""


class _Team:
    """Threads take items of work by number, and none starts a phase before the last is done.

    They wait for work, never for each other. So one that comes late, or has lost its core between
    items, holds nobody up, and one that comes after the end reads only its arguments and counters.
    """

    def __init__(self, counters: Array) -> None:
        self._code, self._taken, self._done = counters.code, counters.raw, (counters + 16).raw
        self._end = Variable(self._code.constant(I64, 0))

    def share(self, count: Value) -> Iterator[Value]:
        code, builder, start = self._code, self._code.builder, self._end.value
        self._end.value = end = start + count
        item = Variable(self._read(self._taken))
        for _ in code.repeat(lambda: item.value < end):
            tried = builder.cmpxchg(self._taken, item.value.raw, (item.value + 1).raw, "monotonic")
            with code.when(Value(code, builder.extract_value(tried, 1))):
                yield item.value - start
                builder.atomic_rmw("add", self._done, I64(1), "release")
            item.value = self._read(self._taken)
        looks = Variable(code.constant(I64, _SPINS))
        for _ in code.repeat(lambda: self._read(self._done) < end):
            looks.value -= 1
            with code.when(looks.value < 0):
                code.external("sched_yield", I32)

    def _read(self, counter: ir.Value) -> Value:
        return Value(self._code, self._code.builder.load_atomic(counter, "acquire", 8, typ=I64))


class Record:
    """Weights in memory, as one of NumPy's structured types describes them."""

    def __init__(self, start: Array, fields: Any) -> None:
        self._start, self.fields = start, fields

    def at(self, name: str) -> Array:
        return self._start + self.fields.fields[name][1]

    def part(self, name: str, index: Value | int = 0) -> "Record":
        fields = self.fields[name].base
        return Record(self.at(name) + index * fields.itemsize, fields)

    def floats(self, name: str) -> Array:
        return self.at(name).of(F32)


class Pass:
    """`forward(arguments, counters, scores)`. Threads share the counters, which start at zero.

    A product reads the `codes` that `quantise` has left. What follows it goes a token at a time.
    """

    def __init__(self, cpu: Target, arguments: Sequence[str]) -> None:
        self.code = code = Code(ir.Module(), "forward", [POINTER] * 3)
        table, counters, self._scores = (
            Array(code, raw, kind)
            for raw, kind in zip(code.function.args, (I64, I64, F32), strict=True)
        )
        self.given = {name: table[n] for n, name in enumerate(arguments)}
        self.cpu, self.tokens, self.share = cpu, self.given["tokens"], _Team(counters).share

    def source(self) -> str:
        self.code.builder.ret_void()
        return str(self.code.function.module)

    def array(self, name: str, kind: ir.Type = F32) -> Array:
        return Array.at(self.given[name], kind)

    def attend(self, attention: Attention) -> None:
        """Into `attended`."""
        tiles, rows = self.given["tiles"], self.array("tile_rows", I64)
        for item in self.share(tiles * attention.heads.of_keys):
            first, count = (rows[item % tiles * 2 + n] for n in range(2))
            attention.attend(item // tiles, first, count, self._scores, self.array("attended"))

    def quantise(self, row: Array, size: int, token: Value, rotated: bool = False) -> None:
        """Make `row` the input of the next product for `token`. It is rotated in place."""
        codes, excess, scales = self._inputs()
        size = padded(size)
        if not rotated:
            self.code.call(products.rotate, row, size)
        own = codes + token * size, excess + token * (size // LANES), scales + token * 2
        self.code.call(products.quantise, self.cpu, row, size, *own)

    def product(self, own: Record, name: str, into: Array, tokens: Value) -> int:
        """Returns the length of a row of results."""
        matrix = own.fields[name]
        (count,), size = matrix.shape, matrix.base["codes"].itemsize // LANES
        apart = count // products.STREAMS
        # Memory likes long runs, and a thread that is held up should hold little.
        pieces = (self.given["threads"] * (tokens + 7) // 8).min(apart)
        for piece in self.share(pieces):
            for n in self.code.range(piece * apart // pieces, (piece + 1) * apart // pieces):
                panel = own.at(name) + n * matrix.base.itemsize
                arguments = panel, apart, tokens, into + n * LANES, *self._inputs(), size
                self.code.call(products.multiply, self.cpu, *arguments)
        return count * LANES

    def _inputs(self) -> tuple[Array, Array, Array]:
        return self.array("codes", I8), self.array("excess", I32), self.array("scales")
