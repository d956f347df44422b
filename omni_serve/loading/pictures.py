"""Images and videos that clients send, as PIL images."""

import io
import math
from collections.abc import Iterator
from typing import Any

import av

from omni_serve.audio.decode import decodable, open_container
from omni_serve.errors import InvalidRequest

# Some of Pillow's other formats start outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MAX_PIXELS = 64_000_000


def require_pillow() -> None:
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise InvalidRequest(
            "images and video need the vision extra on the server. In omni-serve's clone, run: "
            "pip install '.[vision]'",
            "messages",
        ) from None


def decode_image(data: bytes, max_pixels: int | None = None) -> Any:
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(*image.size)
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    except InvalidRequest:
        raise
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidRequest(
            f"cannot decode the image ({type(error).__name__}); send png, jpeg, webp, gif or bmp",
            "messages",
        ) from error
    # Under transparent pixels there is often black, which would hide black drawings.
    opaque = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright)
    return opaque.convert("RGB").resize(_within(upright.size, max_pixels))


def decode_video(
    data: bytes, fps: float, max_seconds: float, max_pixels: int | None = None
) -> Iterator[Any]:
    """The frame on show at every `1 / fps` seconds, upright and all of one size."""
    taken, size = 0, None
    try:
        for frame, until in _frames(data):
            if until > max_seconds:
                raise InvalidRequest(
                    f"the video is longer than {max_seconds:g} seconds (limits.max_media_seconds)",
                    "messages",
                )
            while not taken or taken / fps < until - 1e-6:
                image = frame.to_image().rotate(frame.rotation, expand=True)
                size = size or _within(image.size, max_pixels)
                yield image.resize(size)
                taken += 1
    except InvalidRequest:
        raise
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"cannot decode the video ({cause}); send mp4, mov, webm, mkv or avi", "messages"
        ) from error
    if not taken:
        raise InvalidRequest("the video has no frames", "messages")


def _frames(data: bytes) -> Iterator[tuple[av.VideoFrame, float]]:
    """Each frame, and the time at which it is replaced."""
    with open_container(data) as container:
        if not container.streams.video:
            raise InvalidRequest("the file has no video track", "messages")
        stream = decodable(container.streams.video[0])
        period = 1 / float(stream.average_rate or 25)
        shown, start, time = None, 0.0, 0.0
        for frame in container.decode(stream):
            _check_size(frame.width, frame.height)
            time = time + period if frame.pts is None else frame.time
            if shown is None:
                start = time
            else:
                yield shown, time - start
            shown = frame
        if shown is not None:
            yield shown, time - start + period


def _within(size: tuple[int, int], max_pixels: int | None) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(max_pixels / math.prod(size))) if max_pixels else 1.0
    return int(size[0] * scale), int(size[1] * scale)


def _check_size(width: int, height: int) -> None:
    if width * height > _MAX_PIXELS or max(width, height) > 200 * min(width, height):
        raise InvalidRequest(
            f"a picture of {width} x {height} is too large or too narrow: the limits are "
            f"{_MAX_PIXELS:,} pixels and sides of 200 to 1",
            "messages",
        )
