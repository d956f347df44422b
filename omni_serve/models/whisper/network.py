"""Whisper's forward pass over transformers' weights, in pieces small enough to schedule.

The rows of all requests are packed for the linear layers, and each attends to its own alone.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.models.whisper.blocks import Block, Int8Block, pool
from omni_serve.models.whisper.pauses import FRAME

LOUDEST = 1.2
"""Every spectrogram is scaled to this peak, that of ordinary speech, so padding is one value."""
STRIDE = 7
"""One row of the remembered padding stands for this many."""

Memory = tuple[torch.Tensor, torch.Tensor]
"""Keys and values, each [1, heads, rows, size]."""


@dataclass(eq=False)
class Window:
    """Up to 30 s of audio on its way through the encoder."""

    x: torch.Tensor
    rows: int
    layer: int = 0
    qkv: torch.Tensor | None = None
    """What the attention of `layer` takes."""
    memories: list[Memory] = field(default_factory=list)
    """What each decoder layer attends to. Empty until the window is encoded."""
    bias: torch.Tensor | None = None
    """Added to attention scores, where remembered padding follows the window's own rows."""

    def only(self, start: int, end: int) -> "Window":
        """As the decoder would see it with no other rows than these, and the padding."""
        bias = self.x.new_zeros(1, self.rows) if self.bias is None else self.bias.clone()
        bias[:, :start] = bias[:, end : self.rows] = -math.inf
        return replace(self, bias=bias)


@dataclass(eq=False)
class Reading:
    """One pass of the decoder over a window."""

    window: Window
    length: int = 0
    past: dict[int, Memory] = field(default_factory=dict)
    looks: list[torch.Tensor] | None = None
    """If a list, it gets each alignment head's scores, [tokens, rows]."""


