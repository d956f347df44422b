"""The messages between the front process and a stage, and their framing on a byte stream.

A request's life at a stage is: `OpenRequest`, then `InputChunk`s in and `OutputChunk`s out, until
an output has a finish reason, the stage sends `RequestFailed`, or the front sends `AbortRequest`.

A `key` names one attempt of one request at one stage, so that a late message from an abandoned
attempt cannot be taken for part of the current one. No message holds a point in time, because
clocks differ between machines.
"""

import struct
from collections.abc import Iterator, Sequence
from types import UnionType
from typing import Any, Self, cast

import msgspec

from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, InvalidRequest, OmniError, PayloadError, StageError
from omni_serve.runtime.redaction import hide_secrets, hide_urls
from omni_serve.types.request import Request
from omni_serve.types.results import SpokenPiece

EncodedPayload = dict[str, bytes]
"""A chunk's fields, each encoded separately, so that the router can pick some without decoding."""

NO_KEY = 0
"""The key of an input chunk that the router only stores. It gets an attempt's key when sent."""

_ERROR_TYPES: dict[str, type[OmniError]] = {
    "PayloadError": PayloadError,
    "ConfigError": ConfigError,
    "StageError": StageError,
}


class SerializedError(msgspec.Struct, array_like=True):
    """An error on its way from a stage to the front process, where it gets its type back."""

    kind: str
    message: str
    param: str | None = None

    @classmethod
    def from_exception(cls, stage: str, error: BaseException, secrets: Sequence[str]) -> Self:
        """Describe an error for the client, naming the stage and leaving out the `secrets`."""
        text = str(error).encode(errors="backslashreplace").decode()
        text = hide_secrets(text, secrets)
        if isinstance(error, InvalidRequest):
            return cls("InvalidRequest", text, error.param)
        for error_type in (PayloadError, ConfigError):
            if isinstance(error, error_type):
                if not text.startswith(f"stage {stage!r}"):
                    text = f"stage {stage!r}: {text}"
                return cls(error_type.__name__, text)
        if not isinstance(error, OmniError):  # A library's message was not written for clients.
            text = hide_urls(text)
        return cls("StageError", f"stage {stage!r} failed: {type(error).__name__}: {text}")

    def to_exception(self) -> OmniError:
        if self.kind == "InvalidRequest":
            return InvalidRequest(self.message, self.param)
        return _ERROR_TYPES[self.kind](self.message)


class StageMessage(msgspec.Struct, tag=True, array_like=True):
    """The base of every message, in either direction."""


# From the front process to a stage


class Configure(StageMessage):
    """The first message to a new process, which tells it what to load."""

    name: str
    pipeline: dict[str, Any]
    """The keys of the `Pipeline` that were set. An engine may ask which were left unset."""
    voice: str | None
    """The default voice, if it belongs to this stage's branch."""
    log_level: int
    log_timestamps: bool
    sources: dict[str, bytes]
    """The user's Python files that the stage names, since its machine may not have them."""


class OpenRequest(StageMessage):
    """Begins an attempt of a request. After a crash, it also says how far earlier attempts got."""

    key: int
    request: Request
    wanted: frozenset[str]
    """The output fields that a later stage or the client will read."""
    arrival_order: int
    has_audio: bool
    """Whether the request's route ends in audio."""
    num_sent: int = 0
    """How many chunks earlier attempts delivered."""
    marks: list[bytes] = []
    """The marks of those chunks, from which the engine resumes."""
    audio_seconds: float = 0.0
    """The seconds of speech that those chunks stand for."""
    isolated: bool = False
    """The request may be what broke an earlier batch, so it runs alone until it makes progress."""
    input_open: bool = False
    """The client may send more input, so the router wants to be told `WaitingForInput`."""


class InputChunk(StageMessage):
    """One chunk of a request's input, from the client or from the previous stage."""

    key: int
    seq: int
    payload: EncodedPayload
    finish_reason: str | None
    """It is set on the last chunk only."""
    pause: float = 0.0
    """The seconds of a pause that the previous stage passes on, in a chunk with no payload."""


class Credit(StageMessage):
    """Flow control: every consumer has taken this many of the stage's chunks in all."""

    key: int
    num_chunks: int


class PlaybackUpdate(StageMessage):
    """Tells a stage how far the client has played, from which it computes the request's slack."""

    key: int
    played_seconds: float | None
    """It is None until the client has had its first audio."""
    downstream_seconds: float
    """The most seconds of speech that any later stage has made."""


class AbortRequest(StageMessage):
    """The request has ended, and the stage must forget it."""

    key: int


class Ping(StageMessage):
    """The watchdog's check that the stage's loop still turns."""


class MemoryTurn(StageMessage):
    """The answer to a `MemoryRequest`: the stage may now size its KV cache."""

    costs: dict[str, int]
    """The request's costs, plus those of the stages that will size theirs on these GPUs later."""


