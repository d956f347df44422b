"""A small language for writing vector code in Python, which LLVM then compiles.

A kernel is a Python function that is run once, on `Value`s and `Array`s. Each operation on those
emits an instruction. Python's own loops are therefore unrolled, while `Code.range` and
`Code.while_loop` emit loops.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager

from llvmlite import ir

LANES = 16
"""The numbers in a vector. LLVM splits it into as many registers as the processor needs."""
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F16 = ir.HalfType()
F32 = ir.FloatType()
POINTER = ir.PointerType()
ROUNDING = 1.5 * 2**23
"""Adding this to a float leaves the nearest integer in the low bits."""


class Value:
    """A scalar or a vector in the emitted code.

    In an operation with a vector, a scalar stands for each lane. `//` and `%` are unsigned.
    """

    def __init__(self, code: "Code", raw: ir.Value) -> None:
        self.code = code
        self.raw = raw
        self.lanes = 0
        self.dtype: ir.Type = raw.type
        if isinstance(raw.type, ir.VectorType):
            self.lanes = raw.type.count
            self.dtype = raw.type.element

    def _binary(self, int_op: str, float_op: str, other: "Value | float", *options: str) -> "Value":
        emit = getattr(self.code.builder, float_op if self.dtype == F32 else int_op)
        return Value(self.code, emit(*options, self.raw, self.like(other).raw))

    def __add__(self, other: "Value | float") -> "Value":
        return self._binary("add", "fadd", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._binary("sub", "fsub", other)

    def __mul__(self, other: "Value | float") -> "Value":
        return self._binary("mul", "fmul", other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self._binary("udiv", "fdiv", other)

    def __mod__(self, other: "Value | float") -> "Value":
        return self._binary("urem", "frem", other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self._binary("icmp_signed", "fcmp_ordered", other, "<")

    def __gt__(self, other: "Value | float") -> "Value":
        return self.like(other) < self

    def __and__(self, other: "Value") -> "Value":
        return Value(self.code, self.code.builder.and_(self.raw, other.raw))

    __radd__ = __add__
    __rmul__ = __mul__
    __floordiv__ = __truediv__

    def like(self, other: "Value | float") -> "Value":
        """Returns `other` as a value with as many lanes as this one."""
        if not isinstance(other, Value):
            other = self.code.constant(self.dtype, other)
        if self.lanes and not other.lanes:
            return other.splat(self.lanes)
        return other

    def where(self, condition: "Value", otherwise: "Value | float") -> "Value":
        """Returns this value in the lanes where `condition` holds, and `otherwise` in the rest."""
        selected = self.code.builder.select(condition.raw, self.raw, self.like(otherwise).raw)
        return Value(self.code, selected)

    def max(self, other: "Value | float") -> "Value":
        return self.where(self > other, other)

    def min(self, other: "Value | float") -> "Value":
        return self.where(self < other, other)

    def fma(self, factor: "Value | float", term: "Value | float") -> "Value":
        """Returns `self * factor + term`, fused where the processor can."""
        return self._intrinsic("fmuladd", factor, term)

    def sqrt(self) -> "Value":
        return self._intrinsic("sqrt")

    def abs(self) -> "Value":
        return self._intrinsic("fabs")

    def round(self) -> "Value":
        return self._intrinsic("rint")

    def reciprocal(self) -> "Value":
        return self.like(1) / self

    def _intrinsic(self, name: str, *others: "Value | float") -> "Value":
        suffix = f"v{self.lanes}f32" if self.lanes else "f32"
        operands = [self.like(other) for other in others]
        return self.code.external(f"llvm.{name}.{suffix}", self.raw.type, self, *operands)

    def convert(self, dtype: ir.Type, instruction: str) -> "Value":
        """Converts each lane with one of LLVM's instructions, such as `sext` or `fptrunc`."""
        if self.lanes:
            dtype = ir.VectorType(dtype, self.lanes)
        return Value(self.code, getattr(self.code.builder, instruction)(self.raw, dtype))

    def bitcast(self, dtype: ir.Type, lanes: int) -> "Value":
        return Value(self.code, self.code.builder.bitcast(self.raw, ir.VectorType(dtype, lanes)))

    def pin_to_register(self) -> "Value":
        """Keeps the value in an x86 register, and keeps LLVM from regrouping the sums around it."""
        signature = ir.FunctionType(self.raw.type, [self.raw.type])
        return Value(self.code, self.code.builder.asm(signature, "", "=v,0", [self.raw], True))

    def splat(self, lanes: int = LANES) -> "Value":
        """Returns a vector with this scalar in every lane."""
        return self.bitcast(self.dtype, 1).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """Returns a vector of these lanes. The lanes of `second` are numbered after this one's."""
        mask = self.code.constant(I32, list(lanes))
        shuffled = self.code.builder.shuffle_vector(self.raw, (second or self).raw, mask.raw)
        return Value(self.code, shuffled)

    def butterfly(self, distance: int) -> "Value":
        """Swaps each lane with the one whose index differs in the bit `distance`."""
        return self.shuffle(lane ^ distance for lane in range(self.lanes))

    def lane(self, index: int) -> "Value":
        return Value(self.code, self.code.builder.extract_element(self.raw, I32(index)))

    def reduce(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """Combines all lanes into one scalar."""
        reduced = self
        for level in reversed(range(self.lanes.bit_length() - 1)):
            reduced = combine(reduced, reduced.butterfly(1 << level))
        return reduced.lane(0)


class Array:
    """A pointer in the emitted code, with the type of the numbers there. No index is checked."""

    def __init__(self, code: "Code", raw: ir.Value, dtype: ir.Type) -> None:
        self.code = code
        self.raw = raw
        self.dtype = dtype

    @classmethod
    def from_address(cls, address: Value, dtype: ir.Type) -> "Array":
        return cls(address.code, address.convert(POINTER, "inttoptr").raw, dtype)

    def __add__(self, index: Value | int) -> "Array":
        offset = index.raw if isinstance(index, Value) else I64(index)
        moved = self.code.builder.gep(self.raw, [offset], source_etype=self.dtype)
        return Array(self.code, moved, self.dtype)

    def view(self, dtype: ir.Type) -> "Array":
        return Array(self.code, self.raw, dtype)

    def __getitem__(self, index: Value | int) -> Value:
        """Loads a scalar."""
        return self._load(index, self.dtype)

    def vector(self, index: Value | int, lanes: int = LANES) -> Value:
        """Loads the vector that starts at `index`."""
        return self._load(index, ir.VectorType(self.dtype, lanes))

    def _load(self, index: Value | int, dtype: ir.Type) -> Value:
        return Value(self.code, self.code.builder.load((self + index).raw, typ=dtype, align=1))

    def __setitem__(self, index: Value | int, value: Value) -> None:
        """Stores a scalar or a vector."""
        self.code.builder.store(value.raw, (self + index).raw, align=1)

    def prefetch(self) -> None:
        """Asks for the cache line here. An invalid address does no harm."""
        for_reading = self.code.constant(I32, 0)
        into_every_cache = self.code.constant(I32, 3)
        as_data = self.code.constant(I32, 1)
        self.code.external(
            "llvm.prefetch.p0", ir.VoidType(), self, for_reading, into_every_cache, as_data
        )


class Variable:
    """A value that an emitted loop changes."""

    def __init__(self, initial: Value) -> None:
        self._code = initial.code
        with self._code.builder.goto_entry_block():
            self._slot = self._code.builder.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._code, self._code.builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._code.builder.store(value.raw, self._slot)


class Code:
    """Emits the body of one function, which returns nothing."""

    def __init__(self, module: ir.Module, name: str, parameters: Sequence[ir.Type]) -> None:
        self.function = ir.Function(module, ir.FunctionType(ir.VoidType(), parameters), name)
        self.builder = ir.IRBuilder(self.function.append_basic_block())

    def finish(self) -> str:
        """Ends the function, and returns the LLVM source of its whole module."""
        self.builder.ret_void()
        return str(self.function.module)

    def constant(self, dtype: ir.Type, value: float | Sequence[float]) -> Value:
        if isinstance(value, Sequence):
            dtype = ir.VectorType(dtype, len(value))
        return Value(self, ir.Constant(dtype, value))

    def zeros(self, dtype: ir.Type = F32, lanes: int = LANES) -> Value:
        return self.constant(dtype, [0] * lanes)

    def while_loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """`for _ in code.while_loop(condition):` emits a loop around its body."""
        test = self.function.append_basic_block()
        body = self.function.append_basic_block()
        after = self.function.append_basic_block()
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(condition().raw, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        """`for index in code.range(start, stop):` emits a counted loop around its body."""
        index = Variable(self.constant(I64, 0) + start)
        for _ in self.while_loop(lambda: index.value < stop):
            yield index.value
            index.value += step

    def when(self, condition: Value) -> AbstractContextManager[object]:
        """`with code.when(condition):` emits a branch around its body."""
        return self.builder.if_then(condition.raw)

    def external(self, name: str, result: ir.Type, *arguments: Value | Array) -> Value:
        """Emits a call to an intrinsic of LLVM's, or to a function of the C library."""
        module = self.function.module
        operands = [argument.raw for argument in arguments]
        if name not in module.globals:
            signature = ir.FunctionType(result, [operand.type for operand in operands])
            ir.Function(module, signature, name)
        return Value(self, self.builder.call(module.globals[name], operands))

    def call(self, kernel: Callable[..., None], *arguments: object) -> None:
        """Emits a call to `kernel(code, *arguments)`, whose body is emitted once for all calls.

        Integers, values and arrays become parameters. Other arguments must be the same each time.
        """
        given = list(arguments)
        parameters: dict[int, Value | Array] = {}
        for index, argument in enumerate(arguments):
            if type(argument) is int:
                parameters[index] = self.constant(I64, argument)
            elif isinstance(argument, Value | Array):
                parameters[index] = argument

        module = self.function.module
        if kernel.__name__ not in module.globals:
            types = [parameter.raw.type for parameter in parameters.values()]
            callee = Code(module, kernel.__name__, types)
            callee.function.attributes.add("noinline")
            for index, raw in zip(parameters, callee.function.args, strict=True):
                if isinstance(parameters[index], Array):
                    given[index] = Array(callee, raw, parameters[index].dtype)
                else:
                    given[index] = Value(callee, raw)
            kernel(callee, *given)
            callee.builder.ret_void()
        self.external(kernel.__name__, ir.VoidType(), *parameters.values())


def exp2(x: Value) -> Value:
    """Returns 2 to the power of `x`, to six digits. `x` is clamped between -100 and 100."""
    x = x.max(-100).min(100)
    shifted = x + ROUNDING
    fraction = x - (shifted - ROUNDING)
    power = x.like(1.3400432e-3)
    for coefficient in (9.6760365e-3, 5.5503272e-2, 0.24022107, 0.69314719, 1.0):
        power = power.fma(fraction, coefficient)
    # The integer part is in the low bits of `shifted`, and is added to the float's exponent.
    exponent = shifted.bitcast(I32, x.lanes) * (1 << 23)
    return (power.bitcast(I32, x.lanes) + exponent).bitcast(F32, x.lanes)
