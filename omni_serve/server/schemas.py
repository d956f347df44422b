"""The bodies of requests. A field that is not here is refused by name."""

from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from omni_serve.types.prompt import MOST_LANGUAGES, checked_pronunciations
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.request import TaskType, Words

_T = TypeVar("_T")
List = Annotated[list[_T], Field(fail_fast=True)]
"""Stops at its first bad item: an error for each of thousands would take seconds to report."""
_MOST_KEYS = 64
"""More than any of our objects has fields."""
Hint = Annotated[Any, Field(description="A hint, with no effect.")]
_WARNS = object()
Unheeded = Annotated[Any, Field(exclude=True, description="A hint: it gets a warning."), _WARNS]
"""Unlike a `Hint`, it asks for something that the client may then miss."""


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        if len(given) > _MOST_KEYS:
            # One unknown key is enough to refuse, and each would get an error of its own.
            known = {field.alias or name for name, field in cls.model_fields.items()}
            unknown = next(key for key in given if key not in known)
            return {key: given[key] for key in (*known, unknown) if key in given}
        return given

    @classmethod
    def checked(cls, value: Any) -> Self:
        """For what FastAPI does not check itself, with the error that it would raise."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            found = [{**item, "loc": ("body", *item["loc"])} for item in error.errors()]
            raise RequestValidationError(found, body=value) from None

    def unheeded(self, where: str = "") -> list[str]:
        """A warning for each `Unheeded` field that is in use, here or in the objects below."""
        warnings = []
        for name, field in type(self).model_fields.items():
            if isinstance(value := getattr(self, name), Body):
                warnings += value.unheeded(f"{where}{name}.")
            elif value and _WARNS in field.metadata:
                warnings.append(f"{where}{name} has no effect on this server")
        return warnings


class Echoed(Body):
    """Clients send our replies back as history, with whatever their SDK has added."""

    model_config = ConfigDict(extra="ignore")


def only(neutral: Any) -> AfterValidator:
    """For a standard field that we cannot honour, but that clients send at its default."""

    def check(value: Any) -> Any:
        if value != neutral:
            raise ValueError("this server supports only the default of this parameter")
        return value

    return AfterValidator(check)


class Id(Echoed):
    id: str


Seed = Annotated[int, AfterValidator(lambda seed: seed % 2**63)]
"""OpenAI's are signed."""


Pronunciations = Annotated[dict[str, str], BeforeValidator(checked_pronunciations)]


class Directed(Body):
    pronunciations: Pronunciations | None = None
    allow_voice_tags: bool | None = None

    def direction(self) -> dict[str, Any]:
        """The arguments of `AsyncOmni.stream`. A client's tags name only the voices on offer."""
        allowance = "listed" if self.allow_voice_tags else False
        return {"pronunciations": self.pronunciations, "allow_voice_tags": allowance}


class Work(Directed):
    model: str = Field(default="", description="Any name: the server has one pipeline.")
    seed: Seed | None = None
    priority: Literal["live", "batch"] = "live"
    spoken_form: bool = True
    stream: bool = False


class VoiceFields(Body):
    """OpenAI's `voice` and `instructions`, Kokoro-FastAPI's `lang_code`, and vLLM-Omni's."""

    voice: str | Id | None = None
    instructions: str = Field(
        default="", description="The voice or its style, in words. To most models, a mere hint."
    )
    ref_audio: str | None = Field(default=None, description="A recording to clone, as a URL.")
    ref_text: Words | None = None
    task_type: TaskType | None = None
    language: Annotated[str, Field(max_length=64)] | None = None
    lang_code: Annotated[str, Field(max_length=64)] | None = None
    x_vector_only_mode: bool = False
    non_streaming_mode: bool | None = None
    max_new_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None


class SpeechRequest(Work, VoiceFields):
    input: str
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    speed: float = Field(default=1.0, ge=0.25, le=4)
    sample_rate: int = SAMPLE_RATE
    word_timings: bool = False
    volume_multiplier: float = Field(default=1.0, ge=0, le=10)
    normalization_options: Unheeded = None
    ssml: bool = Field(default=False, description="A hint: SSML is recognised without it.")


Language = Annotated[str, Field(max_length=64)]
Languages = Annotated[List[Language], Field(max_length=MOST_LANGUAGES)]


class TranscriptionRequest(Body):
    """A form, whose values all come as text."""

    model_config = ConfigDict(strict=False)

    file: bytes
    model: str = Field(default="", description="Any name: the server has one pipeline.")
    language: str | None = None
    languages: Languages = []
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(default=0.0, ge=0, le=1)
    timestamp_granularities: List[Literal["segment", "word"]] = []
    stream: bool = False
    seed: int | None = None
    priority: Literal["live", "batch"] = "live"

    chunking_strategy: Unheeded = None
    hotwords: Unheeded = None
    include: Unheeded = None
    keywords: Unheeded = None
    vad_filter: Unheeded = None


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Error
