"""The base of every model's forward kernel: one function that any number of threads may enter."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from omni_serve.kernels.code import F32, I8, I32, I64, LANES, POINTER, Array, Code, Value, Variable
from omni_serve.kernels.int8 import matmul
from omni_serve.kernels.int8.attention import AttentionKernel
from omni_serve.kernels.int8.quantize import padded
from omni_serve.kernels.int8.target import Int8Target

_SPINS_BEFORE_YIELD = 2000
"""A thread that has checked this often for the others to finish offers its core between checks."""
_MAX_PIECE_PRODUCTS = 1 << 24
"""Memory is fastest in long runs, but a thread that is held up should hold little of a matrix."""
_RUNS_PER_THREAD = 3
"""`ForwardKernel.parallel_rows` cuts its items into about this many runs for each thread."""
_CHUNK_TOKENS = 48
"""This many tokens' activations stay in a core's cache from one linear layer to the next."""


class _WorkCounters:
    """Emits the code by which threads share the loops of a pass.

    Threads take items by number, and none starts a loop before the last one is done. They wait for
    work and never for each other. So a thread that comes late, or has lost its core between items,
    holds nobody up, and one that comes after the end reads only its arguments and the counters.
    """

    def __init__(self, counters: Array) -> None:
        self._code = counters.code
        self._taken = counters.raw
        self._done = (counters + 16).raw  # In a cache line of its own.
        self._items_so_far = Variable(self._code.constant(I64, 0))

    def parallel_for(self, count: Value) -> Iterator[Value]:
        code = self._code
        builder = code.builder
        start = self._items_so_far.value
        end = start + count
        self._items_so_far.value = end

        item = Variable(self._load(self._taken))
        for _ in code.while_loop(lambda: item.value < end):
            claim = builder.cmpxchg(self._taken, item.value.raw, (item.value + 1).raw, "monotonic")
            with code.when(Value(code, builder.extract_value(claim, 1))):
                yield item.value - start
                builder.atomic_rmw("add", self._done, I64(1), "release")
            item.value = self._load(self._taken)

        spins_left = Variable(code.constant(I64, _SPINS_BEFORE_YIELD))
        for _ in code.while_loop(lambda: self._load(self._done) < end):
            spins_left.value -= 1
            with code.when(spins_left.value < 0):
                code.external("sched_yield", I32)

    def _load(self, counter: ir.Value) -> Value:
        return Value(self._code, self._code.builder.load_atomic(counter, "acquire", 8, typ=I64))


class WeightStruct:
    """Packed weights in the emitted code, laid out as a structured NumPy type describes."""

    def __init__(self, start: Array, dtype: np.dtype) -> None:
        self._start = start
        self.dtype = dtype

    def bytes(self, name: str) -> Array:
        assert self.dtype.fields is not None
        offset = self.dtype.fields[name][1]
        return self._start + offset

    def floats(self, name: str) -> Array:
        return self.bytes(name).view(F32)

    def struct(self, name: str, index: Value | int = 0) -> "WeightStruct":
        """Returns a field that is a struct itself, or one element of an array of structs."""
        dtype = self.dtype[name].base
        return WeightStruct(self.bytes(name) + index * dtype.itemsize, dtype)


class TokenRange(NamedTuple):
    first: Value
    size: Value


class _LinearWorkspace(NamedTuple):
    """The memory through which tokens pass a linear layer, and the threads that share it."""

    inputs: matmul.QuantizedRows
    outputs: Array
    threads: Value
    for_each: Callable[[Value], Iterator[Value]]


def _ceil_divide(dividend: Value, divisor: Value | int) -> Value:
    return (dividend + divisor - 1) // divisor


def chunk_scratch(in_features: int, out_features: int) -> np.dtype:
    """Returns the layout of a thread's scratch memory in `ForwardKernel.parallel_chunks`."""
    return np.dtype(
        [
            ("outputs", np.float32, (_CHUNK_TOKENS, out_features)),
            ("integers", np.int8, (_CHUNK_TOKENS, in_features)),
            ("group_corrections", np.int32, (_CHUNK_TOKENS, in_features // LANES)),
            ("scales", np.float32, (_CHUNK_TOKENS, 2)),
        ]
    )


class ForwardKernel:
    """Emits `forward(arguments, counters, scratch)`. A subclass emits its model in `__init__`.

    `arguments` is a table of numbers and addresses. All threads share the counters, which start at
    zero, and each has its own scratch memory.
    """

    def __init__(self, cpu: Int8Target, argument_names: Sequence[str]) -> None:
        self.cpu = cpu
        self.code = Code(ir.Module(), "forward", [POINTER] * 3)
        raw_table, raw_counters, raw_scratch = self.code.function.args
        table = Array(self.code, raw_table, I64)
        self.arguments = {name: table[index] for index, name in enumerate(argument_names)}
        self.num_tokens = self.arguments["num_tokens"]
        self._counters = _WorkCounters(Array(self.code, raw_counters, I64))
        self._scratch = Array(self.code, raw_scratch, F32)
        inputs = matmul.QuantizedRows(
            integers=self.array("integers", I8),
            group_corrections=self.array("group_corrections", I32),
            scales=self.array("scales"),
        )
        self._workspace = _LinearWorkspace(
            inputs,
            self.array("linear_output"),
            self.arguments["threads"],
            self._counters.parallel_for,
        )

    @property
    def linear_output(self) -> Array:
        """Room for the output of a linear layer that is wider than the hidden size."""
        return self._workspace.outputs

    def source(self) -> str:
        return self.code.finish()

    def array(self, name: str, dtype: ir.Type = F32) -> Array:
        """Returns the argument of this name as an array."""
        return Array.from_address(self.arguments[name], dtype)

    def parallel_for(self, count: Value) -> Iterator[Value]:
        """Emits a loop whose items the threads share. None leaves it before all items are done."""
        return self._workspace.for_each(count)

    def parallel_rows(self, count: Value) -> Iterator[Value]:
        """Like `parallel_for` for items that are quick, so a thread takes a run of them.

        Neighbouring tokens also share cache lines of keys, which threads would pass to and fro.
        """
        run = (count // (self._workspace.threads * _RUNS_PER_THREAD)).max(1)
        for index in self.parallel_for(_ceil_divide(count, run)):
            yield from self.code.range(index * run, count.min((index + 1) * run))

    def parallel_chunks(self, num_tokens: Value, layout: np.dtype) -> Iterator[TokenRange]:
        """Emits a loop in which a thread takes a chunk of the tokens through the whole body alone.

        The body's linear layers then work in the thread's own scratch memory, which `layout`
        describes, so no activation passes between cores. That suits many tokens. With few, the
        threads do better to share the reading of the weights.
        """
        shared = self._workspace
        scratch = WeightStruct(self._scratch.view(I8), layout)
        inputs = matmul.QuantizedRows(
            integers=scratch.bytes("integers"),
            group_corrections=scratch.bytes("group_corrections").view(I32),
            scales=scratch.floats("scales"),
        )
        one_thread = self.code.constant(I64, 1)
        private = _LinearWorkspace(
            inputs, scratch.floats("outputs"), one_thread, lambda count: self.code.range(0, count)
        )

        # Chunks are whole tiles, and there are as many for each thread.
        num_tiles = _ceil_divide(num_tokens, matmul.MAX_TILE_TOKENS)
        rounds = _ceil_divide(num_tokens, shared.threads * _CHUNK_TOKENS)
        num_chunks = num_tiles.min(rounds * shared.threads)
        for index in self.parallel_for(num_chunks):
            first = index * num_tiles // num_chunks * matmul.MAX_TILE_TOKENS
            end = (index + 1) * num_tiles // num_chunks * matmul.MAX_TILE_TOKENS
            self._workspace = private
            yield TokenRange(first, end.min(num_tokens) - first)
            self._workspace = shared

    def attend(self, attention: AttentionKernel) -> None:
        """Attends for all tokens, into the array `attention_output`."""
        num_tiles = self.arguments["num_tiles"]
        tiles = self.array("tiles", I64)
        for item in self.parallel_for(num_tiles * attention.sizes.num_kv_heads):
            tile = tiles + item % num_tiles * 2
            out = self.array("attention_output")
            attention.attend(item // num_tiles, tile[0], tile[1], self._scratch, out)

    def quantize(self, row: Array, size: int, index: Value, rotated: bool = False) -> None:
        """Makes `row` the input `index` of the next linear layer. This rotates `row` in place."""
        inputs = self._workspace.inputs
        size = padded(size)
        if not rotated:
            self.code.call(matmul.hadamard_rotate, row, size)
        self.code.call(
            matmul.quantize_row,
            self.cpu,
            row,
            size,
            inputs.integers + index * size,
            inputs.group_corrections + index * (size // LANES),
            inputs.scales + index * 2,
        )

    def linear(self, weights: WeightStruct, name: str, out: Array, num_rows: Value) -> int:
        """Multiplies what `quantize` has left by a matrix. Returns the row length of `out`."""
        matrix = weights.dtype[name]
        panel = matrix.base
        (num_panels,) = matrix.shape
        in_features = panel["weights"].itemsize // LANES
        num_groups = num_panels // matmul.NUM_STREAMS
        threads = self._workspace.threads
        products = num_rows * (in_features * num_panels * LANES)
        rounds = products // (threads * _MAX_PIECE_PRODUCTS) + 1
        num_pieces = (rounds * threads).min(num_groups)
        for piece in self.parallel_for(num_pieces):
            self.code.call(
                matmul.multiply_panels,
                self.cpu,
                weights.bytes(name),
                num_panels,
                piece * num_groups // num_pieces,
                (piece + 1) * num_groups // num_pieces,
                num_rows,
                out,
                *self._workspace.inputs,
                in_features,
            )
        return num_panels * LANES
