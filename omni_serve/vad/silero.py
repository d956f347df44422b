"""How likely each 32 ms of a stream is to be speech, by Silero VAD."""

import functools
import importlib.util
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.errors import ConfigError
from omni_serve.loading.onnx.session import open_session

RATE = 16_000
FRAME = 512
_CONTEXT = 64
"""The model also sees this many samples from before each frame."""
_LOUD = 32768 * 10 ** (-30 / 20)
"""The level that a quiet stream's loudest recent frame is raised to."""
_MOST_GAIN = 10.0
_FADE = 10 ** (-0.5 / 20 * FRAME / RATE)
"""Half a decibel a second. Faster, and the gain would find echoes in each pause."""
_IDLE, _IDLE_FRAMES = 0.2, 30
_PRIMING_FRAMES = 8
"""A fresh model takes any buzz for a voice at first, so it hears this much background again."""


@functools.cache
def model() -> Any:
    # The package is found but not imported: importing it would load torch.
    package = importlib.util.find_spec("silero_vad")
    if package and package.origin:
        path = Path(package.origin).parent / "data" / "silero_vad_16k_sequence.onnx"
        if path.is_file():
            return open_session(str(path))
    raise ConfigError("turn detection needs its model: pip install 'silero-vad>=6.3,<7'")


class Vad:
    """One stream's state. `feed` computes: call it in a thread."""

    def __init__(self) -> None:
        self._waiting = np.zeros(_CONTEXT, np.float32)
        self._hidden = self._cell = np.zeros((1, 1, 128), np.float32)

    def feed(self, samples: np.ndarray) -> list[float]:
        """Takes 16-bit samples at 16 kHz, and gives a probability for each frame they complete."""
        audio = np.concatenate([self._waiting, samples.astype(np.float32) / 32768])
        starts = range(0, len(audio) - _CONTEXT - FRAME + 1, FRAME)
        self._waiting = audio[len(starts) * FRAME :]
        if not starts:
            return []
        frames = np.stack([audio[at : at + _CONTEXT + FRAME] for at in starts])
        speech, self._hidden, self._cell = model().run(
            ["speech_probs", "hn", "cn"], {"input": frames, "h": self._hidden, "c": self._cell}
        )
        return speech.tolist()


class LiveVad:
    """For a microphone, whose level is unknown and which is open for long.

    Silero misses a faint voice, and more so the longer it has heard no one. So a quiet stream is
    amplified, and the model starts afresh after each second without speech. That forgets the
    last speaker, whose next faint word it would have caught, so a second model hears it all as is.
    """

    def __init__(self) -> None:
        self._steady, self._vad, self._idle = Vad(), Vad(), 0
        self._level = 0.0
        self._recent: deque[np.ndarray] = deque(maxlen=_PRIMING_FRAMES)
        self._waiting = np.zeros(0, np.float32)

    def feed(self, samples: np.ndarray) -> list[float]:
        """As `Vad.feed`. How the stream is cut into pieces changes nothing."""
        audio = np.concatenate([self._waiting, samples.astype(np.float32)])
        whole = len(audio) // FRAME * FRAME
        frames, self._waiting = audio[:whole].reshape(-1, FRAME), audio[whole:]
        steady = self._steady.feed(frames.ravel())
        for frame in frames:
            self._level = max(self._level * _FADE, float(frame.std()), _LOUD / _MOST_GAIN)
            frame *= max(1.0, _LOUD / self._level)
        found: list[float] = []
        while len(batch := frames[len(found) :][: _IDLE_FRAMES - self._idle]):
            for speech in self._vad.feed(batch.ravel()):
                self._idle = self._idle + 1 if speech < _IDLE else 0
                found.append(speech)
            self._recent.extend(batch)
            if self._idle == _IDLE_FRAMES:
                self._vad, self._idle = Vad(), 0
                self._vad.feed(np.concatenate(self._recent))
        return [*map(max, found, steady)]
