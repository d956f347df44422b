"""ONNX graphs on disk, so that a model is quantised or rewritten once and not at every start."""

import hashlib
import logging
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

log = logging.getLogger(__name__)

MAX_BYTES = 4 << 30
MIN_BYTES = 8 << 20
"""A smaller graph is built in a moment."""


def key(description: str, weights: Iterable[Path], code: Path) -> str:
    """Changes with the files of the weights, and with the `code` in the engine's folder."""
    digest = hashlib.sha256(description.encode())
    for path in weights:
        found = path.stat()
        # A copy can keep a file's mtime, but no write keeps its ctime.
        marks = path.resolve(), found.st_size, found.st_mtime_ns, found.st_ctime_ns
        digest.update(repr(marks).encode())
    for source in sorted([*Path(__file__).parent.glob("*.py"), *code.glob("*.py")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


def remembered(key: str, build: Callable[[], bytes]) -> bytes:
    """A cache that is damaged or cannot be written costs only the time to build."""
    try:
        path = _folder() / f"{key}.graph"
    except RuntimeError as error:  # a user with no home
        log.warning("the prepared model cannot be kept for the next start: %s", error)
        return build()
    if (graph := _read(path)) is not None:
        return graph
    graph = build()
    try:
        if len(graph) >= MIN_BYTES:
            _write(path, graph)
    except OSError as error:
        log.warning("the prepared model cannot be kept for the next start: %s", error)
    return graph


def _folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "omni-serve", "graphs")


def _checksum(graph: bytes) -> bytes:
    return b"%08x" % zlib.crc32(graph)


def _read(path: Path) -> bytes | None:
    try:
        with path.open("rb", buffering=0) as file:
            checksum, graph = file.read(8), file.read()
    except OSError:
        return None
    if checksum != _checksum(graph):
        log.warning("%s is damaged, and is being made again", path)
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path)
    return graph


def _write(path: Path, graph: bytes) -> None:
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
