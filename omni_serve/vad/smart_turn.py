"""Estimates from the sound of a turn whether its speaker has finished, with Smart Turn v3."""

from pathlib import Path

import numpy as np

from omni_serve.audio.mel import mel_filters, power_spectrogram
from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.loading.onnx.session import open_session
from omni_serve.vad.silero import RATE

FILE = "smart-turn-v3.2-cpu.onnx"
WINDOW_MS = 8_000
"""The model gets this much of the end of a turn."""
_NUM_SAMPLES = WINDOW_MS * RATE // 1000
_NUM_MELS = 80


def features(samples: np.ndarray) -> np.ndarray:
    """Returns Whisper's log-mel spectrogram of the end of a turn, as [bands, frames]."""
    audio = samples[-_NUM_SAMPLES:].astype(np.float32) / 32768
    audio = np.pad(audio, (_NUM_SAMPLES - len(audio), 0))
    audio = (audio - audio.mean()) / np.sqrt(audio.var() + 1e-7)
    # With `@`, BLAS would wake a thread for every core, and those would spin beside the stages.
    mel_power = np.einsum("bf,tf->bt", mel_filters(_NUM_MELS), power_spectrogram(audio))
    log_mel = np.log10(mel_power.clip(min=1e-10))
    return (log_mel.clip(min=log_mel.max() - 8) + 4) / 4


class SmartTurn:
    """The end-of-turn model, which all sessions share. Its methods block, so use a thread."""

    def __init__(self, model: str) -> None:
        """Loads `model`, which is a hub id, a folder with the makers' file, or an ONNX file."""
        if model.endswith(".onnx"):
            path = Path(model)
        else:
            path = hub.fetch(model, FILE)
        if not path.is_file():
            raise ConfigError(f"there is no file {path}")
        with hub.reading(path):
            self._session = open_session(str(path))
            # A file that holds some other model fails here, and not later in every session.
            self.finished_probability(np.zeros(RATE))

    def finished_probability(self, samples: np.ndarray) -> float:
        """Returns the probability that a turn is over, from its 16-bit samples at 16 kHz."""
        outputs = self._session.run(None, {"input_features": features(samples)[None]})
        return outputs[0].item()
