"""Writes an audio file of any length, with chapter marks that are known only at its end."""

import base64
import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import IO, Literal, NamedTuple, cast

import av
import numpy as np

from omni_serve.audio.cover import Cover
from omni_serve.audio.encode import encode_frame
from omni_serve.audio.guarded_file import GuardedFile


class LongFileFormat(NamedTuple):
    """How FFmpeg writes one kind of file, and where that kind keeps its chapters and cover."""

    container: str
    codec: str
    chapters: Literal["native", "vorbis comments"] | None
    cover: Literal["stream", "vorbis comment"] | None = "stream"
    bit_rate: int = 0
    codec_options: dict[str, str] = {}
    container_options: dict[str, str] = {}


# At their default effort, the codecs would take up to a quarter of the time that Piper needs.
KINDS = {
    "m4b": LongFileFormat(
        "mp4",  # PyAV gives the muxer `ipod` no cover, so this one takes its brand.
        codec="aac",
        chapters="native",
        bit_rate=64_000,
        codec_options={"aac_coder": "fast", "aac_pns": "0", "aac_tns": "0"},
        container_options={"brand": "M4A "},
    ),
    "mp3": LongFileFormat(
        "mp3",
        codec="libmp3lame",
        chapters="native",
        bit_rate=64_000,
        codec_options={"compression_level": "7"},
        container_options={"id3v2_version": "3"},
    ),
    "opus": LongFileFormat(
        "ogg",
        codec="libopus",
        chapters="vorbis comments",
        cover="vorbis comment",
        bit_rate=48_000,
        codec_options={"compression_level": "2"},
    ),
    "flac": LongFileFormat("flac", codec="flac", chapters="vorbis comments"),
    "wav": LongFileFormat(
        "wav", codec="pcm_s16le", chapters=None, cover=None, container_options={"rf64": "auto"}
    ),
}


