"""Downmixes several channels to one without letting them cancel each other."""

import math

import numpy as np

_BLOCK_SECONDS = 0.5
_FADE_SECONDS = 0.01
_SPEECH_LOW_HZ = 200
"""Hum and DC offsets lie below this. They may be in phase in channels whose speech is not."""
_SPEECH_HIGH_HZ = 4_000
_MIN_CORRELATION = 0.25
"""A channel that correlates less than this with the loudest one keeps the polarity that it had."""


class Mixer:
    """Averages a stream's channels, after inverting those that are out of phase with the rest.

    A balanced microphone in a stereo socket gives such channels, and so does a miswired cable.
    """

    def __init__(self, sample_rate: int) -> None:
        self._rate = sample_rate
        self._polarities = np.ones(0, np.float32)

    def mix(self, channels: np.ndarray) -> np.ndarray:
        """Returns the stream's next samples as mono. `channels` is [samples, channels]."""
        num_samples, num_channels = channels.shape
        if num_channels == 1:
            return channels[:, 0]
        num_blocks = math.ceil(num_samples / int(_BLOCK_SECONDS * self._rate))
        sums = [self._sum_block(block) for block in np.array_split(channels, num_blocks)]
        return np.concatenate(sums) / num_channels

    def _sum_block(self, block: np.ndarray) -> np.ndarray:
        num_samples, num_channels = block.shape
        continues = len(self._polarities) == num_channels
        previous = self._polarities
        if not continues:
            previous = np.ones(num_channels, np.float32)
        self._polarities = self._find_polarities(block, previous)
        summed = block @ self._polarities
        if continues:
            # A sudden change of polarity would click, so the previous mix fades out.
            fade_length = min(num_samples, int(_FADE_SECONDS * self._rate))
            difference = block[:fade_length] @ (previous - self._polarities)
            summed[:fade_length] += np.linspace(1, 0, fade_length) * difference
        return summed

    def _find_polarities(self, block: np.ndarray, previous: np.ndarray) -> np.ndarray:
        low_bin = _SPEECH_LOW_HZ * len(block) // self._rate
        high_bin = _SPEECH_HIGH_HZ * len(block) // self._rate
        spectra = np.fft.rfft(block.astype(np.float64), axis=0)[low_bin + 1 : high_bin]
        norms = np.linalg.norm(spectra, axis=0)
        loudest = norms.argmax()
        covariances = (spectra * spectra[:, [loudest]].conj()).real.sum(axis=0)
        is_correlated = np.abs(covariances) > _MIN_CORRELATION * norms * norms[loudest]
        # The first of the correlated channels keeps its polarity, whichever is the loudest.
        signs = np.sign(covariances)
        first = is_correlated.argmax()
        polarities = signs * (signs[first] * previous[first])
        return np.where(is_correlated, polarities, previous).astype(np.float32)
