"""A picture in the form that audio files take as their cover."""

import struct
from dataclasses import dataclass
from typing import Literal, cast

import av

from omni_serve.errors import InvalidRequest

MAX_COVER_BYTES = 15 << 20
"""FLAC has room for 16 MiB."""
MAX_COVER_PIXELS = 64_000_000
_CODECS_BY_SIGNATURE = {
    b"\xff\xd8": "mjpeg",
    b"\x89PNG": "png",
    b"GIF8": "gif",
    b"RIFF": "webp",
}
_FRONT_COVER = 3


@dataclass(frozen=True)
class Cover:
    data: bytes
    codec: Literal["mjpeg", "png"]
    width: int
    height: int

    def as_flac_picture(self) -> bytes:
        """Returns FLAC's picture block, which is also how an Ogg file holds a cover."""
        media_type = {"mjpeg": b"image/jpeg", "png": b"image/png"}[self.codec]
        description_size = 0
        bits_per_pixel = 24
        num_indexed_colours = 0
        head = struct.pack(">II", _FRONT_COVER, len(media_type)) + media_type
        shape = (self.width, self.height, bits_per_pixel, num_indexed_colours)
        return head + struct.pack(">6I", description_size, *shape, len(self.data)) + self.data


def parse_cover(data: bytes) -> Cover:
    """Keeps a JPEG or a PNG as it is, and makes a PNG of a GIF or a WebP, which players lack."""
    codecs = (codec for start, codec in _CODECS_BY_SIGNATURE.items() if data.startswith(start))
    codec = next(codecs, None)
    if codec is None:
        raise InvalidRequest("it is no JPEG, PNG, GIF or WebP picture")
    _check_size(data)
    frame = _decode(data, codec)
    if codec == "mjpeg":
        return Cover(data, "mjpeg", frame.width, frame.height)
    if codec != "png":
        data = _as_png(frame)
        _check_size(data)
    return Cover(data, "png", frame.width, frame.height)


def _check_size(data: bytes) -> None:
    if len(data) > MAX_COVER_BYTES:
        raise InvalidRequest(f"it is larger than the limit of {MAX_COVER_BYTES >> 20} MiB")


def _decode(data: bytes, codec: str) -> av.VideoFrame:
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "r"))
    decoder.options = {"max_pixels": str(MAX_COVER_PIXELS)}
    try:
        return [*decoder.decode(av.Packet(data)), *decoder.decode(None)][0]
    except (av.FFmpegError, IndexError) as error:
        limit = f"{MAX_COVER_PIXELS // 10**6} megapixels"
        raise InvalidRequest(f"the picture is damaged, or has more than {limit}") from error


def _as_png(frame: av.VideoFrame) -> bytes:
    encoder = cast(av.VideoCodecContext, av.CodecContext.create("png", "w"))
    encoder.width = frame.width
    encoder.height = frame.height
    encoder.pix_fmt = "rgb24"
    packets = [*encoder.encode(frame.reformat(format="rgb24")), *encoder.encode(None)]
    return b"".join(map(bytes, packets))
