"""Whisper's forward pass over transformers' weights, in pieces that are small enough to schedule.

The rows of all requests are packed together for the linear layers, and each request attends only
to its own. `WhisperBackend` is the interface, and `TorchWhisper` implements it for any device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from omni_serve.models.whisper.pauses import FRAME

if TYPE_CHECKING:
    from transformers import WhisperForConditionalGeneration
    from transformers.models.whisper.modeling_whisper import (
        WhisperAttention,
        WhisperDecoder,
        WhisperDecoderLayer,
        WhisperEncoderLayer,
    )

N_FFT = 400
HOP_LENGTH = 160
MEL_PEAK = 1.2
"""Every spectrogram is scaled to this peak, that of ordinary speech, so padding is one value."""
PADDING_STRIDE = 7
"""One row of the precomputed padding stands for this many."""

CrossKV = TypeVar("CrossKV")
SelfKV = TypeVar("SelfKV")


@dataclass(eq=False)
class AudioWindow(Generic[CrossKV]):
    """Up to 30 s of audio on its way through the encoder. A row is 20 ms."""

    hidden_states: torch.Tensor
    num_rows: int
    bias: torch.Tensor | None
    """Added to attention scores: for the window's own rows, and then for the padding's."""
    next_layer: int = 0
    cross_kv: CrossKV | None = None
    """The keys and values of the decoder's cross-attention, once the window is encoded."""

    @property
    def done(self) -> bool:
        return self.cross_kv is not None

    def masked_to(self, start: int, end: int) -> Self:
        """Returns a view in which the decoder sees only these rows, and the padding."""
        if self.bias is None:
            bias = self.hidden_states.new_zeros(1, self.num_rows)
        else:
            bias = self.bias.clone()
        bias[:, :start] = -math.inf
        bias[:, end : self.num_rows] = -math.inf
        return replace(self, bias=bias)


@dataclass(eq=False)
class DecoderState(Generic[CrossKV, SelfKV]):
    """One sequence of text that the decoder writes or reads over a window."""

    window: AudioWindow[CrossKV]
    length: int = 0
    kv_cache: SelfKV | None = None
    cross_attention: list[torch.Tensor] | None = None
    """If this is a list, each alignment head's scores, [tokens, rows], are appended to it."""


@dataclass(eq=False)
class DecoderCall(Generic[CrossKV, SelfKV]):
    """Tokens to feed to the decoder. Once that is done, `logits` are those after the last."""

    state: DecoderState[CrossKV, SelfKV]
    tokens: list[int]
    logits: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    @property
    def done(self) -> bool:
        return self.logits.size > 0


class WhisperBackend(ABC, Generic[CrossKV, SelfKV]):
    """Runs Whisper's encoder a layer at a time, and its decoder a step at a time.

    Whisper was trained on windows that are padded to 30 s, and goes wrong if they are cut short.
    But the padding's keys and values hardly depend on the speech before it. They are computed once,
    from silence, so that a short window pays only for its own rows.
    """

    window_bytes: int
    """The size of a whole window's cross KV."""

    def __init__(self, model: "WhisperForConditionalGeneration", mel_filters: np.ndarray) -> None:
        encoder = model.model.encoder
        decoder = model.model.decoder
        self.max_rows: int = model.config.max_source_positions
        self.max_tokens: int = model.config.max_target_positions
        self.device = decoder.embed_tokens.weight.device
        self._mel_filters = torch.from_numpy(mel_filters.T.astype(np.float32))
        self._audio_positions = encoder.embed_positions.weight
        self._alignment_heads = _alignment_heads(model)

    def make_window(self, samples: np.ndarray, num_rows: int) -> AudioWindow[CrossKV]:
        """With fewer rows than the model's, the precomputed padding stands in for the rest."""
        num_rows = min(self.max_rows, math.ceil(num_rows / PADDING_STRIDE) * PADDING_STRIDE)
        x = self._log_mel(samples, num_rows).to(self._audio_positions)
        if num_rows < self.max_rows:
            # The last row would see the convolutions' zeros, which in a whole window lie at 30 s.
            x = torch.cat([x, x[:, -1:].expand(-1, 4)], 1)
        hidden_states = self._convolve(x)[:num_rows] + self._audio_positions[:num_rows]
        return AudioWindow(hidden_states.contiguous(), num_rows, self._attention_bias(num_rows))

    @abstractmethod
    def precompute_padding(self) -> None:
        """Encodes silence, and keeps its keys and values. Short windows need this first."""

    @abstractmethod
    def encode(self, windows: Sequence[AudioWindow[CrossKV]]) -> None:
        """Takes windows that are all at the same encoder layer through that layer."""

    @abstractmethod
    def decode(self, calls: Sequence[DecoderCall[CrossKV, SelfKV]]) -> np.ndarray:
        """Feeds each call's tokens, and returns a row of logits for each call."""

    @abstractmethod
    def _convolve(self, mel: torch.Tensor) -> torch.Tensor:
        """Takes [mel bins, frames] through the encoder's convolutions, to [rows, hidden size]."""

    @abstractmethod
    def _attention_bias(self, num_rows: int) -> torch.Tensor | None: ...

    def _log_mel(self, samples: np.ndarray, num_rows: int) -> torch.Tensor:
        audio = F.pad(torch.from_numpy(samples), (0, num_rows * FRAME - len(samples)))
        taper = torch.hann_window(N_FFT)
        spectrum = torch.stft(audio, N_FFT, HOP_LENGTH, window=taper, return_complex=True)
        power = spectrum.real.square() + spectrum.imag.square()
        mel = (self._mel_filters @ power[:, :-1]).clamp(min=1e-20).log10()
        below_peak = (mel - mel.max().clamp(min=-12)).clamp(min=-8)
        return (below_peak + MEL_PEAK + 4) / 4


