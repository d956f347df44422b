"""One continuous audio file, in any of OpenAI's formats, from chunks of samples."""

import struct
from typing import IO, Any, NamedTuple

import av
import numpy as np

from omni_serve.audio.resample import Resampler
from omni_serve.errors import InvalidRequest
from omni_serve.types.request import SAMPLE_RATE

RATES = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_UNKNOWN_SIZE = 0xFFFFFFFF


class Format(NamedTuple):
    media_type: str
    container: str | None = None
    codec: str | None = None
    bit_rate: int = 0
    options: dict[str, str] = {}
    rates: tuple[int, ...] = RATES


FORMATS = {
    "pcm": Format("audio/pcm"),
    "wav": Format("audio/wav"),
    "flac": Format("audio/flac", "flac", "flac", options={"metadata_header_padding": "0"}),
    "mp3": Format("audio/mpeg", "mp3", "libmp3lame", 64_000, {"id3v2_version": "0"}),
    "aac": Format("audio/aac", "adts", "aac", 48_000),
    # Ogg sends whole pages, by default of a second each.
    "opus": Format(
        "audio/ogg",
        "ogg",
        "libopus",
        48_000,
        {"page_duration": "60000"},
        (8_000, 12_000, 16_000, 24_000, 48_000),
    ),
}


class _Pipe:
    """A file that cannot seek, so that a muxer does not go back to bytes already sent."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        data, self._pieces = b"".join(self._pieces), []
        return data


class Encoder:
    """Takes mono float32 at 24 kHz. Not for two threads at once.

    Without `file`, `feed` returns the bytes to send next, and headers say that the length is not
    known. With a seekable `file`, everything goes there, and headers end up with true sizes.
    """

    def __init__(
        self, format: str, sample_rate: int = SAMPLE_RATE, file: IO[bytes] | None = None
    ) -> None:
        self._format = FORMATS[format]
        if sample_rate not in self._format.rates:
            rates = ", ".join(map(str, self._format.rates))
            raise InvalidRequest(f"sample_rate for {format} must be one of {rates}", "sample_rate")
        self._wav = format == "wav"
        self._rate = sample_rate
        self._file = file
        self._pipe = _Pipe()
        self._sink: Any = self._pipe if file is None else file
        self._started = False
        self._resampler: Resampler | None = None
        self._container: Any = None
        self.samples = 0
        """How many it has written, at `sample_rate`."""

    def feed(self, samples: np.ndarray, last: bool = False) -> bytes:
        if not self._started:
            self._start()
        if self._resampler:
            samples = self._resampler.feed(samples, last)
        if last and not self.samples and not len(samples) and self._container:
            samples = np.zeros(self._rate // 10, np.float32)  # No frames would be no valid file.
        pcm = np.rint(np.clip(samples, -1, 1) * 32767).astype("<i2")
        if self._container:
            self._compress(pcm, last)
        else:
            self._sink.write(pcm.tobytes())
        self.samples += len(pcm)
        if last and self._wav and self._file is not None:
            self._file.seek(0)
            self._file.write(_wav_header(self._rate, 2 * self.samples))
        return self._pipe.take()

    def close(self) -> None:
        """Free the codec, finished or not."""
        container, self._container = self._container, None
        if container:
            container.close()

    def _start(self) -> None:
        # Not in __init__: it takes milliseconds, which belong on the thread that feeds.
        self._started = True
        if self._rate != SAMPLE_RATE:
            self._resampler = Resampler(SAMPLE_RATE, self._rate)
        if self._wav:
            self._sink.write(_wav_header(self._rate, _UNKNOWN_SIZE))
        elif self._format.codec:
            # bitexact: otherwise Ogg draws a serial number, and one seed gives different bytes.
            options = {"flush_packets": "1", "fflags": "+bitexact", **self._format.options}
            self._container = av.open(
                self._sink, "w", format=self._format.container, container_options=options
            )
            self._track = self._container.add_stream(self._format.codec, self._rate, layout="mono")
            self._track.bit_rate = self._format.bit_rate
            if self._format.codec == "aac":
                self._track.options = {"aac_coder": "fast"}

    def _compress(self, pcm: np.ndarray, last: bool) -> None:
        if len(pcm):
            frame = av.AudioFrame.from_ndarray(pcm[None], format="s16", layout="mono")
            frame.sample_rate = self._rate
            frame.pts = self.samples
            self._container.mux(self._track.encode(frame))
        if last:
            self._container.mux(self._track.encode(None))
            self.close()


def wav(pcm: bytes | bytearray, rate: int) -> bytes:
    """A whole file of these 16-bit samples."""
    return _wav_header(rate, len(pcm)) + pcm


def _wav_header(rate: int, size: int) -> bytes:
    return struct.pack(
        "<4sI4s4sIHHIIHH4sI",
        *(b"RIFF", min(size + 36, _UNKNOWN_SIZE), b"WAVE"),
        *(b"fmt ", 16, 1, 1, rate, 2 * rate, 2, 16),
        *(b"data", min(size, _UNKNOWN_SIZE)),
    )
