"""How likely a speaker is to have finished, from the sound of their turn, by Smart Turn v3."""

from pathlib import Path

import numpy as np

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.loading.onnx.session import open_session
from omni_serve.vad.silero import RATE

FILE = "smart-turn-v3.2-cpu.onnx"
HEARD_MS = 8_000
"""Of a longer turn, the model hears the end."""
_SAMPLES = HEARD_MS * RATE // 1000
_WINDOW, _HOP, _BANDS = 400, 160, 80
_TAPER = np.hanning(_WINDOW + 1)[:-1].astype(np.float32)


def _mel_filters() -> np.ndarray:
    """Slaney's: the scale is linear to 1 kHz, which is mel 15, and each filter has an area of 1."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2000) / step, _BANDS + 2)
    edges = 1000 * np.where(mels < 15, mels / 15, np.exp(step * (mels - 15)))
    hertz = np.fft.rfftfreq(_WINDOW, 1 / RATE)
    triangles = [edges[band : band + 3] for band in range(_BANDS)]
    filters = [np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in triangles]
    return np.array(filters, np.float32)


_FILTERS = _mel_filters()


def features(samples: np.ndarray) -> np.ndarray:
    """Whisper's, which transformers cannot compute without loading torch."""
    audio = samples[-_SAMPLES:].astype(np.float32) / 32768
    audio = np.pad(audio, (_SAMPLES - len(audio), 0))
    audio = np.pad((audio - audio.mean()) / np.sqrt(audio.var() + 1e-7), _WINDOW // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(audio, _WINDOW)[::_HOP][:-1]
    power = np.abs(np.fft.rfft(frames * _TAPER)) ** 2
    # Not `@`: BLAS would wake a thread for every core, which then spin beside the stages.
    mel = np.log10(np.einsum("bf,tf->bt", _FILTERS, power).clip(min=1e-10))
    return (mel.clip(min=mel.max() - 8) + 4) / 4


class SmartTurn:
    """All sessions share one. Loading may download, and `finished` computes: use a thread."""

    def __init__(self, model: str) -> None:
        """`model` is a hub id, a folder with the makers' file, or an ONNX file."""
        path = Path(model) if model.endswith(".onnx") else hub.fetch(model, FILE)
        if not path.is_file():
            raise ConfigError(f"there is no file {path}")
        with hub.reading(path):
            self._session = open_session(str(path))
            self.finished(np.zeros(RATE))  # Or another model would fail in each session.

    def finished(self, samples: np.ndarray) -> float:
        """Takes a turn up to a pause, as 16-bit samples at 16 kHz."""
        return self._session.run(None, {"input_features": features(samples)[None]})[0].item()
