"""Writes a file whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from omni_serve.errors import OmniError

PARTIAL_SUFFIX = ".omni-serve-partial"
"""Ends the name of a file that is still being written, or that a killed process left behind."""


@contextmanager
def atomic_write(path: Path, *, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Opens a hidden file that takes the name `path` once the block has ended without an error.

    `mode` is the new file's permissions, less the umask.
    """
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL_SUFFIX}")
    descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        with open(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def explain_write_errors(path: Path) -> Iterator[None]:
    """Turns a failure to write `path` into an error that names the file and the cure."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            advice = "Free some space"
        else:
            advice = "Choose a place that you can write to"
        raise OmniError(f"cannot write {path}: {error.strerror}. {advice}") from error
