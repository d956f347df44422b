"""What the front process and a stage say to each other.

A `key` names one attempt of one request at one stage, so nothing from an abandoned attempt can be
taken for the current one. Times are relative, because clocks differ between machines.
"""

import struct
from collections.abc import Iterator, Sequence
from typing import Any, cast

import msgspec

from omni_serve import errors
from omni_serve.engines import Abilities
from omni_serve.types.request import Request
from omni_serve.types.results import SpokenPiece


class Message(msgspec.Struct, tag=True, array_like=True):
    pass


class Failure(msgspec.Struct, array_like=True):
    """An error that keeps its type on the way."""

    kind: str
    message: str
    param: str | None = None

    @classmethod
    def of(cls, stage: str, error: BaseException) -> "Failure":
        text = str(error).encode(errors="backslashreplace").decode()
        if isinstance(error, errors.InvalidRequest):
            return cls("InvalidRequest", text, error.param)
        for known in (errors.PayloadError, errors.ConfigError):
            if isinstance(error, known):
                named = text.startswith(f"stage {stage!r}")
                return cls(known.__name__, text if named else f"stage {stage!r}: {text}")
        return cls("StageError", f"stage {stage!r} failed: {type(error).__name__}: {text}")

    def error(self) -> errors.OmniError:
        if self.kind == "InvalidRequest":
            return errors.InvalidRequest(self.message, self.param)
        return getattr(errors, self.kind)(self.message)


class Configure(Message):
    name: str
    pipeline: dict[str, Any]
    voice: str | None
    """The default voice, if it is of this stage's branch."""
    log_level: int
    sources: dict[str, bytes]
    """The user's Python files that the stage names, since its machine may not have them."""


class Open(Message):
    key: int
    request: Request
    wanted: frozenset[str]
    order: int
    """The request's place among all arrivals."""
    heard: bool
    """Whether the request ends in audio."""
    sent: int = 0
    """How many chunks earlier attempts delivered; `marks` and `seconds` belong to those."""
    marks: list[bytes] = []
    seconds: float = 0.0
    alone: bool = False
    """It may be what broke an earlier batch, so it runs alone until it makes progress."""
    writing: bool = False
    """Its caller may send more input, so the router wants to hear when it is `Idle`."""


class Feed(Message):
    key: int
    seq: int
    payload: dict[str, bytes]
    finish_reason: str | None
    """Set on the last chunk."""


class Credit(Message):
    key: int
    chunks: int
    """Every reader has taken this many of the stage's chunks."""


class Due(Message):
    key: int
    played: float | None
    """How many seconds of the speech the listener has heard. None before the first."""
    covered: float
    """How many seconds of it later stages already have the material for."""


class Drop(Message):
    key: int


class Ping(Message):
    pass


class Ready(Message):
    abilities: Abilities


class Refused(Message):
    """The stage cannot start."""

    failure: Failure


class Emit(Message):
    key: int
    payload: dict[str, bytes]
    finish_reason: str | None
    seconds: float = 0.0
    mark: bytes = b""
    rest: int | None = None
    """The inputs before this sequence number, and all earlier marks, are needed no more."""


class Noted(Message):
    """All that a request's `Context` has gathered so far. A new attempt says it again."""

    key: int
    warnings: list[str]
    silence: float


class Spoken(Message):
    """What the stage's processor has given its talker to say. A new attempt starts again at 0."""

    key: int
    start: int
    """How many pieces this attempt has reported before these."""
    pieces: list[SpokenPiece]


class Took(Message):
    key: int
    chunks: int


class Idle(Message):
    """The stage has made all that it can of so many inputs, and waits for more."""

    key: int
    chunks: int


class Failed(Message):
    key: int
    failure: Failure
    in_batch: bool = False
    """A step with other requests raised, so this one may be innocent."""


class Working(Message):
    """Sent before work on a request that runs alone, so that a crash can be laid at its door."""

    key: int | None


class Stepped(Message):
    keys: list[int]
    seconds: float
    cpu_seconds: float
    waiting: int


class Pong(Message):
    pass


ToStage = Configure | Open | Feed | Credit | Due | Drop | Ping
Report = Emit | Noted | Spoken | Took | Idle | Failed | Working | Stepped
FromStage = Ready | Refused | Pong | Report

_SIZE = struct.Struct("<Q")
_ENCODER = msgspec.msgpack.Encoder()
_REQUEST_FIELDS = msgspec.structs.fields(Request)


def check_sendable(request: Request) -> None:
    """A message that cannot be written or read breaks a stage's connection for every request."""
    for field in _REQUEST_FIELDS:
        try:
            data = msgspec.msgpack.encode(getattr(request, field.name))
            msgspec.msgpack.decode(data, type=field.type)
        except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError) as error:
            name = "request_id" if field.name == "id" else field.name
            raise errors.InvalidRequest(f"{name}: {error}", name) from None


def frame(messages: Sequence[Message]) -> bytes:
    """Written in place, since a copy of large media would hold up the event loop."""
    framed = bytearray(_SIZE.size)
    _ENCODER.encode_into(messages, framed, _SIZE.size)
    _SIZE.pack_into(framed, 0, len(framed) - _SIZE.size)
    return cast(bytes, framed)


class Deframer:
    """Turns a byte stream, however it is cut, back into messages."""

    def __init__(self, kinds: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(list[kinds])
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> Iterator[Any]:
        self._buffer += data
        while len(self._buffer) >= _SIZE.size:
            end = _SIZE.size + _SIZE.unpack_from(self._buffer)[0]
            if len(self._buffer) < end:
                return
            messages = self._decoder.decode(memoryview(self._buffer)[_SIZE.size : end])
            del self._buffer[:end]
            yield from messages
