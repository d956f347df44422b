"""Loudness: a gain that cannot clip, and the gain that makes recordings equally loud."""

import numpy as np

KNEE = 0.8
"""The soft limiter leaves samples below this amplitude unchanged."""
_SPEECH_RMS = 10 ** (-21 / 20)
_CEILING = 10 ** (-2 / 20)
"""Peaks stay below full scale, because a lossy codec overshoots the peaks that it is given."""
_MAX_GAIN = 20.0
_SILENT_POWER = 1e-7


def apply_gain(audio: np.ndarray, gain: float) -> np.ndarray:
    """Applies a fixed gain, then a soft limit at full scale.

    Each sample is treated alone, so the chunks of a stream join without a seam.
    """
    audio = audio * np.float32(gain)
    is_loud = np.abs(audio) > KNEE
    excess = (np.abs(audio[is_loud]) - KNEE) / (1 - KNEE)
    audio[is_loud] = np.sign(audio[is_loud]) * (KNEE + (1 - KNEE) * np.tanh(excess))
    return audio


def normalise_loudness(audio: np.ndarray, rate: int) -> np.ndarray:
    """Normalises a recording's speech to -21 dB RMS, not counting pauses, with peaks to -2 dB."""
    window = rate // 20
    windows = audio[: len(audio) // window * window].reshape(-1, window)
    powers = np.square(windows).mean(axis=1)
    audible = powers[powers > _SILENT_POWER]
    if len(audible) == 0:
        return apply_gain(audio, 1) * np.float32(_CEILING)
    # A window that is 20 dB below the mean is a pause.
    speech_rms = np.sqrt(audible[audible > audible.mean() / 100].mean())
    gain = min(_SPEECH_RMS / speech_rms, _MAX_GAIN)
    return apply_gain(audio, gain / _CEILING) * np.float32(_CEILING)
