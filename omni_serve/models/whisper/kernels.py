"""Whisper's passes in 8 bits: a layer of the encoder, its end, and a step of the decoder."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import add

import numpy as np

from omni_serve.kernels.code import I8, I64, LANES, Array, Value, Variable, exp2
from omni_serve.kernels.int8 import thread_pool
from omni_serve.kernels.int8.attention import Attention, Heads
from omni_serve.kernels.int8.layout import panels
from omni_serve.kernels.int8.passes import Pass, Record
from omni_serve.kernels.int8.target import Target

ARGUMENTS = (*thread_pool.ARGUMENTS, "layer", "seen", "asked", "apart", "sampled", "last", "logits")
"""`layer` is the encoder's. One more than its last is its end, and one more again the decoder.
`places` are where the tokens' keys go, and `seen` what they see of a window. The decoder's queries
of that are left in `asked`, where its layers' lie `apart`."""
ROWS = 96
"""So many go through the products at a time, to stay in the cache."""
_EPSILON = 1e-5


@dataclass(frozen=True)
class Sizes:
    width: int
    inner: int
    heads: int
    encoder: int
    decoder: int
    vocabulary: int

    def weights(self) -> np.dtype:
        """Each product's record has the gains and biases of the norm before it, if there is one."""
        width = self.width

        def normed(outputs: int) -> np.dtype:
            return np.dtype([("norm", np.float32, 2 * width), ("matrix", *panels(outputs, width))])

        mlp = [("up", normed(self.inner)), ("down", *panels(width, self.inner))]
        layer = [("qkv", normed(3 * width)), ("out", *panels(width, width)), *mlp]
        cross = [("ask", normed(width)), ("cross", *panels(width, width))]
        encoder = ("encoder", layer, self.encoder), ("memories", normed(2 * self.decoder * width))
        decoder = ("decoder", layer + cross, self.decoder), ("head", normed(self.vocabulary))
        return np.dtype([*encoder, *decoder])


class Forward(Pass):
    """A token's state is the sum of its rows in `states` and `change`."""

    def __init__(self, sizes: Sizes, cpu: Target) -> None:
        super().__init__(cpu, ARGUMENTS)
        self.sizes, self.width, code, layer = sizes, sizes.width, self.code, self.given["layer"]
        weights = Record(self.array("weights", I8), sizes.weights())
        with code.when(layer < sizes.encoder):
            own, only = weights.part("encoder", layer), layer.like(0)
            self._project(own, only)
            self._merge(own, "out", self._attention(only, "seen"))
            self._mlp(own)
        with code.when((layer.like(sizes.encoder - 1) < layer) * (layer < sizes.encoder + 1)):
            for token, row in self._normed(weights.part("memories")):
                for index in code.range(0, sizes.decoder):
                    self._attention(index, "places").store(token, row + index * 2 * self.width)
        with code.when(layer.like(sizes.encoder) < layer):
            self._decode(weights)

    def _decode(self, weights: Record) -> None:
        for index in self.code.range(0, self.sizes.decoder):
            own = weights.part("decoder", index)
            self._project(own, index)
            self._merge(own, "out", self._attention(index, "places"))
            cross = self._attention(index, "seen")
            cross.queries = self.array("asked") + index * self.given["apart"]
            for token, row in self._normed(own.part("ask")):
                cross.ask(token, row)
            self._merge(own, "cross", cross)
            self._mlp(own)
        head = weights.part("head")
        for n in self.share(self.given["sampled"]):
            self._normalise(self.array("last", I64)[n], head.floats("norm"), n)
        self.product(head, "matrix", self.array("logits"), self.given["sampled"])

    def _attention(self, layer: Value, places: str) -> Attention:
        heads = Heads(self.sizes.heads, self.sizes.heads, self.width // self.sizes.heads)
        arrays = self.array(places, I64), self.array("queries")
        return Attention(heads, self.cpu, layer, self.tokens, *arrays, biased=places == "seen")

    def _runs(self) -> Iterator[tuple[Value, Value]]:
        """The first token of each, and how many it has."""
        for first in self.code.range(0, self.tokens, ROWS):
            yield first, (self.tokens - first).min(ROWS)

    def _widened(self, own: Record, first: Value, count: Value) -> Iterator[tuple[Value, Array]]:
        """Each token's place in the run, and its row of a product that follows a norm."""
        for n in self.share(count):
            self._normalise(first + n, own.floats("norm"), n)
        stride = self.product(own, "matrix", self.array("wide"), count)
        for n in self.share(count):
            yield n, self.array("wide") + n * stride

    def _normed(self, own: Record) -> Iterator[tuple[Value, Array]]:
        for first, count in self._runs():
            for n, row in self._widened(own, first, count):
                yield first + n, row

    def _project(self, own: Record, layer: Value) -> None:
        attention = self._attention(layer, "places")
        for token, row in self._normed(own.part("qkv")):
            attention.ask(token, row)
            attention.store(token, row + self.width)

    def _merge(self, own: Record, name: str, attention: Attention) -> None:
        self.attend(attention)
        for first, count in self._runs():
            for n in self.share(count):
                self.quantise(self.array("attended") + (first + n) * self.width, self.width, n)
            self.product(own, name, self.array("change") + first * self.width, count)

    def _mlp(self, own: Record) -> None:
        for first, count in self._runs():
            for n, row in self._widened(own.part("up"), first, count):
                for at in self.code.range(0, self.sizes.inner, LANES):
                    row[at] = _gelu(row.vector(at))
                self.quantise(row, self.sizes.inner, n)
            self.product(own, "down", self.array("change") + first * self.width, count)

    def _normalise(self, token: Value, norm: Array, into: Value) -> None:
        """Make a token's state the input `into` of a product. This uses up its `change`."""
        code, width = self.code, self.width
        state, change = (self.array(name) + token * width for name in ("states", "change"))
        total, squares = Variable(code.zeros()), Variable(code.zeros())
        for at in code.range(0, width, LANES):
            state[at] = x = state.vector(at) + change.vector(at)
            total.value += x
        mean = total.value.fold(add) / width
        for at in code.range(0, width, LANES):
            change[at] = x = state.vector(at) - mean
            squares.value = x.fma(x, squares.value)
        inverse = mean.like(1) / (squares.value.fold(add) / width + _EPSILON).apply("sqrt")
        for at in code.range(0, width, LANES):
            x = change.vector(at) * inverse
            change[at] = x.fma(norm.vector(at), norm.vector(at + width))
        self.quantise(change, width, into)


def _gelu(x: Value) -> Value:
    """In its form with tanh, which is off by less than 0.0005."""
    factor = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return x / (exp2(x * (x * x).fma(0.044715 * factor, factor)) + 1)
