"""A Llama-like decoder with 8-bit weights and activations, on a CPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from omni_serve.kernels.int8.checks import UnsupportedModel, check_tensors
from omni_serve.kernels.int8.kv_cache import BlockKVCache, SlotMapping, empty_blocks
from omni_serve.kernels.int8.launcher import KernelLauncher, compile_kernel
from omni_serve.kernels.int8.quantize import padded
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.llama import kernel
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.weights import (
    DecoderLayout,
    TensorNames,
    as_cached_values,
    pack_weights,
)
from omni_serve.kernels.processor import aligned_zeros
from omni_serve.loading import disk_cache
from omni_serve.loading.weights import Weights

_SOURCE_FOLDER = Path(__file__).parent
_NO_HEAD = -1


@dataclass(frozen=True)
class DecoderInput:
    """One sequence's share of a forward pass."""

    cache: BlockKVCache
    inputs: Sequence[int] | np.ndarray
    """Token ids, or embeddings as [tokens, input_size]. They follow the positions in the cache."""
    num_outputs: int = 1
    """How many of the last positions give a row of output. 0 suits the middle of a prompt."""


@dataclass(frozen=True)
class DecoderOutput:
    """Float32 rows for the positions that were asked for, in the order of the inputs."""

    hidden_states: np.ndarray
    """[rows, hidden_size], after the final norm."""
    logits: np.ndarray | None
    """[rows, vocab_size], if an output head was applied."""


