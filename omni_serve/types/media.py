"""A recording's bytes, in memory or on disk, and the places where it is damaged."""

import os
import weakref
from dataclasses import dataclass
from typing import TypeAlias

import msgspec

from omni_serve.errors import InvalidRequest


class FileBytes:
    """An open file that can be measured and sliced like `bytes`, with none of it held in memory.

    A memory map would do the same, but it kills its process if someone truncates the file.
    """

    def __init__(self, descriptor: int) -> None:
        """The descriptor is closed by `close`, or else once nothing refers to this object."""
        self._close_descriptor = weakref.finalize(self, os.close, descriptor)
        self._descriptor = descriptor
        self._size = os.fstat(descriptor).st_size

    def close(self) -> None:
        """A deleted upload takes its room on the disk for as long as anyone has it open."""
        self._close_descriptor()
        self._descriptor = -1  # The number may soon mean another file.

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, part: slice) -> bytes:
        start, stop, _ = part.indices(self._size)
        return os.pread(self._descriptor, max(0, stop - start), start)


MediaBytes: TypeAlias = bytes | FileBytes


class SharedFile(msgspec.Struct, frozen=True):
    """A file of the front process that a stage on the same machine is to read."""

    path: bytes
    device: int
    inode: int
    """The path may have come to mean another file by the time that the stage opens it."""

    def open(self) -> FileBytes:
        try:
            # Opening would otherwise wait, if the path has come to mean a pipe.
            descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            raise InvalidRequest(f"cannot read the file: {error.strerror}", "file") from error
        file = FileBytes(descriptor)
        status = os.fstat(descriptor)
        if (status.st_dev, status.st_ino) != (self.device, self.inode):
            file.close()
            raise InvalidRequest("the file was replaced before it could be read", "file")
        return file


@dataclass(frozen=True)
class Damage:
    """A stretch of a recording that is missing or cannot be decoded, in seconds from its start."""

    start: float
    end: float | None
    """None if the file is cut short at `start`."""

    def __str__(self) -> str:
        if self.end is None:
            return f"the recording is damaged: it is cut short at {_place(self.start)}"
        place = f"from {_place(self.start)} to {_place(self.end)}"
        return f"the recording is damaged {place}; any words there are missing"


def _place(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, whole_seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{seconds:.1f} s ({hours}:{minutes:02}:{whole_seconds:02})"
