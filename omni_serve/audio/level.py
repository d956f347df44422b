"""Loudness: a gain that cannot clip, and the gain that makes recordings equally loud."""

import numpy as np

KNEE = 0.8
_SPEECH = 10 ** (-21 / 20)
_CEILING = 10 ** (-2 / 20)
"""A lossy codec's peaks overshoot those that it was given."""
_MAX_GAIN = 20.0


def level(audio: np.ndarray, gain: float) -> np.ndarray:
    """A fixed gain, then a soft limit at full scale. It has no memory, so seams cannot show."""
    audio = audio * np.float32(gain)
    loud = np.abs(audio) > KNEE
    over = (np.abs(audio[loud]) - KNEE) / (1 - KNEE)
    audio[loud] = np.sign(audio[loud]) * (KNEE + (1 - KNEE) * np.tanh(over))
    return audio


def even(audio: np.ndarray, rate: int) -> np.ndarray:
    """With its speech at -21 dB RMS and no peak above -2 dB. Pauses do not count."""
    size = rate // 20
    powers = np.square(audio[: len(audio) // size * size]).reshape(-1, size).mean(axis=1)
    sounds = powers[powers > 1e-7]
    if not len(sounds):
        return level(audio, 1) * np.float32(_CEILING)
    speech = np.sqrt(sounds[sounds > sounds.mean() / 100].mean())
    return level(audio, min(_SPEECH / speech, _MAX_GAIN) / _CEILING) * np.float32(_CEILING)
