"""Where a clean recording of speech has sound, and where it is silent."""

import numpy as np

_FRAMES_PER_SECOND = 50
_SILENCE_BELOW_PEAK = 10 ** (-35 / 10)
_SILENT_POWER = 1e-7


class Envelope:
    """The power of a recording over time. All times are seconds from its start."""

    def __init__(self, audio: np.ndarray, sample_rate: int) -> None:
        frame_size = sample_rate // _FRAMES_PER_SECOND
        frames = audio[: len(audio) // frame_size * frame_size].reshape(-1, frame_size)
        self.seconds = len(audio) / sample_rate
        self._power = frames.var(axis=1)
        threshold = max(self._power.max(initial=0) * _SILENCE_BELOW_PEAK, _SILENT_POWER)
        self._is_audible = self._power > threshold

    def audible_seconds(self, start: float, end: float) -> float:
        return int(self._is_audible[_frame(start) : _frame(end)].sum()) / _FRAMES_PER_SECOND

    def silences(self) -> list[tuple[float, float]]:
        """Returns the start and the end of each silence, however short."""
        changes = np.diff(~self._is_audible, prepend=False, append=False)
        edges = (np.flatnonzero(changes) / _FRAMES_PER_SECOND).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))

    def quietest_moment(self, start: float, end: float) -> float:
        power = self._power[_frame(start) : _frame(end)]
        if len(power) == 0:
            return start
        return start + (int(power.argmin()) + 0.5) / _FRAMES_PER_SECOND


def _frame(seconds: float) -> int:
    return round(seconds * _FRAMES_PER_SECOND)
