"""Emits Whisper's int8 kernel, and lays out the weights that it reads.

One function serves three kinds of pass, which its argument `stage` selects: a layer of the encoder,
the cross KV that follows the encoder, and a step of the decoder.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import add

import numpy as np

from omni_serve.kernels.code import I8, I64, LANES, Array, Value, Variable, exp2
from omni_serve.kernels.int8.attention import LOG2_E, AttentionKernel, HeadSizes
from omni_serve.kernels.int8.forward import ForwardKernel, WeightStruct
from omni_serve.kernels.int8.launcher import COMMON_ARGUMENTS
from omni_serve.kernels.int8.quantize import packed_matrix
from omni_serve.kernels.int8.target import Int8Target

ARGUMENTS = (
    *COMMON_ARGUMENTS,
    "stage",  # an encoder layer's index, WhisperSizes.cross_kv_stage or WhisperSizes.decoder_stage
    "window_slots",  # a SlotMapping: for each token, all of its window's keys, and their bias
    "cross_queries",  # [decoder layers, heads, tokens, head_dim], left there for word alignment
    "cross_queries_stride",  # between layers
    "num_outputs",
    "output_tokens",  # [num_outputs]: the tokens whose logits are wanted
    "logits",
)
CHUNK_TOKENS = 96
"""This many tokens go through the linear layers at a time, so that they stay in the cache."""
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class WhisperSizes:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    encoder_layers: int
    decoder_layers: int
    vocab_size: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def cross_kv_stage(self) -> int:
        return self.encoder_layers

    @property
    def decoder_stage(self) -> int:
        return self.encoder_layers + 1

    def weights_dtype(self) -> np.dtype:
        """Returns the structure of the packed weights."""
        hidden = self.hidden_size

        def norm_and_linear(out_features: int) -> np.dtype:
            """A LayerNorm's gains and biases, and the matrix that follows it."""
            norm = ("norm", np.float32, 2 * hidden)
            return np.dtype([norm, ("matrix", packed_matrix(out_features, hidden))])

        encoder_layer = [
            ("qkv_proj", norm_and_linear(3 * hidden)),
            ("out_proj", packed_matrix(hidden, hidden)),
            ("fc1", norm_and_linear(self.intermediate_size)),
            ("fc2", packed_matrix(hidden, self.intermediate_size)),
        ]
        decoder_layer = [
            *encoder_layer,
            ("cross_q_proj", norm_and_linear(hidden)),
            ("cross_out_proj", packed_matrix(hidden, hidden)),
        ]
        return np.dtype(
            [
                ("encoder", encoder_layer, (self.encoder_layers,)),
                ("cross_kv_proj", norm_and_linear(2 * self.decoder_layers * hidden)),
                ("decoder", decoder_layer, (self.decoder_layers,)),
                ("lm_head", norm_and_linear(self.vocab_size)),
            ]
        )