class Int8Decoder:
    """Takes token ids or embeddings for a batch of sequences, and gives hidden states and logits.

    A sequence's results are the same to the bit in any batch, in chunks of any size and on any
    number of threads.
    """

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        *,
        max_threads: int,
        prefix: str = "model.",
        embedding: str | None = None,
        heads: Sequence[str] = (),
        head_rows: Sequence[Sequence[int]] = (),
        input_projection: str | None = None,
    ) -> None:
        """Quantises the tensors `{prefix}layers.*` and `{prefix}norm.*`, or finds them cached.

        The other names are those of modules in the checkpoint. `embedding` is the table for token
        ids. `heads` are linear layers of one size, of which a pass applies one to each hidden
        state. `input_projection` is a linear layer that takes every input to the hidden size.
        `head_rows` are lists of one length. Each makes a head of those rows of the only `heads`.
        Raises UnsupportedModel if the tensors are not exactly those that the config calls for.
        """
        names = TensorNames(prefix, tuple(heads), input_projection, tuple(map(tuple, head_rows)))
        layout = _checked_layout(config, weights, names)
        self.config = config
        self.vocab_size = layout.vocab_size
        self.input_size = layout.projected_size or config.hidden_size
        self._layout = layout
        self._embedding_table: np.ndarray | None = None
        if embedding:
            num_tokens, _ = _matrix_shape(weights, embedding)
            _check_module(weights, embedding, (num_tokens, self.input_size))
            self._embedding_table = weights.stored(f"{embedding}.weight")
        self._inverse_frequencies = config.inverse_frequencies()

        cpu = Int8Target.host()
        self._no_blocks = empty_blocks(config.num_layers, config.num_kv_heads, config.head_dim, cpu)
        forward = compile_kernel(
            str(layout), _SOURCE_FOLDER, cpu, lambda: kernel.LlamaKernel(layout, cpu).source()
        )
        packed = aligned_zeros(layout.dtype().itemsize)
        disk_cache.read_into_or_fill(
            disk_cache.key(f"{layout} {names} {cpu.zero_point}", weights.paths, _SOURCE_FOLDER),
            packed.data,
            lambda: pack_weights(layout, weights, names, cpu.zero_point, packed),
        )
        self._value_factors = packed.view(layout.dtype())[0]["layers"]["value_factors"]
        self._launcher = KernelLauncher(
            forward,
            kernel.ARGUMENTS,
            cpu,
            packed,
            max_threads=max_threads,
            head_dim=config.head_dim,
            max_positions=config.max_positions,
        )

    def new_cache(self, expected_length: int = 0) -> BlockKVCache:
        """Returns the KV cache for a new sequence. It takes no memory before its first pass.

        The cache grows as needed, and `expected_length` only saves copying.
        """
        return BlockKVCache(self._no_blocks, expected_length)

    def cache_of(self, keys: np.ndarray, values: np.ndarray) -> BlockKVCache:
        """Returns a KV cache that holds what another implementation of this model has computed.

        Both arrays are [layers, positions, KV heads, head_dim], and the keys have had their RoPE.
        """
        config = self.config
        positions = keys.shape[1]
        shape = (config.num_layers, positions, config.num_kv_heads, config.head_dim)
        if keys.shape != shape or values.shape != shape:
            raise ValueError(f"expected keys and values of {shape}, not {keys.shape}")
        rows = values.reshape(config.num_layers, positions, -1)
        rows = as_cached_values(rows, self._value_factors[:, None], config.head_dim)
        cache = self.new_cache()
        cache.fill(keys, rows.reshape(shape))
        return cache

    def forward(
        self,
        batch: Sequence[DecoderInput],
        *,
        head: int | Sequence[int] | None = 0,
        threads: int = 1,
    ) -> DecoderOutput:
        """Runs one pass, and advances each sequence's cache by its inputs.

        `head` is the index of the output head. With None, or with no heads, there are no logits.
        It may also list a head for each sequence. Neighbours with one head share its reading.
        """
        heads = [_NO_HEAD] * len(batch)
        has_logits = head is not None and self._layout.num_output_heads > 0
        if has_logits:
            heads = np.broadcast_to(np.asarray(head), len(batch)).tolist()
            self._check_heads(heads)
        self._check_batch(batch)
        config = self.config

        slots = SlotMapping()
        output_tokens: list[int] = []
        for item in batch:
            start = item.cache.length
            end = start + len(item.inputs)
            item.cache.reserve(end)
            slots.add(item.cache.blocks, range(start, end))
            output_tokens.extend(range(len(slots) - item.num_outputs, len(slots)))
        num_tokens = len(slots)
        num_outputs = len(output_tokens)

        embeddings = self._embeddings(batch, num_tokens)
        block_output = np.zeros((num_tokens, padded(config.hidden_size)), np.float32)
        residual = embeddings
        if self._layout.projected_size:
            residual = np.zeros_like(block_output)
        angles = np.outer(slots.positions, self._inverse_frequencies)
        hidden_states = np.empty((num_outputs, padded(config.hidden_size)), np.float32)
        logits = np.empty((num_outputs, padded(self.vocab_size)), np.float32)
        output_runs = _output_runs(batch, heads)

        queries_per_token = config.num_heads // config.num_kv_heads
        self._reserve_workspace(num_tokens)
        self._launcher.run(
            {
                "num_tokens": num_tokens,
                "residual": residual,
                "block_output": block_output,
                "slots": slots,
                "cos_sin": np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32),
                "unprojected": embeddings,
                "output_tokens": np.array(output_tokens, np.int64),
                "hidden_states": hidden_states,
                "num_output_runs": len(output_runs),
                "output_runs": np.array(output_runs, np.int64),
                "logits": logits,
            },
            query_rows=[queries_per_token * len(item.inputs) for item in batch],
            threads=threads,
        )
        for item in batch:
            item.cache.length += len(item.inputs)

        hidden_states = hidden_states[:, : config.hidden_size]
        if not has_logits:
            return DecoderOutput(hidden_states, None)
        return DecoderOutput(hidden_states, logits[:, : self.vocab_size])

    def _check_heads(self, heads: Sequence[int]) -> None:
        for head in heads:
            if not 0 <= head < self._layout.num_output_heads:
                raise ValueError(f"the decoder has no output head {head}")

    def _check_batch(self, batch: Sequence[DecoderInput]) -> None:
        """The kernel checks no index, so whatever would take it out of bounds is refused here."""
        if not batch:
            raise ValueError("a pass needs at least one sequence")
        if len({item.cache for item in batch}) < len(batch):
            raise ValueError("a sequence is in the batch twice")
        for item in batch:
            count = len(item.inputs)
            if count == 0 or not 0 <= item.num_outputs <= count:
                raise ValueError(f"{count} inputs cannot give {item.num_outputs} outputs")
            end = item.cache.length + count
            if end > self.config.max_positions:
                raise ValueError(f"position {end} is past the model's context")
            if not item.cache.has_layout_of(self._no_blocks):
                raise ValueError("the KV cache belongs to another decoder")

    def _embeddings(self, batch: Sequence[DecoderInput], num_tokens: int) -> np.ndarray:
        """Returns the batch's inputs as float32 rows, padded with zeros."""
        embeddings = np.zeros((num_tokens, padded(self.input_size)), np.float32)
        start = 0
        for item in batch:
            rows = np.asarray(item.inputs)
            if rows.ndim == 1:
                if self._embedding_table is None:
                    raise ValueError("the decoder has no embedding table, so it takes no token ids")
                rows = self._embedding_table[rows]
            if rows.shape[1:] != (self.input_size,):
                raise ValueError(f"expected embeddings of {self.input_size}, not {rows.shape}")
            embeddings[start : start + len(rows), : self.input_size] = rows
            start += len(rows)
        return embeddings

    def _reserve_workspace(self, num_tokens: int) -> None:
        config = self.config
        query_size = padded(config.num_heads * config.head_dim)
        intermediate_size = padded(config.intermediate_size)
        widest_input = max(query_size, intermediate_size, config.hidden_size, self.input_size)
        self._launcher.reserve_linear(
            num_tokens,
            in_features=padded(widest_input),
            out_features=max(3 * query_size, 2 * intermediate_size),
        )
        self._launcher.reserve_attention(num_tokens, query_size)


