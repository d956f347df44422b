"""Decodes the audio files that clients send, with a limit on every kind of work."""

import io
import math
import time
from collections.abc import Iterator
from itertools import chain, groupby
from typing import Any, NoReturn, TypeVar

import av
import numpy as np

from omni_serve.audio.mixing import Mixer
from omni_serve.errors import InvalidRequest

MAX_RATE = 384_000
"""The resampler's filter grows with the rate: a header that says 100 MHz would cost a gigabyte."""
MAX_CHANGES = 32
"""How often a file may change its rate, channels or sample format. Each change needs a filter."""
OPENING_SECONDS = 0.5
"""The CPU time that opening a file may take. FFmpeg compares each tag with all those before it."""
MAX_COMMENTS = 1_000
"""The most tags in a FLAC or Ogg file. FFmpeg reads them at once, so no deadline can stop it."""

# These formats hold their own data. Playlists (hls, concat, dash, sdp) name other files and URLs.
_CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,amr,mov,matroska,avi,mpeg"
_PIECE_SECONDS = 5
_PIECE_FRAMES = 128
"""A frame may hold only a few samples, so seconds alone do not bound the work for one piece."""
_MAX_BAD_PACKETS = 8
"""This many bad packets are skipped, and 1% more. Joined and truncated files have a few."""
_FLAC_LAST_BLOCK = 0x80
_FLAC_COMMENT_BLOCK = 4

# PyAV 18, the last release for Python 3.11, must be told to accept tags that are not UTF-8.
# PyAV 19 always accepts them, and refuses the option.
_LENIENT_TAGS: dict[str, Any] = {}
if int(av.__version__.partition(".")[0]) < 19:
    _LENIENT_TAGS["metadata_errors"] = "replace"

_StreamT = TypeVar("_StreamT", bound=av.stream.Stream)


def decode_audio(data: bytes, sample_rate: int, max_seconds: float) -> np.ndarray:
    """Returns the first audio track of a file, as mono float32 at `sample_rate`."""
    return np.concatenate(list(decode_pieces(data, sample_rate, max_seconds)))


def decode_pieces(data: bytes, sample_rate: int, max_seconds: float) -> Iterator[np.ndarray]:
    """Yields the first audio track of a file, as mono float32, a few seconds at a time."""
    mixer = Mixer(sample_rate)
    pending: list[np.ndarray] = []
    total_samples = 0
    yielded_samples = 0
    try:
        for frame in _resample(_checked_frames(data, max_seconds), sample_rate):
            pending.append(frame.to_ndarray().reshape(frame.samples, -1))
            total_samples += frame.samples
            is_long_enough = total_samples - yielded_samples >= _PIECE_SECONDS * sample_rate
            if is_long_enough or len(pending) == _PIECE_FRAMES:
                yield _to_mono(pending, mixer)
                pending = []
                yielded_samples = total_samples
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"cannot decode the audio ({cause}); send wav, mp3, flac, ogg, aac, m4a or webm",
            "messages",
        ) from error
    if not total_samples:
        raise InvalidRequest("the audio has no samples", "messages")
    if pending:
        yield _to_mono(pending, mixer)


def open_container(data: bytes) -> av.container.InputContainer:
    """Opens a client's audio or video so that FFmpeg can read nothing but these bytes."""
    if _count_vorbis_comments(data) > MAX_COMMENTS:
        raise InvalidRequest(f"the file has more than {MAX_COMMENTS} tags", "messages")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if _is_wav_longer_than_declared(data):
        options["ignore_length"] = "1"
    file = _DeadlineFile(data)
    file.deadline = time.thread_time() + OPENING_SECONDS
    try:
        return av.open(
            file, "r", container_options=options, io_open=_refuse_other_files, **_LENIENT_TAGS
        )
    finally:
        file.deadline = math.inf
        if file.timed_out:
            message = f"the file's headers and tags take over {OPENING_SECONDS:g} s to read"
            raise InvalidRequest(f"{message}; send it without tags", "messages")


def decodable(stream: _StreamT) -> _StreamT:
    """Returns the stream, or raises ValueError if FFmpeg does not know its codec."""
    if stream.codec_context is None:
        raise ValueError("unknown codec")
    return stream


class _DeadlineFile(io.BytesIO):
    """A file in memory that appears to end once the thread's CPU time has passed `deadline`."""

    deadline = math.inf
    timed_out = False

    def read(self, size: int | None = -1) -> bytes:
        if time.thread_time() > self.deadline:
            self.timed_out = True
        if self.timed_out:
            return b""
        return super().read(size)


