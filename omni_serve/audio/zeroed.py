"""Finds where the plain samples of a recording were overwritten with zeros.

A pause may be all zeros too, but sound fades before and after it, whereas damage cuts into the
sound. A noise gate also cuts, but it does so between words as well, and always at about one level.
"""

from typing import NamedTuple

import numpy as np

_MIN_GAP_SECONDS = 0.05
_MIN_DAMAGE_SECONDS = 1.0
_EDGE_SECONDS = 0.005
_FADE_SECONDS = 0.1
_MAX_FADE = 3.0
"""Sound that is so many times louder than its own edge has faded, and was not cut."""
_MIN_CUT_LEVEL = 1 / 40
"""The least RMS of a cut edge, as a share of the loudest sample before it."""
_MIN_GATED_GAPS = 5
_GATE_MARGIN = 3.0


class _Edge(NamedTuple):
    """Where sound meets zeros."""

    level: float
    fades: bool


class _Stretch(NamedTuple):
    start: float
    end: float
    cut_level: float


class ZeroedStretches:
    """Is fed all of a recording's samples, and then tells the stretches that look like damage."""

    def __init__(self, sample_rate: int) -> None:
        self._rate = sample_rate
        self._num_samples = 0
        self._peak = 0.0
        self._sound_end: int | None = None
        """The sample after the last one that was not zero."""
        self._end_edge = _Edge(0.0, fades=True)
        self._short_gap_levels: list[float] = []
        self._suspects: list[_Stretch] = []

    def feed(self, samples: np.ndarray) -> None:
        offset = self._num_samples
        self._num_samples += len(samples)
        sound = np.flatnonzero(samples)
        if len(sound) == 0:
            return
        self._peak = max(self._peak, float(np.abs(samples).max()))
        min_gap = _MIN_GAP_SECONDS * self._rate
        for run in np.split(sound, np.flatnonzero(np.diff(sound) > min_gap) + 1):
            start = int(run[0])
            end = int(run[-1]) + 1
            if self._sound_end is not None and offset + start - self._sound_end >= min_gap:
                edges = [self._end_edge, self._first_edge(samples[start:end])]
                self._note_gap(self._sound_end / self._rate, (offset + start) / self._rate, edges)
            self._sound_end = offset + end
            self._end_edge = self._first_edge(samples[start:end][::-1])

    def damaged(self) -> list[tuple[float, float]]:
        """The start and the end of each, in seconds."""
        gate_level = 0.0
        if len(self._short_gap_levels) >= _MIN_GATED_GAPS:
            gate_level = float(np.median(self._short_gap_levels))
        return [
            (stretch.start, stretch.end)
            for stretch in self._suspects
            if stretch.cut_level > _GATE_MARGIN * gate_level
        ]

    def _note_gap(self, start: float, end: float, edges: list[_Edge]) -> None:
        if end - start < _MIN_DAMAGE_SECONDS:
            self._short_gap_levels.append(max(edge.level for edge in edges))
            return
        cut_level = max((edge.level for edge in edges if not edge.fades), default=0.0)
        if cut_level > _MIN_CUT_LEVEL * self._peak:
            self._suspects.append(_Stretch(start, end, cut_level))

    def _first_edge(self, sound: np.ndarray) -> _Edge:
        level = _rms(sound[: int(_EDGE_SECONDS * self._rate)])
        later_level = _rms(sound[: int(_FADE_SECONDS * self._rate)])
        return _Edge(level, fades=later_level > _MAX_FADE * level)


def _rms(samples: np.ndarray) -> float:
    return float(np.sqrt(np.mean(np.square(samples, dtype=np.float64))))
