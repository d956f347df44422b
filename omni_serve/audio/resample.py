"""Changes the sample rate of audio that arrives in chunks."""

import numpy as np
import soxr


class Resampler:
    """Resamples a mono stream. Its chunks join up to what resampling the whole would give."""

    def __init__(self, source: int, target: int) -> None:
        self.source = source
        self._stream: soxr.ResampleStream | None = None
        if source != target:
            self._stream = soxr.ResampleStream(source, target, num_channels=1)

    def feed(self, audio: np.ndarray, last: bool = False) -> np.ndarray:
        """Returns the next resampled samples. `last` also returns those the filter still holds."""
        audio = np.array(audio, np.float32)
        if self._stream is None:
            return audio
        return self._stream.resample_chunk(audio, last)

    def flush(self) -> np.ndarray:
        """Ends the stream, and returns the samples that the filter still holds."""
        return self.feed(np.zeros(0, np.float32), last=True)