class WhisperKernel(ForwardKernel):
    """A token's hidden state is the sum of its rows in `residual` and `block_output`."""

    def __init__(self, sizes: WhisperSizes, cpu: Int8Target) -> None:
        super().__init__(cpu, ARGUMENTS)
        self.sizes = sizes
        self.hidden_size = sizes.hidden_size
        stage = self.arguments["stage"]
        weights = WeightStruct(self.array("weights", I8), sizes.weights_dtype())
        with self.code.when(stage < sizes.cross_kv_stage):
            self._encoder_layer(weights.struct("encoder", stage))
        with self.code.when((stage > sizes.cross_kv_stage - 1) & (stage < sizes.decoder_stage)):
            self._cross_kv(weights.struct("cross_kv_proj"))
        with self.code.when(stage > sizes.cross_kv_stage):
            self._decoder_step(weights)

    def _encoder_layer(self, layer: WeightStruct) -> None:
        # An encoder layer's keys and values are in an array of their own, as its only layer.
        cache_layer = self.code.constant(I64, 0)
        self._project_qkv(layer, self._attention(cache_layer))
        attention = self._window_attention(cache_layer, self.array("queries"))
        self._attend_and_project(attention, layer, "out_proj")
        self._mlp(layer)

    def _cross_kv(self, projection: WeightStruct) -> None:
        for token, row in self._norm_and_linear(projection):
            for index in self.code.range(0, self.sizes.decoder_layers):
                self._attention(index).store_kv(token, row + index * 2 * self.hidden_size)

    def _decoder_step(self, weights: WeightStruct) -> None:
        for index in self.code.range(0, self.sizes.decoder_layers):
            layer = weights.struct("decoder", index)
            self_attention = self._attention(index)
            self._project_qkv(layer, self_attention)
            self._attend_and_project(self_attention, layer, "out_proj")

            queries = self.array("cross_queries") + index * self.arguments["cross_queries_stride"]
            cross_attention = self._window_attention(index, queries)
            for token, row in self._norm_and_linear(layer.struct("cross_q_proj")):
                cross_attention.store_queries(token, row)
            self._attend_and_project(cross_attention, layer, "cross_out_proj")
            self._mlp(layer)

        lm_head = weights.struct("lm_head")
        num_outputs = self.arguments["num_outputs"]
        for output in self.parallel_for(num_outputs):
            token = self.array("output_tokens", I64)[output]
            self._add_norm_and_quantize(token, lm_head.floats("norm"), output)
        self.linear(lm_head, "matrix", self.array("logits"), num_outputs)

    def _attention(self, layer: Value) -> AttentionKernel:
        """Returns attention in which each token has a position of its own."""
        slots = self.array("slots", I64)
        queries = self.array("queries")
        return AttentionKernel(self._head_sizes(), self.cpu, layer, self.num_tokens, slots, queries)

    def _window_attention(self, layer: Value, queries: Array) -> AttentionKernel:
        """Returns attention in which each token sees its whole window, under the window's bias."""
        slots = self.array("window_slots", I64)
        return AttentionKernel(
            self._head_sizes(), self.cpu, layer, self.num_tokens, slots, queries, biased=True
        )

    def _head_sizes(self) -> HeadSizes:
        return HeadSizes(self.sizes.num_heads, self.sizes.num_heads, self.sizes.head_dim)

    def _project_qkv(self, layer: WeightStruct, attention: AttentionKernel) -> None:
        for token, row in self._norm_and_linear(layer.struct("qkv_proj")):
            attention.store_queries(token, row)
            attention.store_kv(token, row + self.hidden_size)

    def _attend_and_project(
        self, attention: AttentionKernel, layer: WeightStruct, name: str
    ) -> None:
        self.attend(attention)
        for first, count in self._chunks():
            for index in self.parallel_for(count):
                row = self.array("attention_output") + (first + index) * self.hidden_size
                self.quantize(row, self.hidden_size, index)
            self.linear(layer, name, self.array("block_output") + first * self.hidden_size, count)

    def _mlp(self, layer: WeightStruct) -> None:
        size = self.sizes.intermediate_size
        for first, count in self._chunks():
            for index, row in self._norm_and_linear_chunk(layer.struct("fc1"), first, count):
                for at in self.code.range(0, size, LANES):
                    row[at] = _gelu(row.vector(at))
                self.quantize(row, size, index)
            self.linear(layer, "fc2", self.array("block_output") + first * self.hidden_size, count)

    def _chunks(self) -> Iterator[tuple[Value, Value]]:
        """Emits a loop that yields the first token of each chunk, and how many it has."""
        for first in self.code.range(0, self.num_tokens, CHUNK_TOKENS):
            yield first, (self.num_tokens - first).min(CHUNK_TOKENS)

    def _norm_and_linear(self, weights: WeightStruct) -> Iterator[tuple[Value, Array]]:
        """Emits a LayerNorm and a linear layer, and a loop that yields each token with its row."""
        for first, count in self._chunks():
            for index, row in self._norm_and_linear_chunk(weights, first, count):
                yield first + index, row

    def _norm_and_linear_chunk(
        self, weights: WeightStruct, first: Value, count: Value
    ) -> Iterator[tuple[Value, Array]]:
        """Like `_norm_and_linear` for one chunk. It yields each token's index in the chunk."""
        for index in self.parallel_for(count):
            self._add_norm_and_quantize(first + index, weights.floats("norm"), index)
        stride = self.linear(weights, "matrix", self.array("linear_output"), count)
        for index in self.parallel_for(count):
            yield index, self.array("linear_output") + index * stride

    def _add_norm_and_quantize(self, token: Value, norm: Array, index: Value) -> None:
        """Adds a token's block output to its residual, and makes the normed sum input `index`."""
        code = self.code
        size = self.hidden_size
        residual = self.array("residual") + token * size
        row = self.array("block_output") + token * size

        total = Variable(code.zeros())
        squares = Variable(code.zeros())
        for at in code.range(0, size, LANES):
            x = residual.vector(at) + row.vector(at)
            residual[at] = x
            total.value += x
        mean = total.value.reduce(add) / size
        for at in code.range(0, size, LANES):
            x = residual.vector(at) - mean
            row[at] = x
            squares.value = x.fma(x, squares.value)
        inverse_std = (squares.value.reduce(add) / size + _LAYER_NORM_EPS).sqrt().reciprocal()
        for at in code.range(0, size, LANES):
            x = row.vector(at) * inverse_std
            row[at] = x.fma(norm.vector(at), norm.vector(at + size))
        self.quantize(row, size, index)


def _gelu(x: Value) -> Value:
    """Returns GELU's tanh approximation, which is off by less than 0.0005."""
    factor = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x / (exp2(x * (x * x).fma(0.044715 * factor, factor)) + 1)
