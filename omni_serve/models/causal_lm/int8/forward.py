"""A whole pass of the model as one function, which any number of threads may enter."""

import math
from collections.abc import Iterator
from operator import add
from typing import Any

from llvmlite import ir

from omni_serve.backends.jit.code import (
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
    exp2,
)
from omni_serve.models.causal_lm.int8 import layout, products
from omni_serve.models.causal_lm.int8.attention import Attention
from omni_serve.models.causal_lm.int8.checkpoint import Architecture
from omni_serve.models.causal_lm.int8.layout import padded
from omni_serve.models.causal_lm.int8.target import Target

_SPINS = 2000
"""A thread that has looked this often for the others to finish offers its core between looks."""


def source(model: Architecture, cpu: Target) -> str:
    """`forward(arguments, counters, scores)`. Threads share the counters, which start at zero."""
    code = Code(ir.Module(), "forward", [POINTER] * 3)
    _Pass(code, model, cpu).write()
    code.builder.ret_void()
    return str(code.function.module)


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


class _Pass:
    """Each product writes its results to `change`, `wide` or `logits`, and what comes next reads
    them a token at a time, and leaves the next product's `codes`."""

    def __init__(self, code: Code, model: Architecture, cpu: Target) -> None:
        self.code, self.model, self.cpu, self.width = code, model, cpu, padded(model.width)
        table, counters, self.scores = (
            Array(code, raw, kind)
            for raw, kind in zip(code.function.args, (I64, I64, F32), strict=True)
        )
        self.given = {name: table[n] for n, name in enumerate(layout.ARGUMENTS)}
        self.tokens, self.team = self.given["tokens"], _Team(counters)

    def array(self, name: str, kind: ir.Type = F32) -> Array:
        return Array(self.code, self.given[name].to(POINTER, "inttoptr").raw, kind)

    def write(self) -> None:
        layer, weights = layout.layer(self.model), self.array("weights", I8)
        for index in self.code.range(0, self.model.layers):
            own = _Record(weights + index * layer.itemsize, layer)
            self._attention(own, index)
            self._mlp(own)
        own = _Record(weights + self.model.layers * layer.itemsize, layout.ending(self.model))
        for row in self.team.share(self.given["sampled"]):
            self._normalise(self.array("last", I64)[row], own.floats("norm"), row)
        with self.code.when(self.tokens.like(0) < self.given["sampled"]):
            self._product(own, "head", "logits", self.given["sampled"])

    def _attention(self, own: "_Record", layer: Value) -> None:
        code, model, tokens, size = self.code, self.model, self.tokens, self.model.head_size
        for token in self.team.share(tokens):
            self._normalise(token, own.floats("input_layernorm"), token)
        stride = self._product(own, "qkv", "wide", tokens)
        places, attended = self.array("places", I64), self.array("attended")
        attention = Attention(model, self.cpu, layer, tokens, places, self.array("queries"))
        for token in self.team.share(tokens):
            qkv = self.array("wide") + token * stride
            if model.kind == "qwen3":
                for head in code.range(0, model.heads + model.kv_heads):
                    gains = own.floats("q_norm") + head.like(0).where(head < model.heads, size)
                    self._norm(qkv + head * size, size, gains, qkv + head * size)
            attention.store(token, qkv, self.array("angles") + token * size)
        tiles, rows = self.given["tiles"], self.array("tile_rows", I64)
        for item in self.team.share(tiles * model.kv_heads):
            first, count = (rows[item % tiles * 2 + n] for n in range(2))
            attention.attend(item // tiles, first, count, self.scores, attended)
        for token in self.team.share(tokens):  # The values were rotated, so this is too.
            self._quantise(attended + token * padded(model.heads * size), model.heads * size, token)
        self._product(own, "o", "change", tokens)

    def _mlp(self, own: "_Record") -> None:
        inner = padded(self.model.inner)
        for token in self.team.share(self.tokens):
            self._normalise(token, own.floats("post_attention_layernorm"), token)
        stride = self._product(own, "gate_up", "wide", self.tokens)
        for token in self.team.share(self.tokens):
            row = self.array("wide") + token * stride
            for at in self.code.range(0, inner, LANES):
                gate = row.vector(at)
                row[at] = gate * row.vector(at + inner) / (exp2(gate * -math.log2(math.e)) + 1)
            self.code.call(products.rotate, row, inner)
            self._quantise(row, inner, token)
        self._product(own, "down", "change", self.tokens)

    def _normalise(self, token: Value, gains: Array, into: Value) -> None:
        """Add the last change to a token's state, and make that the input `into` of a product."""
        state, change = (self.array(name) + token * self.width for name in ("states", "change"))
        for at in self.code.range(0, self.width, LANES):
            state[at] = state.vector(at) + change.vector(at)
        self._norm(state, self.model.width, gains, change, self.width)
        self.code.call(products.rotate, change, self.width)
        self._quantise(change, self.width, into)

    def _norm(self, row: Array, size: int, gains: Array, out: Array, whole: int = 0) -> None:
        """`whole` is the size with padding."""
        squares = Variable(self.code.zeros())
        for at in self.code.range(0, whole or size, LANES):
            squares.value = row.vector(at).times_plus(row.vector(at), squares.value)
        root = (squares.value.fold(add) / size + self.model.epsilon).apply("sqrt")
        for at in self.code.range(0, whole or size, LANES):
            out[at] = row.vector(at) * (root.like(1) / root) * gains.vector(at)

    def _quantise(self, row: Array, size: int, token: Value) -> None:
        codes, excess, scales = self._inputs()
        size = padded(size)
        own = codes + token * size, excess + token * (size // LANES), scales + token * 2
        self.code.call(products.quantise, self.cpu, row, size, *own)

    def _product(self, own: "_Record", name: str, into: str, tokens: Value) -> int:
        """Returns the length of a row of results."""
        matrix = own.fields[name]
        (count,), size = matrix.shape, matrix.base["codes"].itemsize // LANES
        apart = count // products.STREAMS
        # Memory likes long runs, and a thread that is held up should hold little.
        pieces = (self.given["threads"] * (tokens + 7) // 8).min(apart)
        for piece in self.team.share(pieces):
            for n in self.code.range(piece * apart // pieces, (piece + 1) * apart // pieces):
                panel, results = (
                    own.at(name) + n * matrix.base.itemsize,
                    self.array(into) + n * LANES,
                )
                arguments = panel, apart, tokens, results, *self._inputs(), size
                self.code.call(products.multiply, self.cpu, *arguments)
        return count * LANES

    def _inputs(self) -> tuple[Array, Array, Array]:
        return self.array("codes", I8), self.array("excess", I32), self.array("scales")


class _Record:
    """Weights in memory, as one of NumPy's structured types describes them."""

    def __init__(self, start: Array, fields: Any) -> None:
        self._start, self.fields = start, fields

    def at(self, name: str) -> Array:
        return self._start + self.fields.fields[name][1]

    def floats(self, name: str) -> Array:
        return self.at(name).of(F32)
