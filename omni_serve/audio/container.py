"""Opens a client's audio or video file, with a limit on the work that FFmpeg may do unasked."""

import math
import os
import time
from collections.abc import Iterator
from typing import Any, NoReturn, TypeVar

import av

from omni_serve.errors import InvalidRequest
from omni_serve.types.media import MediaBytes

OPENING_SECONDS = 0.5
"""The CPU time that opening a file may take. FFmpeg compares each tag with all those before it."""
MAX_COMMENTS = 1_000
"""The most tags in a FLAC or Ogg file. FFmpeg reads them at once, so no deadline can stop it."""
MAX_BYTES_PER_PACKET = 256 << 20
"""FFmpeg's parsers hold all that they read while they search a damaged file for the next packet."""

# These formats hold their own data. Playlists (hls, concat, dash, sdp) name other files and URLs.
_CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,amr,mov,matroska,avi,mpeg"
# By default FFmpeg cuts a wav into very small packets, and spends milliseconds on searching 32 of
# them for compressed audio that poses as samples. That would show in the first.
_WAV_OPTIONS = {"max_size": "16384", "max_probe_packets": "1"}
_OGG_HEADER_BYTES = 32 << 20
_FLAC_LAST_BLOCK = 0x80
_FLAC_COMMENT_BLOCK = 4

# PyAV 18, the last release for Python 3.11, must be told to accept tags that are not UTF-8.
# PyAV 19 always accepts them, and refuses the option.
_LENIENT_TAGS: dict[str, Any] = {}
if int(av.__version__.partition(".")[0]) < 19:
    _LENIENT_TAGS["metadata_errors"] = "replace"

_StreamT = TypeVar("_StreamT", bound=av.stream.Stream)


class LimitedReader:
    """The file that FFmpeg reads. It appears to end once a deadline or an allowance has run out."""

    def __init__(self, data: MediaBytes) -> None:
        self.data = data
        self.deadline = math.inf
        """The thread's CPU time at which to stop."""
        self.bytes_left = math.inf
        self.gave_up = False
        self._position = 0

    def read(self, size: int) -> bytes:
        if time.thread_time() > self.deadline or self.bytes_left < 0:
            self.gave_up = True
        if self.gave_up:
            return b""
        piece = self.data[self._position : self._position + size]
        self._position += len(piece)
        self.bytes_left -= len(piece)
        return piece

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self.data)}
        self._position = max(0, origins[whence] + offset)
        return self._position

    def tell(self) -> int:
        return self._position


def open_container(source: MediaBytes | LimitedReader) -> av.container.InputContainer:
    """Opens a client's audio or video so that FFmpeg can read nothing but these bytes."""
    file = source if isinstance(source, LimitedReader) else LimitedReader(source)
    if _count_vorbis_comments(file.data) > MAX_COMMENTS:
        raise InvalidRequest(f"the file has more than {MAX_COMMENTS} tags", "messages")
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
    if file.data[:4] == b"RIFF" and file.data[8:12] == b"WAVE":
        options |= _WAV_OPTIONS
        if _is_wav_longer_than_declared(file.data):
            options["ignore_length"] = "1"
    file.deadline = time.thread_time() + OPENING_SECONDS
    try:
        return av.open(
            file, "r", container_options=options, io_open=_refuse_other_files, **_LENIENT_TAGS
        )
    finally:
        file.deadline = math.inf
        if file.gave_up:
            message = f"the file's headers and tags take over {OPENING_SECONDS:g} s to read"
            raise InvalidRequest(f"{message}; send it without tags", "messages")


def audio_track(container: av.container.InputContainer) -> av.AudioStream:
    """Returns the first audio track."""
    if not container.streams.audio:
        raise InvalidRequest("the file has no audio track, or is cut short", "messages")
    return decodable(container.streams.audio[0])


def decodable(stream: _StreamT) -> _StreamT:
    """Returns the stream, or raises ValueError if FFmpeg does not know its codec."""
    if stream.codec_context is None:
        raise ValueError("unknown codec")
    return stream


def uint32(data: MediaBytes, offset: int) -> int:
    """Reads a little-endian number."""
    return int.from_bytes(data[offset : offset + 4], "little")


def _refuse_other_files(url: str, flags: int, options: dict[str, str]) -> NoReturn:
    raise InvalidRequest("the media refers to another file; send the data itself", "messages")


def _count_vorbis_comments(data: MediaBytes) -> int:
    """Returns the number of tags that an Ogg or FLAC file declares, without reading the tags."""
    total = 0
    for offset in _comment_list_offsets(data):
        # A list begins with the length of its vendor's name, that name, and the count.
        vendor_length = uint32(data, offset)
        total += uint32(data, offset + 4 + vendor_length)
    return total


def _comment_list_offsets(data: MediaBytes) -> Iterator[int]:
    if data[:4] == b"OggS":
        headers = data[:_OGG_HEADER_BYTES]
        for signature in (b"\x03vorbis", b"OpusTags"):
            offset = headers.find(signature)
            if offset >= 0:
                yield offset + len(signature)
    elif data[:4] == b"fLaC":
        # Each metadata block begins with a byte for its type and three for its length.
        offset = 4
        for _ in range(MAX_COMMENTS):
            header = data[offset : offset + 4]
            if not header:
                return
            if header[0] & ~_FLAC_LAST_BLOCK == _FLAC_COMMENT_BLOCK:
                yield offset + 4
            if header[0] & _FLAC_LAST_BLOCK:
                return
            offset += 4 + int.from_bytes(header[1:], "big")


def _is_wav_longer_than_declared(data: MediaBytes) -> bool:
    """Detects wavs that were concatenated, or whose recorder died before it set the length."""
    declared_end = 8 + uint32(data, 4)
    tags_follow = b"ID3" in data[declared_end : declared_end + 12].upper()
    return len(data) > declared_end + 4096 and not tags_follow
