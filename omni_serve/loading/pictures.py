"""Decodes the images and videos that clients send into PIL images, within limits."""

import io
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import av

from omni_serve.audio.container import decodable, open_container
from omni_serve.errors import InvalidRequest

if TYPE_CHECKING:
    from PIL.Image import Image as PILImage

# Some of Pillow's other formats start outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MAX_PIXELS = 64_000_000
_MAX_ASPECT_RATIO = 200
_DEFAULT_FRAME_RATE = 25


def require_pillow() -> None:
    """Raise InvalidRequest, with the command to run, if the `vision` extra is not installed."""
    try:
        import PIL  # noqa: F401
    except ImportError:
        raise InvalidRequest(
            "images and video need the vision extra on the server. In omni-serve's clone, run: "
            "pip install '.[vision]'",
            "messages",
        ) from None


def decode_image(data: bytes, max_pixels: int | None = None) -> "PILImage":
    """Return an image file as upright RGB, scaled down to `max_pixels` if it has more."""
    from PIL import Image, ImageOps

    try:
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
        _check_size(*image.size)
        upright = ImageOps.exif_transpose(image).convert("RGBA")
    except InvalidRequest:
        raise  # It is also a ValueError, and its own message is the better one.
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidRequest(
            f"cannot decode the image ({type(error).__name__}); send png, jpeg, webp, gif or bmp",
            "messages",
        ) from error
    # Under transparent pixels there is often black, which would hide black drawings.
    background = Image.new("RGBA", upright.size, "white")
    opaque = Image.alpha_composite(background, upright).convert("RGB")
    return opaque.resize(_scaled_size(opaque.size, max_pixels))


def decode_video(
    data: bytes, fps: float, max_seconds: float, max_pixels: int | None = None
) -> Iterator["PILImage"]:
    """Yield the frame that a video shows every `1 / fps` seconds, upright and all of one size."""
    num_yielded = 0
    size = None
    try:
        for frame, end_time in _frames_with_end_times(data):
            if end_time > max_seconds:
                raise InvalidRequest(
                    f"the video is longer than {max_seconds:g} seconds (limits.max_media_seconds)",
                    "messages",
                )
            while num_yielded == 0 or num_yielded / fps < end_time - 1e-6:
                image = frame.to_image().rotate(frame.rotation, expand=True)
                if size is None:
                    size = _scaled_size(image.size, max_pixels)
                yield image.resize(size)
                num_yielded += 1
    except InvalidRequest:
        raise  # It is also a ValueError, and its own message is the better one.
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidRequest(
            f"cannot decode the video ({cause}); send mp4, mov, webm, mkv or avi", "messages"
        ) from error
    if num_yielded == 0:
        raise InvalidRequest("the video has no frames", "messages")


def _frames_with_end_times(data: bytes) -> Iterator[tuple[av.VideoFrame, float]]:
    """Yield each frame with the time, from the video's start, at which the next replaces it."""
    with open_container(data) as container:
        if not container.streams.video:
            raise InvalidRequest("the file has no video track", "messages")
        stream = decodable(container.streams.video[0])
        frame_seconds = 1 / float(stream.average_rate or _DEFAULT_FRAME_RATE)
        previous = None
        start_time = 0.0
        time = 0.0
        for frame in container.decode(stream):
            _check_size(frame.width, frame.height)
            if frame.time is None:
                time += frame_seconds
            else:
                time = frame.time
            if previous is None:
                start_time = time
            else:
                yield previous, time - start_time
            previous = frame
        if previous is not None:
            yield previous, time - start_time + frame_seconds


def _scaled_size(size: tuple[int, int], max_pixels: int | None) -> tuple[int, int]:
    width, height = size
    if not max_pixels or width * height <= max_pixels:
        return size
    scale = math.sqrt(max_pixels / (width * height))
    return int(width * scale), int(height * scale)


def _check_size(width: int, height: int) -> None:
    too_narrow = max(width, height) > _MAX_ASPECT_RATIO * min(width, height)
    if width * height > _MAX_PIXELS or too_narrow:
        raise InvalidRequest(
            f"a picture of {width} x {height} is too large or too narrow: the limits are "
            f"{_MAX_PIXELS:,} pixels and sides of {_MAX_ASPECT_RATIO} to 1",
            "messages",
        )
