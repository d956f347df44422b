"""Reads what FFmpeg does not tell of a file's bytes: how many there should be, and what lies where.

Offsets that are called `audio_start` are those of a file's first packet of audio.
"""

import re

from omni_serve.audio.container import uint32
from omni_serve.types.media import MediaBytes

_OGG_HEADER_BYTES = 27
_OGG_LAST_PAGE = 0x04
_TAIL_BYTES = 1 << 17
_SEARCH_STEP_BYTES = 1 << 14
_TAG = re.compile(rb"ID3[\x02-\x04]\x00|APETAGEX|LYRICSBEGIN|TAG")
_TAG_SEARCH_BYTES = 2_048
_MP3_MAX_FRAME_BYTES = 1_441
_MP3_RATES = (44_100, 48_000, 32_000)
_MPEG1_KBITS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBITS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_XING_WITH_SIZES = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})")


def find(data: MediaBytes, wanted: bytes, start: int, end: int) -> int:
    """The first offset of `wanted` between two offsets. If it is not there, it is `start`."""
    for offset in range(start, end, _SEARCH_STEP_BYTES):
        index = data[offset : offset + _SEARCH_STEP_BYTES + len(wanted)].find(wanted)
        if index >= 0:
            return offset + index
    return start


def missing_wav_bytes(data: MediaBytes, audio_start: int) -> int:
    """How many bytes of samples a wav file lacks, by its own header."""
    if data[audio_start - 8 : audio_start - 4] != b"data":
        return 0
    declared = uint32(data, audio_start - 4)
    if data[:4] == b"RF64":  # This is the wav for 4 GiB and more, whose first chunk has the sizes.
        declared = int.from_bytes(data[28:36], "little")
    elif abs(declared - 2**31) < 2**17 or declared > 2**32 - 2**17:
        return 0  # A program that writes to a pipe declares about 2 or 4 GiB, since it cannot know.
    return max(0, audio_start + declared - len(data))


def next_ogg_page(data: MediaBytes, page: int) -> int:
    """The offset that follows the page at the offset `page`."""
    table_start = page + _OGG_HEADER_BYTES
    num_segments = sum(data[table_start - 1 : table_start])
    return table_start + num_segments + sum(data[table_start : table_start + num_segments])


def is_ogg_torn(data: MediaBytes, page: int) -> bool:
    """Whether the pages from `page` on break off before the file's end, and before a last page.

    Some recorders mark no page as the last, so a file that ends with a whole page is sound.
    """
    limit = page + _TAIL_BYTES
    while page < limit and data[page : page + 4] == b"OggS":
        flags = sum(data[page + 5 : page + 6])
        page = next_ogg_page(data, page)
        if page == len(data) or (flags & _OGG_LAST_PAGE and page < len(data)):
            return False
    return True


def declared_mp3_end(data: MediaBytes, audio_start: int) -> int | None:
    """The offset at which an MP3's audio should end, if a Xing header before it says so."""
    search_start = max(0, audio_start - _MP3_MAX_FRAME_BYTES)
    header = _XING_WITH_SIZES.search(data[search_start:audio_start])
    if header is None:
        return None
    return search_start + header.start() + int.from_bytes(header[1], "big")


def is_torn_mp3_frame(frame: bytes) -> bool:
    """Whether a frame of layer III is shorter than its header says."""
    header = int.from_bytes(frame[:4], "big")
    version = header >> 19 & 3
    layer = header >> 17 & 3
    bit_rate_index = header >> 12 & 15
    rate_index = header >> 10 & 3
    if header >> 21 != 0x7FF or layer != 1 or version == 1 or rate_index == 3:
        return False
    rate = _MP3_RATES[rate_index]
    if version == 3:
        return len(frame) < 144_000 * _MPEG1_KBITS[bit_rate_index] // rate
    rate //= 2 if version == 2 else 4
    return len(frame) < 72_000 * _MPEG2_KBITS[bit_rate_index] // rate


def end_of_tags(data: MediaBytes, start: int, end: int) -> int:
    """Where the tags end that begin near `start`, among bytes up to `end` that hold no audio.

    MP3 files that were joined have tags in their middle. With no tag there, this returns `start`.
    """
    head = data[start : min(end, start + _TAG_SEARCH_BYTES)]
    tags_end = start
    for tag in _TAG.finditer(head):
        tag_start = start + tag.start()
        if tag[0] == b"TAG":
            tags_end = tag_start + 128
        elif tag[0].startswith(b"ID3"):
            size = 0
            for byte in data[tag_start + 6 : tag_start + 10]:
                size = size << 7 | byte & 0x7F
            return tag_start + 10 + size
        else:
            return len(data)  # These kinds stand only at a file's end.
    return tags_end
