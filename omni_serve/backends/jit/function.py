"""Writes a function of vectors in Python, and has LLVM compile it for this processor.

The Python runs once, to write the code: `for i in f.range(n)` becomes a loop, and any other loop
is unrolled. Nothing checks an address, so the caller must check its arrays.
"""

import ctypes
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import binding as llvm
from llvmlite import ir

llvm.initialize_native_target()
llvm.initialize_native_asmprinter()
_PROCESSOR, _FEATURES = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
LANES = 16 if _FEATURES.get("avx512f") else 8
"""The floats of a vector. Where registers are narrower, LLVM uses two."""
TARGET = f"{_PROCESSOR} with vectors of {LANES}"
LINE = 16
"""The floats of a cache line."""

_INT, _FLOAT, _FLAG = ir.IntType(64), ir.FloatType(), ir.IntType(32)


@dataclass(frozen=True)
class Value:
    """An integer or a vector of floats. Arithmetic takes Python's numbers too."""

    b: ir.IRBuilder
    ir: Any

    def like(self, other: "Value | float") -> Any:
        if isinstance(other, Value):
            return other.ir
        return self.ir.type(other if self.ir.type == _INT else [float(other)] * LANES)

    def _apply(self, name: str, other: "Value | float") -> "Value":
        if self.ir.type == _INT:
            return Value(self.b, getattr(self.b, name)(self.ir, self.like(other)))
        made = getattr(self.b, f"f{name}")(self.ir, self.like(other), flags=["contract", "nsz"])
        return Value(self.b, made)

    def __add__(self, other: "Value | float") -> "Value":
        return self._apply("add", other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self._apply("sub", other)

    def __mul__(self, other: "Value | float") -> Any:
        """A factor of nought gives a plain 0, so that a transform pays nothing for its zeros."""
        if not isinstance(other, Value) and abs(other) < 1e-12:
            return 0
        return self._apply("mul", other)

    def __rsub__(self, other: float) -> "Value":
        return self * -1 + other

    def __floordiv__(self, other: "Value | int") -> "Value":
        return self._apply("sdiv", other)

    __radd__, __rmul__ = __add__, __mul__

    def max(self, other: "Value | float") -> "Value":
        return self._choose(">", self.like(other))

    def min(self, other: "Value | float") -> "Value":
        return self._choose("<", self.like(other))

    def rounded(self) -> "Value":
        return Value(self.b, _call(self.b, f"llvm.rint.v{LANES}f32", self.ir.type, self.ir))

    def _choose(self, sign: str, other: Any) -> "Value":
        compare = self.b.icmp_signed if self.ir.type == _INT else self.b.fcmp_ordered
        return Value(self.b, self.b.select(compare(sign, self.ir, other), self.ir, other))


@dataclass(frozen=True)
class Floats:
    """An address. Indexing reads or writes the vector that begins so many floats on."""

    b: ir.IRBuilder
    ir: Any

    def __add__(self, offset: Value | int) -> "Floats":
        index = offset.ir if isinstance(offset, Value) else _INT(offset)
        return Floats(self.b, self.b.gep(self.ir, [index]))

    def __getitem__(self, offset: Value | int) -> Value:
        return Value(self.b, self.b.load(self._vector(offset), align=4))

    def __setitem__(self, offset: Value | int, value: Value | float) -> None:
        stored = value.ir if isinstance(value, Value) else _vector()([float(value)] * LANES)
        self.b.store(stored, self._vector(offset), align=4)

    def spread(self, offset: Value | int) -> Value:
        """One float in every lane."""
        one = self.b.insert_element(_vector()(None), self.b.load((self + offset).ir), _FLAG(0))
        return Value(self.b, self.b.shuffle_vector(one, one, ir.VectorType(_FLAG, LANES)(None)))

    def prefetch(self) -> None:
        """For reading, into the second level of cache. Any address will do."""
        _call(self.b, "llvm.prefetch.p0", ir.VoidType(), self.ir, *map(_FLAG, (0, 2, 1)))

    def _vector(self, offset: Value | int) -> Any:
        return self.b.bitcast((self + offset).ir, _vector().as_pointer())


class Function:
    """Its arguments are so many addresses, then so many integers. It returns nothing."""

    def __init__(self, addresses: int, integers: int) -> None:
        self._types = [ctypes.c_void_p] * addresses + [ctypes.c_int64] * integers
        kind = ir.FunctionType(ir.VoidType(), [_FLOAT.as_pointer()] * addresses + [_INT] * integers)
        function = ir.Function(ir.Module(), kind, "run")
        self._b = b = ir.IRBuilder(function.append_basic_block())
        self.addresses = [Floats(b, argument) for argument in function.args[:addresses]]
        self.integers = [Value(b, argument) for argument in function.args[addresses:]]

    def range(self, start: Value | int, stop: Value | int, step: int = 1) -> Iterator[Value]:
        b = self._b
        first, last = (n.ir if isinstance(n, Value) else _INT(n) for n in (start, stop))
        before, test, body, after = b.block, *(b.append_basic_block() for _ in range(3))
        b.branch(test)
        b.position_at_end(test)
        index = b.phi(_INT)
        index.add_incoming(first, before)
        b.cbranch(b.icmp_signed("<", index, last), body, after)
        b.position_at_end(body)
        yield Value(b, index)
        index.add_incoming(b.add(index, _INT(step)), b.block)
        b.branch(test)
        b.position_at_end(after)

    def registers(self, count: int) -> Floats:
        """Vectors of zeros that a loop can add to. Index them only with Python's numbers."""
        with self._b.goto_entry_block():
            made = Floats(self._b, self._b.alloca(_FLOAT, count * LANES))
        for n in range(count):
            made[n * LANES] = 0
        return made

    def compile(self) -> Callable[..., None]:
        """The result releases the GIL while it runs."""
        self._b.ret_void()
        module = llvm.parse_assembly(str(self._b.module))
        machine = llvm.Target.from_default_triple().create_target_machine(
            _PROCESSOR, _FEATURES.flatten(), jit=True
        )
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(module, passes)
        engine = llvm.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        compiled: Any = ctypes.CFUNCTYPE(None, *self._types)(engine.get_function_address("run"))
        compiled.engine = engine  # it owns the code
        return compiled


def aligned(*shape: int) -> np.ndarray:
    """Like `np.empty`, from the start of a cache line, so that no vector lies across two."""
    room = np.empty(math.prod(shape) + LINE, np.float32)
    return room[-room.ctypes.data // 4 % LINE :][: math.prod(shape)].reshape(shape)


def _vector() -> ir.VectorType:
    return ir.VectorType(_FLOAT, LANES)


def _call(b: ir.IRBuilder, name: str, returns: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(returns, [argument.type for argument in arguments])
    return b.call(b.module.globals.get(name) or ir.Function(b.module, kind, name), arguments)
