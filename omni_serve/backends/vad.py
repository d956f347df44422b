"""How likely each 32 ms of a stream is to be speech, by Silero VAD."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.backends.onnx.session import open_session
from omni_serve.errors import ConfigError

RATE = 16_000
FRAME = 512
_CONTEXT = 64
"""The model also sees this many samples from before each frame."""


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
