"""Writes the code of a Llama-like decoder's whole forward pass."""

import math
from operator import add

from omni_serve.kernels.code import I8, I64, LANES, Array, Value, Variable, exp2
from omni_serve.kernels.int8.attention import CausalAttention, HeadSizes
from omni_serve.kernels.int8.forward import ForwardKernel, WeightStruct
from omni_serve.kernels.int8.launcher import COMMON_ARGUMENTS
from omni_serve.kernels.int8.quantize import padded
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.llama.weights import DecoderLayout

ARGUMENTS = (
    *COMMON_ARGUMENTS,
    "cos_sin",  # [tokens, head_dim]: RoPE's cosines, and then its sines
    "unprojected",  # [tokens, padded input width]: the inputs, if there is an input projection
    "output_tokens",  # [num_outputs]: the tokens whose hidden states and logits are wanted
    "hidden_states",  # [num_outputs, padded hidden size]
    "num_output_runs",
    "output_runs",  # [num_output_runs, 3]: a run's first output, its length, and its head or -1
    "logits",  # [num_outputs, padded vocabulary]
)


class LlamaKernel(ForwardKernel):
    def __init__(self, layout: DecoderLayout, cpu: Int8Target) -> None:
        super().__init__(cpu, ARGUMENTS)
        self.config = layout.config
        self.row_size = padded(self.config.hidden_size)
        weights = WeightStruct(self.array("weights", I8), layout.dtype())
        if layout.projected_size:
            self._input_projection(weights, padded(layout.projected_size))
        for index in self.code.range(0, self.config.num_layers):
            layer = weights.struct("layers", index)
            self._self_attention(layer, index)
            self._mlp(layer)
        for index in self.code.range(0, self.arguments["num_output_runs"]):
            run = self.array("output_runs", I64) + index * 3
            first = run[0]
            count = run[1]
            head = run[2]
            self._final_norm(weights, first, count)
            if layout.num_output_heads:
                with self.code.when(head > -1):
                    logits = self.array("logits") + first * padded(layout.vocab_size)
                    self.linear(weights.struct("heads", head), "proj", logits, count)

    def _input_projection(self, weights: WeightStruct, input_size: int) -> None:
        for token in self.parallel_rows(self.num_tokens):
            self.quantize(self.array("unprojected") + token * input_size, input_size, token)
        self.linear(weights, "input_proj", self.array("block_output"), self.num_tokens)

    def _self_attention(self, layer: WeightStruct, layer_index: Value) -> None:
        config = self.config
        head_dim = config.head_dim
        query_size = config.num_heads * head_dim
        heads = HeadSizes(config.num_heads, config.num_kv_heads, head_dim)
        slots = self.array("slots", I64)
        attention = CausalAttention(
            heads, self.cpu, layer_index, self.num_tokens, slots, self.array("queries")
        )

        self._norm_and_quantize(layer.floats("input_layernorm"))
        stride = self.linear(layer, "qkv_proj", self.linear_output, self.num_tokens)
        for token in self.parallel_rows(self.num_tokens):
            qkv = self.linear_output + token * stride
            for head in self.code.range(0, config.num_heads + config.num_kv_heads):
                row = qkv + head * head_dim
                if config.qk_norm:
                    is_query = head < config.num_heads
                    gains = layer.floats("qk_norm") + head.like(0).where(is_query, head_dim)
                    self._rms_norm(row, gains, row, head_dim, head_dim)
                self._rope(row, self.array("cos_sin") + token * head_dim)
            attention.store_queries(token, qkv)
            attention.store_kv(token, qkv + query_size)
        self.attend(attention)
        for token in self.parallel_rows(self.num_tokens):
            row = self.array("attention_output") + token * padded(query_size)
            # The values were rotated by their weights, so their average is rotated too.
            self.quantize(row, query_size, token, rotated=True)
        self.linear(layer, "o_proj", self.array("block_output"), self.num_tokens)

    def _rope(self, head: Array, cos_sin: Array) -> None:
        half = self.config.head_dim // 2
        for at in self.code.range(0, half, 8):
            cos = cos_sin.vector(at, 8)
            sin = cos_sin.vector(at + half, 8)
            first = head.vector(at, 8)
            second = head.vector(at + half, 8)
            head[at] = first * cos - second * sin
            head[at + half] = second * cos + first * sin

    def _mlp(self, layer: WeightStruct) -> None:
        size = padded(self.config.intermediate_size)
        self._norm_and_quantize(layer.floats("post_attention_layernorm"))
        stride = self.linear(layer, "up_proj", self.linear_output, self.num_tokens)
        for token in self.parallel_rows(self.num_tokens):
            row = self.linear_output + token * stride
            for at in self.code.range(0, size, LANES):
                if self.config.gelu_mlp:
                    row[at] = _gelu(row.vector(at))
                else:
                    row[at] = _swiglu(row.vector(at), row.vector(at + size))
            self.quantize(row, size, token)
        self.linear(layer, "down_proj", self.array("block_output"), self.num_tokens)

    def _final_norm(self, weights: WeightStruct, first: Value, count: Value) -> None:
        """Writes a run of outputs' hidden states, and makes them the input of an output head."""
        for row in self.parallel_rows(count):
            output = first + row
            token = self.array("output_tokens", I64)[output]
            normed = self._add_and_norm(token, weights.floats("norm"))
            hidden_state = self.array("hidden_states") + output * self.row_size
            for at in self.code.range(0, self.row_size, LANES):
                hidden_state[at] = normed.vector(at)
            self.quantize(normed, self.row_size, row)

    def _norm_and_quantize(self, norm: Array) -> None:
        """Makes every token's normalised state the input of the next linear layer."""
        for token in self.parallel_rows(self.num_tokens):
            self.quantize(self._add_and_norm(token, norm), self.row_size, token)

    def _add_and_norm(self, token: Value, norm: Array) -> Array:
        """Adds the last block's output to the residual, and overwrites it with the normed sum."""
        residual = self.array("residual") + token * self.row_size
        block_output = self.array("block_output") + token * self.row_size
        for at in self.code.range(0, self.row_size, LANES):
            residual[at] = residual.vector(at) + block_output.vector(at)
        if self.config.layer_norm:
            self._layer_norm(residual, norm, block_output)
        else:
            self._rms_norm(residual, norm, block_output, self.config.hidden_size, self.row_size)
        return block_output

    def _layer_norm(self, row: Array, gains_and_biases: Array, out: Array) -> None:
        size = self.config.hidden_size
        sums = Variable(self.code.zeros())
        for at in self.code.range(0, self.row_size, LANES):
            sums.value += row.vector(at)
        mean = sums.value.reduce(add) / size
        for at in self.code.range(0, self.row_size, LANES):
            out[at] = row.vector(at) - mean
        for at in self.code.range(size, self.row_size):  # The padding is no part of the variance.
            out[at] = mean.like(0)
        self._rms_norm(out, gains_and_biases, out, size, self.row_size)
        for at in self.code.range(0, self.row_size, LANES):
            out[at] = out.vector(at) + gains_and_biases.vector(self.row_size + at)

    def _rms_norm(self, row: Array, gains: Array, out: Array, size: int, padded_size: int) -> None:
        squares = Variable(self.code.zeros())
        for at in self.code.range(0, padded_size, LANES):
            x = row.vector(at)
            squares.value = x.fma(x, squares.value)
        rms = (squares.value.reduce(add) / size + self.config.norm_eps).sqrt()
        for at in self.code.range(0, padded_size, LANES):
            out[at] = row.vector(at) * rms.reciprocal() * gains.vector(at)


def _swiglu(gate: Value, up: Value) -> Value:
    return gate * up / (exp2(gate * -math.log2(math.e)) + 1)


def _gelu(x: Value) -> Value:
    """Tanh's form of GELU, in which `(1 + tanh(y)) / 2` is written as `sigmoid(2 * y)`."""
    cubic = (x * x).fma(0.044715, 1.0) * x
    return x / (exp2(cubic * (-2 * math.sqrt(2 / math.pi) * math.log2(math.e))) + 1)
