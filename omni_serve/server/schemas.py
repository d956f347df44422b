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
from omni_serve.types.query import FEWEST_PIXELS, FPS
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.spec import TaskType, Words

_T = TypeVar("_T")
List = Annotated[list[_T], Field(fail_fast=True)]
"""Stops at its first bad item: an error for each of thousands would take seconds to report."""
_MOST_KEYS = 64
"""More than any of our objects has fields."""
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


class TextPart(Echoed):
    type: Literal["text"]
    text: str


class RefusalPart(Echoed):
    type: Literal["refusal"]
    refusal: str


class Url(Echoed):
    url: str


class ImagePart(Echoed):
    type: Literal["image_url"]
    image_url: Url


class VideoPart(Echoed):
    type: Literal["video_url"]
    video_url: Url


class AudioUrlPart(Echoed):
    type: Literal["audio_url"]
    audio_url: Url


class InputAudio(Echoed):
    data: str
    format: str = Field(default="", description="A hint: the data says what it is.")


class AudioPart(Echoed):
    type: Literal["input_audio"]
    input_audio: InputAudio


Part = Annotated[
    TextPart | RefusalPart | ImagePart | VideoPart | AudioUrlPart | AudioPart,
    Field(discriminator="type"),
]


class Called(Echoed):
    name: str
    arguments: str


class ToolCall(Echoed):
    id: str = ""
    function: Called


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[Part] | None = None
    name: str | None = None
    audio: Id | None = None
    reasoning_content: str | None = None
    tool_calls: List[ToolCall] = []
    tool_call_id: str | None = None


class Named(Body):
    name: str = Field(min_length=1, max_length=256)


class Function(Named):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    type: Unheeded = None


class Tool(Echoed):
    type: Literal["function"]
    function: Function


class NamedTool(Body):
    type: Literal["function"]
    function: Named


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = Field(default=False, description="For a remote thinker. Others always enforce.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class AudioOptions(Body):
    voice: str | Id | None = None
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16"] | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = Field(default=False, description="A hint, with no effect.")


Hint = Annotated[Any, Field(description="A hint, with no effect.")]
Stop = Annotated[str, Field(min_length=1, max_length=1000)]


class SamplingFields(Body):
    temperature: float | None = Field(default=None, ge=0, le=2)
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    max_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    stop: Stop | Annotated[List[Stop], Field(max_length=64)] | None = None


class StageSampling(SamplingFields):
    """One stage's, as vLLM-Omni's clients write it."""

    seed: Seed | None = None
    logit_bias: Annotated[dict[str, Any], only({})] = {}
    detokenize: Hint = None
    stop_token_ids: Unheeded = None


class Processing(Body):
    """What a request may set of vLLM's `mm_processor_kwargs`."""

    fps: float | None = Field(default=None, ge=FPS[0], le=FPS[1])
    max_pixels: int | None = Field(default=None, ge=FEWEST_PIXELS, lt=2**31)
    use_audio_in_video: bool = False


class ChatRequest(Work, SamplingFields):
    messages: List[Message] = Field(min_length=1)
    modalities: List[Literal["text", "audio"]] = Field(default=["text"], min_length=1)
    audio: AudioOptions | None = None
    stream_options: StreamOptions = StreamOptions()

    max_completion_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    sampling_params_list: List[StageSampling] = Field(default=[], max_length=8)
    mm_processor_kwargs: Processing = Processing()
    skip_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    tools: List[Tool] = Field(default=[], max_length=512)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")

    n: Annotated[int, only(1)] = 1
    logit_bias: Annotated[dict[str, Any], only({})] = {}
    logprobs: Annotated[bool, only(False)] = False
    top_logprobs: Annotated[int, only(0)] = 0
    store: Annotated[bool, only(False)] = False

    metadata: Hint = None
    prediction: Hint = None
    prompt_cache_key: Hint = None
    prompt_cache_options: Hint = None
    prompt_cache_retention: Hint = None
    reasoning_effort: Hint = None
    safety_identifier: Hint = None
    service_tier: Hint = None
    user: Hint = None
    verbosity: Hint = None


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str


class ErrorBody(BaseModel):
    error: Error
