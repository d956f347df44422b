"""Whisper in 8 bits on a CPU. Each row has its own scale, so no request touches another's.

A window's keys and values are whole blocks of its own rows, and then blocks of the precomputed
padding. The window's attention bias masks the unused positions of both.

Hidden states are [2, rows, hidden size]: the residual stream, and what the kernel is to add to it.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from omni_serve.kernels.int8.kv_cache import (
    BLOCK_POSITIONS,
    BlockKVCache,
    SlotMapping,
    count_blocks,
    empty_blocks,
    zeroed_blocks,
)
from omni_serve.kernels.int8.launcher import KernelArgument, KernelLauncher, compile_kernel
from omni_serve.kernels.int8.quantize import HADAMARD_SIZE, padded
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.int8.window_attention import dequantize_keys, empty_window_blocks
from omni_serve.loading import disk_cache
from omni_serve.models.whisper.checkpoint import WhisperCheckpoint
from omni_serve.models.whisper.int8_kernel import (
    ARGUMENTS,
    CONVOLUTION_STAGE,
    WhisperKernel,
)
from omni_serve.models.whisper.int8_weights import cache_key, load_weights, read_sizes
from omni_serve.models.whisper.model import (
    PADDING_STRIDE,
    AudioWindow,
    DecoderCall,
    WhisperBackend,
    tokens_and_positions,
)

_SOURCE_FOLDER = Path(__file__).parent

_Window = AudioWindow[np.ndarray, np.ndarray]
_Call = DecoderCall[np.ndarray, np.ndarray, BlockKVCache]


class Int8Whisper(WhisperBackend[np.ndarray, np.ndarray, BlockKVCache]):
    device = "cpu"
    dtype = "int8"

    def __init__(self, checkpoint: WhisperCheckpoint, threads: int) -> None:
        """Raises UnsupportedModel, with the reason, unless the kernel computes this model."""
        super().__init__(checkpoint, threads)
        sizes = read_sizes(checkpoint.config)
        self._sizes = sizes
        cpu = Int8Target.host()
        self._weights = load_weights(checkpoint, sizes, cpu.zero_point)
        self._padding_key = cache_key(f"padding on {cpu}", checkpoint)
        kernel = compile_kernel(
            str(sizes), _SOURCE_FOLDER, cpu, lambda: WhisperKernel(sizes, cpu).source()
        )
        # A short window has at most two blocks to spare, and padding takes fewer rows than speech.
        max_positions = max(self.max_rows + 3 * BLOCK_POSITIONS, self.max_tokens)
        self._launcher = KernelLauncher(
            kernel,
            ARGUMENTS,
            cpu,
            self._weights.packed,
            max_threads=threads,
            head_dim=sizes.head_dim,
            max_positions=max_positions,
            min_scratch_bytes=sizes.scratch_dtype().itemsize,
        )

        self._decoder_blocks = empty_blocks(
            sizes.decoder_layers, sizes.num_heads, sizes.head_dim, cpu
        )
        encoder_blocks = empty_window_blocks(1, sizes.num_heads, sizes.head_dim)
        cross_blocks = empty_window_blocks(sizes.decoder_layers, sizes.num_heads, sizes.head_dim)
        self._padding = [encoder_blocks] * sizes.encoder_layers + [cross_blocks]
        """The keys and values of silence: for each encoder layer, and then the cross KV."""
        self._padding_rows = np.arange(PADDING_STRIDE // 2, self.max_rows, PADDING_STRIDE)
        """The rows of silence that are kept."""
        self.window_bytes = len(cross_blocks) * count_blocks(self.max_rows) * cross_blocks.shape[2]

    def masked(self, window: _Window, start: int, end: int) -> _Window:
        bias = _bias(window).copy()
        bias[:, :start] = -math.inf
        bias[:, end : window.num_rows] = -math.inf
        return replace(window, bias=bias)

    def precompute_padding(self) -> None:
        stored = disk_cache.get_or_build(
            self._padding_key, self._encode_silence, however_small=True
        )
        block_bytes = self._padding[0].shape[2]
        kept_blocks = count_blocks(len(self._padding_rows))
        all_stages = np.frombuffer(stored, np.uint8).reshape(-1, kept_blocks, block_bytes)
        stage_ends = np.cumsum([len(blocks) for blocks in self._padding])
        self._padding = np.split(all_stages, stage_ends[:-1])

    def _encode_silence(self) -> bytes:
        """Returns the blocks of the kept rows' keys and values, for one stage after another."""
        silence = self.make_window(np.zeros(0, np.float32), self.max_rows)
        # Attention does not mind the order of its keys, so the rows that are kept go first.
        other_rows = np.setdiff1d(np.arange(self.max_rows), self._padding_rows)
        positions = np.argsort(np.concatenate([self._padding_rows, other_rows])).tolist()
        kept_blocks = count_blocks(len(self._padding_rows))
        padding = []
        for _ in self._padding:
            (blocks,) = self._run_encoder_stage([silence], positions)
            padding.append(blocks[:, :kept_blocks].tobytes())
        return b"".join(padding)

    def encode(self, windows: Sequence[_Window]) -> None:
        positions = range(self.max_rows)
        self._run_encoder_stage(windows, positions)
        if windows[0].next_layer == self._sizes.cross_kv_stage:
            cross_kvs = self._run_encoder_stage(windows, positions)
            for window, cross_kv in zip(windows, cross_kvs, strict=True):
                window.cross_kv = cross_kv

    def _run_encoder_stage(
        self, windows: Sequence[_Window], positions: Sequence[int]
    ) -> list[np.ndarray]:
        """Returns each window's keys and values. `positions` says where each row's are stored."""
        stage = windows[0].next_layer
        caches = []
        window_slots = SlotMapping()
        for window in windows:
            blocks = self._window_blocks(window.num_rows, self._padding[stage])
            caches.append(blocks)
            window_slots.add(blocks, positions[: window.num_rows], _bias(window))

        counts = [window.num_rows for window in windows]
        hidden_states = windows[0].hidden_states
        if len(windows) > 1:
            hidden_states = np.concatenate([window.hidden_states for window in windows], axis=1)
        self._run(hidden_states, counts, {"stage": stage, "window_slots": window_slots})
        by_window = np.split(hidden_states, np.cumsum(counts)[:-1], axis=1)
        for window, own_states in zip(windows, by_window, strict=True):
            window.hidden_states = own_states
            window.next_layer = stage + 1
        return caches

    def decode(self, calls: Sequence[_Call]) -> np.ndarray:
        sizes = self._sizes
        tokens, positions = tokens_and_positions(calls)
        # This comes first because it refuses a position past the context. The kernel would not.
        x = self._weights.token_embeddings[tokens] + self._weights.text_positions[positions]
        counts = [len(call.tokens) for call in calls]
        slots = SlotMapping()
        window_slots = SlotMapping()
        for call, count in zip(calls, counts, strict=True):
            state = call.state
            assert state.window.cross_kv is not None
            if state.kv_cache is None:
                state.kv_cache = BlockKVCache(self._decoder_blocks)
            state.kv_cache.reserve(state.length + count)
            slots.add(state.kv_cache.blocks, range(state.length, state.length + count))
            window_slots.add(state.window.cross_kv, [0] * count, _bias(state.window))

        logits = np.empty((len(calls), padded(sizes.vocab_size)), np.float32)
        shape = (sizes.decoder_layers, sizes.num_heads, len(x), sizes.head_dim)
        cross_queries = np.empty(shape, np.float32)
        arguments: dict[str, KernelArgument] = {
            "stage": sizes.decoder_stage,
            "slots": slots,
            "window_slots": window_slots,
            "cross_queries": cross_queries,
            "cross_queries_stride": cross_queries[0].size,
            "num_outputs": len(calls),
            "output_tokens": np.cumsum(counts, dtype=np.int64) - 1,
            "logits": logits,
        }
        self._launcher.reserve_linear(len(x), sizes.widest_input, sizes.widest_output)
        self._run(np.stack([x, np.zeros_like(x)]), counts, arguments)

        start = 0
        for call, count in zip(calls, counts, strict=True):
            call.state.length += count
            if call.state.cross_attention is not None:
                queries = cross_queries[:, :, start : start + count]
                call.state.cross_attention += self._alignment_scores(call.state.window, queries)
            start += count
        return logits[:, : sizes.vocab_size]

    def _embed(self, mel: np.ndarray, num_rows: int) -> np.ndarray:
        num_frames, num_bins = mel.shape
        # The kernel reads a row of inputs up to the next multiple of HADAMARD_SIZE.
        rows_after = 1 + math.ceil(HADAMARD_SIZE / num_bins)
        hidden_size = self._sizes.hidden_size
        hidden_states = np.zeros((2, num_frames // 2, hidden_size), np.float32)
        arguments: dict[str, KernelArgument] = {
            "stage": CONVOLUTION_STAGE,
            "mel": np.pad(mel, [(1, rows_after), (0, 0)]),
            "convolved": np.zeros((num_frames + 2, hidden_size), np.float32),
        }
        self._run(hidden_states, [], arguments)
        hidden_states[1, :num_rows] = self._weights.audio_positions[:num_rows]
        return hidden_states[:, :num_rows]

    def _run(
        self, hidden_states: np.ndarray, counts: list[int], arguments: Mapping[str, KernelArgument]
    ) -> None:
        """Runs a pass, which changes `hidden_states` in place."""
        residual, block_output = hidden_states
        self._launcher.reserve_attention(len(residual), self._sizes.hidden_size)
        all_arguments: dict[str, KernelArgument] = {
            **dict.fromkeys(ARGUMENTS, 0),  # A stage does not read the other stages' arguments.
            **arguments,
            "num_tokens": len(residual),
            "residual": residual,
            "block_output": block_output,
        }
        self._launcher.run(all_arguments, counts, self.threads)

    def _alignment_scores(self, window: _Window, queries: np.ndarray) -> list[np.ndarray]:
        """Returns each alignment head's cross-attention scores, [tokens, rows]."""
        assert window.cross_kv is not None
        scores = []
        for layer, head in self._alignment_heads:
            blocks = window.cross_kv[2 * (layer * self._sizes.num_heads + head)]
            keys = dequantize_keys(blocks, self._sizes.head_dim)
            # The kernel's queries are scaled for a softmax in base 2.
            scores.append(queries[layer, head] @ keys[:, : window.num_rows] * math.log(2))
        return scores

    def _attention_bias(self, num_rows: int) -> np.ndarray:
        own_positions = count_blocks(num_rows) * BLOCK_POSITIONS
        padding_blocks = self._padding_after(num_rows, self._padding[0]).shape[1]
        bias = np.full((1, own_positions + padding_blocks * BLOCK_POSITIONS), -math.inf, np.float32)
        bias[:, :num_rows] = 0
        first_padding_row = num_rows // PADDING_STRIDE
        offset = own_positions - first_padding_row // BLOCK_POSITIONS * BLOCK_POSITIONS
        start = offset + first_padding_row
        end = offset + len(self._padding_rows)
        bias[:, start:end] = math.log(PADDING_STRIDE)
        return bias

    def _padding_after(self, num_rows: int, padding: np.ndarray) -> np.ndarray:
        """Returns the blocks of `padding` that follow a window of so many rows."""
        if num_rows == self.max_rows:
            return padding[:, :0]
        return padding[:, num_rows // PADDING_STRIDE // BLOCK_POSITIONS :]

    def _window_blocks(self, num_rows: int, padding: np.ndarray) -> np.ndarray:
        """Returns room for a window's own keys and values, followed by the padding's."""
        own_blocks = count_blocks(num_rows)
        following = self._padding_after(num_rows, padding)
        blocks = zeroed_blocks(following, own_blocks + following.shape[1])
        blocks[:, own_blocks:] = following
        return blocks


def _bias(window: _Window) -> np.ndarray:
    assert window.bias is not None
    return window.bias
