"""The wire protocol: the events that a client may send, and the queue of those that it is sent.

Client events are pydantic models, and a field that they lack is refused by name. Server events are
written where they happen, with `Outbox.put`, so a search for an event's type finds its source.
"""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from itertools import islice
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BeforeValidator, Field, JsonValue, model_validator

from omni_serve.audio import g711
from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import to_api_error
from omni_serve.server.schemas import Body, Hint, Id, LenientBody, List

_MAX_BACKLOG_BYTES = 1 << 20
"""A session stops reading its client's events while more than this waits to be sent."""
_MAX_METADATA_KEYS = 16
MAX_EVENT_ID_CHARS = 512

Name = Annotated[str, Field(min_length=1, max_length=256)]
"""An id or a name that the client chooses."""


def new_id(prefix: str) -> str:
    """Return a random id in OpenAI's style, such as `item_3f9c...`."""
    return f"{prefix}_{secrets.token_hex(12)}"


class RealtimeError(InvalidRequest):
    """A client's mistake that has an error code of its own in OpenAI's Realtime API."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.code = code


def error_fields(error: Exception, log_id: str) -> dict[str, Any]:
    """Return the `error` object of an event, which is the one that an HTTP route would send.

    A fault of the server's own is also written to the log, under `log_id`.
    """
    fields: dict[str, Any] = to_api_error(error, log_id).body()["error"]
    if isinstance(error, RealtimeError):
        fields["code"] = error.code
    return fields


class Outbox:
    """The server events that wait to be written to one client's socket.

    `put` never waits, so nothing can come between a change of state and the events that report
    it. The queue is bounded by its callers instead. A response calls `wait_until_empty` before each
    delta, so a cancel finds at most one of its deltas here. The route calls `wait_for_room` before
    it reads another event.
    """

    def __init__(self) -> None:
        self._queue: deque[bytes] = deque()
        self._num_bytes = 0
        self._has_events = asyncio.Event()
        self._is_empty = asyncio.Event()
        self._is_empty.set()

    def put(self, event_type: str, **fields: Any) -> None:
        """Queue a server event. A field that holds bytes is sent as base64."""
        event = {"type": event_type, "event_id": new_id("event"), **fields}
        data = msgspec.json.encode(event)
        self._queue.append(data)
        self._num_bytes += len(data)
        self._is_empty.clear()
        self._has_events.set()

    async def wait_until_empty(self) -> None:
        """Wait until every event has been written to the socket."""
        await self._is_empty.wait()

    async def wait_for_room(self) -> None:
        """If the client is far behind, wait until it has caught up."""
        if self._num_bytes > _MAX_BACKLOG_BYTES:
            await self.wait_until_empty()

    async def send_forever(self, send: Callable[[str], Awaitable[None]]) -> None:
        """Pass each event to `send`, in order, until this task is cancelled."""
        while True:
            await self._has_events.wait()
            while self._queue:
                data = self._queue.popleft()
                await send(data.decode())
                self._num_bytes -= len(data)
            self._has_events.clear()
            self._is_empty.set()


# The objects within client events.


class AudioFormat(Body):
    """16-bit PCM at 24 kHz, or one of the two kinds of G.711 at 8 kHz."""

    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: int | None = None

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if self.rate not in (None, self.sample_rate):
            raise ValueError(f"the rate of {self.type} is {self.sample_rate}")
        # OpenAI's objects for G.711 have no `rate`, so the client is shown one only for PCM.
        if self.g711_law:
            self.rate = None
        else:
            self.rate = self.sample_rate
        return self

    @property
    def g711_law(self) -> g711.Law | None:
        """The kind of G.711, or None for PCM."""
        if self.type == "audio/pcmu":
            return "ULAW"
        if self.type == "audio/pcma":
            return "ALAW"
        return None

    @property
    def sample_rate(self) -> int:
        if self.g711_law:
            return 8_000
        return 24_000

    @property
    def bytes_per_second(self) -> int:
        if self.g711_law:
            return self.sample_rate
        return 2 * self.sample_rate


class FunctionTool(Body):
    type: Literal["function"] = "function"
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None


class ToolChoiceFunction(Body):
    type: Literal["function"]
    name: Name


class ResponseSettings(Body):
    """The settings that a session has for all of its responses, and that one may override."""

    instructions: str = ""
    output_modalities: List[Literal["text", "audio"]] = Field(default=["audio"], min_length=1)
    tools: List[FunctionTool] = Field(default=[], max_length=512)
    tool_choice: Literal["none", "auto", "required"] | ToolChoiceFunction = "auto"
    parallel_tool_calls: bool = True
    max_output_tokens: Annotated[int, Field(ge=1, lt=2**31)] | Literal["inf"] = "inf"
    reasoning: Hint = Field(default=None, exclude=True)


class ContentParam(LenientBody):
    """One part of a message's content. Its `type` says which of the other fields it needs."""

    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: str | None = None
    transcript: str | None = None
    audio: str | None = None
    image_url: str | None = None


