"""Whisper's forward pass over transformers' weights, in pieces small enough to schedule.

The rows of all requests are packed for the linear layers, and each attends to its own alone.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from omni_serve.models.whisper.pauses import FRAME

LOUDEST = 1.2
"""Every spectrogram is scaled to this peak, that of ordinary speech, so padding is one value."""
STRIDE = 7
"""One row of the remembered padding stands for this many."""


@dataclass(eq=False)
class Window:
    """Up to 30 s of audio on its way through the encoder."""

    x: torch.Tensor
    rows: int
    bias: torch.Tensor | None
    """Added to attention scores: for the window's own rows, then for remembered padding."""
    layer: int = 0
    memories: list[Any] = field(default_factory=list)
    """What the decoder attends to. Empty until the window is encoded."""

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
    past: Any = None
    """The keys and values of the text so far."""
    looks: list[torch.Tensor] | None = None
    """If a list, it gets each alignment head's scores, [tokens, rows]."""


class Network(ABC):
    """Whisper was trained on windows padded to 30 s, and loses its way if they are cut short.

    But the padding's keys and values hardly depend on the speech before it. They are computed once,
    from silence, so that a short window pays only for its own rows.
    """

    window_bytes: int

    def __init__(self, model: Any, mel_filters: np.ndarray) -> None:
        encoder, decoder = model.model.encoder, model.model.decoder
        self.rows: int = model.config.max_source_positions
        self.context: int = model.config.max_target_positions
        self._size = model.config.d_model // model.config.encoder_attention_heads
        self._filters = torch.from_numpy(mel_filters.T.astype(np.float32))
        self._convolutions = encoder.conv1, encoder.conv2
        self._audio_positions = encoder.embed_positions.weight
        self._embeddings = decoder.embed_tokens.weight
        self._text_positions = decoder.embed_positions.weight
        self._depth = len(decoder.layers)
        heads = range(model.config.decoder_attention_heads)
        self._aligning = getattr(model.generation_config, "alignment_heads", None) or [
            *product(range(self._depth // 2, self._depth), heads)
        ]
        """The layers and heads whose attention follows the speech."""
        self.device = self._embeddings.device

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
        return Window(
            (x.T[:rows] + self._audio_positions[:rows]).contiguous(), rows, self._bias(rows)
        )

    @abstractmethod
    def remember_padding(self) -> None: ...

    @abstractmethod
    def encode(self, windows: Sequence[Window]) -> None:
        """Take windows that are at one layer through it."""

    @abstractmethod
    def decode(self, readings: Sequence[Reading], feeds: Sequence[list[int]]) -> np.ndarray:
        """Feed each reading its next tokens. Returns the logits after each one's last."""

    @abstractmethod
    def _bias(self, rows: int) -> torch.Tensor | None: ...

    def _embedded(self, readings: Sequence[Reading], feeds: Sequence[list[int]]) -> torch.Tensor:
        places = [r.length + n for r, f in zip(readings, feeds, strict=True) for n in range(len(f))]
        tokens = [token for feed in feeds for token in feed]
        return self._embeddings[tokens] + self._text_positions[places]


def memory_makers(decoder: Any) -> list[Any]:
    """The projections of the encoder's result."""
    crosses = [layer.encoder_attn for layer in decoder.layers]
    return [module for cross in crosses for module in (cross.k_proj, cross.v_proj)]
