"""The folder of stored voices. Several processes may share one, and people may add files to it."""

import hashlib
import logging
import os
import re
import secrets
import threading
import time
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from filelock import FileLock

from omni_serve.errors import ConfigError, InvalidRequest, OmniError
from omni_serve.voices import entry
from omni_serve.voices.entry import Packed, VoiceMetadata
from omni_serve.voices.request import File, Source, kind_of

log = logging.getLogger("omni_serve")

_SUFFIX, _PARTIAL = ".voice", ".voice-partial"
_MAX_NAME_CHARS = 64
_LIKE_A_PATH = re.compile(r"[/\\:]|^\.|\.[A-Za-z]")
_FRESH_SECONDS = 1.0
"""The folder's time of change is coarse, and says nothing of a file that is still being copied."""
_LOCK_SECONDS = 30


@dataclass(frozen=True)
class StoredVoice:
    facts: VoiceMetadata
    path: Path

    @property
    def uploaded(self) -> bool:
        """Otherwise it is a plain file, and the operator's to change."""
        return self.path.suffix == _SUFFIX

    @property
    def source(self) -> Source:
        return Packed(self.path, self.facts) if self.uploaded else File(self.path)


class VoiceStore:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, tuple[tuple[int, ...], StoredVoice | None]] = {}
        self._voices: dict[str, StoredVoice] = {}
        self._changed: int | None = None
        self._scanned_at = 0.0
        self._scanning = threading.Lock()

    @property
    def voices(self) -> Mapping[str, StoredVoice]:
        """As the folder is now, by folded name."""
        try:
            changed = self.folder.stat().st_mtime_ns
        except FileNotFoundError:
            return {}  # the first upload makes it
        if changed != self._changed or time.monotonic() - self._scanned_at > _FRESH_SECONDS:
            self._changed = changed
            self._scan()
        return self._voices

    def get(self, name: str) -> StoredVoice | None:
        return self.voices.get(folded(name))

    def put(self, facts: VoiceMetadata, data: bytes | None, most: int) -> StoredVoice:
        """Replaces any voice of that name, whole or not at all. It blocks."""
        with self._writing():
            path = self.place(facts.name, most)
            partial = self.folder / f".{secrets.token_hex(8)}{_PARTIAL}"
            try:
                with partial.open("xb") as file:
                    entry.write(file, facts, data)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return StoredVoice(entry.read_facts(path), path)

    def place(self, name: str, most: int) -> Path:
        """Where a voice of this name goes, if there is room for it."""
        check_name(name)
        if old := self.get(name):
            return _removable(old)
        if len(self.voices) >= most:
            message = f"{most} voices are stored already (limits.max_voices); delete one first"
            raise InvalidRequest(message, "name")
        path = self.folder / (hashlib.sha256(folded(name).encode()).hexdigest()[:32] + _SUFFIX)
        if os.path.lexists(path):
            message = f"this name's file, {path.name}, is damaged or newer, so it is left alone"
            raise InvalidRequest(f"{message}. Choose another name, or remove the file", "name")
        return path

    def delete(self, name: str) -> StoredVoice | None:
        """What was deleted. It blocks."""
        if self.get(name) is None:
            return None
        with self._writing():
            if old := self.get(name):
                _removable(old).unlink()
            return old

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock", timeout=_LOCK_SECONDS):
                for left in self.folder.glob(f".*{_PARTIAL}"):  # by a writer that was killed
                    left.unlink()
                self._scan()
                yield
                self._scan()
        except OSError as error:
            cause = error.strerror or "another process holds its lock"
            raise OmniError(f"cannot write to the folder of voices: {cause}") from error

    def _scan(self) -> None:
        """Reads only the files that have changed, so each fault is reported once."""
        with self._scanning, os.scandir(self.folder) as listing:
            files = {}
            for item in sorted(listing, key=lambda item: item.name):
                with suppress(FileNotFoundError):  # deleted meanwhile
                    if item.is_file() and not item.name.startswith("."):
                        stat = item.stat()
                        state = stat.st_ino, stat.st_mtime_ns, stat.st_size
                        old = self._files.get(item.name)
                        same = old and old[0] == state
                        files[item.name] = old if old and same else (state, _read(item))
            found = sorted(filter(None, (s for _, s in files.values())), key=lambda s: s.facts.name)
            self._voices = {folded(stored.facts.name): stored for stored in found}
            self._files, self._scanned_at = files, time.monotonic()


@cache
def store_at(folder: str) -> VoiceStore:
    """One for the process, so that the folder is read once."""
    store = VoiceStore(Path(folder).expanduser().absolute())
    try:
        log.info("%d voices are stored in %s", len(store.voices), folder)
    except OSError as error:
        raise ConfigError(f"voices_dir: cannot read {folder}: {error.strerror}") from None
    return store


def folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def check_name(name: str) -> None:
    """Wherever a voice is given, a name must not pass for a path or for STAGE:VOICE."""
    plain = name.isprintable() and name == name.strip() and not _LIKE_A_PATH.search(name)
    if not (plain and 0 < len(name) <= _MAX_NAME_CHARS):
        raise InvalidRequest(
            f"a voice's name has 1 to {_MAX_NAME_CHARS} printable characters, with no slash, colon "
            f"or file suffix and no space at its ends; not {name[:100]!r}",
            "name",
        )


def _removable(stored: StoredVoice) -> Path:
    if not stored.uploaded:
        message = f"{stored.facts.name!r} is a file that the operator put in the folder of voices"
        raise InvalidRequest(f"{message}, and can only be changed there", "name")
    return stored.path


def _read(item: os.DirEntry[str]) -> StoredVoice | None:
    path, stat = Path(item.path), item.stat()
    try:
        if path.suffix == _SUFFIX:
            facts = entry.read_facts(path)
        elif (kind := kind_of(item.name)) or path.suffix == ".onnx":
            facts = VoiceMetadata(
                name=path.stem,
                kind=kind or "alias",
                created_at=int(stat.st_mtime),
                voice=None if kind else item.path,
                file_size=stat.st_size,
            )
        else:
            return None
        check_name(facts.name)
    except entry.DAMAGE as error:
        log.warning("%s is no usable voice, and is left alone: %s", path, error)
        return None
    return StoredVoice(facts, path)
