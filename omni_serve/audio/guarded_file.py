"""Lets FFmpeg write to a Python file whose writes may fail, as on a full disk."""

import os
from typing import IO


class GuardedFile:
    """Keeps a file's first OSError away from FFmpeg, so that its owner can raise it afterwards.

    An exception inside one of PyAV's I/O callbacks may be printed, replaced by an FFmpeg error
    that has no errno, or raised by some later call. So after a failure this file discards what it
    is given, and its owner calls `raise_if_failed` whenever FFmpeg has returned.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._error: OSError | None = None
        self._discarding = False
        self._position = 0

    def write(self, data: bytes) -> int:
        self._position += len(data)
        if not self._discarding:
            try:
                self._file.write(data)
            except OSError as error:
                self._fail(error)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if not self._discarding:
            try:
                self._position = self._file.seek(offset, whence)
            except OSError as error:  # A buffered file writes before it seeks.
                self._fail(error)
        return self._position

    def tell(self) -> int:
        return self._position

    def raise_if_failed(self) -> None:
        if self._error is not None:
            raise self._error

    def discard_the_rest(self) -> None:
        """Passes nothing more to the file."""
        self._discarding = True

    def _fail(self, error: OSError) -> None:
        self._error = error
        self.discard_the_rest()
