"""What a caller says about a voice. The fields have vLLM-Omni's names, in Python and over HTTP."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Protocol

import pydantic
from pydantic import AfterValidator, Field

from omni_serve.config.schema import Section
from omni_serve.errors import InvalidRequest

MAX_VOICE_TEXT_CHARS = 4_096
"""The longest transcript of a recording, and the longest description of a voice."""

_RECORDING_SUFFIXES = (
    *("aac", "aif", "aiff", "amr", "caf", "flac", "m4a", "mov"),
    *("mp3", "mp4", "oga", "ogg", "opus", "wav", "webm"),
)

VoiceText = Annotated[str, Field(max_length=MAX_VOICE_TEXT_CHARS), AfterValidator(str.strip)]
TaskType = Literal["Base", "CustomVoice", "VoiceDesign"]


class VoiceRequest(Section):
    """A voice as the caller gave it. Nothing in it has been checked against a pipeline."""

    name: str | None = None
    """A voice's name, or a file's path."""
    ref_audio: bytes | None = Field(default=None, repr=False)
    """The bytes of a recording to clone."""
    ref_text: VoiceText | None = None
    instructions: VoiceText | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    task_type: TaskType | None = None
    x_vector_only_mode: bool = False
    non_streaming_mode: bool | None = None
    max_new_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None

    @property
    def designs_voice(self) -> bool:
        """Whether the description is to make a new voice, and not to style a preset."""
        return self.task_type == "VoiceDesign"

    @property
    def explicit_language(self) -> str | None:
        """The language that was asked for, or None if the model is to detect it."""
        if not self.language or self.language.lower() == "auto":
            return None
        return self.language


GivenVoice = str | os.PathLike[str] | Mapping[str, object] | VoiceRequest | None
"""The forms that the Python API's `voice` option may have."""


def parse_voice(voice: object) -> VoiceRequest:
    """Check a `GivenVoice` and make a request of it. A dict's `ref_audio` may be a path."""
    if isinstance(voice, VoiceRequest):
        return voice
    if not isinstance(voice, Mapping):
        voice = {"name": voice}
    fields = {str(key): value for key, value in voice.items() if value is not None}

    ref_audio = fields.get("ref_audio")
    if isinstance(ref_audio, str | os.PathLike):
        path = os.fspath(ref_audio)
        if "name" in fields or kind_of_file(path) != "recording":
            suffixes = " ".join(_RECORDING_SUFFIXES)
            message = f"a path in ref_audio goes without a name, and ends in one of: {suffixes}"
            raise InvalidRequest(message, "ref_audio")
        fields["name"] = path
        del fields["ref_audio"]
    if "name" in fields:
        fields["name"] = _checked_name(fields["name"])

    try:
        return VoiceRequest.model_validate(fields)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        cause = problem["msg"]
        if problem["type"] == "extra_forbidden":
            cause = f"a voice has only the keys {', '.join(VoiceRequest.model_fields)}"
        raise InvalidRequest(f"{key}: {cause}", key) from None


def _checked_name(name: object) -> str:
    if isinstance(name, os.PathLike):
        name = os.fspath(name)
    if not isinstance(name, str) or not name or not name.isprintable():
        raise InvalidRequest(f"voice must be a name, not {name!r:.100}", "voice")
    return name


def kind_of_file(path: str) -> Literal["recording", "embedding"] | None:
    """The kind of voice that a file holds, told by its suffix alone."""
    suffix = os.path.splitext(path)[1].lower().removeprefix(".")
    if suffix in _RECORDING_SUFFIXES:
        return "recording"
    if suffix == "bin":
        return "embedding"
    return None


class VoiceFile(Protocol):
    """A voice's recording or embedding, wherever it is kept."""

    def read(self, max_bytes: int) -> bytes:
        """Return the first `max_bytes` of the file, or raise InvalidRequest. This call blocks."""

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class LocalFile:
    """A voice's file on this machine."""

    path: Path

    def read(self, max_bytes: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                return file.read(max_bytes)
        except OSError as error:
            raise InvalidRequest(f"cannot read {self.path}: {error.strerror}", "voice") from None


@dataclass(frozen=True)
class InlineFile:
    """A voice's file that came with the request."""

    data: bytes

    def read(self, max_bytes: int) -> bytes:
        return self.data[:max_bytes]
