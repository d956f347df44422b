"""A change of speed without a change of pitch, on a stream."""

from fractions import Fraction
from functools import cached_property

import av
import numpy as np


class Stretcher:
    """Plays mono float32 audio `speed` times as fast, 0.25 to 4, with FFmpeg's atempo filter."""

    def __init__(self, speed: float, sample_rate: int) -> None:
        self._speed = speed
        self._rate = sample_rate
        self._taken = 0
        self._given = 0

    @cached_property
    def _graph(self) -> av.filter.Graph:
        """Made on the thread that feeds, since it takes milliseconds."""
        # One filter goes no slower than 0.5, and skips samples when faster than 2.
        factors = [self._speed] if 0.5 <= self._speed <= 2 else [self._speed**0.5] * 2
        graph = av.filter.Graph()
        graph.link_nodes(
            graph.add_abuffer(
                sample_rate=self._rate,
                format="flt",
                layout="mono",
                time_base=Fraction(1, self._rate),
            ),
            *(graph.add("atempo", str(factor)) for factor in factors),
            graph.add("abuffersink"),
        ).configure()
        return graph

    def feed(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        if len(samples):
            self._push(samples)
            self._taken += len(samples)
        if not last:
            return self._pull()
        # At the end atempo drops part of its window. Let that be silence, and cut it off here.
        missing = max(0, round(self._taken / self._speed) - self._given)
        self._push(np.zeros(self._rate // 2, np.float32))
        self._graph.push(None)
        return self._pull()[:missing]

    def _push(self, samples: np.ndarray) -> None:
        frame = av.AudioFrame.from_ndarray(
            np.ascontiguousarray(samples[None], np.float32), format="flt", layout="mono"
        )
        frame.sample_rate = self._rate
        frame.pts = self._taken
        self._graph.push(frame)

    def _pull(self) -> np.ndarray:
        pieces = [np.zeros(0, np.float32)]
        while True:
            try:
                pieces.append(self._graph.pull().to_ndarray()[0])
            except (av.BlockingIOError, av.EOFError):
                break
        samples = np.concatenate(pieces)
        self._given += len(samples)
        return samples