class MessageParam(LenientBody):
    type: Literal["message"]
    id: Name | None = None
    role: Literal["system", "user", "assistant"]
    content: List[ContentParam] = Field(max_length=64)


class FunctionCallParam(LenientBody):
    type: Literal["function_call"]
    id: Name | None = None
    call_id: Name | None = None
    name: Name
    arguments: str


class FunctionCallOutputParam(LenientBody):
    type: Literal["function_call_output"]
    id: Name | None = None
    call_id: Name
    output: str


class ItemReferenceParam(Body):
    type: Literal["item_reference"]
    id: Name


ItemParam = MessageParam | FunctionCallParam | FunctionCallOutputParam
"""A conversation item as a client sends it."""


class ResponseAudioOutput(Body):
    format: AudioFormat | None = None
    voice: str | Id | None = None


class ResponseAudio(Body):
    output: ResponseAudioOutput = ResponseAudioOutput()


def _drop_excess_keys(metadata: JsonValue) -> JsonValue:
    """Keep one key more than is allowed, since pydantic validates all of them before it counts."""
    if isinstance(metadata, dict):
        return dict(islice(metadata.items(), _MAX_METADATA_KEYS + 1))
    return metadata


_Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]],
    Field(max_length=_MAX_METADATA_KEYS),
    BeforeValidator(_drop_excess_keys),
]


class ResponseCreateParams(ResponseSettings):
    """The `response` object of a `response.create` event."""

    audio: ResponseAudio = ResponseAudio()
    conversation: Literal["auto", "none"] = "auto"
    """With "none" the response is out of band: its output does not enter the conversation."""
    input: List[Annotated[ItemParam | ItemReferenceParam, Field(discriminator="type")]] | None = (
        None
    )
    """The items to respond to, in place of the conversation."""
    metadata: _Metadata | None = None


# The client events.


class ClientEvent(Body):
    """The fields of every client event. Committing and clearing the buffer need no others."""

    type: str
    event_id: Annotated[str, Field(max_length=MAX_EVENT_ID_CHARS)] | None = None


class SessionUpdateEvent(ClientEvent):
    session: dict[str, Any]
    """Only the changes. They are validated once they have been merged with the current settings."""


class InputAudioBufferAppendEvent(ClientEvent):
    audio: str


class ConversationItemCreateEvent(ClientEvent):
    item: ItemParam = Field(discriminator="type")
    previous_item_id: Name | None = None


class ConversationItemEvent(ClientEvent):
    """An event that retrieves or deletes an item."""

    item_id: Name


class ConversationItemTruncateEvent(ConversationItemEvent):
    content_index: Literal[0]
    audio_end_ms: int = Field(ge=0)


class ResponseCreateEvent(ClientEvent):
    response: ResponseCreateParams = ResponseCreateParams()


class ResponseCancelEvent(ClientEvent):
    response_id: Name | None = None


# The protocol's beta. Each table gives the current place of a field that has moved since.

_BETA_RESPONSE_FIELDS = {
    "modalities": "output_modalities",
    "voice": "audio.output.voice",
    "output_audio_format": "audio.output.format",
    "max_response_output_tokens": "max_output_tokens",
}
_BETA_SESSION_FIELDS = {
    **_BETA_RESPONSE_FIELDS,
    "speed": "audio.output.speed",
    "input_audio_format": "audio.input.format",
    "input_audio_transcription": "audio.input.transcription",
    "input_audio_noise_reduction": "audio.input.noise_reduction",
    "turn_detection": "audio.input.turn_detection",
}
_NOT_BETA = "this server speaks the current Realtime protocol, not its beta"


def refuse_beta_event(event: dict[str, Any]) -> None:
    """Raise if the event is of the protocol's beta, and name the current place of its fields.

    Translating the fields would not help, because such a client also waits for the beta's events.
    """
    if event.get("type") == "transcription_session.update":
        message = f'{_NOT_BETA}: send session.update with session.type "transcription"'
        raise InvalidRequest(message, "type")
    _refuse_beta_fields(event, "response", _BETA_RESPONSE_FIELDS)
    _refuse_beta_fields(event, "session", _BETA_SESSION_FIELDS)


def _refuse_beta_fields(event: dict[str, Any], key: str, new_places: dict[str, str]) -> None:
    fields = event.get(key)
    if not isinstance(fields, dict):
        return
    found = []
    for name in new_places:
        # A null turn_detection is a setting. Any other null is a field that was not set.
        if name in fields and (fields[name] is not None or name == "turn_detection"):
            found.append(name)
    if found:
        advice = "; ".join(f"{key}.{name} is now {key}.{new_places[name]}" for name in found)
        raise InvalidRequest(f"{_NOT_BETA}: {advice}", f"{key}.{found[0]}")