# From a stage to the front process


class MemoryRequest(StageMessage):
    """The engine has loaded its weights, and waits to learn what the other stages leave free."""

    costs: dict[str, int]
    """The bytes that one position of its KV cache takes on each GPU, by the GPU's UUID."""


class StageReady(StageMessage):
    """The engine has loaded."""

    abilities: Abilities
    device: str | None
    """None for a stage that runs no model on its own machine."""
    dtype: str | None


class StartFailed(StageMessage):
    """The engine could not load."""

    error: SerializedError


class OutputChunk(StageMessage):
    """One chunk of a request's output."""

    key: int
    payload: EncodedPayload
    finish_reason: str | None
    audio_seconds: float = 0.0
    """The seconds of speech that the chunk stands for, where the engine knows them."""
    mark: bytes = b""
    """What a new attempt needs to resume after this chunk: see `Engine.resume`."""
    checkpoint_seq: int | None = None
    """If it is set, this mark replaces all earlier marks and the inputs before this `seq`."""
    pause: float = 0.0
    """The seconds of a pause for the next stage, in a chunk with no payload."""


class ContextUpdate(StageMessage):
    """All that a request's `Context` has gathered so far. A new attempt reports it again."""

    key: int
    warnings: list[str]
    silence_seconds: float


class SpokenUpdate(StageMessage):
    """What the stage's processor has given its talker to say. A new attempt starts again at 0."""

    key: int
    start: int
    """How many pieces this attempt has reported before these."""
    pieces: list[SpokenPiece]


class InputAck(StageMessage):
    """Flow control: the engine has taken this many input chunks in all."""

    key: int
    num_chunks: int


class WaitingForInput(StageMessage):
    """The stage has made all that it can of this many input chunks, and waits for more."""

    key: int
    num_chunks: int


class RequestFailed(StageMessage):
    """The attempt has failed, and the stage has forgotten it."""

    key: int
    error: SerializedError
    in_batch: bool = False
    """The error came from a step shared with other requests, so this one may not be the cause."""


class RunningIsolated(StageMessage):
    """Sent before work on an isolated request, so that a crash can be blamed on that request."""

    key: int | None
    """None says that the work is over."""


class StepStats(StageMessage):
    """What one step cost, for admission and the metrics."""

    keys: list[int]
    seconds: float
    cpu_seconds: float
    num_waiting: int
    """How many ready requests were left out of the step."""


class Pong(StageMessage):
    """The answer to a `Ping`."""


ToStage = (
    Configure
    | OpenRequest
    | InputChunk
    | Credit
    | PlaybackUpdate
    | AbortRequest
    | Ping
    | MemoryTurn
)
AboutRequest = (
    OutputChunk | ContextUpdate | SpokenUpdate | InputAck | WaitingForInput | RequestFailed
)
ToRouter = AboutRequest | RunningIsolated | StepStats
FromStage = MemoryRequest | StageReady | StartFailed | Pong | ToRouter

_HEADER = struct.Struct("<Q")
"""A frame is its length in bytes, followed by a list of messages in MessagePack."""
_ENCODER = msgspec.msgpack.Encoder()
_REQUEST_FIELDS = msgspec.structs.fields(Request)


def check_sendable(request: Request) -> None:
    """Refuse a request that cannot be encoded and decoded, before it can break a connection."""
    for field in _REQUEST_FIELDS:
        try:
            data = msgspec.msgpack.encode(getattr(request, field.name))
            msgspec.msgpack.decode(data, type=field.type)
        except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError) as error:
            param = "request_id" if field.name == "id" else field.name
            raise InvalidRequest(f"{param}: {error}", param) from None


def encode_frame(messages: Sequence[StageMessage]) -> bytes:
    """Encode messages as one frame, in place: a copy of large media would hold up the loop."""
    frame = bytearray(_HEADER.size)
    _ENCODER.encode_into(messages, frame, _HEADER.size)
    _HEADER.pack_into(frame, 0, len(frame) - _HEADER.size)
    return cast(bytes, frame)


class MessageReader:
    """Turns a byte stream, however it is cut, back into messages of the given types."""

    def __init__(self, message_types: UnionType) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[message_types])  # type: ignore[valid-type]
        self._buffer = bytearray()

    @property
    def has_partial_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> Iterator[Any]:
        """Yield the messages of the frames that `data` completes."""
        self._buffer += data
        while len(self._buffer) >= _HEADER.size:
            (length,) = _HEADER.unpack_from(self._buffer)
            end = _HEADER.size + length
            if len(self._buffer) < end:
                return
            messages = self._decoder.decode(memoryview(self._buffer)[_HEADER.size : end])
            del self._buffer[:end]
            yield from messages
