"""Changes the speed of a stream of audio without changing its pitch."""

from fractions import Fraction
from functools import cached_property

import av
import av.filter
import numpy as np


class Stretcher:
    """Plays mono float32 audio `speed` times as fast, 0.25 to 4, with FFmpeg's atempo filter."""

    def __init__(self, speed: float, sample_rate: int) -> None:
        self._speed = speed
        self._rate = sample_rate
        self._samples_in = 0
        self._samples_out = 0

    @cached_property
    def _graph(self) -> av.filter.Graph:
        """The filter graph. It takes milliseconds to build, so the thread that feeds builds it."""
        # One filter goes no slower than 0.5, and skips samples when faster than 2.
        if 0.5 <= self._speed <= 2:
            factors = [self._speed]
        else:
            factors = [self._speed**0.5] * 2
        graph = av.filter.Graph()
        source = graph.add_abuffer(
            sample_rate=self._rate, format="flt", layout="mono", time_base=Fraction(1, self._rate)
        )
        filters = [graph.add("atempo", str(factor)) for factor in factors]
        sink = graph.add("abuffersink")
        graph.link_nodes(source, *filters, sink).configure()
        return graph

    def feed(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """Returns the next stretched samples. `last` also returns those the filter still holds."""
        if len(samples):
            self._push(samples)
            self._samples_in += len(samples)
        if not last:
            return self._pull()
        # At the end atempo drops part of its window, so silence is added and then cut off again.
        missing = max(0, round(self._samples_in / self._speed) - self._samples_out)
        self._push(np.zeros(self._rate // 2, np.float32))
        self._graph.push(None)
        return self._pull()[:missing]

    def _push(self, samples: np.ndarray) -> None:
        frame = av.AudioFrame.from_ndarray(
            np.ascontiguousarray(samples[None], np.float32), format="flt", layout="mono"
        )
        frame.sample_rate = self._rate
        frame.pts = self._samples_in
        self._graph.push(frame)

    def _pull(self) -> np.ndarray:
        pieces = [np.zeros(0, np.float32)]
        while True:
            try:
                pieces.append(self._graph.pull().to_ndarray()[0])
            except (av.BlockingIOError, av.EOFError):
                break
        samples = np.concatenate(pieces)
        self._samples_out += len(samples)
        return samples
