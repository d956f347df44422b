"""The folder of stored voices. Several processes may share one, and people may add files to it.

An uploaded voice is a zip archive of `voice.json` and, as `data`, any file that came with it. Any
other voice is a plain file, such as `ann.wav`, which is the operator's and is never changed here.
"""

import hashlib
import logging
import lzma
import os
import re
import stat
import threading
import time
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import BinaryIO, Literal

import msgspec

from omni_serve.errors import ConfigError, InvalidRequest, OmniError
from omni_serve.files import PARTIAL_SUFFIX, atomic_write
from omni_serve.voices.request import LocalFile, VoiceFile, kind_of_file

log = logging.getLogger("omni_serve")

VoiceKind = Literal["recording", "description", "embedding", "alias"]

_FORMAT = 1
_ARCHIVE_SUFFIX = ".voice"
_METADATA_MEMBER = "voice.json"
_DATA_MEMBER = "data"
_MAX_METADATA_BYTES = 1 << 18
_READ_ERRORS = (
    *(OSError, EOFError, KeyError, ValueError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)
"""What reading a damaged archive can raise."""

_LOCK_NAME = ".lock"
_LOCK_SECONDS = 30
_PARTIAL_SUFFIXES = (PARTIAL_SUFFIX, ".voice-partial")
"""The suffixes of files that a killed writer leaves. The second is that of earlier releases."""
_RESCAN_SECONDS = 1.0
"""A folder's modification time is coarse, and does not change while a file is being copied in."""

_MAX_NAME_CHARS = 64
_LIKE_A_PATH = re.compile(r"[/\\:]|^\.|\.[A-Za-z]")


class VoiceExists(InvalidRequest):
    """An upload has the name of a stored voice, and did not ask to overwrite it."""


class VoiceMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """The content of `voice.json`. Keys that a later release adds to this format are ignored."""

    format: int = _FORMAT
    name: str
    kind: VoiceKind
    created_at: int
    consent: str | None = None
    ref_text: str | None = None
    prompt: str | None = None
    """The words of a description."""
    voice: str | None = None
    """The engine's voice that an alias stands for, or whose language an embedding speaks."""
    speaker_description: str | None = None
    """A note for people, which no model reads."""
    mime_type: str | None = None
    file_size: int = 0
    sha256: str | None = None


class _FormatOnly(msgspec.Struct):
    """The one key that `voice.json` has in every format."""

    format: int


@dataclass(frozen=True)
class StoredVoice:
    """One file in the folder, and the voice that it holds."""

    metadata: VoiceMetadata
    path: Path

    @property
    def uploaded(self) -> bool:
        """Whether a client uploaded this voice. Otherwise it is the operator's plain file."""
        return self.path.suffix == _ARCHIVE_SUFFIX

    @property
    def source(self) -> VoiceFile:
        """The voice's recording or embedding."""
        if self.uploaded:
            return _ArchivedFile(self.path, self.metadata)
        return LocalFile(self.path)


@dataclass(frozen=True)
class _ArchivedFile:
    """The file that was uploaded with a voice, inside the voice's archive."""

    archive: Path
    metadata: VoiceMetadata

    def read(self, max_bytes: int) -> bytes:
        try:
            data = _read_member(self.archive, _DATA_MEMBER, max_bytes)
            is_whole = len(data) < max_bytes
            if is_whole and hashlib.sha256(data).hexdigest() != self.metadata.sha256:
                raise ValueError("its content has changed")
        except _READ_ERRORS as error:
            message = f"the stored voice {self.metadata.name!r} cannot be read: {_cause(error)}"
            raise InvalidRequest(message, "voice") from None
        return data


@dataclass(frozen=True)
class _ScannedFile:
    """What the last scan found in a file, so that the next one need not read it again."""

    version: tuple[int, ...]
    voice: StoredVoice | None


class VoiceStore:
    """Reads and changes one folder of voices. Writers take a file lock, and readers take none."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, _ScannedFile] = {}
        self._voices: dict[str, list[StoredVoice]] = {}
        self._folder_modified_ns: int | None = None
        self._scanned_at = 0.0
        self._scan_lock = threading.Lock()
        self._unreadable = False

    @property
    def voices(self) -> Mapping[str, Sequence[StoredVoice]]:
        """The voices in the folder now, by normalised name.

        A name has several voices if different files claim it, as `ann.wav` and `ann.bin` do.
        """
        try:
            self.refresh()
        except OSError as error:
            # Requests that need no stored voice must still be served.
            if not self._unreadable:
                log.error("no stored voice can be used: %s: %s", self.folder, _cause(error))
            self._unreadable = True
            return {}
        self._unreadable = False
        return self._voices

    def find(self, name: str) -> Sequence[StoredVoice]:
        """The voices that have this name, in any letter case."""
        return self.voices.get(normalize_name(name), ())

    def refresh(self) -> None:
        """Scan the folder if it may have changed. Raises OSError if it cannot be listed."""
        try:
            modified_ns = self.folder.stat().st_mtime_ns
        except FileNotFoundError:  # The first upload will make it.
            self._voices = {}
            self._folder_modified_ns = None
            return
        is_recent = time.monotonic() - self._scanned_at <= _RESCAN_SECONDS
        if modified_ns != self._folder_modified_ns or not is_recent:
            self._scan()
            self._folder_modified_ns = modified_ns

    def check_put(self, name: str, *, max_voices: int, overwrite: bool) -> None:
        """Raise InvalidRequest if `put` would now refuse a voice of this name."""
        check_name(name)
        existing = self.find(name)
        if existing:
            _check_all_uploaded(existing)
            if not overwrite:
                taken = existing[0].metadata.name
                message = f"a voice named {taken!r} is stored already"
                raise VoiceExists(f"{message}; choose another name, or set overwrite=true", "name")
            return
        if len(self.voices) >= max_voices:
            message = f"{max_voices} voices are stored already (limits.max_voices)"
            raise InvalidRequest(f"{message}; delete one first", "name")
        path = self._archive_path(name)
        if os.path.lexists(path):
            message = f"this name's file, {path.name}, is damaged or newer, so it is left alone"
            raise InvalidRequest(f"{message}. Choose another name, or remove the file", "name")

    def put(
        self,
        metadata: VoiceMetadata,
        data: bytes | None,
        *,
        max_voices: int,
        overwrite: bool = False,
    ) -> StoredVoice:
        """Store a voice, whole or not at all. This call blocks."""
        if data is not None:
            digest = hashlib.sha256(data).hexdigest()
            metadata = msgspec.structs.replace(metadata, file_size=len(data), sha256=digest)
        with self._locked_for_writing():
            # Only a check under the lock holds against another server with the same name.
            self.check_put(metadata.name, max_voices=max_voices, overwrite=overwrite)
            old_paths = self._paths_of(metadata.name)
            path = self._archive_path(metadata.name)
            if old_paths and path not in old_paths:  # Someone has renamed the archive.
                path = old_paths[0]
            with atomic_write(path, mode=0o600) as file:
                _write_archive(file, metadata, data)
            for old_path in old_paths:
                if old_path != path:
                    old_path.unlink()
        return StoredVoice(metadata, path)

    def delete(self, name: str) -> StoredVoice | None:
        """Delete a voice with all its copies, and return it if there was one. This call blocks."""
        if not self.find(name):
            return None
        with self._locked_for_writing():
            existing = self.find(name)
            if not existing:
                return None
            _check_all_uploaded(existing)
            for path in self._paths_of(name):
                path.unlink()
        return existing[0]

    def make_private(self) -> None:
        """Close to other users what is ours and open to them all, as earlier releases left it.

        A folder that holds anything else is the operator's, and keeps its permissions.
        """
        paths = list(self.folder.iterdir())
        own_paths = [path for path in paths if _is_written_by_store(path)]
        for path in own_paths:
            _close_to_others(path)
        if own_paths and len(own_paths) == len(paths):
            _close_to_others(self.folder.resolve())

    def _archive_path(self, name: str) -> Path:
        digest = hashlib.sha256(normalize_name(name).encode()).hexdigest()
        return self.folder / f"{digest[:32]}{_ARCHIVE_SUFFIX}"

    def _paths_of(self, name: str) -> list[Path]:
        """Every file that holds a voice of this name, exact copies included."""
        key = normalize_name(name)
        voices = [file.voice for file in self._files.values() if file.voice]
        return [voice.path for voice in voices if normalize_name(voice.metadata.name) == key]

    @contextmanager
    def _locked_for_writing(self) -> Iterator[None]:
        from filelock import FileLock  # It is slow to import, and most commands store nothing.

        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / _LOCK_NAME, timeout=_LOCK_SECONDS, mode=0o600):
                for path in self.folder.glob(".*"):
                    if path.name.endswith(_PARTIAL_SUFFIXES) and os.path.isfile(path):
                        path.unlink()
                self.make_private()
                self._scan()
                yield
                self._scan()
        except OSError as error:
            cause = error.strerror or "another process holds its lock"
            raise OmniError(f"cannot write to the folder of voices: {cause}") from error

    def _scan(self) -> None:
        """List the folder. Only changed files are read, so each fault is reported once."""
        with self._scan_lock:
            files = {}
            for name in sorted(os.listdir(self.folder)):
                if not name.startswith("."):
                    files[name] = self._scan_file(name)
            if files != self._files or not self._voices:
                voices = _group_by_name([file.voice for file in files.values() if file.voice])
                self._report_new_clashes(voices)
                self._files = files
                self._voices = voices
            self._scanned_at = time.monotonic()

    def _scan_file(self, name: str) -> _ScannedFile:
        path = self.folder / name
        previous = self._files.get(name)
        version: tuple[int, ...] = ()  # That of a link which loops or leads nowhere.
        try:
            status = path.stat()
            version = (status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_size)
            if previous and previous.version == version:
                return previous
            return _ScannedFile(version, _read_voice(path, status))
        except _READ_ERRORS as error:
            reported = previous is not None and previous.version == version
            if not reported and os.path.lexists(path):
                log.warning("%s is no usable voice, and is left alone: %s", path, _cause(error))
            return _ScannedFile(version, None)

    def _report_new_clashes(self, voices: Mapping[str, Sequence[StoredVoice]]) -> None:
        for key, namesakes in voices.items():
            if len(namesakes) > 1 and namesakes != self._voices.get(key):
                log.warning("%s: %s", self.folder, describe_clash(namesakes))


@cache
def store_at(folder: str) -> VoiceStore:
    """The process's one store for this folder, so that the folder is read once."""
    store = VoiceStore(Path(folder).expanduser().absolute())
    try:
        if store.folder.is_dir():
            store.make_private()
        store.refresh()
    except OSError as error:
        raise ConfigError(f"voices_dir: cannot read {folder}: {error.strerror}") from None
    log.info("%d voices are stored in %s", len(store.voices), folder)
    return store


def normalize_name(name: str) -> str:
    """The form in which names are compared: letter case and Unicode composition do not count."""
    return unicodedata.normalize("NFC", name).casefold()


def check_name(name: str) -> None:
    """Refuse a name that a request's `voice` could take for a path or for STAGE:VOICE."""
    is_plain = name.isprintable() and name == name.strip() and not _LIKE_A_PATH.search(name)
    if not is_plain or not 0 < len(name) <= _MAX_NAME_CHARS:
        raise InvalidRequest(
            f"a voice's name has 1 to {_MAX_NAME_CHARS} printable characters, with no slash, colon "
            f"or file suffix and no space at its ends; not {name[:100]!r}",
            "name",
        )


def describe_clash(namesakes: Sequence[StoredVoice]) -> str:
    """Say which files claim one name, and what to do about it."""
    files = " and ".join(voice.path.name for voice in namesakes)
    name = namesakes[0].metadata.name
    return f"the files {files} are each the stored voice {name!r}; keep only one under that name"


def _group_by_name(voices: Sequence[StoredVoice]) -> dict[str, list[StoredVoice]]:
    """An exact copy of an uploaded voice is that same voice, and is left out."""
    groups: dict[str, list[StoredVoice]] = {}
    for voice in sorted(voices, key=lambda voice: voice.metadata.name):
        group = groups.setdefault(normalize_name(voice.metadata.name), [])
        is_copy = voice.uploaded and any(other.metadata == voice.metadata for other in group)
        if not is_copy:
            group.append(voice)
    return groups


def _check_all_uploaded(voices: Sequence[StoredVoice]) -> None:
    for voice in voices:
        if not voice.uploaded:
            message = f"{voice.path.name} is a file that the operator put in the folder of voices"
            name = voice.metadata.name
            raise InvalidRequest(f"{message}, so {name!r} can only be changed there", "name")


def _is_written_by_store(path: Path) -> bool:
    if os.path.islink(path) or not os.path.isfile(path):
        return False
    return path.name == _LOCK_NAME or path.name.endswith((_ARCHIVE_SUFFIX, *_PARTIAL_SUFFIXES))


def _close_to_others(path: Path) -> None:
    """Access for a group alone is left as it is, since someone has chosen it."""
    try:
        status = path.stat()
        is_shared = status.st_mode & stat.S_ISVTX  # such as a folder for temporary files
        if status.st_uid == os.geteuid() and status.st_mode & stat.S_IRWXO and not is_shared:
            path.chmod(status.st_mode & stat.S_IRWXU)
    except FileNotFoundError:
        return  # Another server has deleted it.
    except OSError as error:  # A read-only mount still has voices to offer.
        log.warning("other users can read %s, which cannot be changed: %s", path, error.strerror)


def _read_voice(path: Path, status: os.stat_result) -> StoredVoice | None:
    """The voice in a file, or None if the file's name is not that of a voice."""
    kind = kind_of_file(path.name)
    if kind is None and path.suffix not in (_ARCHIVE_SUFFIX, ".onnx"):
        return None
    if not stat.S_ISREG(status.st_mode):  # To open a pipe would block for good.
        raise ValueError("it is not a regular file")

    if path.suffix == _ARCHIVE_SUFFIX:
        metadata = _read_metadata(path)
    else:
        metadata = VoiceMetadata(
            name=path.stem,
            kind=kind or "alias",
            created_at=int(status.st_mtime),
            voice=None if kind else str(path),  # Piper opens a graph by its path.
            file_size=status.st_size,
        )
    check_name(metadata.name)
    return StoredVoice(metadata, path)


def _read_metadata(archive: Path) -> VoiceMetadata:
    text = _read_member(archive, _METADATA_MEMBER, _MAX_METADATA_BYTES)
    try:
        found = msgspec.json.decode(text, type=_FormatOnly).format
        if found != _FORMAT:
            raise ValueError(f"it has format {found}, which needs a newer omni-serve")
        return msgspec.json.decode(text, type=VoiceMetadata)
    except msgspec.DecodeError as error:
        raise ValueError(f"{_METADATA_MEMBER}: {error}") from None


def _read_member(path: Path, member: str, max_bytes: int) -> bytes:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        return file.read(max_bytes)


def _write_archive(file: BinaryIO, metadata: VoiceMetadata, data: bytes | None) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        if data is not None:
            archive.writestr(_DATA_MEMBER, data)
        archive.writestr(_METADATA_MEMBER, msgspec.json.format(msgspec.json.encode(metadata)))


def _cause(error: Exception) -> str:
    """An error's text, without the path that an OSError adds to it."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error)
