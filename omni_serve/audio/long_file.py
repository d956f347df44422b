"""An audio file of any length, with tags and chapter marks that are known only at its end."""

import os
import struct
import tempfile
from collections.abc import Iterator
from contextlib import nullcontext
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import numpy as np


class Kind(NamedTuple):
    container: str
    codec: str
    bit_rate: int = 0
    codec_options: dict[str, str] = {}
    options: dict[str, str] = {}


# The codecs' default efforts would take up to a quarter of the time that Piper needs to speak.
KINDS = {
    "m4b": Kind("ipod", "aac", 64_000, {"aac_coder": "fast", "aac_pns": "0", "aac_tns": "0"}),
    "mp3": Kind("mp3", "libmp3lame", 64_000, {"compression_level": "7"}, {"id3v2_version": "3"}),
    "opus": Kind("ogg", "libopus", 48_000, {"compression_level": "2"}),
    "flac": Kind("flac", "flac"),
    "wav": Kind("wav", "pcm_s16le", options={"rf64": "auto"}),
}
_PACKET = struct.Struct("<qqi")


class LongFile:
    """Takes mono float32. Not for two threads at once."""

    def __init__(self, path: Path, kind: str, rate: int, tags: dict[str, str]) -> None:
        self._name, self._rate, chosen = kind, rate, KINDS[kind]
        self._file = path.open("wb")
        options = {"fflags": "+bitexact", **chosen.options}
        self._container = av.open(
            self._file, "w", chosen.container, container_options=options, metadata_errors="replace"
        )
        self._container.metadata.update(tags)
        track = self._container.add_stream(chosen.codec, rate, chosen.codec_options, layout="mono")
        self._track = cast(av.AudioStream, track)
        self._track.bit_rate = min(chosen.bit_rate, 4 * rate)
        # Chapters come before the audio, so its packets wait on disk for the last of them.
        waits = kind != "wav"
        self._waiting = tempfile.TemporaryFile(dir=path.parent) if waits else None  # noqa: SIM115
        self._first: av.Packet | None = None
        """It waits here, with its note of the codec's delay."""
        self._starts: list[int] = []
        self._titles: list[str] = []
        self.samples = 0

    def begin_chapter(self, title: str) -> None:
        self._starts.append(self.samples)
        self._titles.append(title)

    def write(self, samples: np.ndarray) -> None:
        if not len(samples):
            return
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate, frame.pts = self._rate, self.samples
        self.samples += len(samples)
        for packet in self._track.encode(frame):
            if self._waiting is None:
                self._container.mux(packet)
            elif self._first is None:
                self._first = packet
            else:
                self._waiting.write(_PACKET.pack(packet.pts, packet.duration, packet.size))
                self._waiting.write(packet)

    def finish(self) -> None:
        self._mark_chapters()
        for packet in self._waited():
            self._container.mux(packet)
        self._container.mux(self._track.encode(None))
        self._container.close()
        self._file.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        """Free its files, finished or not."""
        with self._file, self._waiting or nullcontext():
            self._container.close()

    def _mark_chapters(self) -> None:
        times = [at * 1000 // self._rate for at in (*self._starts, self.samples)]
        chapters: list[Any] = []
        for id, (title, (start, end)) in enumerate(zip(self._titles, pairwise(times), strict=True)):
            if self._name in ("m4b", "mp3"):
                span = {"start": start, "end": end, "time_base": Fraction(1, 1000)}
                chapters.append({"id": id, "metadata": {"title": title}, **span})
            elif self._name != "wav":  # as Vorbis comments, which FFmpeg would not write for FLAC
                minutes, rest = divmod(start, 60_000)
                time = f"{minutes // 60:02}:{minutes % 60:02}:{rest / 1000:06.3f}"
                self._container.metadata[f"CHAPTER{id:03}"] = time
                self._container.metadata[f"CHAPTER{id:03}NAME"] = title
        self._container.set_chapters(chapters)

    def _waited(self) -> Iterator[av.Packet]:
        if self._waiting is None or self._first is None:
            return
        yield self._first
        self._waiting.seek(0)
        while head := self._waiting.read(_PACKET.size):
            pts, duration, size = _PACKET.unpack(head)
            packet = av.Packet(self._waiting.read(size))
            packet.stream, packet.time_base = self._track, Fraction(1, self._rate)
            packet.pts, packet.dts, packet.duration = pts, pts, duration
            yield packet
