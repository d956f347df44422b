"""Keeps machine code, quantised weights and graphs on disk, so that a model is prepared only once.

An entry is a file that holds a checksum and the raw bytes. The cache is only ever a shortcut: if it
is damaged, full or read-only, the cost is the time to build the entry again. The `diskcache`
library does not suit this: it cannot open a read-only cache, it has no checksums, and its database
decides which file is read and whether that is unpickled.

Entries are run as code, so none is read from a file or a folder that another user can write.
"""

import hashlib
import logging
import os
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO, TypeVar

from omni_serve.files import PARTIAL_SUFFIX, atomic_write

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 30
MIN_BYTES = 8 << 20
"""A graph or a set of weights that is smaller than this is built in a moment, and is not kept."""

_SUFFIX = ".graph"
_CHECKSUM_BYTES = 8
_PACKAGE = Path(__file__).parents[1]
_SHARED_SOURCE_FOLDERS = (_PACKAGE / "loading", _PACKAGE / "kernels")
"""Every model is prepared with the help of the code in these folders."""

_Contents = TypeVar("_Contents", bytes, memoryview)


class _WritableByOthers(OSError):
    """A file or folder of the cache could have been written by another user."""


def key(description: str, weight_files: Iterable[Path], *source_folders: Path) -> str:
    """Returns a key that changes with the description, the weights and the code that builds.

    That code is all of `loading`, of `kernels` and of `source_folders`, with their subfolders.
    """
    digest = hashlib.sha256(description.encode())
    for path in weight_files:
        status = path.stat()
        # A copy can keep a file's mtime, but no write keeps its ctime.
        identity = (path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        digest.update(repr(identity).encode())
    digest.update(_digest_of_shared_sources(_SHARED_SOURCE_FOLDERS))
    digest.update(_digest_of_sources(source_folders))
    return digest.hexdigest()[:32]


def _digest_of_sources(folders: Iterable[Path]) -> bytes:
    digest = hashlib.sha256()
    for source in sorted({source for folder in folders for source in folder.rglob("*.py")}):
        digest.update(source.read_bytes())
    return digest.digest()


_digest_of_shared_sources = cache(_digest_of_sources)
"""A model asks for a key for each of its kernels, and the code that runs does not change."""


def get_or_build(key: str, build: Callable[[], bytes], however_small: bool = False) -> bytes:
    """Returns the entry for `key`. If there is none, it is built and stored."""
    contents = _load(key, lambda file: file.read())
    if contents is None:
        contents = build()
        if however_small or len(contents) >= MIN_BYTES:
            _store(key, contents)
    return contents


def read_into_or_fill(key: str, memory: memoryview, fill: Callable[[], None]) -> None:
    """Reads the entry for `key` straight into `memory`, for contents that are too large to copy.

    If there is no such entry, `fill` must write all of `memory`, which is then stored.
    """

    def read_into_memory(file: BinaryIO) -> memoryview:
        size = file.readinto(memory)  # type: ignore[attr-defined]
        return memory[:size]

    contents = _load(key, read_into_memory)
    if contents is None or len(contents) != len(memory):
        fill()
        if len(memory) >= MIN_BYTES:
            _store(key, memory)


def _folder() -> Path:
    cache_home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(cache_home, "omni-serve", "graphs")


def _checksum(contents: bytes | memoryview) -> bytes:
    return b"%08x" % zlib.crc32(contents)


def _check_private(descriptor: int, path: Path) -> None:
    """Raises unless only this user, or root, can write the open file or folder."""
    status = os.fstat(descriptor)
    if status.st_uid not in (os.geteuid(), 0):
        raise _WritableByOthers(f"{path} belongs to another user. Set XDG_CACHE_HOME to your own")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise _WritableByOthers(f"other users can write {path}. Delete it, or run chmod go-w on it")


@contextmanager
def _open_private_folder(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        _check_private(descriptor, folder)
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _open_private_entry(path: Path) -> Iterator[BinaryIO]:
    """Checks the folder and the file once they are open, so that neither can then be swapped."""
    with _open_private_folder(path.parent) as folder:
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
    # With a larger buffer, `read` would join the buffered start to the rest in a second copy.
    with open(descriptor, "rb", buffering=_CHECKSUM_BYTES) as file:
        _check_private(descriptor, path)
        yield file


def _load(key: str, read: Callable[[BinaryIO], _Contents]) -> _Contents | None:
    try:
        path = _folder() / f"{key}{_SUFFIX}"
        with _open_private_entry(path) as file:
            checksum = file.read(_CHECKSUM_BYTES)
            contents = read(file)
    except _WritableByOthers as error:
        log.warning("the cached model is not used, and is being prepared again: %s", error)
        return None
    except (OSError, RuntimeError):  # Path.home raises RuntimeError for a user with no home.
        return None
    if checksum != _checksum(contents):
        log.warning("%s is damaged, and is being made again", path)
        return None
    with suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return contents


def _store(key: str, contents: bytes | memoryview) -> None:
    try:
        folder = _folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _open_private_folder(folder):
            _evict(folder, len(contents))
            with atomic_write(folder / f"{key}{_SUFFIX}", mode=0o600) as file:
                file.write(_checksum(contents))
                file.write(contents)
    except (OSError, RuntimeError) as error:
        log.warning("the prepared model cannot be kept for the next start: %s", error)


def _evict(folder: Path, needed_bytes: int) -> None:
    """Deletes the least recently used entries, and in time what a killed process left."""
    entries = []
    for path in folder.iterdir():
        if not path.name.endswith((_SUFFIX, PARTIAL_SUFFIX)):
            continue
        with suppress(FileNotFoundError):  # Another replica may be evicting too.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total_bytes = needed_bytes
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_BYTES:
            path.unlink(missing_ok=True)
