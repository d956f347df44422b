"""One recording from samples to segments, as a generator that asks for the model's work.

It yields what it needs next, so that the engine can do the same work for many at once.
"""

from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from omni_serve.models.whisper import pauses
from omni_serve.models.whisper.heard import Heard
from omni_serve.models.whisper.transcriber import Need, Transcriber, Work

MOST_WINDOWS, MOST_BYTES = 6, 512 << 20
"""Of one recording at a time. Decoded together, they share each reading of the weights."""


class _Hearing:
    def __init__(self, work: Work[Heard]) -> None:
        self._work = work
        self.needs: list[Need] = []
        self.heard: Heard | None = None
        self.resume(None)

    def resume(self, answers: Any) -> None:
        try:
            self.needs = self._work.send(answers)
        except StopIteration as end:
            self.needs, self.heard = [], end.value


def transcribe(
    transcriber: Transcriber, pieces: Iterator[np.ndarray], at: int, language: str | None, said: str
) -> Generator[list[Need] | Heard, Any, None]:
    """`pieces` are the recording from sample `at` on, and the rest is what came before."""
    windows, hearings = _windows(pieces, at), deque[_Hearing]()
    room = 1  # The first words come soon, and tell the others their language.
    while True:
        if len(hearings) < room and (window := next(windows, None)):
            hearings.append(_Hearing(transcriber.hear(*window, language)))
            if room > 1:
                yield []  # That was a step's work.
        elif not hearings:
            return
        elif heard := hearings[0].heard:
            hearings.popleft()
            heard.follow(said)
            yield heard
            if heard.segments:
                language, said = heard.language, heard.text
                room = min(MOST_WINDOWS, MOST_BYTES // transcriber.network.window_bytes or 1)
        else:
            answers = iter((yield [need for hearing in hearings for need in hearing.needs]))
            for hearing in hearings:
                if not hearing.heard:
                    hearing.resume([next(answers) for _ in hearing.needs])


def _windows(pieces: Iterator[np.ndarray], at: int) -> Iterator[tuple[np.ndarray, int]]:
    samples = np.zeros(0, np.float32)
    while True:
        while len(samples) <= pauses.LONGEST and (piece := next(pieces, None)) is not None:
            samples = np.concatenate([samples, piece])
        if not len(samples):
            return
        length = pauses.window_length(samples, first=not at)
        yield samples[:length], at
        samples, at = samples[length:], at + length
