"""Audio files that clients send, as samples."""

import io
import math
import time
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any, NoReturn

import av
import numpy as np

from omni_serve.audio.mixing import Mixer
from omni_serve.errors import InvalidRequest

# Formats that hold their own data. Playlists (hls, concat, dash, sdp) name other files and URLs.
_CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,amr,mov,matroska,avi,mpeg"
MAX_RATE = 384_000
"""The resampler's filter grows with the rate: a header that says 100 MHz would cost a gigabyte."""
MAX_CHANGES = 32
"""Of rate, channels or sample format within a file. Each needs a new filter."""
OPENING_SECONDS = 0.5
"""Of CPU time. FFmpeg compares each tag with all before it, and a file may hold millions."""
MAX_COMMENTS = 1_000
"""The tags of FLAC and Ogg. FFmpeg reads them in one piece, which no deadline can interrupt."""
_PIECE_SECONDS = 5
_PIECE_FRAMES = 128
"""A frame may be of a few samples, so seconds alone do not bound the work."""
_BAD_PACKETS = 8
"""So many are passed over, and one more for each hundred: tags between joined files, a torn end."""


class _File(io.BytesIO):
    """Ends early once the thread's CPU time passes `deadline`."""

    deadline = math.inf
    cut = False

    def read(self, size: int | None = -1) -> bytes:
        self.cut = self.cut or time.thread_time() > self.deadline
        return b"" if self.cut else super().read(size)


def open_container(data: bytes) -> av.container.InputContainer:
    """Open a client's audio or video so that FFmpeg can read nothing but these bytes."""

    def refuse(*_: Any) -> NoReturn:
        raise InvalidRequest("the media refers to another file; send the data itself", "messages")

    if _comments(data) > MAX_COMMENTS:
        raise InvalidRequest(f"the file has more than {MAX_COMMENTS} tags", "messages")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if _outruns_its_header(data):
        options["ignore_length"] = "1"
    file = _File(data)
    file.deadline = time.thread_time() + OPENING_SECONDS
    try:
        return av.open(
            file, "r", container_options=options, metadata_errors="replace", io_open=refuse
        )
    finally:
        file.deadline = math.inf
        if file.cut:
            message = f"the file's headers and tags take over {OPENING_SECONDS:g} s to read"
            raise InvalidRequest(f"{message}; send it without tags", "messages")


def decodable(stream: av.stream.Stream) -> Any:
    """Before 18.1, PyAV crashes the process when it decodes a stream of an unknown codec."""
    if stream.codec_context is None:
        raise ValueError("unknown codec")
    return stream


def decode_audio(data: bytes, sample_rate: int, max_seconds: float) -> np.ndarray:
    """The first audio track of a file, as mono float32 at `sample_rate`."""
    return np.concatenate(list(decode_pieces(data, sample_rate, max_seconds)))


def decode_pieces(data: bytes, sample_rate: int, max_seconds: float) -> Iterator[np.ndarray]:
    """The same, a few seconds at a time."""
    held: list[np.ndarray] = []
    length = given = 0
    mixer = Mixer(sample_rate)
    try:
        for frame in _resampled(_frames(data, max_seconds), sample_rate):
            held.append(frame.to_ndarray().reshape(frame.samples, -1))
            length += frame.samples
            if length - given >= _PIECE_SECONDS * sample_rate or len(held) == _PIECE_FRAMES:
                yield _mono(held, mixer)
                held, given = [], length
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"cannot decode the audio ({cause}); send wav, mp3, flac, ogg, aac, m4a or webm",
            "messages",
        ) from error
    if not length:
        raise InvalidRequest("the audio has no samples", "messages")
    if held:
        yield _mono(held, mixer)


def _comments(data: bytes) -> int:
    """How many Vorbis comments the first lists declare. A list is a vendor's name, then a count."""

    def number(at: int) -> int:
        return int.from_bytes(data[at : at + 4], "little")

    lists = []
    if data.startswith(b"OggS"):
        marks = (b"\x03vorbis", b"OpusTags")
        lists = [at + len(mark) for mark in marks if (at := data.find(mark)) >= 0]
    elif data.startswith(b"fLaC"):
        at, last = 4, False
        for _ in range(MAX_COMMENTS):
            if last or at >= len(data):
                break
            last, kind = data[at] > 127, data[at] & 127
            if kind == 4:
                lists.append(at + 4)
            at += 4 + int.from_bytes(data[at + 1 : at + 4], "big")
    return sum(number(at + 4 + number(at)) for at in lists)


def _outruns_its_header(data: bytes) -> bool:
    """As do joined wavs, and one whose recorder died. Tags after the end are not audio."""
    end = 8 + int.from_bytes(data[4:8], "little")
    is_wav = data[:4] == b"RIFF" and data[8:12] == b"WAVE"
    return is_wav and len(data) > end + 4096 and b"ID3" not in data[end : end + 12].upper()


def _frames(data: bytes, max_seconds: float) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    with open_container(data) as container:
        if not container.streams.audio:
            raise InvalidRequest("the file has no audio track, or is cut short", "messages")
        for frame in _decoded(container):
            # Counted while decoding: a header can lie, and hours of silence compress to nothing.
            # And before resampling: one frame at a rate of 1 Hz would become gigabytes.
            seconds += frame.samples / (frame.sample_rate or 1)
            if seconds > max_seconds + 1e-6:
                limit = f"{max_seconds:g} seconds (limits.max_media_seconds)"
                raise InvalidRequest(f"the audio is longer than {limit}", "messages")
            if frame.sample_rate > MAX_RATE:
                message = f"the audio has {frame.sample_rate} samples a second"
                raise InvalidRequest(f"{message}; the limit is {MAX_RATE}", "messages")
            yield frame


def _decoded(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    bad = 0
    for count, packet in enumerate(container.demux(decodable(container.streams.audio[0]))):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            bad += 1
            if bad > _BAD_PACKETS + count // 100:
                raise


def _mono(frames: list[np.ndarray], mixer: Mixer) -> np.ndarray:
    mixed = []
    for _, alike in groupby(frames, lambda frame: frame.shape[1]):
        channels = np.nan_to_num(np.concatenate(list(alike)), posinf=1, neginf=-1)
        # Some floats are scaled as integers; none further.
        mixed.append(mixer.mix(channels.clip(-(2**31), 2**31)))
    return np.concatenate(mixed)


def _resampled(frames: Iterator[av.AudioFrame], sample_rate: int) -> Iterator[av.AudioFrame]:
    """Rate and channels may change in mid-stream, as where files were joined."""
    runs = groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name))
    for changes, (_, alike) in enumerate(runs):
        if changes > MAX_CHANGES:
            message = f"the audio changes its rate or channels more than {MAX_CHANGES} times"
            raise InvalidRequest(message, "messages")
        # Packed, not planar: PyAV mishandles frames of eight planes or more.
        resampler = av.AudioResampler(format="flt", rate=sample_rate)
        for frame in chain(alike, [None]):
            yield from resampler.resample(frame)
