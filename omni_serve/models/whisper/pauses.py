"""Finds where a recording is quiet, where it has sound and where it has a voice."""

import numpy as np

from omni_serve.vad import silero

RATE = 16_000
FRAME = 320
"""The samples in 20 ms: the step of Whisper's timestamps, and one row of its encoder."""
FRAMES_PER_SECOND = RATE // FRAME
MAX_WINDOW = 28 * RATE
"""Whisper leaves out a phrase that ends near its 30th second, taking it to be cut off."""

_FIRST_WINDOW = 15 * RATE
"""The first of several windows is transcribed alone, for its language, so it is a short one."""
_PAUSE_FRAMES = 10
"""A fifth of a second is longer than the gaps inside a word."""
_MIN_VOICE_PROBABILITY = 0.3
_SILENT_POWER = 1e-9
"""The power of 16-bit audio that is one step from zero."""
_SUSTAINED_FRAMES = 4
_CLICK_RATIO = 4
"""No sound of speech peaks this many times higher than its loudest vowel."""
_TAPER = np.hanning(FRAME + 1)[:-1]


def window_length(samples: np.ndarray, first: bool = False) -> int:
    """Returns how many samples to transcribe at once: all, or up to a pause, to split no word."""
    if len(samples) <= MAX_WINDOW:
        return len(samples)
    longest = _FIRST_WINDOW if first else MAX_WINDOW
    return quietest_point(samples, longest - 10 * RATE, longest)


def quietest_point(samples: np.ndarray, start: int, end: int) -> int:
    """Returns the sample in the middle of the quietest fifth of a second between two samples."""
    power = _frame_power(samples[start:end])
    if len(power) == 0:
        return start
    width = min(_PAUSE_FRAMES, len(power))
    sums = np.convolve(power, np.ones(width), "valid")
    return start + int(sums.argmin()) * FRAME + width * FRAME // 2


def without_clicks(samples: np.ndarray) -> np.ndarray:
    """Silences samples far louder than any sustained sound.

    Every level is measured from the peak, so beside one such sample all speech would be silence.
    """
    num_frames = len(samples) // FRAME
    if num_frames < _SUSTAINED_FRAMES:
        return samples
    magnitudes = np.abs(samples)
    peaks = magnitudes[: num_frames * FRAME].reshape(-1, FRAME).max(axis=1)
    sustained = np.lib.stride_tricks.sliding_window_view(peaks, _SUSTAINED_FRAMES).min(axis=1).max()
    if magnitudes.max() <= _CLICK_RATIO * sustained:
        return samples
    return np.where(magnitudes > _CLICK_RATIO * sustained, np.float32(0), samples)


def sound_frames(samples: np.ndarray) -> np.ndarray:
    """Returns the frames that stand out from the background. Steady noise never does."""
    power = _frame_power(samples)
    if len(power) == 0:
        return np.zeros(0, np.intp)
    threshold = max(2.5 * np.percentile(power, 10), power.max() / 100_000, _SILENT_POWER)
    return np.flatnonzero(power > threshold)


def voiced_frames(samples: np.ndarray) -> np.ndarray:
    """Returns the frames in which Silero thinks that someone may be speaking, however faintly."""
    at_half_scale = samples * (16_000 / np.abs(samples).max())
    probabilities = np.array(silero.Vad().feed(at_half_scale))
    frames = np.arange(len(probabilities) * silero.FRAME // FRAME)
    return frames[probabilities[frames * FRAME // silero.FRAME] > _MIN_VOICE_PROBABILITY]


def split_at_gaps(frames: np.ndarray, max_gap: int) -> list[np.ndarray]:
    """Splits ascending frame numbers wherever two are more than `max_gap` apart."""
    return np.split(frames, np.flatnonzero(np.diff(frames) > max_gap) + 1)


def speech_spans(voiced: np.ndarray) -> list[tuple[int, int]]:
    """Returns the start and end frames of each run between pauses that has a second of voice."""
    spans = []
    for run in split_at_gaps(voiced, _PAUSE_FRAMES):
        if len(run) >= FRAMES_PER_SECOND:
            spans.append((int(run[0]), int(run[-1]) + 1))
    return spans


def _frame_power(samples: np.ndarray) -> np.ndarray:
    """Returns each frame's power from 200 Hz up. Below that, hum or wind can outweigh speech."""
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    spectra = np.fft.rfft(frames * _TAPER)[:, 200 * FRAME // RATE :]
    return (np.abs(spectra) ** 2).sum(axis=1) * 2 / (FRAME * (_TAPER**2).sum())
