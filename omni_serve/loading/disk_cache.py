"""Graphs, weights and kernels on disk, so that a model is prepared once and not at every start."""

import hashlib
import logging
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

log = logging.getLogger(__name__)

MAX_BYTES = 8 << 30
MIN_BYTES = 8 << 20
"""A smaller graph is built in a moment."""
_Data = TypeVar("_Data", bytes, memoryview)


def key(description: str, weights: Iterable[Path], *code: Path) -> str:
    """Changes with the files of the weights, and with the code in these folders."""
    digest = hashlib.sha256(description.encode())
    for path in weights:
        found = path.stat()
        # A copy can keep a file's mtime, but no write keeps its ctime.
        marks = path.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns
        digest.update(repr(marks).encode())
    for source in sorted(p for one in (Path(__file__).parent, *code) for p in one.glob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def remembered(key: str, build: Callable[[], bytes], however_small: bool = False) -> bytes:
    """A cache that is damaged or cannot be written costs only the time to build."""
    if (graph := _read(key, lambda file: file.read())) is None:
        graph = build()
        if however_small or len(graph) >= MIN_BYTES:
            _keep(key, graph)
    return graph


def recall(key: str, memory: memoryview, fill: Callable[[], None]) -> None:
    """Like `remembered`, for what is too large to copy: `fill` writes all of `memory`."""
    if _read(key, lambda file: memory[: file.readinto(memory)]) is None:
        fill()
        if len(memory) >= MIN_BYTES:
            _keep(key, memory)


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "omni-serve", "graphs")


def _checksum(graph: bytes | memoryview) -> bytes:
    return b"%08x" % zlib.crc32(graph)


def _read(key: str, take: Callable[[Any], _Data]) -> _Data | None:
    try:
        with (path := _folder() / f"{key}.graph").open("rb", buffering=8) as file:
            checksum, graph = file.read(8), take(file)
    except (OSError, RuntimeError):
        return None
    if checksum != _checksum(graph):
        log.warning("%s is damaged, and is being made again", path)
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return graph


def _keep(key: str, graph: bytes | memoryview) -> None:
    try:
        _write(_folder() / f"{key}.graph", graph)
    except (OSError, RuntimeError) as error:  # the latter for a user with no home
        log.warning("the prepared model cannot be kept for the next start: %s", error)


def _write(path: Path, graph: bytes | memoryview) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _make_room(path.parent, len(graph))
    handle, partial = tempfile.mkstemp(prefix="partial-", suffix=path.suffix, dir=path.parent)
    try:
        with open(handle, "wb") as file:
            file.writelines([_checksum(graph), graph])
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _make_room(folder: Path, needed: int) -> None:
    """The least recently used go first, and in time what a killed process left half written."""
    files = []
    for path in folder.glob("*.graph"):
        with suppress(FileNotFoundError):  # another replica is doing the same
            found = path.stat()
            files.append((found.st_mtime_ns, found.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        needed += size
        if needed > MAX_BYTES:
            path.unlink(missing_ok=True)