def _refuse_other_files(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise InvalidRequest("the media refers to another file; send the data itself", "messages")


def _count_vorbis_comments(data: bytes) -> int:
    """Returns the number of tags that an Ogg or FLAC file declares, without reading the tags."""
    total = 0
    for offset in _comment_list_offsets(data):
        # A list begins with the length of its vendor's name, that name, and the count.
        vendor_length = _uint32(data, offset)
        total += _uint32(data, offset + 4 + vendor_length)
    return total


def _comment_list_offsets(data: bytes) -> Iterator[int]:
    if data.startswith(b"OggS"):
        for signature in (b"\x03vorbis", b"OpusTags"):
            offset = data.find(signature)
            if offset >= 0:
                yield offset + len(signature)
    elif data.startswith(b"fLaC"):
        # Each metadata block begins with a byte for its type and three for its length.
        offset = 4
        for _ in range(MAX_COMMENTS):
            if offset >= len(data):
                return
            block_type = data[offset] & ~_FLAC_LAST_BLOCK
            if block_type == _FLAC_COMMENT_BLOCK:
                yield offset + 4
            if data[offset] & _FLAC_LAST_BLOCK:
                return
            offset += 4 + int.from_bytes(data[offset + 1 : offset + 4], "big")


def _uint32(data: bytes, offset: int) -> int:
    return int.from_bytes(data[offset : offset + 4], "little")


def _is_wav_longer_than_declared(data: bytes) -> bool:
    """Detects wavs that were concatenated, or whose recorder died before it set the length."""
    if data[:4] != b"RIFF" or data[8:12] != b"WAVE":
        return False
    declared_end = 8 + _uint32(data, 4)
    tags_follow = b"ID3" in data[declared_end : declared_end + 12].upper()
    return len(data) > declared_end + 4096 and not tags_follow


def _checked_frames(data: bytes, max_seconds: float) -> Iterator[av.AudioFrame]:
    seconds = 0.0
    with open_container(data) as container:
        if not container.streams.audio:
            raise InvalidRequest("the file has no audio track, or is cut short", "messages")
        for frame in _decode_packets(container):
            # The length is counted while decoding, since a header can lie and hours of silence
            # compress to nothing. It is counted before resampling, which would turn one frame at
            # a rate of 1 Hz into gigabytes.
            seconds += frame.samples / (frame.sample_rate or 1)
            if seconds > max_seconds + 1e-6:
                limit = f"{max_seconds:g} seconds (limits.max_media_seconds)"
                raise InvalidRequest(f"the audio is longer than {limit}", "messages")
            if frame.sample_rate > MAX_RATE:
                message = f"the audio has {frame.sample_rate} samples a second"
                raise InvalidRequest(f"{message}; the limit is {MAX_RATE}", "messages")
            yield frame


def _decode_packets(container: av.container.InputContainer) -> Iterator[av.AudioFrame]:
    stream = decodable(container.streams.audio[0])
    num_bad_packets = 0
    for num_packets, packet in enumerate(container.demux(stream)):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            num_bad_packets += 1
            if num_bad_packets > _MAX_BAD_PACKETS + num_packets // 100:
                raise


def _resample(frames: Iterator[av.AudioFrame], sample_rate: int) -> Iterator[av.AudioFrame]:
    """Resamples frames whose rate and channels may change midway, as in concatenated files."""
    runs = groupby(frames, lambda frame: (frame.sample_rate, frame.layout.name, frame.format.name))
    for num_changes, (_, run) in enumerate(runs):
        if num_changes > MAX_CHANGES:
            message = f"the audio changes its rate or channels more than {MAX_CHANGES} times"
            raise InvalidRequest(message, "messages")
        # The format is packed, not planar, because PyAV mishandles frames of eight planes or more.
        resampler = av.AudioResampler(format="flt", rate=sample_rate)
        for frame in chain(run, [None]):
            yield from resampler.resample(frame)


def _to_mono(frames: list[np.ndarray], mixer: Mixer) -> np.ndarray:
    mixed = []
    for _, run in groupby(frames, lambda frame: frame.shape[1]):
        channels = np.nan_to_num(np.concatenate(list(run)), posinf=1, neginf=-1)
        # Some files scale their floats like 32-bit integers. Larger values can only overflow.
        mixed.append(mixer.mix(channels.clip(-(2**31), 2**31)))
    return np.concatenate(mixed)
