"""What a caller says about a voice. The names are vLLM-Omni's, on every way in."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

import pydantic
from pydantic import AfterValidator, Field

from omni_serve.config.schema import Section
from omni_serve.errors import InvalidRequest

MAX_CHARS = 4_096
"""Of a transcript or a description."""

Kind = Literal["recording", "embedding"]
_RECORDINGS = "aac aif aiff amr caf flac m4a mov mp3 mp4 oga ogg opus wav webm"
_KINDS: dict[str, Kind] = {f".{suffix}": "recording" for suffix in _RECORDINGS.split()}
_KINDS[".bin"] = "embedding"

Words = Annotated[str, Field(max_length=MAX_CHARS), AfterValidator(str.strip)]
TaskType = Literal["Base", "CustomVoice", "VoiceDesign"]


class VoiceRequest(Section):
    name: str | None = None
    """A voice's name, or a file's path."""
    ref_audio: bytes | None = Field(default=None, repr=False)
    """The bytes of a recording."""
    ref_text: Words | None = None
    instructions: Words | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    task_type: TaskType | None = None
    x_vector_only_mode: bool = False
    non_streaming_mode: bool | None = None
    max_new_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None


GivenVoice = str | os.PathLike[str] | Mapping[str, Any] | VoiceRequest | None


def parse(voice: Any) -> VoiceRequest:
    """From a `GivenVoice`. A dict's `ref_audio` may be a path too."""
    if isinstance(voice, VoiceRequest):
        return voice
    fields = voice if isinstance(voice, Mapping) else {"name": voice}
    fields = {str(key): value for key, value in fields.items() if value is not None}
    if isinstance(fields.get("ref_audio"), str | os.PathLike):
        path = os.fspath(fields.pop("ref_audio"))
        if "name" in fields or kind_of(path) != "recording":
            message = f"a path in ref_audio goes without a name, and ends in one of: {_RECORDINGS}"
            raise InvalidRequest(message, "ref_audio")
        fields["name"] = path
    if isinstance(name := fields.get("name"), os.PathLike):
        name = fields["name"] = os.fspath(name)
    if name is not None and not (isinstance(name, str) and name.isprintable() and name):
        raise InvalidRequest(f"voice must be a name, not {name!r:.100}", "voice")
    try:
        return VoiceRequest.model_validate(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key, known = str(problem["loc"][0]), ", ".join(VoiceRequest.model_fields)
        unknown = problem["type"] == "extra_forbidden"
        cause = f"a voice has only the keys {known}" if unknown else problem["msg"]
        raise InvalidRequest(f"{key}: {cause}", key) from None


def kind_of(path: str) -> Kind | None:
    return _KINDS.get(os.path.splitext(path)[1].lower())


class Source(Protocol):
    """Where a voice's file is."""

    def read(self, most: int) -> bytes:
        """At most so many bytes of it. It blocks."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class File:
    path: Path

    def read(self, most: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                return file.read(most)
        except OSError as error:
            raise InvalidRequest(f"cannot read {self.path}: {error.strerror}", "voice") from None


@dataclass(frozen=True)
class Inline:
    data: bytes

    def read(self, most: int) -> bytes:
        return self.data[:most]
