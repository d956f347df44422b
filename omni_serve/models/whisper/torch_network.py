"""Whisper in torch, on any device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.models.whisper.network import STRIDE, Network, Reading, Window, memory_makers

Memory = tuple[torch.Tensor, torch.Tensor]
"""Keys and values, each [1, heads, rows, size]."""


class TorchNetwork(Network):
    def __init__(self, model: Any, mel_filters: np.ndarray) -> None:
        super().__init__(model, mel_filters)
        self._encoder, self._decoder = model.model.encoder, model.model.decoder
        self._head, self._makers = model.proj_out, memory_makers(self._decoder)
        self.window_bytes = len(self._makers) * self._audio_positions.nbytes
        self._padding: list[Memory] = []
        """Of silence: for each encoder layer, then for each decoder layer."""

    def remember_padding(self) -> None:
        silence, kept = self.window(np.zeros(0, np.float32), self.rows), []
        while not silence.memories:
            kept += self._encode([silence])
        self._padding = [(_thinned(k), _thinned(v)) for k, v in kept + silence.memories]

    def encode(self, windows: Sequence[Window]) -> None:
        self._encode(windows)

    @torch.inference_mode()
    def _encode(self, windows: Sequence[Window]) -> list[Memory]:
        """Returns the layer's keys and values."""
        index, counts = windows[0].layer, [window.rows for window in windows]
        layer, x = self._encoder.layers[index], torch.cat([window.x for window in windows])
        made, attended = [], []
        for window, (q, k, v) in zip(windows, self._own(layer, x, counts), strict=True):
            made.append(self._padded(window, index, k, v))
            attended.append(_attend(q, made[-1], window.bias))
        x = _mlp(layer, x + layer.self_attn.out_proj(torch.cat(attended)))
        for window, rows in zip(windows, x.split(counts), strict=True):
            window.x, window.layer = rows, index + 1
        if layer is self._encoder.layers[-1]:
            ends = self._projected(self._makers, self._encoder.layer_norm(x), counts)
            for window, own in zip(windows, ends, strict=True):
                pairs = enumerate(zip(own[::2], own[1::2], strict=True), window.layer)
                window.memories = [self._padded(window, n, k, v) for n, (k, v) in pairs]
        return made

    @torch.inference_mode()
    def decode(self, readings: Sequence[Reading], feeds: Sequence[list[int]]) -> np.ndarray:
        x, counts = self._embedded(readings, feeds), [len(feed) for feed in feeds]
        for index, layer in enumerate(self._decoder.layers):
            own = zip(readings, self._own(layer, x, counts), strict=True)
            attended = [self._to_text(reading, index, *qkv) for reading, qkv in own]
            x = x + layer.self_attn.out_proj(torch.cat(attended))
            cross, normed = layer.encoder_attn, layer.encoder_attn_layer_norm(x)
            own = zip(readings, self._projected([cross.q_proj], normed, counts), strict=True)
            attended = [self._to_audio(reading, index, q) for reading, (q,) in own]
            x = _mlp(layer, x + cross.out_proj(torch.cat(attended)))
        for reading, count in zip(readings, counts, strict=True):
            reading.length += count
        x = self._decoder.layer_norm(x[(np.cumsum(counts) - 1).tolist()])
        return self._head(x).float().cpu().numpy()

    def _bias(self, rows: int) -> torch.Tensor | None:
        if rows == self.rows:
            return None
        rest = self._padding[0][0].shape[2] - rows // STRIDE
        return F.pad(self._audio_positions.new_zeros(1, rows), (0, rest), value=math.log(STRIDE))

    def _own(self, layer: Any, x: torch.Tensor, counts: list[int]) -> list[Any]:
        own, normed = layer.self_attn, layer.self_attn_layer_norm(x)
        return self._projected([own.q_proj, own.k_proj, own.v_proj], normed, counts)

    def _projected(self, modules: Sequence[Any], x: torch.Tensor, counts: list[int]) -> list[Any]:
        """For each request, what each module makes of its rows: [1, heads, rows, size]."""
        heads = (module(x).view(1, len(x), -1, self._size).transpose(1, 2) for module in modules)
        return [*zip(*(one.split(counts, 2) for one in heads), strict=True)]

    def _to_text(
        self, reading: Reading, layer: int, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor
    ) -> torch.Tensor:
        reading.past = reading.past or {}
        if past := reading.past.get(layer):
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        reading.past[layer], mask = (k, v), None
        if q.shape[2] > 1:
            mask = q.new_ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(reading.length)
        return _attend(q, (k, v), mask)

    def _to_audio(self, reading: Reading, layer: int, q: torch.Tensor) -> torch.Tensor:
        window, memory = reading.window, reading.window.memories[layer]
        if reading.looks is not None:
            heads = [head for at, head in self._aligning if at == layer]
            keys = memory[0][0, heads, : window.rows]
            reading.looks += q[0, heads] @ keys.mT / math.sqrt(self._size)
        return _attend(q, memory, window.bias)

    def _padded(self, window: Window, index: int, k: torch.Tensor, v: torch.Tensor) -> Memory:
        if window.bias is None:
            return k.contiguous(), v.contiguous()
        keys, values = (rows[:, :, k.shape[2] // STRIDE :] for rows in self._padding[index])
        return torch.cat([k, keys], 2), torch.cat([v, values], 2)


def _thinned(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :, STRIDE // 2 :: STRIDE].contiguous()


def _attend(q: torch.Tensor, memory: Memory, mask: torch.Tensor | None) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, *memory, mask)[0].transpose(0, 1).flatten(1)


def _mlp(layer: Any, x: torch.Tensor) -> torch.Tensor:
    return x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
