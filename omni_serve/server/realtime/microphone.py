"""The input audio buffer: the client's audio at 16 kHz, on the session's clock."""

import av
import numpy as np

from omni_serve.audio import g711
from omni_serve.audio.encode import wav
from omni_serve.config.schema import Limits
from omni_serve.server.realtime.events import Format
from omni_serve.vad.silero import RATE

_BYTES_PER_MS = 2 * RATE // 1000
_WAV_HEADER = 44


class Decoder:
    """From a client's format to 16-bit samples at 16 kHz, in pieces cut anywhere."""

    def __init__(self, format: Format) -> None:
        self.format = format
        self.bytes_per_second = format.sample_rate * (1 if format.law else 2)
        self._odd = b""
        # FFmpeg's holds back a millisecond, soxr's tens of them: the end of a turn would be late.
        self._resampler = av.AudioResampler("s16", "mono", RATE)

    def feed(self, data: bytes) -> np.ndarray:
        if self.format.law:
            samples = g711.expand(data, self.format.law)
        else:
            data = self._odd + data
            samples = np.frombuffer(data, "<i2", len(data) // 2)
            self._odd = data[2 * len(samples) :]
        pieces = [np.zeros(0, "<i2")]
        if len(samples):
            frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
            frame.sample_rate = self.format.sample_rate
            pieces += [piece.to_ndarray()[0] for piece in self._resampler.resample(frame)]
        return np.concatenate(pieces)


class Buffer:
    """Times are milliseconds since the session's first sample."""

    def __init__(self) -> None:
        self._pcm = bytearray()
        self.start = 0

    @property
    def end(self) -> int:
        return self.start + len(self._pcm) // _BYTES_PER_MS

    def add(self, samples: np.ndarray) -> None:
        self._pcm += samples.tobytes()

    def drop_before(self, ms: int) -> None:
        ms = min(max(ms, self.start), self.end)
        del self._pcm[: (ms - self.start) * _BYTES_PER_MS]
        self.start = ms

    def between(self, start: int, end: int) -> bytearray:
        first, last = (max(0, ms - self.start) * _BYTES_PER_MS for ms in (start, end))
        return self._pcm[first:last]

    def wav_until(self, ms: int, since: int = 0) -> bytes:
        return wav(self.between(since, ms), RATE)


def longest_ms(limits: Limits) -> int:
    """Of audio that the pipeline takes in one piece."""
    by_size = (limits.max_media_bytes - _WAV_HEADER) // _BYTES_PER_MS
    return min(int(limits.max_media_seconds * 1000), by_size)