def _output_runs(batch: Sequence[DecoderInput], heads: Sequence[int]) -> list[tuple[int, int, int]]:
    """Returns the first output, the length and the head of each run of outputs with one head."""
    head_of_output = []
    for item, head in zip(batch, heads, strict=True):
        head_of_output += [head] * item.num_outputs
    runs = []
    first = 0
    for head, outputs in groupby(head_of_output):
        count = len(list(outputs))
        runs.append((first, count, head))
        first += count
    return runs


def weight_shapes(weights: Weights, prefix: str | tuple[str, ...]) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the tensors under a prefix, which must all hold floats."""
    shapes = {}
    for name, shape in weights.shapes.items():
        # Older checkpoints store RoPE's frequencies, which transformers also computes afresh.
        if not name.startswith(prefix) or name.endswith(".rotary_emb.inv_freq"):
            continue
        if weights.dtypes[name] not in ("F32", "F16", "BF16"):
            raise UnsupportedModel(f"its tensor {name} is of the type {weights.dtypes[name]}")
        shapes[name] = shape
    return shapes


def _checked_layout(config: DecoderConfig, weights: Weights, names: TensorNames) -> DecoderLayout:
    stored = weight_shapes(weights, (f"{names.prefix}layers.", f"{names.prefix}norm."))
    check_tensors(stored, config.tensor_shapes(names.prefix))

    vocab_size = 0
    if names.heads:
        vocab_size, _ = _matrix_shape(weights, names.heads[0])
    for head in names.heads:
        _check_module(weights, head, (vocab_size, config.hidden_size))
    if names.head_rows:
        (vocab_size,) = {len(rows) for rows in names.head_rows}

    projected_size = 0
    if names.input_projection:
        _, projected_size = _matrix_shape(weights, names.input_projection)
        _check_module(weights, names.input_projection, (config.hidden_size, projected_size))
    return DecoderLayout(config, names.num_heads, vocab_size, projected_size)


def _matrix_shape(weights: Weights, module: str) -> tuple[int, ...]:
    shape = weights.shapes.get(f"{module}.weight", ())
    if len(shape) != 2:
        raise UnsupportedModel(f"it lacks the matrix {module}.weight")
    return shape


def _check_module(weights: Weights, module: str, shape: tuple[int, int]) -> None:
    """Checks a module that has a weight of this shape, and perhaps a bias."""
    expected: dict[str, tuple[int, ...]] = {f"{module}.weight": shape}
    if f"{module}.bias" in weights:
        expected[f"{module}.bias"] = shape[:1]
    check_tensors(weight_shapes(weights, f"{module}."), expected)
