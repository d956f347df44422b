"""Simulates an audio player that has no extra buffer, on a clock that the caller supplies."""

import numpy as np

from omni_serve.types.request import SAMPLE_RATE

START_SECONDS = 0.1
"""Playing begins once this much audio has arrived, so that a token first byte gains nothing."""
STALL_SECONDS = 0.1
"""A gap that is longer than this counts as a stall."""
AUDIBLE = 328
"""The smallest audible sample, which is 1% of 16-bit full scale, or -40 dB."""


class Player:
    """Plays 16-bit pcm at 24 kHz, cut anywhere. Times are seconds since the request was sent."""

    def __init__(self) -> None:
        self.first_audio: float | None = None
        """When the first audible sample plays."""
        self.gaps: list[float] = []
        """The length of each silence that the player had to insert after the first audio."""
        self._num_bytes = 0
        self._unplayed = b""
        self._plays_until: float | None = None

    @property
    def seconds(self) -> float:
        """The length of the audio received so far."""
        return self._num_bytes // 2 / SAMPLE_RATE

    @property
    def stalls(self) -> int:
        return sum(gap > STALL_SECONDS for gap in self.gaps)

    def receive(self, now: float, pcm: bytes) -> None:
        self._num_bytes += len(pcm)
        self._unplayed += pcm
        if self.seconds >= START_SECONDS:
            self._play(now)

    def end(self, now: float) -> None:
        """Marks the end of the stream. A reply that was too short to start the player plays now."""
        self._play(now)

    def _play(self, now: float) -> None:
        num_samples = len(self._unplayed) // 2
        if num_samples == 0:
            return
        samples = np.frombuffer(self._unplayed, "<i2", num_samples)
        self._unplayed = self._unplayed[2 * num_samples :]
        if self._plays_until is None:
            self._plays_until = now
        start = max(now, self._plays_until)
        if self.first_audio is None:
            is_audible = (samples >= AUDIBLE) | (samples <= -AUDIBLE)
            if is_audible.any():
                self.first_audio = start + int(is_audible.argmax()) / SAMPLE_RATE
        elif start > self._plays_until:
            self.gaps.append(start - self._plays_until)
        self._plays_until = start + num_samples / SAMPLE_RATE
