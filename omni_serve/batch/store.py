"""The results in a folder, by key, and the one way in which any of them changes.

During a run the manifest is a log, in which the last line with a key counts. A commit writes the
new files under hidden names, appends the line, renames the files, and only then removes what the
earlier line listed. A kill before the line leaves the old result, and after it the next run
finishes the commit. A file is removed or replaced only while it matches its recorded checksum.
"""

import errno
import fcntl
import os
import stat
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum, auto
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from omni_serve.batch.manifest import (
    HEAD_BYTES,
    MANIFEST,
    RETIRED_FOLDER,
    RETIRED_MANIFEST,
    Checksum,
    ManifestReader,
    Record,
    decode_json,
    encode_json,
    file_digest,
    json_line,
    short_digest,
)
from omni_serve.batch.plan import fold_file_name
from omni_serve.errors import ConfigError, OmniError
from omni_serve.files import PARTIAL_SUFFIX, atomic_write, explain_write_errors


class FileState(Enum):
    """How a result's file compares with what the run wrote."""

    WHOLE = auto()
    MISSING = auto()
    TRUNCATED = auto()
    EDITED = auto()
    """Someone has changed or replaced it, so it is theirs now."""


class _PackedRecord(NamedTuple):
    """A record in a fraction of the memory that it takes when it is parsed."""

    without_recipe: bytes
    recipe: dict[str, Any] | None
    """Half of a line, and the same for most. Equal recipes are one object, which nobody changes."""

    def unpack(self) -> Record:
        record: Record = decode_json(self.without_recipe)
        record["recipe"] = self.recipe
        return record


