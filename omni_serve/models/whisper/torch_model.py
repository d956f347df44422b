"""Whisper on torch, over transformers' weights, on any device and in any floating-point type."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from transformers import WhisperForConditionalGeneration
from transformers.models.whisper.modeling_whisper import (
    WhisperAttention,
    WhisperDecoderLayer,
    WhisperEncoderLayer,
)

from omni_serve.config.schema import Stage
from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import Placement, use_threads
from omni_serve.models.whisper.checkpoint import WhisperCheckpoint
from omni_serve.models.whisper.model import (
    PADDING_STRIDE,
    AudioWindow,
    DecoderCall,
    DecoderState,
    WhisperBackend,
    tokens_and_positions,
)

FLOAT32_ON_CPU = Placement((torch.device("cpu"),), torch.float32)


def place(stage: Stage) -> Placement:
    """Returns where a stage's Whisper runs on torch, and in what precision."""
    placement = Placement.of(stage, float16_is_safe=True)
    if len(placement.devices) > 1:
        raise ConfigError("whisper runs on one device; for more, use replicas")
    if stage.dtype == "auto" and placement.devices[0].type == "cpu":
        return FLOAT32_ON_CPU
    return placement


def read_state_dict(folder: str) -> dict[str, np.ndarray]:
    """Returns the float32 tensors that transformers makes of a folder, whatever its format."""
    model = FLOAT32_ON_CPU.load(WhisperForConditionalGeneration, folder)
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


class LayerKV(NamedTuple):
    """One layer's keys and values, each [1, heads, rows, head_dim]."""

    keys: torch.Tensor
    values: torch.Tensor


_Window = AudioWindow[torch.Tensor, list[LayerKV]]
_State = DecoderState[torch.Tensor, list[LayerKV], dict[int, LayerKV]]
_Call = DecoderCall[torch.Tensor, list[LayerKV], dict[int, LayerKV]]


class TorchWhisper(WhisperBackend[torch.Tensor, list[LayerKV], dict[int, LayerKV]]):
    def __init__(self, checkpoint: WhisperCheckpoint, placement: Placement, threads: int) -> None:
        super().__init__(checkpoint, threads)
        model = placement.load(WhisperForConditionalGeneration, checkpoint.folder)
        self.device = str(model.device)
        self.dtype = placement.dtype_name
        self._encoder = model.model.encoder
        self._decoder = model.model.decoder
        self._lm_head = model.proj_out
        self._audio_positions = self._encoder.embed_positions.weight
        self.window_bytes = 2 * len(self._decoder.layers) * self._audio_positions.nbytes
        self._padding: list[LayerKV] = []
        """The keys and values of silence: for each encoder layer, then for each decoder layer."""

    def use_threads(self, threads: int) -> None:
        super().use_threads(threads)
        use_threads(threads)

    def masked(self, window: _Window, start: int, end: int) -> _Window:
        if window.bias is None:
            bias = window.hidden_states.new_zeros(1, window.num_rows)
        else:
            bias = window.bias.clone()
        bias[:, :start] = -math.inf
        bias[:, end : window.num_rows] = -math.inf
        return replace(window, bias=bias)

    def precompute_padding(self) -> None:
        silence = self.make_window(np.zeros(0, np.float32), self.max_rows)
        layers = []
        while silence.cross_kv is None:
            layers += self._encode_layer([silence])
        layers += silence.cross_kv
        self._padding = [LayerKV(_subsample(keys), _subsample(values)) for keys, values in layers]

    def encode(self, windows: Sequence[_Window]) -> None:
        self._encode_layer(windows)

    @torch.inference_mode()
    def _encode_layer(self, windows: Sequence[_Window]) -> list[LayerKV]:
        """Returns each window's keys and values in this layer."""
        index = windows[0].next_layer
        layer = self._encoder.layers[index]
        counts = [window.num_rows for window in windows]
        x = torch.cat([window.hidden_states for window in windows])

        window_kvs = []
        attended = []
        for window, (queries, kv) in zip(windows, _project_qkv(layer, x, counts), strict=True):
            kv = self._with_padding(window, index, kv)
            window_kvs.append(kv)
            attended.append(_attend(queries, kv, window.bias))
        x = x + layer.self_attn.out_proj(torch.cat(attended))
        x = x + _mlp(layer, x)

        for window, hidden_states in zip(windows, x.split(counts), strict=True):
            window.hidden_states = hidden_states
            window.next_layer = index + 1
        if layer is self._encoder.layers[-1]:
            self._compute_cross_kv(windows, self._encoder.layer_norm(x), counts)
        return window_kvs

    def _compute_cross_kv(
        self, windows: Sequence[_Window], encoded: torch.Tensor, counts: list[int]
    ) -> None:
        cross_kvs: list[list[LayerKV]] = [[] for _ in windows]
        for index, layer in enumerate(self._decoder.layers, len(self._encoder.layers)):
            kvs = _project_kv(layer.encoder_attn, encoded, counts)
            for window, cross_kv, kv in zip(windows, cross_kvs, kvs, strict=True):
                cross_kv.append(self._with_padding(window, index, kv))
        for window, cross_kv in zip(windows, cross_kvs, strict=True):
            window.cross_kv = cross_kv

    @torch.inference_mode()
    def decode(self, calls: Sequence[_Call]) -> np.ndarray:
        states = [call.state for call in calls]
        counts = [len(call.tokens) for call in calls]
        tokens, positions = tokens_and_positions(calls)
        x = (
            self._decoder.embed_tokens.weight[tokens]
            + self._decoder.embed_positions.weight[positions]
        )
        for index, layer in enumerate(self._decoder.layers):
            attended = []
            for state, (queries, kv) in zip(states, _project_qkv(layer, x, counts), strict=True):
                attended.append(self._self_attention(state, index, queries, kv))
            x = x + layer.self_attn.out_proj(torch.cat(attended))

            cross = layer.encoder_attn
            projected = cross.q_proj(layer.encoder_attn_layer_norm(x))
            attended = []
            for state, queries in zip(states, _split_heads(cross, projected, counts), strict=True):
                attended.append(self._cross_attention(state, index, queries))
            x = x + cross.out_proj(torch.cat(attended))
            x = x + _mlp(layer, x)

        for state, count in zip(states, counts, strict=True):
            state.length += count
        last_tokens = (np.cumsum(counts) - 1).tolist()
        return self._lm_head(self._decoder.layer_norm(x[last_tokens])).float().cpu().numpy()

    def _embed(self, mel: np.ndarray, num_rows: int) -> torch.Tensor:
        x = torch.from_numpy(mel).to(self._audio_positions).T
        x = F.gelu(self._encoder.conv2(F.gelu(self._encoder.conv1(x)))).T
        return (x[:num_rows] + self._audio_positions[:num_rows]).contiguous()

    def _attention_bias(self, num_rows: int) -> torch.Tensor | None:
        if num_rows == self.max_rows:
            return None
        padding_rows = self._padding[0].keys.shape[2] - num_rows // PADDING_STRIDE
        zeros = self._audio_positions.new_zeros(1, num_rows)
        return F.pad(zeros, (0, padding_rows), value=math.log(PADDING_STRIDE))

    def _self_attention(
        self, state: _State, layer: int, queries: torch.Tensor, kv: LayerKV
    ) -> torch.Tensor:
        if state.kv_cache is None:
            state.kv_cache = {}
        if layer in state.kv_cache:
            kv = _concatenate(state.kv_cache[layer], kv)
        state.kv_cache[layer] = kv
        mask = None
        num_queries = queries.shape[2]
        if num_queries > 1:
            everything = queries.new_ones(num_queries, kv.keys.shape[2], dtype=torch.bool)
            mask = everything.tril(state.length)
        return _attend(queries, kv, mask)

    def _cross_attention(self, state: _State, layer: int, queries: torch.Tensor) -> torch.Tensor:
        window = state.window
        assert window.cross_kv is not None
        kv = window.cross_kv[layer]
        if state.cross_attention is not None:
            heads = [head for head_layer, head in self._alignment_heads if head_layer == layer]
            keys = kv.keys[0, heads, : window.num_rows]
            scores = queries[0, heads] @ keys.mT / math.sqrt(queries.shape[-1])
            state.cross_attention += list(scores.float().cpu().numpy())
        return _attend(queries, kv, window.bias)

    def _with_padding(self, window: _Window, index: int, kv: LayerKV) -> LayerKV:
        """Appends the precomputed padding that follows a short window's own rows."""
        if window.bias is None:
            return LayerKV(kv.keys.contiguous(), kv.values.contiguous())
        start = window.num_rows // PADDING_STRIDE
        padding = self._padding[index]
        return _concatenate(kv, LayerKV(padding.keys[:, :, start:], padding.values[:, :, start:]))


