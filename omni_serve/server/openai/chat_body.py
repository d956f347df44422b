"""The pydantic models of POST /v1/chat/completions: OpenAI's fields, and vLLM-Omni's."""

from typing import Annotated, Any, Literal

from pydantic import Field

from omni_serve.server.schemas import (
    Body,
    GenerationFields,
    Hint,
    Id,
    IgnoredField,
    LenientBody,
    List,
    SamplingFields,
    Seed,
    only,
)
from omni_serve.types.query import FEWEST_PIXELS, FPS


class TextContent(LenientBody):
    type: Literal["text"]
    text: str


class RefusalContent(LenientBody):
    type: Literal["refusal"]
    refusal: str


class MediaUrl(LenientBody):
    url: str


class ImageContent(LenientBody):
    type: Literal["image_url"]
    image_url: MediaUrl


class VideoContent(LenientBody):
    type: Literal["video_url"]
    video_url: MediaUrl


class AudioUrlContent(LenientBody):
    type: Literal["audio_url"]
    audio_url: MediaUrl


class EncodedAudio(LenientBody):
    data: str
    format: str = Field(default="", description="A hint: the data says what it is.")


class InputAudioContent(LenientBody):
    type: Literal["input_audio"]
    input_audio: EncodedAudio


ContentPart = Annotated[
    TextContent
    | RefusalContent
    | ImageContent
    | VideoContent
    | AudioUrlContent
    | InputAudioContent,
    Field(discriminator="type"),
]


class FunctionCall(LenientBody):
    name: str
    arguments: str


class ChatToolCall(LenientBody):
    id: str = ""
    function: FunctionCall


class ChatMessage(LenientBody):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | List[ContentPart] | None = None
    name: str | None = None
    audio: Id | None = None
    reasoning_content: str | None = None
    tool_calls: List[ChatToolCall] = []
    tool_call_id: str | None = None


class FunctionName(Body):
    name: str = Field(min_length=1, max_length=256)


class FunctionDefinition(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    type: IgnoredField = None


class ChatTool(LenientBody):
    type: Literal["function"]
    function: FunctionDefinition


class ChatToolChoice(Body):
    type: Literal["function"]
    function: FunctionName


class JsonSchemaFormat(Body):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(default={}, alias="schema")
    strict: bool = Field(default=False, description="For a remote thinker. Others always enforce.")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class AudioOptions(Body):
    voice: str | Id | None = None
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16"] | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = Field(default=False, description="A hint, with no effect.")


class StageSampling(SamplingFields):
    """The sampling parameters of one stage, as an item of vLLM-Omni's `sampling_params_list`."""

    seed: Seed | None = None
    logit_bias: Annotated[dict[str, Any], only({})] = {}
    detokenize: Hint = None
    stop_token_ids: IgnoredField = None


class MultimodalOptions(Body):
    """The keys of vLLM's `mm_processor_kwargs` that a request may set."""

    fps: float | None = Field(default=None, ge=FPS[0], le=FPS[1])
    max_pixels: int | None = Field(default=None, ge=FEWEST_PIXELS, lt=2**31)
    use_audio_in_video: bool = False


class ChatRequest(GenerationFields, SamplingFields):
    messages: List[ChatMessage] = Field(min_length=1)
    modalities: List[Literal["text", "audio"]] = Field(default=["text"], min_length=1)
    audio: AudioOptions | None = None
    stream_options: StreamOptions = StreamOptions()

    max_completion_tokens: int | None = Field(default=None, ge=1, lt=2**31)
    sampling_params_list: List[StageSampling] = Field(default=[], max_length=8)
    mm_processor_kwargs: MultimodalOptions = MultimodalOptions()
    skip_special_tokens: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    tools: List[ChatTool] = Field(default=[], max_length=512)
    tool_choice: Literal["none", "auto", "required"] | ChatToolChoice = "auto"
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
