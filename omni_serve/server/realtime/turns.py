"""Where a user's turns start and stop, from the likelihood of speech in each frame. Pure."""

import math
from typing import Literal, NamedTuple

FRAME_MS = 32
ONSET = 3
"""Frames of speech in a row that start a turn. A click is shorter."""
PAUSE = 3
"""Frames of silence after which a turn may be over. Its audio ends there."""
_HYSTERESIS = 0.7


class Mark(NamedTuple):
    """Each turn is `start (pause resume)* pause stop`."""

    kind: Literal["start", "pause", "resume", "stop"]
    ms: int


class TurnDetector:
    def __init__(self, longest_ms: int, now_ms: int = 0) -> None:
        """A turn that reaches `longest_ms` is ended, so that its audio stays bounded."""
        self.longest_ms = longest_ms
        self._now = now_ms
        self._start: int | None = None
        self._loud = self._quiet = 0
        self._paused = False

    def step(self, speech: float, threshold: float, silence_ms: int) -> list[Mark]:
        self._now += FRAME_MS
        if self._start is None:
            self._loud = self._loud + 1 if speech >= threshold else 0
            if self._loud < ONSET:
                return []
            self._start = self._now - ONSET * FRAME_MS
            return [Mark("start", self._start)]
        marks = []
        if speech >= threshold:
            if self._paused:
                marks.append(Mark("resume", self._now))
            self._quiet, self._paused = 0, False
        elif self._quiet or speech < threshold * _HYSTERESIS:
            self._quiet += 1
        over = self._quiet >= max(1, math.ceil(silence_ms / FRAME_MS))
        over = over or self._now - self._start >= self.longest_ms
        if (over or self._quiet >= PAUSE) and not self._paused:
            self._paused = True
            marks.append(Mark("pause", self._now))
        if over:
            self.forget()
            marks.append(Mark("stop", self._now))
        return marks

    def forget(self) -> None:
        """The turn was committed or cleared. If the speech goes on, it starts another."""
        self._start, self._loud, self._quiet, self._paused = None, 0, 0, False