class LongFile:
    """Encodes mono float32 audio into a file with tags, chapters and a cover.

    It is not thread-safe. When the disk is full, the constructor, `write` and `finish` raise the
    system's own OSError. `close` never raises one.
    """

    def __init__(
        self, path: Path, kind: str, rate: int, tags: dict[str, str], cover: Cover | None = None
    ) -> None:
        self._format = KINDS[kind]
        self._rate = rate
        self._chapter_starts_ms: list[int] = []
        self._chapter_titles: list[str] = []
        self.samples = 0
        """The number of samples written so far."""

        with ExitStack() as files:
            self._file = files.enter_context(path.open("wb"))
            self._output = GuardedFile(self._file)
            options = {"fflags": "+bitexact"} | self._format.container_options
            self._container = av.open(
                self._output, "w", self._format.container, container_options=options
            )
            for key, value in tags.items():
                self._container.metadata[key] = _encodable(value)
            stream = self._container.add_stream(
                self._format.codec, rate, self._format.codec_options, layout="mono"
            )
            self._stream = cast(av.AudioStream, stream)
            self._stream.codec_context.bit_rate = min(self._format.bit_rate, 4 * rate)
            self._cover_packet: av.Packet | None = None
            if cover:
                self._add_cover(cover)

            # Chapters precede the audio in the file, so the audio waits until all are known.
            self._spool: _PacketSpool | None = None
            if self._format.chapters:
                spool_file = files.enter_context(tempfile.TemporaryFile(dir=path.parent))
                self._spool = _PacketSpool(spool_file)
            self._files = files.pop_all()

    def begin_chapter(self, title: str) -> None:
        """Starts a chapter at the next sample."""
        self._chapter_starts_ms.append(self._length_ms())
        self._chapter_titles.append(_encodable(title))

    def write(self, samples: np.ndarray) -> None:
        if len(samples) == 0:
            return
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = self._rate
        frame.pts = self.samples
        self.samples += len(samples)
        for packet in encode_frame(self._stream, frame):
            if self._spool is None:
                self._mux(packet)
            else:
                self._spool.append(packet)

    def finish(self) -> None:
        """Writes the chapters and the rest of the audio, and waits until they are on the disk."""
        if self._format.chapters == "native":
            self._set_native_chapters()
        elif self._format.chapters == "vorbis comments":
            self._set_chapter_comments()
        if self._cover_packet is not None:  # The muxer holds all audio back until it has this.
            self._container.mux(self._cover_packet)
        if self._spool is not None:
            for packet in self._spool.replay(self._stream, Fraction(1, self._rate)):
                self._mux(packet)
        for packet in encode_frame(self._stream, None):
            self._mux(packet)
        self._container.close()
        self._output.raise_if_failed()
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Frees the codec and the files. Without `finish`, the file is left incomplete."""
        self._output.discard_the_rest()
        self._container.close()
        # Closing flushes the buffers, which after `finish` hold nothing that is still needed.
        with suppress(OSError):
            self._files.close()

    def _add_cover(self, cover: Cover) -> None:
        if self._format.cover == "vorbis comment":
            picture = base64.b64encode(cover.as_flac_picture()).decode()
            self._container.metadata["METADATA_BLOCK_PICTURE"] = picture
        elif self._format.cover == "stream":
            stream = self._container.add_mux_stream(
                cover.codec, width=cover.width, height=cover.height
            )
            stream.disposition = av.stream.Disposition.attached_pic
            stream.metadata["comment"] = "Cover (front)"
            self._cover_packet = av.Packet(cover.data)
            self._cover_packet.stream = stream
            self._cover_packet.pts = 0
            self._cover_packet.dts = 0

    def _mux(self, packet: av.Packet) -> None:
        self._container.mux(packet)
        self._output.raise_if_failed()

    def _length_ms(self) -> int:
        return self.samples * 1000 // self._rate

    def _set_native_chapters(self) -> None:
        boundaries_ms = [*self._chapter_starts_ms, self._length_ms()]
        self._container.set_chapters(
            [
                {
                    "id": index,
                    "start": boundaries_ms[index],
                    "end": boundaries_ms[index + 1],
                    "time_base": Fraction(1, 1000),
                    "metadata": {"title": title},
                }
                for index, title in enumerate(self._chapter_titles)
            ]
        )

    def _set_chapter_comments(self) -> None:
        """Writes the chapters as Vorbis comments, which FFmpeg would not do by itself for FLAC."""
        for index, title in enumerate(self._chapter_titles):
            total_minutes, milliseconds = divmod(self._chapter_starts_ms[index], 60_000)
            hours, minutes = divmod(total_minutes, 60)
            timestamp = f"{hours:02}:{minutes:02}:{milliseconds / 1000:06.3f}"
            self._container.metadata[f"CHAPTER{index:03}"] = timestamp
            self._container.metadata[f"CHAPTER{index:03}NAME"] = title


class _PacketSpool:
    """Keeps encoded packets in a temporary file, since a book's would not fit in memory."""

    _HEADER = struct.Struct("<qqi")
    """A packet's timestamp, duration and size."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._first_packet: av.Packet | None = None
        """This one stays in memory, because its side data holds the codec's delay."""

    def append(self, packet: av.Packet) -> None:
        if self._first_packet is None:
            self._first_packet = packet
        else:
            self._file.write(self._HEADER.pack(packet.pts, packet.duration, packet.size))
            self._file.write(packet)

    def replay(self, stream: av.AudioStream, time_base: Fraction) -> Iterator[av.Packet]:
        if self._first_packet is None:
            return
        yield self._first_packet
        self._file.seek(0)
        while header := self._file.read(self._HEADER.size):
            pts, duration, size = self._HEADER.unpack(header)
            packet = av.Packet(self._file.read(size))
            packet.stream = stream
            packet.time_base = time_base
            packet.pts = pts
            packet.dts = pts
            packet.duration = duration
            yield packet


def _encodable(text: str) -> str:
    """Replaces lone surrogates, which come from file names that are not UTF-8, with "?"."""
    return text.encode(errors="replace").decode()
