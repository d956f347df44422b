"""Hands a recording to the ASR stage: as a file to open where it can, and otherwise as bytes."""

import io
import os
import stat
from typing import IO, TypeAlias

from msgspec import to_builtins

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Payload
from omni_serve.types.media import SharedFile

Recording: TypeAlias = bytes | os.PathLike[str] | IO[bytes]
"""An audio or video file: its bytes, its path, or a file on disk that stays open meanwhile."""


def recording_fields(recording: object, limits: Limits, stage_opens_files: bool) -> Payload:
    """Return the payload's `file` or `shared_file`."""
    if isinstance(recording, bytes | bytearray | memoryview):
        data = bytes(recording)
        _check_size(len(data), limits, "max_transcription_bytes")
        return {"file": data}

    path = _path_of(recording)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequest("the audio is a folder, a pipe or a device, and no file", "file")
        if stage_opens_files:
            _check_size(status.st_size, limits, "max_transcription_bytes")
            shared = SharedFile(os.fsencode(path), status.st_dev, status.st_ino)
            return {"shared_file": to_builtins(shared, builtin_types=[bytes])}
        # These bytes are held in memory, here and in the stage, so they have the lower limit.
        _check_size(status.st_size, limits, "max_media_bytes")
        with open(path, "rb") as file:
            return {"file": file.read()}
    except OSError as error:
        raise InvalidRequest(f"cannot read the file: {error.strerror}", "file") from error


def _path_of(recording: object) -> str:
    """A path by which another process finds the recording, even a temporary file with no name."""
    if isinstance(recording, os.PathLike):
        path = os.path.realpath(recording)
        return os.fsdecode(path)
    if isinstance(recording, io.IOBase) and not isinstance(recording, io.BytesIO | io.TextIOBase):
        descriptor = recording.fileno()
        recording.flush()
        return f"/proc/{os.getpid()}/fd/{descriptor}"
    kinds = "the bytes of a file, a pathlib.Path or an open file"
    raise InvalidRequest(f"the audio must be {kinds}, not {type(recording).__name__}", "file")


def _check_size(size: int, limits: Limits, limit_name: str) -> None:
    if not size:
        raise InvalidRequest("the file is empty", "file")
    limit = getattr(limits, limit_name)
    if size > limit:
        message = f"the file has {size} bytes; the limit is {limit} ({limits.name(limit_name)})"
        raise InvalidRequest(message, "file")
