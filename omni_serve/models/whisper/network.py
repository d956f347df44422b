"""Whisper's forward pass over transformers' weights, in pieces small enough to schedule.

The rows of all requests are packed for the linear layers, and each attends to its own alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.models.whisper.int8 import Int8Linear
from omni_serve.models.whisper.pauses import FRAME

LOUDEST = 1.2
"""Every spectrogram is scaled to this peak, that of ordinary speech, so padding is one value."""
STRIDE = 7
"""One row of the remembered padding stands for this many."""

Linear = Callable[[torch.Tensor], torch.Tensor]
Memory = tuple[torch.Tensor, torch.Tensor]
"""Keys and values, each [1, heads, rows, size]."""


@dataclass(eq=False)
class Window:
    """Up to 30 s of audio on its way through the encoder."""

    x: torch.Tensor
    layer: int = 0
    memories: list[Memory] = field(default_factory=list)
    """What each decoder layer attends to. Empty until the window is encoded."""
    bias: torch.Tensor | None = None
    """Added to attention scores, where remembered padding follows the window's own rows."""


@dataclass(eq=False)
class Reading:
    """One pass of the decoder over a window."""

    window: Window
    length: int = 0
    past: dict[int, Memory] = field(default_factory=dict)


class _Layer:
    def __init__(self, layer: Any, linear: Callable[..., Linear]) -> None:
        own, cross = layer.self_attn, getattr(layer, "encoder_attn", None)
        self.norm, self.mlp_norm = layer.self_attn_layer_norm, layer.final_layer_norm
        self.qkv, self.out = linear(own.q_proj, own.k_proj, own.v_proj), linear(own.out_proj)
        self.up, self.down = linear(layer.fc1), linear(layer.fc2)
        if cross:
            self.cross_norm = layer.encoder_attn_layer_norm
            self.cross_q, self.cross_out = linear(cross.q_proj), linear(cross.out_proj)
            self.cross_kv = linear(cross.k_proj, cross.v_proj)

    def mlp(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Network:
    """Whisper was trained on windows padded to 30 s, and loses its way if they are cut short.

    But the padding's keys and values hardly depend on the speech before it. They are computed once,
    from silence, so that a short window pays only for its own rows.
    """

    def __init__(self, model: Any, mel_filters: np.ndarray, int8: bool) -> None:
        encoder, decoder = model.model.encoder, model.model.decoder
        linear = partial(_linear, int8)
        self.rows: int = model.config.max_source_positions
        self.context: int = model.config.max_target_positions
        self._size = model.config.d_model // model.config.encoder_attention_heads
        self._filters = torch.from_numpy(mel_filters.T.astype(np.float32))
        self._convolutions = encoder.conv1, encoder.conv2
        self._audio_positions = encoder.embed_positions.weight
        self._encoder = [_Layer(layer, linear) for layer in encoder.layers]
        self._encoder_norm, self._decoder_norm = encoder.layer_norm, decoder.layer_norm
        self._embeddings = decoder.embed_tokens.weight
        self._text_positions = decoder.embed_positions.weight
        self._decoder = [_Layer(layer, linear) for layer in decoder.layers]
        self._head = linear(model.proj_out)
        self.device = self._embeddings.device
        self._padding: list[Memory] = []
        """Of silence: for each encoder layer, then for each decoder layer."""

    def remember_padding(self) -> None:
        silence, kept = self.window(np.zeros(0, np.float32), self.rows), []
        while not silence.memories:
            kept += self.encode([silence])
        self._padding = [(_thinned(k), _thinned(v)) for k, v in kept]

    def window(self, samples: np.ndarray, rows: int) -> Window:
        """With fewer `rows` than the model's, the remembered padding stands in for the rest."""
        rows = min(self.rows, math.ceil(rows / STRIDE) * STRIDE)
        padded = F.pad(torch.from_numpy(samples), (0, rows * FRAME - len(samples)))
        spectrum = torch.stft(padded, 400, 160, window=torch.hann_window(400), return_complex=True)
        mel = (self._filters @ spectrum[:, :-1].abs().square()).clamp(min=1e-20).log10()
        mel = (mel - mel.max().clamp(min=-12)).clamp(min=-8)
        x = ((mel + LOUDEST + 4) / 4).to(self._audio_positions)
        # The last row would see the convolutions' zeros, which in a whole window lie at 30 s.
        x = x if rows == self.rows else torch.cat([x, x[:, -1:].expand(-1, 4)], 1)
        for convolution in self._convolutions:
            x = F.gelu(convolution(x))
        window = Window(x.T[:rows] + self._audio_positions[:rows])
        if rows < self.rows:
            rest = self._padding[0][0].shape[2] - rows // STRIDE
            window.bias = x.new_zeros(1, rows + rest)
            window.bias[:, rows:] = math.log(STRIDE)
        return window

    def encode(self, windows: Sequence[Window]) -> list[Memory]:
        """Take windows that are at one layer through it. Returns the keys and values made."""
        index, counts = windows[0].layer, [len(window.x) for window in windows]
        x, made = torch.cat([window.x for window in windows]), []
        if index == len(self._encoder):
            x = self._encoder_norm(x)
            for number, layer in enumerate(self._decoder, index):
                for window, kv in zip(windows, layer.cross_kv(x).split(counts), strict=True):
                    k, v = self._heads(kv).chunk(2, 1)
                    made.append(self._padded(window, number, k, v))
                    window.memories.append(made[-1])
            return made
        layer, attended = self._encoder[index], []
        for window, qkv in zip(windows, layer.qkv(layer.norm(x)).split(counts), strict=True):
            q, k, v = self._heads(qkv).chunk(3, 1)
            made.append(self._padded(window, index, k, v))
            attended.append(_attend(q, made[-1], window.bias))
        x = layer.mlp(x + layer.out(torch.cat(attended)))
        for window, rows in zip(windows, x.split(counts), strict=True):
            window.x, window.layer = rows, index + 1
        return made

    def decode(self, readings: Sequence[Reading], feeds: Sequence[list[int]]) -> np.ndarray:
        """Feed each reading its next tokens. Returns the logits after each one's last."""
        counts = [len(feed) for feed in feeds]
        places = [r.length + n for r, c in zip(readings, counts, strict=True) for n in range(c)]
        x = self._embeddings[[token for feed in feeds for token in feed]]
        x = x + self._text_positions[places]
        for index, layer in enumerate(self._decoder):
            attended = []
            for reading, qkv in zip(readings, layer.qkv(layer.norm(x)).split(counts), strict=True):
                q, k, v = self._heads(qkv).chunk(3, 1)
                if past := reading.past.get(index):
                    k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
                reading.past[index], mask = (k, v), None
                if len(qkv) > 1:
                    mask = x.new_ones(len(qkv), k.shape[2], dtype=torch.bool).tril(reading.length)
                attended.append(_attend(q, (k, v), mask))
            x = x + layer.out(torch.cat(attended))
            queries = layer.cross_q(layer.cross_norm(x)).split(counts)
            attended = [
                _attend(self._heads(q), reading.window.memories[index], reading.window.bias)
                for reading, q in zip(readings, queries, strict=True)
            ]
            x = layer.mlp(x + layer.cross_out(torch.cat(attended)))
        for reading, count in zip(readings, counts, strict=True):
            reading.length += count
        last = x[(np.cumsum(counts) - 1).tolist()]
        return self._head(self._decoder_norm(last)).float().cpu().numpy()

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.view(1, len(x), -1, self._size).transpose(1, 2)

    def _padded(self, window: Window, index: int, k: torch.Tensor, v: torch.Tensor) -> Memory:
        if window.bias is None:
            return k.contiguous(), v.contiguous()
        keys, values = (rows[:, :, k.shape[2] // STRIDE :] for rows in self._padding[index])
        return torch.cat([k, keys], 2), torch.cat([v, values], 2)


def _thinned(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :, STRIDE // 2 :: STRIDE].contiguous()


def _attend(q: torch.Tensor, memory: Memory, mask: torch.Tensor | None) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, *memory, mask)[0].transpose(0, 1).flatten(1)


def _linear(int8: bool, *modules: Any) -> Linear:
    """One product for all of `modules`, which read the same input."""
    weight = torch.cat([m.weight for m in modules]) if modules[1:] else modules[0].weight
    bias = torch.cat(
        [weight.new_zeros(len(m.weight)) if m.bias is None else m.bias for m in modules]
    )
    return Int8Linear(weight, bias) if int8 else partial(F.linear, weight=weight, bias=bias)
