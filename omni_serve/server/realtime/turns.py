"""Where a user's turns start and stop, from the likelihood of speech in each frame. Pure."""

import math
import re
from typing import Literal, NamedTuple

FRAME_MS = 32
ONSET = 3
"""Frames of speech in a row that start a turn. A click is shorter."""
PAUSE = 3
"""Frames of silence after which a turn may be over. Its audio ends there."""
EARLY_PAUSE = 2
"""The same where pauses are judged, since then the reply is what the user waits for."""
ASK = 6
"""Frames of silence after which a pause is judged. Most gaps between words are shorter."""
SILENCES_MS = {"high": (224, 400, 1000), "medium": (288, 700, 2000), "low": (600, 1500, 4000)}
"""By eagerness, what ends a turn that seems finished, that is in doubt, and that seems not to."""
_HYSTERESIS = 0.7
_FULL_STOP = re.compile(r"(?<!\.)[.?!。？！؟।]\W{0,2}(?<!\.\.)$")


class Mark(NamedTuple):
    """Each turn is `start (pause ask? resume)* pause ask? stop`."""

    kind: Literal["start", "pause", "ask", "resume", "stop"]
    ms: int


def silence_needed(eagerness: str, finished: float, text: str | None) -> int:
    """`finished` is the likelihood by the turn's sound. `text` is its transcript, if there is one.

    Each errs often alone: people pause with a falling voice, and Whisper likes to close a sentence.
    """
    sounds_open = finished <= 0.5
    reads_open = not _FULL_STOP.search(text.strip()) if text else sounds_open
    return SILENCES_MS[eagerness][sounds_open + reads_open]


class TurnDetector:
    def __init__(self, longest_ms: int, now_ms: int = 0) -> None:
        """A turn that reaches `longest_ms` is ended, so that its audio stays bounded."""
        self.longest_ms = longest_ms
        self.verdict_ms: int | None = None
        """The answer to an `ask`: how much silence ends the turn in this pause."""
        self._now = now_ms
        self._start: int | None = None
        self._loud = self._quiet = 0
        self._paused = False

    @property
    def quiet_ms(self) -> int:
        return self._quiet * FRAME_MS

    def step(
        self, speech: float, threshold: float, silence_ms: int, asks: bool = False
    ) -> list[Mark]:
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
            self._quiet, self._paused, self.verdict_ms = 0, False, None
        elif self._quiet or speech < threshold * _HYSTERESIS:
            self._quiet += 1
        over = self._quiet >= max(1, math.ceil((self.verdict_ms or silence_ms) / FRAME_MS))
        over = over or self._now - self._start >= self.longest_ms
        if (over or self._quiet >= (EARLY_PAUSE if asks else PAUSE)) and not self._paused:
            self._paused = True
            marks.append(Mark("pause", self._now))
        if over:
            self.forget()
            marks.append(Mark("stop", self._now))
        elif asks and self._quiet == ASK:
            marks.append(Mark("ask", self._now))
        return marks

    def forget(self) -> None:
        """The turn was committed or cleared. If the speech goes on, it starts another."""
        self._start, self._loud, self._quiet, self._paused = None, 0, 0, False
        self.verdict_ms = None
