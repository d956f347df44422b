"""The events that a client sends. A field that is not here is refused by name."""

import secrets
from itertools import islice
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from omni_serve.errors import InvalidRequest
from omni_serve.server.schemas import Body, Hint, Id, LenientBody, List

Name = Annotated[str, Field(min_length=1, max_length=256)]
_METADATA_KEYS = 16


class Refused(InvalidRequest):
    """An error that clients tell from others by its `code`."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.code = code


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class Format(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_own_rate(self) -> "Format":
        if self.rate not in (None, self.sample_rate):
            raise ValueError(f"the rate of {self.type} is {self.sample_rate}")
        self.rate = self.sample_rate if self.type == "audio/pcm" else None
        return self

    @property
    def sample_rate(self) -> int:
        return 24_000 if self.type == "audio/pcm" else 8_000

    @property
    def law(self) -> Literal["ULAW", "ALAW"] | None:
        if self.type == "audio/pcm":
            return None
        return "ULAW" if self.type == "audio/pcmu" else "ALAW"


class Tool(Body):
    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class NamedTool(Body):
    type: Literal["function"]
    name: Name


class Answering(Body):
    """What a session sets for all of its responses, and a response may set for itself."""

    instructions: str = ""
    output_modalities: List[Literal["text", "audio"]] = Field(default=["audio"], min_length=1)
    tools: List[Tool] = Field(default=[], max_length=512)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal["inf"] = "inf"
    reasoning: Hint = Field(default=None, exclude=True)


class Content(LenientBody):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: str | None = None
    transcript: str | None = None
    audio: str | None = None
    image_url: str | None = None


class Message(LenientBody):
    type: Literal["message"]
    id: Name | None = None
    role: Literal["system", "user", "assistant"]
    content: List[Content] = Field(max_length=64)


class Call(LenientBody):
    type: Literal["function_call"]
    id: Name | None = None
    call_id: Name | None = None
    name: Name
    arguments: str


class CallOutput(LenientBody):
    type: Literal["function_call_output"]
    id: Name | None = None
    call_id: Name
    output: str


class Reference(Body):
    type: Literal["item_reference"]
    id: Name


NewItem = Message | Call | CallOutput


class ResponseOutput(Body):
    format: Format | None = None
    voice: str | Id | None = None


class ResponseAudio(Body):
    output: ResponseOutput = ResponseOutput()


def _one_too_many(metadata: Any) -> Any:
    """pydantic checks every entry of a dict before it counts them."""
    if isinstance(metadata, dict):
        return dict(islice(metadata.items(), _METADATA_KEYS + 1))
    return metadata


class ResponseOptions(Answering):
    audio: ResponseAudio = ResponseAudio()
    conversation: Literal["auto", "none"] = "auto"
    input: List[Annotated[NewItem | Reference, Field(discriminator="type")]] | None = None
    metadata: (
        Annotated[
            dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
            Field(max_length=_METADATA_KEYS),
            pydantic.BeforeValidator(_one_too_many),
        ]
        | None
    ) = None


class Event(Body):
    type: str
    event_id: Annotated[str, Field(max_length=512)] | None = None


class UpdateSession(Event):
    session: dict[str, Any]


class Append(Event):
    audio: str


class CreateItem(Event):
    item: NewItem = Field(discriminator="type")
    previous_item_id: Name | None = None


class AboutItem(Event):
    item_id: Name


class Truncate(AboutItem):
    content_index: Literal[0]
    audio_end_ms: int = Field(ge=0)


class CreateResponse(Event):
    response: ResponseOptions = ResponseOptions()


class CancelResponse(Event):
    response_id: Name | None = None
