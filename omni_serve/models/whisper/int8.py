"""Whisper in 8 bits on a CPU. Each row has its own scale, so no request touches another's.

A window's keys and values are whole blocks of its own rows, and then blocks of the precomputed
padding. The window's attention bias masks the unused positions of both.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import nn

from omni_serve.kernels.code import LANES
from omni_serve.kernels.int8.checks import UnsupportedModel, check_config
from omni_serve.kernels.int8.kv_cache import (
    BLOCK_POSITIONS,
    BlockKVCache,
    SlotMapping,
    count_blocks,
    empty_blocks,
    zeroed_blocks,
)
from omni_serve.kernels.int8.launcher import KernelArgument, KernelLauncher, compile_kernel
from omni_serve.kernels.int8.quantize import HADAMARD_SIZE, pack_matrix, padded
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.int8.window_attention import MAX_TERMS, dequantize_keys, empty_window_blocks
from omni_serve.kernels.processor import aligned_zeros
from omni_serve.loading import disk_cache
from omni_serve.models.whisper.int8_kernel import (
    ARGUMENTS,
    CONVOLUTION_STAGE,
    WhisperKernel,
    WhisperSizes,
)
from omni_serve.models.whisper.model import (
    PADDING_STRIDE,
    AudioWindow,
    DecoderCall,
    WhisperBackend,
    cross_kv_projections,
    tokens_and_positions,
)

if TYPE_CHECKING:
    from transformers import WhisperConfig, WhisperForConditionalGeneration

_SOURCE_FOLDER = Path(__file__).parent
_SIZE_KEYS = """
    vocab_size num_mel_bins d_model max_source_positions max_target_positions num_hidden_layers
    encoder_layers encoder_attention_heads encoder_ffn_dim tie_word_embeddings
    decoder_layers decoder_attention_heads decoder_ffn_dim
"""
_UNUSED_KEYS = """
    dropout activation_dropout encoder_layerdrop decoder_layerdrop init_std apply_spec_augment
    mask_time_prob mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length
    mask_feature_min_masks use_weighted_layer_sum classifier_proj_size median_filter_width
"""
"""These are for training, for classification and for transformers' own word times."""
_KNOWN_KEYS = frozenset(f"{_SIZE_KEYS} {_UNUSED_KEYS}".split())
_FIXED_VALUES = {
    "activation_function": "gelu",
    "scale_embedding": False,
    "is_encoder_decoder": True,
}

_Window = AudioWindow[np.ndarray]
_Call = DecoderCall[np.ndarray, BlockKVCache]


def read_sizes(config: "WhisperConfig") -> WhisperSizes:
    """Raises UnsupportedModel, with the reason, unless the kernel computes this model.

    The tensors need no check, because they are taken from the modules that transformers loaded.
    """
    check_config(config.to_dict(), _KNOWN_KEYS, _FIXED_VALUES)
    if config.encoder_attention_heads != config.decoder_attention_heads:
        raise UnsupportedModel("its encoder and its decoder have different numbers of heads")
    if config.encoder_ffn_dim != config.decoder_ffn_dim:
        raise UnsupportedModel("its encoder and its decoder have MLPs of different sizes")
    if config.d_model % HADAMARD_SIZE or config.encoder_ffn_dim % HADAMARD_SIZE:
        raise UnsupportedModel(f"its widths are not multiples of {HADAMARD_SIZE}")
    if config.d_model % (config.encoder_attention_heads * LANES):
        raise UnsupportedModel(f"the size of its heads is not a multiple of {LANES}")
    if config.d_model > config.encoder_attention_heads * MAX_TERMS:
        raise UnsupportedModel(f"its heads are larger than {MAX_TERMS}")
    return WhisperSizes(
        hidden_size=config.d_model,
        intermediate_size=config.encoder_ffn_dim,
        num_heads=config.encoder_attention_heads,
        encoder_layers=config.encoder_layers,
        decoder_layers=config.decoder_layers,
        vocab_size=config.vocab_size,
        num_mel_bins=config.num_mel_bins,
    )


