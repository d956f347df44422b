"""A player with no extra buffer, on a clock that the caller supplies."""

import numpy as np

from omni_serve.types.request import SAMPLE_RATE

START_SECONDS = 0.1
"""Playing begins once this much audio has arrived, so that a token first byte gains nothing."""
STALL_SECONDS = 0.1
AUDIBLE = 328
"""1% of 16-bit full scale, or -40 dB."""


class Player:
    """Takes 24 kHz 16-bit pcm, cut anywhere. Times are seconds since the request was sent."""

    def __init__(self) -> None:
        self.first_audio: float | None = None
        """When the first audible sample plays."""
        self.gaps: list[float] = []
        """The silences that the player had to insert after that."""
        self._bytes = 0
        self._held = b""
        self._plays_until: float | None = None

    @property
    def seconds(self) -> float:
        return self._bytes // 2 / SAMPLE_RATE

    @property
    def stalls(self) -> int:
        return sum(gap > STALL_SECONDS for gap in self.gaps)

    def receive(self, now: float, pcm: bytes) -> None:
        self._bytes += len(pcm)
        self._held += pcm
        if self.seconds >= START_SECONDS:
            self._play(now)

    def end(self, now: float) -> None:
        """The stream is over: a reply too short to start the player plays now."""
        self._play(now)

    def _play(self, now: float) -> None:
        pcm, count = self._held, len(self._held) // 2
        if not count:
            return
        self._held = pcm[2 * count :]
        due = now if self._plays_until is None else self._plays_until
        start = max(now, due)
        if self.first_audio is None:
            samples = np.frombuffer(pcm, "<i2", count)
            loud = (samples >= AUDIBLE) | (samples <= -AUDIBLE)
            if loud.any():
                self.first_audio = start + int(loud.argmax()) / SAMPLE_RATE
        elif start > due:
            self.gaps.append(start - due)
        self._plays_until = start + count / SAMPLE_RATE
