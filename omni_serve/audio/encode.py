"""Encodes chunks of samples as one continuous audio file, in any of OpenAI's formats."""

import struct
from typing import IO, TYPE_CHECKING, NamedTuple, cast

import numpy as np

from omni_serve.audio.guarded_file import GuardedFile
from omni_serve.audio.resample import Resampler
from omni_serve.errors import InvalidRequest
from omni_serve.types.request import SAMPLE_RATE

if TYPE_CHECKING:
    import av  # It is slow to import, and wav and pcm do without it.

RATES = (8_000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000)
_UNKNOWN_SIZE = 0xFFFFFFFF
_BYTES_PER_SAMPLE = 2


class EncoderFormat(NamedTuple):
    """How FFmpeg writes one format. The formats that have no codec are written without FFmpeg."""

    media_type: str
    container: str | None = None
    codec: str | None = None
    bit_rate: int = 0
    container_options: dict[str, str] = {}
    codec_options: dict[str, str] = {}
    rates: tuple[int, ...] = RATES


FORMATS = {
    "pcm": EncoderFormat("audio/pcm"),
    "wav": EncoderFormat("audio/wav"),
    "flac": EncoderFormat(
        "audio/flac",
        container="flac",
        codec="flac",
        container_options={"metadata_header_padding": "0"},
    ),
    "mp3": EncoderFormat(
        "audio/mpeg",
        container="mp3",
        codec="libmp3lame",
        bit_rate=64_000,
        container_options={"id3v2_version": "0"},
    ),
    "aac": EncoderFormat(
        "audio/aac",
        container="adts",
        codec="aac",
        bit_rate=48_000,
        codec_options={"aac_coder": "fast"},
    ),
    "opus": EncoderFormat(
        "audio/ogg",
        container="ogg",
        codec="libopus",
        bit_rate=48_000,
        # Ogg sends whole pages, which by default hold a second each.
        container_options={"page_duration": "60000"},
        rates=(8_000, 12_000, 16_000, 24_000, 48_000),
    ),
}


class Encoder:
    """Encodes mono float32 audio that arrives at 24 kHz. It is not thread-safe.

    Without `file`, `feed` returns the bytes to send next, and the headers say that the length is
    unknown. With an empty, seekable `file`, everything is written there, the headers end up with
    the true sizes, and `feed` raises OSError if a write fails.
    """

    def __init__(
        self, format: str, sample_rate: int = SAMPLE_RATE, file: IO[bytes] | None = None
    ) -> None:
        self._format = FORMATS[format]
        if sample_rate not in self._format.rates:
            rates = ", ".join(map(str, self._format.rates))
            raise InvalidRequest(f"sample_rate for {format} must be one of {rates}", "sample_rate")
        self._is_wav = format == "wav"
        self._rate = sample_rate
        self._output: _Pipe | GuardedFile = _Pipe()
        if file is not None:
            self._output = GuardedFile(file)
        self._started = False
        self._resampler: Resampler | None = None
        self._container: av.container.OutputContainer | None = None
        self.samples = 0
        """The number of samples written so far, at `sample_rate`."""

    def feed(self, samples: np.ndarray, last: bool = False) -> bytes:
        """Encodes the next samples. `last` also flushes the codec and ends the file."""
        if not self._started:
            self._start()
        if self._resampler is not None:
            samples = self._resampler.feed(samples, last)
        is_empty_file = last and self.samples == 0 and len(samples) == 0
        if is_empty_file and self._format.codec:
            # A compressed file with no frames would not be valid.
            samples = np.zeros(self._rate // 10, np.float32)

        pcm = np.rint(np.clip(samples, -1, 1) * 32767).astype("<i2")
        if self._container is None:
            self._output.write(pcm.tobytes())
        else:
            self._compress(self._container, pcm, last)
        self.samples += len(pcm)

        if isinstance(self._output, _Pipe):
            return self._output.take()
        if last and self._is_wav:
            self._output.seek(0)
            self._output.write(_wav_header(self._rate, _BYTES_PER_SAMPLE * self.samples))
        self._output.raise_if_failed()
        return b""

    def close(self) -> None:
        """Frees the codec, whether or not the file was finished."""
        container = self._container
        self._container = None
        if container is not None:
            container.close()

    def _start(self) -> None:
        # This takes milliseconds, so it runs on the thread that feeds and not in __init__.
        self._started = True
        if self._rate != SAMPLE_RATE:
            self._resampler = Resampler(SAMPLE_RATE, self._rate)
        if self._is_wav:
            self._output.write(_wav_header(self._rate, _UNKNOWN_SIZE))
        elif self._format.codec:
            import av

            # Without bitexact, Ogg draws a serial number, and one seed gives different bytes.
            options = {"flush_packets": "1", "fflags": "+bitexact"} | self._format.container_options
            self._container = av.open(
                self._output, "w", format=self._format.container, container_options=options
            )
            stream = self._container.add_stream(
                self._format.codec, self._rate, self._format.codec_options, layout="mono"
            )
            self._stream = cast(av.AudioStream, stream)
            self._stream.codec_context.bit_rate = self._format.bit_rate

    def _compress(
        self, container: "av.container.OutputContainer", pcm: np.ndarray, last: bool
    ) -> None:
        import av

        if len(pcm):
            frame = av.AudioFrame.from_ndarray(pcm[None], format="s16", layout="mono")
            frame.sample_rate = self._rate
            frame.pts = self.samples
            container.mux(encode_frame(self._stream, frame))
        if last:
            container.mux(encode_frame(self._stream, None))
            self.close()


def encode_frame(stream: "av.AudioStream", frame: "av.AudioFrame | None") -> "list[av.Packet]":
    """Returns the packets that `frame` completes. None flushes the codec."""
    packets = stream.encode(frame)
    if stream.codec_context.name == "libmp3lame":
        for packet in packets:
            _declare_mp3_delay(packet)
    return packets


def _declare_mp3_delay(packet: "av.Packet") -> None:
    """Makes a packet that starts before time zero ask players to skip all the way to zero.

    The FFmpeg in PyAV 19 divides the encoder's delay between two packets, but its muxer records
    only the first one's share. Everything in the file would then play 529 samples late.
    """
    if packet.pts is not None and packet.pts < 0 and packet.has_sidedata("skip_samples"):
        side_data = packet.get_sidedata("skip_samples")
        side_data.update(struct.pack("<I", -packet.pts) + bytes(side_data)[4:])
        packet.set_sidedata(side_data)


def wav(pcm: bytes | bytearray, rate: int) -> bytes:
    """Returns a whole wav file that holds these mono 16-bit samples."""
    return _wav_header(rate, len(pcm)) + pcm


def _wav_header(rate: int, data_size: int) -> bytes:
    pcm_format = 1
    channels = 1
    byte_rate = _BYTES_PER_SAMPLE * rate
    bits = 8 * _BYTES_PER_SAMPLE
    riff = struct.pack("<4sI4s", b"RIFF", min(data_size + 36, _UNKNOWN_SIZE), b"WAVE")
    format_chunk = struct.pack(
        "<4sIHHIIHH", b"fmt ", 16, pcm_format, channels, rate, byte_rate, _BYTES_PER_SAMPLE, bits
    )
    data_header = struct.pack("<4sI", b"data", min(data_size, _UNKNOWN_SIZE))
    return riff + format_chunk + data_header


class _Pipe:
    """A file in memory that cannot seek, so that a muxer never returns to bytes already sent."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._pieces.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        """Returns what has been written since the last call."""
        data = b"".join(self._pieces)
        self._pieces = []
        return data
