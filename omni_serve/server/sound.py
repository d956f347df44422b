"""A request's audio encoder, kept off the event loop."""

import asyncio
import threading
from typing import IO

import numpy as np

from omni_serve.audio.encode import Encoder
from omni_serve.types.request import SAMPLE_RATE


class Sound:
    def __init__(
        self,
        format: str,
        sample_rate: int = SAMPLE_RATE,
        file: IO[bytes] | None = None,
        volume: float = 1.0,
    ) -> None:
        self._encoder = Encoder(format, sample_rate, file)
        self._rate, self._volume = sample_rate, volume
        # Converting to 16 bits takes less time than waking a thread, and first audio counts.
        self._trivial = format in ("pcm", "wav") and sample_rate == SAMPLE_RATE and file is None
        self._lock = threading.Lock()
        self._closed = False

    @property
    def seconds(self) -> float:
        return self._encoder.samples / self._rate

    async def feed(self, samples: np.ndarray, last: bool = False) -> bytes:
        if self._volume != 1:
            samples = np.clip(samples * self._volume, -1, 1)
        if self._trivial:
            return self._encoder.feed(samples, last)
        return await asyncio.to_thread(self._feed, samples, last)

    async def finish(self) -> bytes:
        return await self.feed(np.zeros(0, np.float32), last=True)

    def close(self) -> None:
        # A cancelled request may have left its thread in the middle of a chunk.
        with self._lock:
            self._closed = True
            self._encoder.close()

    def _feed(self, samples: np.ndarray, last: bool) -> bytes:
        with self._lock:
            return b"" if self._closed else self._encoder.feed(samples, last)
