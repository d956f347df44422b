"""Vector code written in Python, for LLVM to compile.

A kernel is a function that is run once, on `Value`s and `Array`s, and each operation on those adds
an instruction. So Python's own loops are unrolled, and those of `Code` are loops in the result.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partialmethod
from typing import Any

from llvmlite import ir

LANES = 16
"""Of a vector. LLVM cuts it into as many registers as the processor needs."""
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, POINTER = ir.HalfType(), ir.FloatType(), ir.PointerType()
ROUNDING = 1.5 * 2**23
"""Adding it to a float leaves the nearest integer in the low bits."""


class Value:
    """A number or a vector. Beside a vector, a number stands for each lane. None is negative
    where `//` or `%` is used."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw
        self.lanes: int = getattr(raw.type, "count", 0)
        self.kind = raw.type.element if self.lanes else raw.type

    def _with(self, for_ints: str, for_floats: str, other: "Value | float", *how: str) -> "Value":
        emit = getattr(self.code.builder, for_floats if self.kind == F32 else for_ints)
        return Value(self.code, emit(*how, self.raw, self.like(other).raw))

    __add__ = __radd__ = partialmethod(_with, "add", "fadd")
    __sub__ = partialmethod(_with, "sub", "fsub")
    __mul__ = __rmul__ = partialmethod(_with, "mul", "fmul")
    __floordiv__ = __truediv__ = partialmethod(_with, "udiv", "fdiv")
    __mod__ = partialmethod(_with, "urem", "frem")

    def __lt__(self, other: "Value | float") -> "Value":
        return self._with("icmp_signed", "fcmp_ordered", other, "<")

    def like(self, other: "Value | float") -> "Value":
        """`other`, with as many lanes as this."""
        if not isinstance(other, Value):
            other = self.code.constant(self.kind, other)
        return other.spread(self.lanes) if self.lanes and not other.lanes else other

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        chosen = self.code.builder.select(condition.raw, self.raw, self.like(otherwise).raw)
        return Value(self.code, chosen)

    def max(self, other: "Value | float") -> "Value":
        return self.where(self.like(other) < self, other)

    def min(self, other: "Value | float") -> "Value":
        return self.where(self < other, other)

    def fma(self, factor: "Value | float", term: "Value | float") -> "Value":
        return self.apply("fmuladd", factor, term)

    def apply(self, name: str, *others: "Value | float") -> "Value":
        """One of LLVM's functions of floats."""
        name = f"llvm.{name}.v{self.lanes}f32" if self.lanes else f"llvm.{name}.f32"
        return self.code.external(name, self.raw.type, self, *map(self.like, others))

    def to(self, kind: Any, how: str) -> "Value":
        """`how` is LLVM's name for the conversion."""
        wanted = ir.VectorType(kind, self.lanes) if self.lanes else kind
        return Value(self.code, getattr(self.code.builder, how)(self.raw, wanted))

    def bits(self, kind: Any, lanes: int) -> "Value":
        return Value(self.code, self.code.builder.bitcast(self.raw, ir.VectorType(kind, lanes)))

    def held(self) -> "Value":
        """The same, in an x86 register, and never regrouped with the sums before and after it."""
        kind = ir.FunctionType(self.raw.type, [self.raw.type])
        return Value(self.code, self.code.builder.asm(kind, "", "=v,0", [self.raw], True))

    def spread(self, lanes: int = LANES) -> "Value":
        return self.bits(self.kind, 1).pick([0] * lanes)

    def pick(self, lanes: Iterable[int], more: "Value | None" = None) -> "Value":
        """The lanes of `more` are numbered on from these."""
        order = self.code.constant(I32, list(lanes)).raw
        return Value(
            self.code, self.code.builder.shuffle_vector(self.raw, (more or self).raw, order)
        )

    def swapped(self, distance: int) -> "Value":
        return self.pick(lane ^ distance for lane in range(self.lanes))

    def lane(self, index: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(index)))

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All lanes into one number."""
        folded = self
        for level in reversed(range(self.lanes.bit_length() - 1)):
            folded = combine(folded, folded.swapped(1 << level))
        return folded.lane(0)


class Array:
    """An address, and the kind of number there. Nothing checks an index."""

    def __init__(self, code: "Code", raw: Any, kind: Any) -> None:
        self.code, self.raw, self.kind = code, raw, kind

    @classmethod
    def at(cls, address: Value, kind: Any) -> "Array":
        return cls(address.code, address.to(POINTER, "inttoptr").raw, kind)

    def __add__(self, index: Value | int) -> "Array":
        offset = index.raw if isinstance(index, Value) else I64(index)
        moved = self.code.builder.gep(self.raw, [offset], source_etype=self.kind)
        return Array(self.code, moved, self.kind)

    def of(self, kind: Any) -> "Array":
        return Array(self.code, self.raw, kind)

    def __getitem__(self, index: Value | int) -> Value:
        return self.vector(index, 0)

    def vector(self, index: Value | int, lanes: int = LANES) -> Value:
        kind = ir.VectorType(self.kind, lanes) if lanes else self.kind
        return Value(self.code, self.code.builder.load((self + index).raw, typ=kind, align=1))

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.code.builder.store(value.raw, (self + index).raw, align=1)

    def prefetch(self) -> None:
        """Any address will do."""
        to_read, into_every_cache, as_data = (self.code.constant(I32, n) for n in (0, 3, 1))
        arguments = self, to_read, into_every_cache, as_data
        self.code.external("llvm.prefetch.p0", ir.VoidType(), *arguments)


class Variable:
    """A value that a loop changes."""

    def __init__(self, first: Value) -> None:
        self._code, builder = first.code, first.code.builder
        with builder.goto_entry_block():
            self._slot = builder.alloca(first.raw.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """The body of one function."""

    def __init__(self, module: Any, name: str, parameters: Sequence[Any]) -> None:
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())

    def constant(self, kind: Any, value: float | list[Any]) -> Value:
        kind = ir.VectorType(kind, len(value)) if isinstance(value, list) else kind
        return Value(self, ir.Constant(kind, value))

    def zeros(self, kind: Any = F32) -> Value:
        return self.constant(kind, [0] * LANES)

    def repeat(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`for _ in code.repeat(condition)` is a `while` loop."""
        test, body, after = (self.function.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        index = Variable(self.constant(I64, 0) + start)
        for _ in self.repeat(lambda: index.value < stop):
            yield index.value
            index.value += step

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)

    def external(self, name: str, result: Any, *arguments: Value | Array) -> Value:
        """Call a function of LLVM's or of the C library."""
        module, raw = self.function.module, [argument.raw for argument in arguments]
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [one.type for one in raw]), name)
        return Value(self, self.builder.call(module.globals[name], raw))

    def call(self, kernel: Callable[..., None], *arguments: Any) -> None:
        """`kernel(code, *arguments)` as a function, which all such calls share.

        Integers become its parameters, like values and arrays. Other arguments must not vary.
        """
        given = [self.constant(I64, one) if type(one) is int else one for one in arguments]
        passed = {n: one for n, one in enumerate(given) if isinstance(one, Value | Array)}
        module, name = self.function.module, kernel.__name__
        if name not in module.globals:
            inner = Code(module, name, [one.raw.type for one in passed.values()])
            inner.function.attributes.add("noinline")
            for (n, one), raw in zip(passed.items(), inner.function.args, strict=True):
                given[n] = (
                    Array(inner, raw, one.kind) if isinstance(one, Array) else Value(inner, raw)
                )
            kernel(inner, *given)
            inner.builder.ret_void()
        self.external(name, ir.VoidType(), *passed.values())


def exp2(x: Value) -> Value:
    """2 to the power of `x`, to six digits. `x` is held between -100 and 100."""
    x = x.max(-100).min(100)
    shifted = x + ROUNDING
    part, power = x - (shifted - ROUNDING), x.like(1.3400432e-3)
    for coefficient in (9.6760365e-3, 5.5503272e-2, 0.24022107, 0.69314719, 1.0):
        power = power.fma(part, coefficient)
    return (power.bits(I32, x.lanes) + shifted.bits(I32, x.lanes) * (1 << 23)).bits(F32, x.lanes)
