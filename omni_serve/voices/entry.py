"""The file of one stored voice: a zip of `voice.json` and the file that was uploaded."""

import hashlib
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

import msgspec

from omni_serve.errors import InvalidRequest

Kind = Literal["recording", "description", "embedding", "alias"]
FORMAT = 1
DAMAGE = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)
"""What reading a file that is not a whole entry can raise."""
_FACTS, _DATA = "voice.json", "data"
_MAX_FACTS_BYTES = 1 << 18


class VoiceMetadata(msgspec.Struct, frozen=True, kw_only=True):
    """`voice.json`. Keys that a later release adds within this format are passed over."""

    format: int = FORMAT
    name: str
    kind: Kind
    created_at: int
    consent: str | None = None
    ref_text: str | None = None
    prompt: str | None = None
    """A description's words."""
    voice: str | None = None
    """An engine's name for a voice: all of an alias, or the one whose language an embedding has."""
    speaker_description: str | None = None
    """A note for people."""
    mime_type: str | None = None
    file_size: int = 0
    sha256: str | None = None


class _Version(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Packed:
    """The uploaded file inside an entry."""

    path: Path
    facts: VoiceMetadata

    def read(self, most: int) -> bytes:
        try:
            data = _member(self.path, _DATA, most)
            if len(data) < most and hashlib.sha256(data).hexdigest() != self.facts.sha256:
                raise ValueError("its content has changed")
        except DAMAGE as error:
            cause = getattr(error, "strerror", None) or error
            message = f"the stored voice {self.facts.name!r} cannot be read: {cause}"
            raise InvalidRequest(message, "voice") from None
        return data


def read_facts(path: Path) -> VoiceMetadata:
    text = _member(path, _FACTS, _MAX_FACTS_BYTES)
    try:
        if (format := msgspec.json.decode(text, type=_Version).format) != FORMAT:
            raise ValueError(f"it has format {format}, which needs a newer omni-serve")
        return msgspec.json.decode(text, type=VoiceMetadata)
    except msgspec.DecodeError as error:
        raise ValueError(f"{_FACTS}: {error}") from None


def write(file: IO[bytes], facts: VoiceMetadata, data: bytes | None) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        if data is not None:
            digest = hashlib.sha256(data).hexdigest()
            facts = msgspec.structs.replace(facts, file_size=len(data), sha256=digest)
            archive.writestr(_DATA, data)
        archive.writestr(_FACTS, msgspec.json.format(msgspec.json.encode(facts)))


def _member(path: Path, name: str, most: int) -> bytes:
    with zipfile.ZipFile(path) as archive, archive.open(name) as file:
        return file.read(most)
