"""Runs a request and encodes its audio. Every route that returns speech uses `encode_stream`."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from contextlib import closing
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import IO

import av  # noqa: F401 (imported now, so that no request waits for it)
import numpy as np

from omni_serve.audio.encode import Encoder
from omni_serve.client.stream import Stream
from omni_serve.server.warnings import Warnings
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.types.results import Delta, Word

_READ_BYTES = 3 << 14
"""A multiple of three, so that the base64 of consecutive pieces can be joined."""


class AsyncEncoder:
    """One request's audio encoder, which does its work off the event loop.

    With a `file`, all bytes go there and `encode` returns none, so that the file's header can state
    its true length in the end. Creating an encoder only checks the format and the sample rate, so
    one that was never used needs no closing.
    """

    def __init__(
        self,
        format: str,
        sample_rate: int = SAMPLE_RATE,
        file: IO[bytes] | None = None,
        volume: float = 1.0,
    ) -> None:
        self._encoder = Encoder(format, sample_rate, file)
        self._sample_rate = sample_rate
        self._volume = volume
        # Converting to 16 bits takes less time than waking a thread, which would delay first audio.
        self._inline = format in ("pcm", "wav") and sample_rate == SAMPLE_RATE and file is None
        self._lock = threading.Lock()
        self._closed = False

    @property
    def seconds(self) -> float:
        """The duration of the audio that has been encoded so far."""
        return self._encoder.samples / self._sample_rate

    async def encode(self, samples: np.ndarray, last: bool = False) -> bytes:
        if self._volume != 1:
            samples = np.clip(samples * self._volume, -1, 1)
        if self._inline:
            return self._encoder.feed(samples, last)
        return await asyncio.to_thread(self._encode_in_thread, samples, last)

    def close(self) -> None:
        # A cancelled request may have left its thread in the middle of a chunk.
        with self._lock:
            self._closed = True
            self._encoder.close()

    def _encode_in_thread(self, samples: np.ndarray, last: bool) -> bytes:
        with self._lock:
            if self._closed:
                return b""
            return self._encoder.feed(samples, last)


@dataclass(frozen=True)
class EncodedDelta:
    """A delta of a request, with the encoded bytes that are ready to send. They may be none."""

    delta: Delta
    audio: bytes
    last: bool = False


async def encode_stream(
    stream: Stream, encoder: AsyncEncoder, warnings: Warnings
) -> AsyncGenerator[EncodedDelta, None]:
    """Yield each delta of `stream` with its audio encoded, and collect its warnings.

    The last item has an empty delta and the bytes that the encoder held back. By then the stream
    has its `finish_reason`. Iterate inside `aclosing`: leaving early then cancels the request in
    every stage and frees the codec.
    """
    with closing(encoder):
        async with stream:
            async for delta in stream:
                warnings.add(delta.warnings)
                audio = b""
                if delta.audio is not None:
                    audio = await encoder.encode(delta.audio)
                yield EncodedDelta(delta, audio)
        tail = await encoder.encode(np.zeros(0, np.float32), last=True)
        yield EncodedDelta(Delta(), tail, last=True)


def word_to_json(word: Word) -> dict[str, str | float]:
    """Return a word and its times, for the `words` that this server adds to an audio delta."""
    return {"word": word.text, "start": round(word.start, 3), "end": round(word.end, 3)}


def spooled_file(max_memory_bytes: int = 4 << 20) -> IO[bytes]:
    """Open a temporary file for a whole reply's audio. It moves to disk once it grows large."""
    return SpooledTemporaryFile(max_memory_bytes)


async def read_pieces(file: IO[bytes]) -> AsyncGenerator[bytes, None]:
    """Yield a file's bytes from its start, without blocking the event loop on the disk."""
    file.seek(0)
    while True:
        piece = await asyncio.to_thread(file.read, _READ_BYTES)
        if not piece:
            return
        yield piece
