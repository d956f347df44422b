"""Audio files that clients send, as samples."""

import io
from typing import Any, NoReturn

import av
import numpy as np

from omni_serve.errors import InvalidRequest

# Formats that hold their own data. Playlists (hls, concat, dash, sdp) name other files and URLs.
_CONTAINERS = "wav,w64,aiff,caf,au,flac,mp3,aac,ogg,amr,mov,matroska,avi"


def open_container(data: bytes) -> av.container.InputContainer:
    """Open a client's audio or video so that FFmpeg can read nothing but these bytes."""

    def refuse(*_: Any) -> NoReturn:
        raise InvalidRequest("the media refers to another file; send the data itself", "messages")

    return av.open(
        io.BytesIO(data),
        "r",
        container_options={"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"},
        metadata_errors="replace",
        io_open=refuse,
    )


def decode_audio(data: bytes, sample_rate: int, max_seconds: float) -> np.ndarray:
    """The first audio track of a file, as mono float32 at `sample_rate`."""
    pieces: list[np.ndarray] = []
    length = 0
    # Packed, not planar: PyAV mishandles frames of eight planes or more.
    resampler = av.AudioResampler(format="flt", rate=sample_rate)

    def take(frame: av.AudioFrame | None) -> None:
        nonlocal length
        for piece in resampler.resample(frame):
            pieces.append(piece.to_ndarray().reshape(piece.samples, -1).mean(axis=1))
            length += piece.samples
        # Counted while decoding: a header can lie, and hours of silence compress to nothing.
        if length > max_seconds * sample_rate:
            raise too_long

    too_long = InvalidRequest(
        f"the audio is longer than {max_seconds:g} seconds (limits.max_media_seconds)", "messages"
    )
    try:
        with open_container(data) as container:
            if not container.streams.audio:
                raise InvalidRequest("the file has no audio track", "messages")
            for frame in container.decode(audio=0):
                # One frame at a rate of 1 Hz would be gigabytes once resampled.
                if frame.samples > max_seconds * frame.sample_rate:
                    raise too_long
                take(frame)
            take(None)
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
    return np.nan_to_num(np.concatenate(pieces), posinf=1.0, neginf=-1.0)
