"""Emits Whisper's int8 kernel, and lays out the weights that it reads.

One function serves four kinds of pass, which its argument `stage` selects: the convolutions before
the encoder, a layer of the encoder, the cross KV that follows it, and a step of the decoder.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from operator import add

import numpy as np

from omni_serve.kernels.code import I8, I64, LANES, Array, Value, Variable, exp2
from omni_serve.kernels.int8.attention import LOG2_E, AttentionKernel, CausalAttention, HeadSizes
from omni_serve.kernels.int8.forward import ForwardKernel, TokenRange, WeightStruct, chunk_scratch
from omni_serve.kernels.int8.launcher import COMMON_ARGUMENTS
from omni_serve.kernels.int8.quantize import packed_matrix, padded
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.int8.window_attention import WindowAttention

ARGUMENTS = (
    *COMMON_ARGUMENTS,
    "stage",  # CONVOLUTION_STAGE, an encoder layer's index, or a stage that WhisperSizes names
    "mel",  # [frames, mel bins]: two frames for each token, between rows of zeros
    "convolved",  # [frames, hidden size]: the first convolution's output, between rows of zeros
    "window_slots",  # a SlotMapping: each token's window, with its bias and a row's position
    "cross_queries",  # [decoder layers, heads, tokens, head_dim], left there for word alignment
    "cross_queries_stride",  # between layers
    "num_outputs",
    "output_tokens",  # [num_outputs]: the tokens whose logits are wanted
    "logits",
)
CONVOLUTION_STAGE = -1
CONVOLUTION_WIDTH = 3
_LAYER_NORM_EPS = 1e-5


@dataclass(frozen=True)
class WhisperSizes:
    hidden_size: int
    intermediate_size: int
    num_heads: int
    encoder_layers: int
    decoder_layers: int
    vocab_size: int
    num_mel_bins: int

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def cross_kv_stage(self) -> int:
        return self.encoder_layers

    @property
    def decoder_stage(self) -> int:
        return self.encoder_layers + 1

    @property
    def widest_input(self) -> int:
        """The most inputs of any linear layer."""
        channels = max(self.num_mel_bins, self.hidden_size)
        return max(self.intermediate_size, padded(CONVOLUTION_WIDTH * channels))

    @property
    def widest_output(self) -> int:
        """Room for any linear layer's input, or for its output unless it is the output head."""
        return max(self.widest_input, 2 * self.decoder_layers * self.hidden_size)

    def scratch_dtype(self) -> np.dtype:
        return chunk_scratch(self.widest_input, self.widest_output)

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
                ("conv1", packed_matrix(hidden, CONVOLUTION_WIDTH * self.num_mel_bins)),
                ("conv2", packed_matrix(hidden, CONVOLUTION_WIDTH * hidden)),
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
        with self.code.when(stage < 0):
            self._convolutions(weights)
        with self.code.when((stage > CONVOLUTION_STAGE) & (stage < sizes.cross_kv_stage)):
            self._encoder_layer(weights.struct("encoder", stage))
        with self.code.when((stage > sizes.cross_kv_stage - 1) & (stage < sizes.decoder_stage)):
            self._cross_kv(weights.struct("cross_kv_proj"))
        with self.code.when(stage > sizes.cross_kv_stage):
            self._decoder_step(weights)

    def _convolutions(self, weights: WeightStruct) -> None:
        """Turns the spectrogram into `residual`. The second convolution has a stride of two."""
        mel_bins = self.sizes.num_mel_bins
        convolved = self.array("convolved")
        first_out = convolved + self.hidden_size
        self._convolve(weights, "conv1", self.array("mel"), mel_bins, 1, first_out)
        self._convolve(weights, "conv2", convolved, self.hidden_size, 2, self.array("residual"))

    def _convolve(
        self, weights: WeightStruct, name: str, x: Array, channels: int, stride: int, out: Array
    ) -> None:
        """Emits a convolution, as a linear layer on runs of consecutive frames, and then GELU."""
        size = padded(CONVOLUTION_WIDTH * channels)
        num_rows = self.num_tokens * 2 // stride
        for chunk in self.parallel_chunks(num_rows, self.sizes.scratch_dtype()):
            for index in self.parallel_rows(chunk.size):
                frames = x + (chunk.first + index) * (stride * channels)
                copy = self.linear_output + index * size
                for at in self.code.range(0, size, LANES):
                    copy[at] = frames.vector(at)
                self.quantize(copy, size, index)
            rows = out + chunk.first * self.hidden_size
            self.linear(weights, name, rows, chunk.size)
            for at in self.code.range(0, chunk.size * self.hidden_size, LANES):
                rows[at] = _gelu(rows.vector(at))

    def _encoder_layer(self, layer: WeightStruct) -> None:
        # An encoder layer's keys and values are in an array of their own, as its only layer.
        cache_layer = self.code.constant(I64, 0)
        attention = self._window_attention(cache_layer, self.array("queries"))
        for chunk in self.parallel_chunks(self.num_tokens, self.sizes.scratch_dtype()):
            self._project_qkv(layer, attention, chunk)
        self.attend(attention)
        for chunk in self.parallel_chunks(self.num_tokens, self.sizes.scratch_dtype()):
            self._project_attention_output(layer, "out_proj", chunk)
            self._mlp(layer, chunk)

    def _cross_kv(self, projection: WeightStruct) -> None:
        for chunk in self.parallel_chunks(self.num_tokens, self.sizes.scratch_dtype()):
            for token, row in self._norm_and_linear(projection, chunk):
                for index in self.code.range(0, self.sizes.decoder_layers):
                    attention = self._window_attention(index, self.array("queries"))
                    attention.store_kv(token, row + index * 2 * self.hidden_size)

    def _decoder_step(self, weights: WeightStruct) -> None:
        tokens = TokenRange(self.code.constant(I64, 0), self.num_tokens)
        for index in self.code.range(0, self.sizes.decoder_layers):
            layer = weights.struct("decoder", index)
            self_attention = self._causal_attention(index)
            self._project_qkv(layer, self_attention, tokens)
            self.attend(self_attention)
            self._project_attention_output(layer, "out_proj", tokens)

            queries = self.array("cross_queries") + index * self.arguments["cross_queries_stride"]
            cross_attention = self._window_attention(index, queries)
            for token, row in self._norm_and_linear(layer.struct("cross_q_proj"), tokens):
                cross_attention.store_queries(token, row)
            self.attend(cross_attention)
            self._project_attention_output(layer, "cross_out_proj", tokens)
            self._mlp(layer, tokens)

        lm_head = weights.struct("lm_head")
        num_outputs = self.arguments["num_outputs"]
        for output in self.parallel_rows(num_outputs):
            token = self.array("output_tokens", I64)[output]
            self._add_norm_and_quantize(token, lm_head.floats("norm"), output)
        self.linear(lm_head, "matrix", self.array("logits"), num_outputs)

    def _causal_attention(self, layer: Value) -> CausalAttention:
        slots = self.array("slots", I64)
        queries = self.array("queries")
        return CausalAttention(self._head_sizes(), self.cpu, layer, self.num_tokens, slots, queries)

    def _window_attention(self, layer: Value, queries: Array) -> WindowAttention:
        slots = self.array("window_slots", I64)
        return WindowAttention(self._head_sizes(), self.cpu, layer, self.num_tokens, slots, queries)

    def _head_sizes(self) -> HeadSizes:
        return HeadSizes(self.sizes.num_heads, self.sizes.num_heads, self.sizes.head_dim)

    def _project_qkv(
        self, layer: WeightStruct, attention: AttentionKernel, tokens: TokenRange
    ) -> None:
        for token, row in self._norm_and_linear(layer.struct("qkv_proj"), tokens):
            attention.store_queries(token, row)
            attention.store_kv(token, row + self.hidden_size)

    def _project_attention_output(self, layer: WeightStruct, name: str, tokens: TokenRange) -> None:
        for index in self.parallel_rows(tokens.size):
            row = self.array("attention_output") + (tokens.first + index) * self.hidden_size
            self.quantize(row, self.hidden_size, index)
        block_output = self.array("block_output") + tokens.first * self.hidden_size
        self.linear(layer, name, block_output, tokens.size)

    def _mlp(self, layer: WeightStruct, tokens: TokenRange) -> None:
        size = self.sizes.intermediate_size
        for token, row in self._norm_and_linear(layer.struct("fc1"), tokens):
            for at in self.code.range(0, size, LANES):
                row[at] = _gelu(row.vector(at))
            self.quantize(row, size, token - tokens.first)
        block_output = self.array("block_output") + tokens.first * self.hidden_size
        self.linear(layer, "fc2", block_output, tokens.size)

    def _norm_and_linear(
        self, weights: WeightStruct, tokens: TokenRange
    ) -> Iterator[tuple[Value, Array]]:
        """Emits a LayerNorm and a linear layer, and a loop that yields each token with its row."""
        for index in self.parallel_rows(tokens.size):
            self._add_norm_and_quantize(tokens.first + index, weights.floats("norm"), index)
        stride = self.linear(weights, "matrix", self.linear_output, tokens.size)
        for index in self.parallel_rows(tokens.size):
            yield tokens.first + index, self.linear_output + index * stride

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
