"""The body of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import Field

from omni_serve.server.schemas import Body, Echoed, Hint, Id, List, Seed, Unheeded, Work, only
from omni_serve.types.query import FEWEST_PIXELS, FPS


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
