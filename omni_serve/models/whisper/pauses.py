"""Where a recording is quiet and where it is not. Times are in samples."""

import numpy as np

from omni_serve.vad import silero

RATE = 16_000
FRAME = 320
"""20 ms: the step of Whisper's timestamps, and one row of its encoder."""
LONGEST = 28 * RATE
"""Whisper leaves out a phrase that ends near its 30th second, taking it to be cut off."""
_FIRST = 15 * RATE
"""The first of several windows is heard alone, for its language, so it is a short one."""
_VOICE = 0.3
_SILENT = 1e-9
"""The power of 16-bit audio that is one step from zero."""
_TAPER = np.hanning(FRAME + 1)[:-1]


def window_length(samples: np.ndarray, first: bool = False) -> int:
    """How much to hear at once: all, or up to a pause, so that no word is split."""
    if len(samples) <= LONGEST:
        return len(samples)
    longest = _FIRST if first else LONGEST
    return quietest(samples, longest - 10 * RATE, longest)


def quietest(samples: np.ndarray, start: int, end: int) -> int:
    """The middle of the quietest fifth of a second: longer than the gaps inside a word."""
    power = _power(samples[start:end])
    if not len(power):
        return start
    width = min(10, len(power))
    sums = np.convolve(power, np.ones(width), "valid")
    return start + int(sums.argmin()) * FRAME + width * FRAME // 2


def sounding(samples: np.ndarray) -> np.ndarray:
    """For each frame, whether it stands out from the background. Steady noise never does."""
    power = _power(samples)
    if not len(power):
        return np.zeros(0, bool)
    return power > max(2.5 * np.percentile(power, 10), power.max() / 100_000, _SILENT)


def voiced(samples: np.ndarray) -> np.ndarray:
    """The frames in which Silero thinks that someone may be speaking, however faintly."""
    chances = np.array(silero.Vad().feed(samples * (16_000 / np.abs(samples).max())))
    frames = np.arange(len(chances) * silero.FRAME // FRAME)
    return frames[chances[frames * FRAME // silero.FRAME] > _VOICE]


def stretches(voiced: np.ndarray) -> list[tuple[int, int]]:
    """The frames between pauses that hold a second of voice or more, if there are several such."""
    runs = np.split(voiced, np.flatnonzero(np.diff(voiced) > 10) + 1)
    found = [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run) >= RATE // FRAME]
    return found if found[1:] else []


def _power(samples: np.ndarray) -> np.ndarray:
    """Of each frame, from 200 Hz up. Below, hum, wind or an engine can outweigh clear speech."""
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    spectra = np.fft.rfft(frames * _TAPER)[:, 200 * FRAME // RATE :]
    return (np.abs(spectra) ** 2).sum(axis=1) * 2 / (FRAME * (_TAPER**2).sum())