class Int8Whisper(WhisperBackend[np.ndarray, BlockKVCache]):
    def __init__(
        self, model: "WhisperForConditionalGeneration", mel_filters: np.ndarray, folder: Path
    ) -> None:
        """Quantises `model`, which was loaded from `folder`, or finds its weights cached."""
        super().__init__(model, mel_filters)
        sizes = read_sizes(model.config)
        self._sizes = sizes
        # A decoder's step is so short that torch's cost for each operation would show.
        self._token_embeddings = model.model.decoder.embed_tokens.weight.numpy()
        self._text_positions = model.model.decoder.embed_positions.weight.numpy()
        cpu = Int8Target.host()
        kernel = compile_kernel(
            str(sizes), _SOURCE_FOLDER, cpu, lambda: WhisperKernel(sizes, cpu).source()
        )
        # transformers chooses among a folder's formats, so every file there counts.
        files = sorted(path for path in folder.iterdir() if path.is_file())
        packed = aligned_zeros(sizes.weights_dtype().itemsize)
        disk_cache.read_into_or_fill(
            disk_cache.key(f"weights of {sizes} {cpu.zero_point}", files, _SOURCE_FOLDER),
            packed.data,
            lambda: _pack_weights(model, sizes, cpu.zero_point, packed),
        )
        # A short window has at most two blocks to spare, and padding takes fewer rows than speech.
        max_positions = max(self.max_rows + 3 * BLOCK_POSITIONS, self.max_tokens)
        self._launcher = KernelLauncher(
            kernel,
            ARGUMENTS,
            cpu,
            packed,
            max_threads=torch.get_num_threads(),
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

    def precompute_padding(self) -> None:
        silence = self.make_window(np.zeros(0, np.float32), self.max_rows)
        # Attention does not mind the order of its keys, so the rows that are kept go first.
        other_rows = np.setdiff1d(np.arange(self.max_rows), self._padding_rows)
        positions = np.argsort(np.concatenate([self._padding_rows, other_rows])).tolist()
        kept_blocks = count_blocks(len(self._padding_rows))
        padding = []
        for _ in self._padding:
            (blocks,) = self._run_encoder_stage([silence], positions)
            padding.append(blocks[:, :kept_blocks].copy())
        self._padding = padding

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
        x = torch.cat([window.hidden_states for window in windows])
        residual = x.numpy()
        residual += self._run(residual, counts, {"stage": stage, "window_slots": window_slots})
        for window, hidden_states in zip(windows, x.split(counts), strict=True):
            window.hidden_states = hidden_states
            window.next_layer = stage + 1
        return caches

    def decode(self, calls: Sequence[_Call]) -> np.ndarray:
        sizes = self._sizes
        tokens, positions = tokens_and_positions(calls)
        # This comes first because it refuses a position past the context. The kernel would not.
        x = self._token_embeddings[tokens] + self._text_positions[positions]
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
        self._run(x, counts, arguments)

        start = 0
        for call, count in zip(calls, counts, strict=True):
            call.state.length += count
            if call.state.cross_attention is not None:
                queries = torch.from_numpy(cross_queries[:, :, start : start + count])
                call.state.cross_attention += self._alignment_scores(call.state.window, queries)
            start += count
        return logits[:, : sizes.vocab_size]

    def _convolve(self, mel: torch.Tensor) -> torch.Tensor:
        num_bins, num_frames = mel.shape
        # The kernel reads a row of inputs up to the next multiple of HADAMARD_SIZE.
        rows_after = 1 + math.ceil(HADAMARD_SIZE / num_bins)
        hidden_size = self._sizes.hidden_size
        rows = np.empty((num_frames // 2, hidden_size), np.float32)
        arguments: dict[str, KernelArgument] = {
            "stage": CONVOLUTION_STAGE,
            "mel": np.pad(mel.T.contiguous().numpy(), [(1, rows_after), (0, 0)]),
            "convolved": np.zeros((num_frames + 2, hidden_size), np.float32),
        }
        self._run(rows, [], arguments)
        return torch.from_numpy(rows)

    def _run(
        self, residual: np.ndarray, counts: list[int], arguments: Mapping[str, KernelArgument]
    ) -> np.ndarray:
        """Runs a pass, and returns the last block's output, which is not yet in `residual`."""
        self._launcher.reserve_attention(len(residual), self._sizes.hidden_size)
        block_output = np.zeros(residual.shape, np.float32)
        all_arguments: dict[str, KernelArgument] = {
            **dict.fromkeys(ARGUMENTS, 0),  # A stage does not read the other stages' arguments.
            **arguments,
            "num_tokens": len(residual),
            "residual": residual,
            "block_output": block_output,
        }
        self._launcher.run(all_arguments, counts, torch.get_num_threads())
        return block_output

    def _alignment_scores(self, window: _Window, queries: torch.Tensor) -> list[torch.Tensor]:
        """Returns each alignment head's cross-attention scores, [tokens, rows]."""
        assert window.cross_kv is not None
        scores = []
        for layer, head in self._alignment_heads:
            blocks = window.cross_kv[2 * (layer * self._sizes.num_heads + head)]
            keys = torch.from_numpy(dequantize_keys(blocks, self._sizes.head_dim))
            # The kernel's queries are scaled for a softmax in base 2.
            scores.append(queries[layer, head] @ keys[:, : window.num_rows] * math.log(2))
        return scores

    def _attention_bias(self, num_rows: int) -> torch.Tensor:
        own_positions = count_blocks(num_rows) * BLOCK_POSITIONS
        padding_blocks = self._padding_after(num_rows, self._padding[0]).shape[1]
        bias = torch.full((1, own_positions + padding_blocks * BLOCK_POSITIONS), -math.inf)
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
    return window.bias.numpy()


def _pack_weights(
    model: "WhisperForConditionalGeneration",
    sizes: WhisperSizes,
    zero_point: int,
    memory: np.ndarray,
) -> None:
    """Quantises the weights into the bytes of `memory`."""

    def pack_linear(panels: np.ndarray, *modules: nn.Linear) -> None:
        weight, bias = _fuse(modules)
        pack_matrix(panels, weight.numpy(), bias.numpy(), zero_point)

    def pack_normed(struct: np.void, norm: nn.LayerNorm, *modules: nn.Linear) -> None:
        struct["norm"] = torch.cat([norm.weight, norm.bias]).numpy()
        pack_linear(struct["matrix"], *modules)

    memory[:] = 0
    (packed,) = memory.view(sizes.weights_dtype())
    encoder = model.model.encoder
    decoder = model.model.decoder
    for name, convolution in (("conv1", encoder.conv1), ("conv2", encoder.conv2)):
        by_frame = convolution.weight.mT.flatten(1)
        pack_matrix(packed[name], by_frame.numpy(), convolution.bias.numpy(), zero_point)
    structs = [*packed["encoder"], *packed["decoder"]]
    for struct, layer in zip(structs, [*encoder.layers, *decoder.layers], strict=True):
        attention = layer.self_attn
        qkv = (attention.q_proj, attention.k_proj, attention.v_proj)
        pack_normed(struct["qkv_proj"], layer.self_attn_layer_norm, *qkv)
        pack_linear(struct["out_proj"], attention.out_proj)
        pack_normed(struct["fc1"], layer.final_layer_norm, layer.fc1)
        pack_linear(struct["fc2"], layer.fc2)
    for struct, layer in zip(packed["decoder"], decoder.layers, strict=True):
        cross = layer.encoder_attn
        pack_normed(struct["cross_q_proj"], layer.encoder_attn_layer_norm, cross.q_proj)
        pack_linear(struct["cross_out_proj"], cross.out_proj)
    pack_normed(packed["cross_kv_proj"], encoder.layer_norm, *cross_kv_projections(decoder))
    pack_normed(packed["lm_head"], decoder.layer_norm, model.proj_out)


def _fuse(modules: Sequence[nn.Linear]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns one weight and one bias for linear layers that read the same input."""
    biases = []
    for module in modules:
        if module.bias is None:
            biases.append(module.weight.new_zeros(module.out_features))
        else:
            biases.append(module.bias)
    if len(modules) == 1:  # The output head is too large to copy for nothing.
        return modules[0].weight, biases[0]
    return torch.cat([module.weight for module in modules]), torch.cat(biases)