class ResultStore:
    """Holds the folder's lock from its creation until `close`. One thread uses it at a time."""

    def __init__(self, path: Path, *, only_look: bool = False) -> None:
        """With `only_look`, opening neither creates, locks nor repairs the folder."""
        self.path = path
        self.listed: list[str] = []
        """The keys in `manifest.jsonl` as it was last read or rewritten, in its order."""
        self.torn: tuple[int, str | None] | None = None
        """The index and the id of a result whose line was cut off. Its files may be there."""
        self._records: dict[str, _PackedRecord] = {}
        self._recipes: dict[bytes, dict[str, Any] | None] = {}
        self._is_as_read = True
        """Whether the records are still exactly the lines that were found on disk."""
        self._owners: dict[str, str] = {}
        """For each folded file name, the key of the result that has it."""
        self._lock: int | None = None
        if only_look:
            self._load()
            return
        self._lock = _lock_folder(path)
        try:
            with explain_write_errors(path):
                self._finish_interrupted_commits(self._load())
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._lock is not None:
            os.close(self._lock)

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._records))

    def __len__(self) -> int:
        return len(self._records)

    def __contains__(self, key: str) -> bool:
        return key in self._records

    def __getitem__(self, key: str) -> Record:
        return self._records[key].unpack()

    def listed_records(self) -> Callable[[], Iterator[Record]]:
        """Gives the manifest's records as they are now, however they change afterwards."""
        packed = [self._records[key] for key in self.listed]
        return lambda: map(_PackedRecord.unpack, packed)

    def needs_rewrite(self, keys: list[str]) -> bool:
        """Whether the manifest on disk may be anything but these results, in this order."""
        return not self._is_as_read or keys != self.listed

    def owner(self, name: str) -> Record | None:
        """The result that has a file of this name, in any letter case."""
        key = self._owners.get(fold_file_name(name))
        if key is None:
            return None
        return self[key]

    def file_state(self, name: str, written: Checksum, *, exact: bool = True) -> FileState:
        """Without `exact`, a file of the right size counts as whole, and is not read."""
        path = f"{self.path}/{name}"  # For every file of a large folder, a `Path` costs seconds.
        try:
            status = os.stat(path)
        except OSError:
            if os.path.lexists(path):
                return FileState.EDITED
            return FileState.MISSING
        if not stat.S_ISREG(status.st_mode):
            return FileState.EDITED
        size = status.st_size
        if size == written["bytes"]:
            if not exact or file_digest(Path(path)) == written["sha256"]:
                return FileState.WHOLE
        elif size < written["bytes"] and _was_cut(Path(path), size, written):
            return FileState.TRUNCATED
        return FileState.EDITED

    def stage(self, record: Record, files: Mapping[str, bytes]) -> None:
        """Writes files of a coming commit under hidden names. Several threads may do so at once."""
        for name, data in files.items():
            with explain_write_errors(self.path / name):
                (self.path / name).parent.mkdir(exist_ok=True)
                with self._staged_path(record, name).open("wb") as file:
                    file.write(data)
                    file.flush()
                    os.fsync(file.fileno())

    def unstage(self, record: Record) -> None:
        """Removes the staged files of a record, unless it has been committed."""
        if not self._holds(record["key"], self._pack(record)):
            for name in record["files"]:
                with suppress(OSError):  # An error is on its way, and the next run cleans up.
                    self._staged_path(record, name).unlink()

    def commit(self, record: Record) -> None:
        """Replaces the result that has this key. Its new files must have been staged."""
        earlier = self._records.get(record["key"])
        self._append(json_line(record))
        self._is_as_read = False
        self.remember(record)
        with explain_write_errors(self.path):
            self._put_in_place(record)
            if earlier:
                self._remove_unowned_files(earlier.unpack())

    def remember(self, record: Record) -> None:
        """Changes a result's line in memory, for the next `rewrite` to save."""
        if not self._holds(record["key"], self._pack(record)):
            self._is_as_read = False
            self._put(record)

    def replace_all(self, records: Mapping[str, Record]) -> None:
        """Like `remember`, for records that may have new keys. `records` has them by the old."""
        for key in records:
            self._forget_files(key)
            del self._records[key]
        for record in records.values():
            self.remember(record)
        self.listed = [records[key]["key"] if key in records else key for key in self.listed]

    def remove(self, key: str) -> None:
        """Removes a result's files. Its line goes with the next `rewrite`."""
        record = self[key]
        self._forget_files(key)
        del self._records[key]
        self._is_as_read = False
        with explain_write_errors(self.path):
            self._remove_unowned_files(record)

    def rewrite(self, keys: list[str]) -> None:
        """Lists these results in the manifest, in this order, and all others as retired."""
        current = set(keys)
        retired = [key for key in self._records if key not in current]
        if not current <= set(self.listed) and (self.path / RETIRED_MANIFEST).exists():
            # A result that returns must be in one of the two files at every moment.
            self._write(MANIFEST, list(self._records))
        if retired:
            self._write(RETIRED_MANIFEST, retired)
        else:
            with explain_write_errors(self.path / RETIRED_MANIFEST):
                (self.path / RETIRED_MANIFEST).unlink(missing_ok=True)
        self._write(MANIFEST, keys)
        self.listed = keys

    def _load(self) -> list[Record]:
        """Reads the manifests, and returns the records that a later line has superseded."""
        superseded: list[Record] = []
        for record in ManifestReader(self.path / RETIRED_MANIFEST):
            self._put(record)
        manifest = ManifestReader(self.path / MANIFEST)
        listed: dict[str, None] = {}
        for record in self._upgraded(manifest):
            if record["key"] in self:
                superseded.append(self[record["key"]])
            self._put(record)
            listed[record["key"]] = None
        self.listed = list(listed)
        self.torn = manifest.torn
        if superseded or manifest.is_ragged:
            self._is_as_read = False
        return superseded

    def _upgraded(self, records: Iterable[Record]) -> Iterator[Record]:
        older: list[Record] = []
        for record in records:
            if "format" in record:
                yield record
            else:
                older.append(record)
        if older:
            self._is_as_read = False
            from omni_serve.batch.migration import upgrade_records

            yield from upgrade_records(older, self.path)

    def _finish_interrupted_commits(self, superseded: Collection[Record]) -> None:
        leftovers = set(self.path.glob(f".*{PARTIAL_SUFFIX}"))
        if leftovers:
            for record in map(self.__getitem__, self._records):
                for name, written in record["checksums"].items():
                    staged = self._staged_path(record, name)
                    # A remake with the very same content may have been killed in mid-write.
                    if staged in leftovers and file_digest(staged) == written["sha256"]:
                        staged.replace(self.path / name)
        for path in leftovers:
            path.unlink(missing_ok=True)
        for record in superseded:
            self._remove_unowned_files(record)

    def _pack(self, record: Record) -> _PackedRecord:
        recipe = self._recipes.setdefault(encode_json(record["recipe"]), record["recipe"])
        return _PackedRecord(encode_json(record | {"recipe": None}), recipe)

    def _holds(self, key: str, packed: _PackedRecord) -> bool:
        held = self._records.get(key)
        return held is not None and held == packed and held.recipe is packed.recipe

    def _put(self, record: Record) -> None:
        key = record["key"]
        self._forget_files(key)
        self._records[key] = self._pack(record)
        for name in record["files"]:
            self._owners[fold_file_name(name)] = key

    def _staged_path(self, record: Record, name: str) -> Path:
        """It follows from the record, so a later run can tell which staged files were committed."""
        digest = short_digest([record["key"], name, record["checksums"][name]])
        return self.path / f".{digest}{PARTIAL_SUFFIX}"

    def _put_in_place(self, record: Record) -> None:
        for name in record["files"]:
            staged = self._staged_path(record, name)
            if staged.exists():
                staged.replace(self.path / name)

    def _forget_files(self, key: str) -> None:
        if key in self:
            for name in map(fold_file_name, self[key]["files"]):
                if self._owners.get(name) == key:
                    del self._owners[name]

    def _remove_unowned_files(self, record: Record) -> None:
        """Removes the files of a record that is gone, but not those that are now another's."""
        for name in record["files"]:
            if self._is_in_use(name):
                continue
            state = self.file_state(name, record["checksums"][name])
            if state in (FileState.WHOLE, FileState.TRUNCATED):
                (self.path / name).unlink()
                folder = (self.path / name).parent
                if folder.name == RETIRED_FOLDER and folder != self.path and not os.listdir(folder):
                    folder.rmdir()

    def _is_in_use(self, name: str) -> bool:
        owner = self.owner(name)
        return owner is not None and self.listed_name(owner, name) is not None

    def listed_name(self, record: Record, name: str) -> str | None:
        """How the record spells the file that is at `name`, if that file is one of the record's."""
        for listed in record["files"]:
            if listed == name:
                return listed
            with suppress(FileNotFoundError):
                if (self.path / listed).samefile(self.path / name):
                    return listed
        return None

    def _append(self, line: bytes) -> None:
        path = self.path / MANIFEST
        with explain_write_errors(path), path.open("ab", buffering=0) as file:
            end = file.tell()
            try:
                while line:
                    written = file.write(line)
                    line = line[written:]
            except OSError:
                file.truncate(end)
                raise

    def _write(self, name: str, keys: list[str]) -> None:
        path = self.path / name
        with explain_write_errors(path):
            if not _has_lines(path, (json_line(self[key]) for key in keys)):
                with atomic_write(path) as file:
                    file.writelines(json_line(self[key]) for key in keys)


def _has_lines(path: Path, lines: Iterable[bytes]) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        return all(found == line for found, line in zip_longest(file, lines))


def _was_cut(path: Path, size: int, written: Checksum) -> bool:
    """Whether a file that is too short lost its end, as in a failed copy, and was not edited.

    An editor writes an audio file's header anew. A shorter text is taken for an edit unless it is
    empty, since someone may have deleted its last lines.
    """
    if path.suffix in (".txt", ".srt", ".vtt"):
        return size == 0
    if size < HEAD_BYTES:
        return True
    with path.open("rb") as file:
        return zlib.crc32(file.read(HEAD_BYTES)) == written["head_crc32"]


def _lock_folder(path: Path) -> int:
    """Creates the folder, checks that it takes files, and returns a descriptor that locks it."""
    try:
        with explain_write_errors(path):
            path.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path).close()
            lock = os.open(path, os.O_RDONLY)
    except OmniError as error:
        raise ConfigError(str(error)) from error
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno == errno.EWOULDBLOCK:  # Any other means that the file system has no locks.
            os.close(lock)
            raise ConfigError(f"another run is writing to {path}") from error
    return lock