class Network:
    """Whisper was trained on windows padded to 30 s, and loses its way if they are cut short.

    But the padding's keys and values hardly depend on the speech before it. They are computed once,
    from silence, so that a short window pays only for its own rows.
    """

    def __init__(self, model: Any, mel_filters: np.ndarray, int8: bool) -> None:
        encoder, decoder = model.model.encoder, model.model.decoder
        self._int8, block = int8, Int8Block if int8 else Block
        self.rows: int = model.config.max_source_positions
        self.context: int = model.config.max_target_positions
        self._size = model.config.d_model // model.config.encoder_attention_heads
        self._filters = torch.from_numpy(mel_filters.T.astype(np.float32))
        self._convolutions = encoder.conv1, encoder.conv2
        self._audio_positions = encoder.embed_positions.weight
        self._embeddings = decoder.embed_tokens.weight
        self._text_positions = decoder.embed_positions.weight
        self._depth = len(decoder.layers)
        crosses = [layer.encoder_attn for layer in decoder.layers]
        memories = [module for cross in crosses for module in (cross.k_proj, cross.v_proj)]
        self._encoder = [block(*parts) for parts in _parts(encoder, memories)]
        self._decoder = [block(*parts) for parts in _parts(decoder, [model.proj_out])]
        heads = range(model.config.decoder_attention_heads)
        self._aligning = getattr(model.generation_config, "alignment_heads", None) or [
            *product(range(self._depth // 2, self._depth), heads)
        ]
        """The layers and heads whose attention follows the speech."""
        self.window_bytes = len(memories) * self._audio_positions.nbytes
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
        window = Window((x.T[:rows] + self._audio_positions[:rows]).contiguous(), rows)
        if rows < self.rows:
            rest = self._padding[0][0].shape[2] - rows // STRIDE
            window.bias = x.new_zeros(1, rows + rest)
            window.bias[:, rows:] = math.log(STRIDE)
        return window

    @torch.inference_mode()
    def encode(self, windows: Sequence[Window]) -> list[Memory]:
        """Take windows that are at one layer through it. Returns the keys and values made."""
        index, counts = windows[0].layer, [window.rows for window in windows]
        x, made, attended = _packed([window.x for window in windows]), [], []
        if index:
            projected = [window.qkv for window in windows]
        else:
            projected = self._encoder[0](x, x)[1].split(counts)
        for window, qkv in zip(windows, projected, strict=True):
            q, k, v = self._heads(qkv).chunk(3, 1)
            made.append(self._padded(window, index, k, v))
            attended.append(_attend(q, made[-1], window.bias))
        x, y = self._encoder[index + 1](x, _packed(attended))
        for window, rows, qkv in zip(windows, x.split(counts), y.split(counts), strict=True):
            window.x, window.layer = rows, index + 1
            if window.layer < len(self._encoder) - 1:
                window.qkv = qkv
                continue
            for number, kv in enumerate(qkv.chunk(self._depth, 1), window.layer):
                window.memories.append(self._padded(window, number, *self._heads(kv).chunk(2, 1)))
            window.qkv, made = None, made + window.memories
        return made

    def decode(self, readings: Sequence[Reading], feeds: Sequence[list[int]]) -> np.ndarray:
        """Feed each reading its next tokens. Returns the logits after each one's last."""
        shares = min(torch.get_num_threads(), len(readings) // 2) if self._int8 else 1
        if shares < 2:
            return self._decode(readings, feeds)
        # Its products and attentions are too small to divide among threads, so the readings are.
        size = math.ceil(len(readings) / shares)
        parts = [slice(start, start + size) for start in range(0, len(readings), size)]
        return np.concatenate([*pool.map(lambda p: self._decode(readings[p], feeds[p]), parts)])

    @torch.inference_mode()
    def _decode(self, readings: Sequence[Reading], feeds: Sequence[list[int]]) -> np.ndarray:
        counts = [len(feed) for feed in feeds]
        places = [r.length + n for r, c in zip(readings, counts, strict=True) for n in range(c)]
        x = self._embeddings[[token for feed in feeds for token in feed]]
        x = attended = x + self._text_positions[places]
        for index, block in enumerate(self._decoder[:-1]):
            x, projected = block(x, attended)
            attend = self._to_audio if index % 2 else self._to_text
            own = zip(readings, self._heads(projected).split_with_sizes(counts, 2), strict=True)
            attended = _packed([attend(reading, index // 2, heads) for reading, heads in own])
        for reading, count in zip(readings, counts, strict=True):
            reading.length += count
        if len(x) > len(readings):
            last = (np.cumsum(counts) - 1).tolist()
            x, attended = x[last], attended[last]
        return self._decoder[-1](x, attended)[1].float().cpu().numpy()

    def _to_text(self, reading: Reading, layer: int, qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = qkv.chunk(3, 1)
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

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.view(1, x.shape[0], -1, self._size).transpose(1, 2)

    def _padded(self, window: Window, index: int, k: torch.Tensor, v: torch.Tensor) -> Memory:
        if window.bias is None:
            return k.contiguous(), v.contiguous()
        keys, values = (rows[:, :, k.shape[2] // STRIDE :] for rows in self._padding[index])
        return torch.cat([k, keys], 2), torch.cat([v, values], 2)


def _thinned(rows: torch.Tensor) -> torch.Tensor:
    return rows[:, :, STRIDE // 2 :: STRIDE].contiguous()


def _attend(q: torch.Tensor, memory: Memory, mask: torch.Tensor | None) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, *memory, mask)[0].transpose(0, 1).flatten(1)


def _packed(rows: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(rows) if rows[1:] else rows[0]


def _parts(stack: Any, last: list[Any]) -> Iterator[tuple[Any, ...]]:
    """Of each block of an encoder or a decoder. `last` are the projections of its result."""
    before: tuple[Any, Any] = None, None
    for layer in stack.layers:
        own = layer.self_attn
        yield *before, layer.self_attn_layer_norm, [own.q_proj, own.k_proj, own.v_proj]
        if cross := getattr(layer, "encoder_attn", None):
            yield own.out_proj, None, layer.encoder_attn_layer_norm, [cross.q_proj]
        before = (cross or own).out_proj, layer
    yield *before, stack.layer_norm, last
