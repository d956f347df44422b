"""Loudness for audio that is sent before its peak is known."""

import numpy as np

KNEE = 0.8


def level(audio: np.ndarray, gain: float) -> np.ndarray:
    """A fixed gain, then a soft limit at full scale. It has no memory, so seams cannot show."""
    audio = audio * np.float32(gain)
    loud = np.abs(audio) > KNEE
    over = (np.abs(audio[loud]) - KNEE) / (1 - KNEE)
    audio[loud] = np.sign(audio[loud]) * (KNEE + (1 - KNEE) * np.tanh(over))
    return audio
