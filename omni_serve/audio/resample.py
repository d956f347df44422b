"""A change of sample rate for audio that arrives in pieces."""

import numpy as np
import soxr


class Resampler:
    """The pieces that come out join up to what resampling the whole would give."""

    def __init__(self, source: int, target: int) -> None:
        self.source = source
        self._stream = None if source == target else soxr.ResampleStream(source, target, 1)

    def feed(self, audio: np.ndarray, last: bool = False) -> np.ndarray:
        audio = np.array(audio, np.float32)
        return self._stream.resample_chunk(audio, last) if self._stream else audio

    def flush(self) -> np.ndarray:
        return self.feed(np.zeros(0, np.float32), last=True)