def tokens_and_positions(calls: Sequence[DecoderCall]) -> tuple[list[int], list[int]]:
    """Returns all the calls' tokens, and the position of each in its own sequence."""
    tokens: list[int] = []
    positions: list[int] = []
    for call in calls:
        tokens += call.tokens
        positions += range(call.state.length, call.state.length + len(call.tokens))
    return tokens, positions


def cross_kv_projections(decoder: "WhisperDecoder") -> list[nn.Linear]:
    """Returns each layer's key projection and value projection of the encoder's output."""
    projections = []
    for layer in decoder.layers:
        projections += [layer.encoder_attn.k_proj, layer.encoder_attn.v_proj]
    return projections


def _alignment_heads(model: "WhisperForConditionalGeneration") -> list[tuple[int, int]]:
    """Returns the decoder's layers and heads whose cross-attention follows the speech."""
    num_layers = model.config.decoder_layers
    num_heads = model.config.decoder_attention_heads
    stated = getattr(model.generation_config, "alignment_heads", None) or []
    # A distilled checkpoint may still name heads of its teacher's deeper decoder.
    existing = [(layer, head) for layer, head in stated if layer < num_layers and head < num_heads]
    return existing or list(product(range(num_layers // 2, num_layers), range(num_heads)))


class LayerKV(NamedTuple):
    """One layer's keys and values, each [1, heads, rows, head_dim]."""

    keys: torch.Tensor
    values: torch.Tensor


_Window = AudioWindow[list[LayerKV]]
_State = DecoderState[list[LayerKV], dict[int, LayerKV]]
_Call = DecoderCall[list[LayerKV], dict[int, LayerKV]]


class TorchWhisper(WhisperBackend[list[LayerKV], dict[int, LayerKV]]):
    def __init__(self, model: "WhisperForConditionalGeneration", mel_filters: np.ndarray) -> None:
        super().__init__(model, mel_filters)
        self._encoder = model.model.encoder
        self._decoder = model.model.decoder
        self._lm_head = model.proj_out
        self.window_bytes = 2 * len(self._decoder.layers) * self._audio_positions.nbytes
        self._padding: list[LayerKV] = []
        """The keys and values of silence: for each encoder layer, then for each decoder layer."""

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

    def _convolve(self, mel: torch.Tensor) -> torch.Tensor:
        return F.gelu(self._encoder.conv2(F.gelu(self._encoder.conv1(mel)))).T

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
            state.cross_attention += queries[0, heads] @ keys.mT / math.sqrt(queries.shape[-1])
        return _attend(queries, kv, window.bias)

    def _with_padding(self, window: _Window, index: int, kv: LayerKV) -> LayerKV:
        """Appends the precomputed padding that follows a short window's own rows."""
        if window.bias is None:
            return LayerKV(kv.keys.contiguous(), kv.values.contiguous())
        start = window.num_rows // PADDING_STRIDE
        padding = self._padding[index]
        return _concatenate(kv, LayerKV(padding.keys[:, :, start:], padding.values[:, :, start:]))


def _split_heads(
    attention: "WhisperAttention", projected: torch.Tensor, counts: list[int]
) -> Sequence[torch.Tensor]:
    """Turns packed rows into a [1, heads, rows, head_dim] for each request."""
    by_head = projected.view(1, len(projected), -1, attention.head_dim).transpose(1, 2)
    return by_head.split(counts, 2)


def _project_kv(attention: "WhisperAttention", x: torch.Tensor, counts: list[int]) -> list[LayerKV]:
    keys = _split_heads(attention, attention.k_proj(x), counts)
    values = _split_heads(attention, attention.v_proj(x), counts)
    return [LayerKV(*pair) for pair in zip(keys, values, strict=True)]


def _project_qkv(
    layer: "WhisperEncoderLayer | WhisperDecoderLayer", x: torch.Tensor, counts: list[int]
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


def _mlp(layer: "WhisperEncoderLayer | WhisperDecoderLayer", x: torch.Tensor) -> torch.Tensor:
    return layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(x))))
