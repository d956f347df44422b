"""Whisper's forward pass, in pieces that are small enough to schedule.

The rows of all requests are packed together for the linear layers, and each request attends only
to its own. `Int8Whisper` implements this interface for a CPU, and `TorchWhisper` for any device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import numpy as np

from omni_serve.audio.mel import mel_filters, power_spectrogram
from omni_serve.models.whisper.checkpoint import WhisperCheckpoint
from omni_serve.models.whisper.pauses import FRAME

MEL_PEAK = 1.2
"""Every spectrogram is scaled to this peak, that of ordinary speech, so padding is one value."""
PADDING_STRIDE = 7
"""One row of the precomputed padding stands for this many."""

Tensor = TypeVar("Tensor")
CrossKV = TypeVar("CrossKV")
SelfKV = TypeVar("SelfKV")


@dataclass(eq=False)
class AudioWindow(Generic[Tensor, CrossKV]):
    """Up to 30 s of audio on its way through the encoder. A row is 20 ms."""

    hidden_states: Tensor
    num_rows: int
    bias: Tensor | None
    """Added to attention scores: for the window's own rows, and then for the padding's."""
    next_layer: int = 0
    cross_kv: CrossKV | None = None
    """The keys and values of the decoder's cross-attention, once the window is encoded."""

    @property
    def done(self) -> bool:
        return self.cross_kv is not None


@dataclass(eq=False)
class DecoderState(Generic[Tensor, CrossKV, SelfKV]):
    """One sequence of text that the decoder writes or reads over a window."""

    window: AudioWindow[Tensor, CrossKV]
    length: int = 0
    kv_cache: SelfKV | None = None
    cross_attention: list[np.ndarray] | None = None
    """If this is a list, each alignment head's scores, [tokens, rows], are appended to it."""


@dataclass(eq=False)
class DecoderCall(Generic[Tensor, CrossKV, SelfKV]):
    """Tokens to feed to the decoder. Once that is done, `logits` are those after the last."""

    state: DecoderState[Tensor, CrossKV, SelfKV]
    tokens: list[int]
    logits: np.ndarray = field(default_factory=lambda: np.empty(0, np.float32))

    @property
    def done(self) -> bool:
        return self.logits.size > 0


class WhisperBackend(ABC, Generic[Tensor, CrossKV, SelfKV]):
    """Runs Whisper's encoder a layer at a time, and its decoder a step at a time.

    Whisper was trained on windows that are padded to 30 s, and goes wrong if they are cut short.
    But the padding's keys and values hardly depend on the speech before it. They are computed once,
    from silence, so that a short window pays only for its own rows.
    """

    device: str
    dtype: str
    window_bytes: int
    """The size of a whole window's cross KV."""

    def __init__(self, checkpoint: WhisperCheckpoint, threads: int) -> None:
        self.max_rows: int = checkpoint.config["max_source_positions"]
        self.max_tokens: int = checkpoint.config["max_target_positions"]
        self._mel_filters = mel_filters(checkpoint.config["num_mel_bins"])
        self._alignment_heads = checkpoint.alignment_heads()
        self.use_threads(threads)

    def use_threads(self, threads: int) -> None:
        self.threads = threads

    def make_window(self, samples: np.ndarray, num_rows: int) -> AudioWindow[Tensor, CrossKV]:
        """With fewer rows than the model's, the precomputed padding stands in for the rest."""
        num_rows = min(self.max_rows, math.ceil(num_rows / PADDING_STRIDE) * PADDING_STRIDE)
        mel = self._log_mel(samples, num_rows)
        if num_rows < self.max_rows:
            # The last row would see the convolutions' zeros, which in a whole window lie at 30 s.
            mel = np.pad(mel, [(0, 4), (0, 0)], "edge")
        return AudioWindow(self._embed(mel, num_rows), num_rows, self._attention_bias(num_rows))

    @abstractmethod
    def masked(
        self, window: AudioWindow[Tensor, CrossKV], start: int, end: int
    ) -> AudioWindow[Tensor, CrossKV]:
        """Returns a view in which the decoder sees only these rows, and the padding."""

    @abstractmethod
    def precompute_padding(self) -> None:
        """Encodes silence, and keeps its keys and values. Short windows need this first."""

    @abstractmethod
    def encode(self, windows: Sequence[AudioWindow[Tensor, CrossKV]]) -> None:
        """Takes windows that are all at the same encoder layer through that layer."""

    @abstractmethod
    def decode(self, calls: Sequence[DecoderCall[Tensor, CrossKV, SelfKV]]) -> np.ndarray:
        """Feeds each call's tokens, and returns a row of logits for each call."""

    @abstractmethod
    def _embed(self, mel: np.ndarray, num_rows: int) -> Tensor:
        """Convolves [frames, mel bins], and returns the first rows with their positions added."""

    @abstractmethod
    def _attention_bias(self, num_rows: int) -> Tensor | None: ...

    def _log_mel(self, samples: np.ndarray, num_rows: int) -> np.ndarray:
        audio = np.pad(samples, (0, num_rows * FRAME - len(samples)))
        mel = np.log10(np.maximum(power_spectrogram(audio) @ self._mel_filters.T, 1e-20))
        below_peak = np.maximum(mel - max(mel.max(), -12), -8)
        return (below_peak + (MEL_PEAK + 4)) / 4


def tokens_and_positions(calls: Sequence[DecoderCall]) -> tuple[list[int], list[int]]:
    """Returns all the calls' tokens, and the position of each in its own sequence."""
    tokens: list[int] = []
    positions: list[int] = []
    for call in calls:
        tokens += call.tokens
        positions += range(call.state.length, call.state.length + len(call.tokens))
    return tokens, positions
