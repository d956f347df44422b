"""A whole pass of a Llama-like model."""

import math
from operator import add

from omni_serve.kernels.code import I8, I64, LANES, Array, Value, Variable, exp2
from omni_serve.kernels.int8.attention import Attention, Heads
from omni_serve.kernels.int8.layout import padded
from omni_serve.kernels.int8.passes import Pass, Record
from omni_serve.kernels.int8.target import Target
from omni_serve.kernels.llama import layout
from omni_serve.kernels.llama.checkpoint import Architecture


class Forward(Pass):
    def __init__(self, model: Architecture, cpu: Target) -> None:
        super().__init__(cpu, layout.ARGUMENTS)
        self.model, self.width = model, padded(model.width)
        layer, weights = layout.layer(model), self.array("weights", I8)
        for index in self.code.range(0, model.layers):
            own = Record(weights + index * layer.itemsize, layer)
            self._attention(own, index)
            self._mlp(own)
        own = Record(weights + model.layers * layer.itemsize, layout.ending(model))
        for row in self.share(self.given["sampled"]):
            self._normalise(self.array("last", I64)[row], own.floats("norm"), row)
        with self.code.when(self.tokens.like(0) < self.given["sampled"]):
            self.product(own, "head", self.array("logits"), self.given["sampled"])

    def _attention(self, own: Record, layer: Value) -> None:
        code, model, tokens, size = self.code, self.model, self.tokens, self.model.head_size
        for token in self.share(tokens):
            self._normalise(token, own.floats("input_layernorm"), token)
        stride = self.product(own, "qkv", self.array("wide"), tokens)
        heads, places = Heads(model.heads, model.kv_heads, size), self.array("places", I64)
        attention = Attention(heads, self.cpu, layer, tokens, places, self.array("queries"))
        for token in self.share(tokens):
            qkv = self.array("wide") + token * stride
            for head in code.range(0, model.heads + model.kv_heads):
                if model.kind == "qwen3":
                    gains = own.floats("q_norm") + head.like(0).where(head < model.heads, size)
                    self._norm(qkv + head * size, size, gains, qkv + head * size)
                self._turn(qkv + head * size, self.array("angles") + token * size)
            attention.ask(token, qkv)
            attention.store(token, qkv + model.heads * size)
        self.attend(attention)
        for token in self.share(tokens):  # The values were rotated, so this is too.
            row = self.array("attended") + token * padded(model.heads * size)
            self.quantise(row, model.heads * size, token, rotated=True)
        self.product(own, "o", self.array("change"), tokens)

    def _turn(self, head: Array, angles: Array) -> None:
        half = self.model.head_size // 2
        for at in self.code.range(0, half, 8):
            cos, sin = (angles.vector(at + n, 8) for n in (0, half))
            a, b = (head.vector(at + n, 8) for n in (0, half))
            head[at], head[at + half] = a * cos - b * sin, b * cos + a * sin

    def _mlp(self, own: Record) -> None:
        inner = padded(self.model.inner)
        for token in self.share(self.tokens):
            self._normalise(token, own.floats("post_attention_layernorm"), token)
        stride = self.product(own, "gate_up", self.array("wide"), self.tokens)
        for token in self.share(self.tokens):
            row = self.array("wide") + token * stride
            for at in self.code.range(0, inner, LANES):
                gate = row.vector(at)
                row[at] = gate * row.vector(at + inner) / (exp2(gate * -math.log2(math.e)) + 1)
            self.quantise(row, inner, token)
        self.product(own, "down", self.array("change"), self.tokens)

    def _normalise(self, token: Value, gains: Array, into: Value) -> None:
        """Add the last change to a token's state, and make that the input `into` of a product."""
        state, change = (self.array(name) + token * self.width for name in ("states", "change"))
        for at in self.code.range(0, self.width, LANES):
            state[at] = state.vector(at) + change.vector(at)
        self._norm(state, self.model.width, gains, change, self.width)
        self.quantise(change, self.width, into)

    def _norm(self, row: Array, size: int, gains: Array, out: Array, whole: int = 0) -> None:
        """`whole` is the size with padding."""
        squares = Variable(self.code.zeros())
        for at in self.code.range(0, whole or size, LANES):
            squares.value = row.vector(at).fma(row.vector(at), squares.value)
        root = (squares.value.fold(add) / size + self.model.epsilon).apply("sqrt")
        for at in self.code.range(0, whole or size, LANES):
            out[at] = row.vector(at) * (root.like(1) / root) * gains.vector(at)
