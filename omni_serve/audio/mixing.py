"""Channels to one, without letting them cancel."""

import numpy as np

_BLOCK_SECONDS = 0.5
_FADE_SECONDS = 0.01
_SPEECH_HERTZ = 200, 4_000
"""Hum and offsets lie below. They may be alike in channels whose speech is opposite."""
_RELATED = 0.25
"""Channels that correlate less than this, either way, keep the signs that they had."""


class Mixer:
    """The mean of a stream's channels, with those that oppose the loudest turned over.

    A balanced microphone in a stereo socket gives such channels, and so does a miswired cable.
    """

    def __init__(self, sample_rate: int) -> None:
        self._rate = sample_rate
        self._signs = np.ones(0, np.float32)

    def mix(self, channels: np.ndarray) -> np.ndarray:
        """Takes the next [samples, channels]."""
        if channels.shape[1] == 1:
            return channels[:, 0]
        blocks = np.array_split(channels, -(-len(channels) // int(_BLOCK_SECONDS * self._rate)))
        return np.concatenate([self._mixed(block) for block in blocks]) / channels.shape[1]

    def _mixed(self, block: np.ndarray) -> np.ndarray:
        fresh = len(self._signs) != block.shape[1]
        before = np.ones(block.shape[1], np.float32) if fresh else self._signs
        low, high = (hertz * len(block) // self._rate for hertz in _SPEECH_HERTZ)
        spectra = np.fft.rfft(block.astype(np.float64), axis=0)[low + 1 : high]
        sizes = np.linalg.norm(spectra, axis=0)
        loudest = sizes.argmax()
        alike = (spectra * spectra[:, [loudest]].conj()).real.sum(axis=0)
        related = np.abs(alike) > _RELATED * sizes * sizes[loudest]
        # The first of the related channels keeps its sign, whichever is the loudest.
        signs = np.sign(alike) * (np.sign(alike) * before)[related.argmax()]
        self._signs = np.where(related, signs, before).astype(np.float32)
        mixed = block @ self._signs
        if not fresh:  # A sudden change would click.
            fade = np.linspace(1, 0, min(len(block), int(_FADE_SECONDS * self._rate)))
            mixed[: len(fade)] += fade * (block[: len(fade)] @ (before - self._signs))
        return mixed
