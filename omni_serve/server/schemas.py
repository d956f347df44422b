"""The pydantic models that several routes' request bodies share."""

from typing import Annotated, Any, Literal, Self, TypeVar

from fastapi.exceptions import RequestValidationError
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from omni_serve.types.prompt import MOST_LANGUAGES, checked_pronunciations
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.request import TaskType, VoiceText

_T = TypeVar("_T")
_WARN_IF_SET = object()
_MAX_KEYS = 64
"""More keys than any of these models has fields."""

List = Annotated[list[_T], Field(fail_fast=True)]
"""A list whose validation stops at the first bad item. Thousands of errors would take seconds."""

Hint = Annotated[Any, Field(description="A hint, with no effect.")]
"""A field that is accepted in silence, because a server may ignore it in OpenAI's API too."""

IgnoredField = Annotated[
    Any, Field(exclude=True, description="A hint: it gets a warning."), _WARN_IF_SET
]
"""A field that is accepted with a warning, because the client may miss what it asks for."""

Seed = Annotated[int, AfterValidator(lambda seed: seed % 2**63)]
"""A seed. OpenAI's may be negative and the pipeline's may not, so they wrap around."""

Pronunciations = Annotated[dict[str, str], BeforeValidator(checked_pronunciations)]
Language = Annotated[str, Field(max_length=64)]
Languages = Annotated[List[Language], Field(max_length=MOST_LANGUAGES)]
SpeechFormat = Literal["mp3", "opus", "aac", "flac", "wav", "pcm"]


def only(default: object) -> AfterValidator:
    """Accept a standard field that we cannot honour, but only at the default that clients send."""

    def check(value: _T) -> _T:
        if value != default:
            raise ValueError("this server supports only the default of this parameter")
        return value

    return AfterValidator(check)


class Body(BaseModel):
    """A JSON object in a request. An unknown field is refused by name, and null means absent."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: JsonValue) -> JsonValue:
        if not isinstance(data, dict):
            return data
        given: dict[str, JsonValue] = {
            key: value for key, value in data.items() if value is not None
        }
        if len(given) <= _MAX_KEYS:
            return given
        # One unknown key is enough to refuse the object, and each would get an error of its own.
        known = cls.field_names()
        first_unknown = next(key for key in given if key not in known)
        return {key: given[key] for key in (*known, first_unknown) if key in given}

    @classmethod
    def field_names(cls) -> set[str]:
        """Return the fields' names as a client writes them."""
        return {field.alias or name for name, field in cls.model_fields.items()}

    @classmethod
    def checked(cls, value: object) -> Self:
        """Validate a form or an event, and raise the error that FastAPI raises for a JSON body."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            details = [{**detail, "loc": ("body", *detail["loc"])} for detail in error.errors()]
            raise RequestValidationError(details, body=value) from None

    def ignored_field_warnings(self, prefix: str = "") -> list[str]:
        """Return a warning for each `IgnoredField` that is set, here or in a nested object."""
        warnings = []
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            if isinstance(value, Body):
                warnings += value.ignored_field_warnings(f"{prefix}{name}.")
            elif value and _WARN_IF_SET in field.metadata:
                warnings.append(f"{prefix}{name} has no effect on this server")
        return warnings


class LenientBody(Body):
    """An object that clients send back to us as history, with any fields that their SDK added."""

    model_config = ConfigDict(extra="ignore")


class Id(LenientBody):
    id: str


StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class SamplingFields(Body):
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    stop: StopString | Annotated[List[StopString], Field(max_length=64)] | None = None

    def sampling_overrides(self) -> dict[str, Any]:
        """Return the fields that are set, as keys of a stage's `sampling`."""
        overrides = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        # A top_p of 0 means "the likeliest token only", and a top_k of -1 "all tokens".
        if self.top_p == 0:
            overrides["top_p"] = 1e-9
        if self.top_k == -1:
            overrides["top_k"] = 0
        return overrides


class ReadingFields(Body):
    """The fields that say how text is read aloud."""

    pronunciations: Pronunciations | None = None
    allow_voice_tags: bool | None = None

    def reading_arguments(self) -> dict[str, Any]:
        """Return these fields as arguments of `AsyncOmni.stream`."""
        # A client's tags may name only the voices on offer, and never a path on the server.
        allowed = "listed" if self.allow_voice_tags else False
        return {"pronunciations": self.pronunciations, "allow_voice_tags": allowed}


class GenerationFields(ReadingFields):
    """The fields that speech and chat requests have in common."""

    model: str = Field(default="", description="Any name: the server has one pipeline.")
    seed: Seed | None = None
    priority: Literal["live", "batch"] = "live"
    spoken_form: bool = True
    stream: bool = False


class VoiceFields(Body):
    """The fields that say who speaks, from the APIs of OpenAI, vLLM-Omni and Kokoro-FastAPI."""

    voice: str | Id | None = None
    instructions: str = Field(
        default="", description="The voice or its style, in words. To most models, a mere hint."
    )
    ref_audio: str | None = Field(default=None, description="A recording to clone, as a URL.")
    ref_text: VoiceText | None = None
    task_type: TaskType | None = None
    language: Language | None = None
    lang_code: Language | None = None
    x_vector_only_mode: bool = False
    non_streaming_mode: bool | None = None
    max_new_tokens: Annotated[int, Field(ge=1, lt=2**31)] | None = None


class SpeechRequest(GenerationFields, VoiceFields):
    """The body of POST /v1/audio/speech."""

    input: str
    response_format: SpeechFormat = "mp3"
    stream_format: Literal["audio", "sse"] | None = None
    speed: float = Field(default=1.0, ge=0.25, le=4)
    sample_rate: int = SAMPLE_RATE
    word_timings: bool = False
    volume_multiplier: float = Field(default=1.0, ge=0, le=10)
    talker_sampling: SamplingFields = Field(
        default=SamplingFields(), description="Overrides the `sampling` of a talker that samples."
    )
    normalization_options: IgnoredField = None
    ssml: bool = Field(default=False, description="A hint: SSML is recognised without it.")


class EmbeddedSpeechRequest(SpeechRequest):
    """A speech request within a batch or a WebSocket session, which decides how audio is sent."""

    response_format: SpeechFormat = "wav"
    stream: Annotated[bool, only(False)] = False
    stream_format: None = None
    word_timings: Annotated[bool, only(False)] = False
