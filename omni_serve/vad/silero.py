"""Estimates how likely each 32 ms of a stream is to be speech, with Silero VAD."""

import functools
import importlib.util
from collections import deque
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from omni_serve.errors import ConfigError
from omni_serve.loading import disk_cache
from omni_serve.loading.onnx.session import open_session

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

RATE = 16_000
FRAME = 512
"""The number of samples for which the model gives one probability."""
_CONTEXT = 64
"""The model also sees this many samples from before each frame."""
_STATE_SHAPE = (1, 1, 128)

_TARGET_RMS = 32768 * 10 ** (-30 / 20)
"""Automatic gain raises a quiet stream's loudest recent frame to this level."""
_MAX_GAIN = 10.0
_PEAK_DECAY = 10 ** (-0.5 / 20 * FRAME / RATE)
"""The peak level falls by 0.5 dB a second. Any faster, and the gain would find echoes in pauses."""
_IDLE_PROBABILITY = 0.2
_IDLE_FRAMES = 30
"""The amplified model is reset after this many frames in a row below `_IDLE_PROBABILITY`."""
_PRIMING_FRAMES = 8
"""A reset model takes any buzz for a voice at first, so it is fed this much background again."""


@functools.cache
def model() -> "InferenceSession":
    """Loads the model, which all streams in the process share."""
    path = model_path()

    def rewrite() -> bytes:
        from omni_serve.vad.batched_convolutions import with_batched_convolutions

        return with_batched_convolutions(path)

    # The rewriting is quick, but it needs the onnx package, which is slow to import.
    key = disk_cache.key("silero", [path], Path(__file__).parent)
    return open_session(disk_cache.get_or_build(key, rewrite, however_small=True))


def model_path() -> Path:
    # The package is found but not imported, because importing it would load torch.
    package = importlib.util.find_spec("silero_vad")
    if package and package.origin:
        path = Path(package.origin).parent / "data" / "silero_vad_16k_sequence.onnx"
        if path.is_file():
            return path
    raise ConfigError("turn detection needs its model: pip install 'silero-vad>=6.3,<7'")


class Vad:
    """Holds the model's state for one stream. `feed` blocks, so call it in a thread."""

    def __init__(self) -> None:
        self._pending = np.zeros(_CONTEXT, np.float32)
        self._hidden = np.zeros(_STATE_SHAPE, np.float32)
        self._cell = np.zeros(_STATE_SHAPE, np.float32)

    def feed(self, samples: np.ndarray) -> list[float]:
        """Takes 16-bit samples at 16 kHz, and returns a probability for each completed frame."""
        audio = np.concatenate([self._pending, samples.astype(np.float32) / 32768])
        num_frames = (len(audio) - _CONTEXT) // FRAME
        self._pending = audio[num_frames * FRAME :]
        if num_frames == 0:
            return []
        starts = range(0, num_frames * FRAME, FRAME)
        frames = np.stack([audio[start : start + _CONTEXT + FRAME] for start in starts])
        probabilities, self._hidden, self._cell = model().run(
            ["speech_probs", "hn", "cn"], {"input": frames, "h": self._hidden, "c": self._cell}
        )
        return probabilities.tolist()


class LiveVad:
    """Detects speech from a microphone, whose level is unknown and which stays open for long.

    Silero misses a faint voice, and more so the longer it has heard no one. So one model gets the
    stream with automatic gain, and is reset after each second without speech. A reset forgets the
    last speaker, whose next faint word the model would have caught, so a second model gets the
    stream unchanged and is never reset. The higher of their probabilities counts.
    """

    def __init__(self) -> None:
        self._plain_vad = Vad()
        self._amplified_vad = Vad()
        self._num_idle_frames = 0
        self._peak_rms = 0.0
        self._recent_frames: deque[np.ndarray] = deque(maxlen=_PRIMING_FRAMES)
        self._pending = np.zeros(0, np.float32)

    def feed(self, samples: np.ndarray) -> list[float]:
        """Takes 16-bit samples at 16 kHz, and returns a probability for each completed frame.

        The probabilities do not depend on how the stream is cut into chunks.
        """
        audio = np.concatenate([self._pending, samples.astype(np.float32)])
        end = len(audio) // FRAME * FRAME
        frames = audio[:end].reshape(-1, FRAME)
        self._pending = audio[end:]
        plain = self._plain_vad.feed(frames.ravel())
        self._amplify_in_place(frames)
        amplified = self._detect_with_resets(frames)
        return [max(pair) for pair in zip(amplified, plain, strict=True)]

    def _amplify_in_place(self, frames: np.ndarray) -> None:
        for frame in frames:
            decayed = self._peak_rms * _PEAK_DECAY
            self._peak_rms = max(decayed, float(frame.std()), _TARGET_RMS / _MAX_GAIN)
            frame *= max(1.0, _TARGET_RMS / self._peak_rms)

    def _detect_with_resets(self, frames: np.ndarray) -> list[float]:
        probabilities: list[float] = []
        while len(probabilities) < len(frames):
            # A batch ends at the first frame after which a reset could be due.
            start = len(probabilities)
            batch = frames[start : start + _IDLE_FRAMES - self._num_idle_frames]
            for probability in self._amplified_vad.feed(batch.ravel()):
                probabilities.append(probability)
                if probability < _IDLE_PROBABILITY:
                    self._num_idle_frames += 1
                else:
                    self._num_idle_frames = 0
            self._recent_frames.extend(batch)
            if self._num_idle_frames == _IDLE_FRAMES:
                self._num_idle_frames = 0
                self._amplified_vad = Vad()
                self._amplified_vad.feed(np.concatenate(self._recent_frames))
        return probabilities