def _split_heads(
    attention: WhisperAttention, projected: torch.Tensor, counts: list[int]
) -> Sequence[torch.Tensor]:
    """Turns packed rows into a [1, heads, rows, head_dim] for each request."""
    by_head = projected.view(1, len(projected), -1, attention.head_dim).transpose(1, 2)
    return by_head.split(counts, 2)


def _project_kv(attention: WhisperAttention, x: torch.Tensor, counts: list[int]) -> list[LayerKV]:
    keys = _split_heads(attention, attention.k_proj(x), counts)
    values = _split_heads(attention, attention.v_proj(x), counts)
    return [LayerKV(*pair) for pair in zip(keys, values, strict=True)]


def _project_qkv(
    layer: WhisperEncoderLayer | WhisperDecoderLayer, x: torch.Tensor, counts: list[int]
) -> list[tuple[torch.Tensor, LayerKV]]:
    """Returns each request's queries, keys and values for a layer's self-attention."""
    attention = layer.self_attn
    normed = layer.self_attn_layer_norm(x)
    queries = _split_heads(attention, attention.q_proj(normed), counts)
    return list(zip(queries, _project_kv(attention, normed, counts), strict=True))


def _concatenate(first: LayerKV, second: LayerKV) -> LayerKV:
    keys = torch.cat([first.keys, second.keys], 2)
    return LayerKV(keys, torch.cat([first.values, second.values], 2))


def _subsample(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :, PADDING_STRIDE // 2 :: PADDING_STRIDE].contiguous()


def _attend(queries: torch.Tensor, kv: LayerKV, mask: torch.Tensor | None) -> torch.Tensor:
    attended = F.scaled_dot_product_attention(queries, kv.keys, kv.values, mask)
    return attended[0].transpose(0, 1).flatten(1)


def _mlp(layer: WhisperEncoderLayer | WhisperDecoderLayer, x: torch.Tensor) -> torch.Tensor:
    return layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
