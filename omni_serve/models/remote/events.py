"""Reads a streamed chat completion: bytes to events, and events to chunks. No I/O."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from omni_serve.errors import InvalidRequest, OmniError
from omni_serve.generation.grammar.reply_parser import ReplyParser
from omni_serve.payload import Payload
from omni_serve.types.query import Query

MAX_HELD_BYTES = 4 << 20
"""The most that is kept of one event, or of a reply's tool calls."""

# Servers share no code for these, so only their words can tell.
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length|prompt is too long")
_BAD_MEDIA = re.compile(r"(image|audio|video) input is not supported|Failed to load image or audio")


class RemoteError(OmniError):
    """The server failed. `transient`: another attempt may succeed, no sooner than in `wait` s."""

    def __init__(self, message: str, transient: bool = False, wait: float = 0.0) -> None:
        super().__init__(message)
        self.transient, self.wait = transient, wait


class Loading(RemoteError):
    """The server is up, and its model is not yet."""


def refusal(status: int, detail: Any, wait: float = 0.0) -> OmniError:
    """The error for an HTTP status, whether it heads the response or comes inside the stream."""
    too_long = status == 413 or _TOO_LONG.search(str(detail))
    while isinstance(detail, dict) and (keys := detail.keys() & {"error", "message", "detail"}):
        detail = detail[max(keys)]
    if status in (400, 413, 422) or (status == 500 and _BAD_MEDIA.match(str(detail))):
        # A Realtime session leaves out its oldest turns when the messages are to blame.
        param = "messages" if too_long else "model"
        return InvalidRequest(f"the thinker's server refuses the request: {detail}", param)
    if status == 503 and detail == "Loading model":
        return Loading("it is still loading its model", True, wait)
    hint = {401: "api_key_env", 403: "api_key_env", 404: "base_url and model"}.get(status)
    hint = "base_url" if status < 400 else hint
    if detail == "Context size has been exceeded.":
        hint = "that llama-server has --parallel, without which all replies share one context"
    advice = f" (check {hint})" if hint else ""
    transient = status in (408, 409, 429) or status >= 500
    return RemoteError(f"it answered {status}{advice}: {detail}", transient, wait)


class EventStream:
    """Server-sent events. str.splitlines would also cut at U+2028, which JSON leaves as it is."""

    def __init__(self) -> None:
        self._line = b""
        self._data = b""
        self._after_return = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        """The data of each event that these bytes complete."""
        if not data:
            return
        fresh = data.removeprefix(b"\n") if self._after_return else data
        self._after_return = data.endswith(b"\r")
        *lines, self._line = re.split(rb"\r\n|\r|\n", self._line + fresh)
        for line in lines:
            name, _, value = line.partition(b":")
            if name == b"data":
                self._data += value.removeprefix(b" ") + b"\n"
            elif name == b"error":  # older versions of llama.cpp
                self._data += b'{"error":' + value + b"}\n"
            elif not line:
                event, self._data = self._data[:-1], b""
                if event:
                    yield event
        if len(self._line) + len(self._data) > MAX_HELD_BYTES:
            raise RemoteError(f"it sent an event of more than {MAX_HELD_BYTES} bytes")


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Call(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None


class _Delta(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


@dataclass
class _OpenCall:
    id: str | None
    name: str = ""
    arguments: str = ""


class Completion:
    """One attempt's reply. Tool calls come in fragments, and go out whole in the last chunk."""

    def __init__(self, query: Query, spoken: bool = False) -> None:
        # A server without a parser for its model leaves the tags in the text, to be spoken.
        self._parser = ReplyParser(bool(query.tools), False, query.json_schema is not None, spoken)
        self._calls: list[_OpenCall] = []
        self._by_index: dict[int | None, _OpenCall] = {}
        self._held = 0
        self._called = False
        self._must_call = query.tool_choice not in ("auto", "none")
        self._usage = _Usage()
        self.pieces = 0
        """How many events have brought a part of the reply."""
        self.reason: str | None = None
        self.done = False

    def feed(self, data: bytes) -> Payload:
        """The event's chunk, empty if there is nothing to pass on yet."""
        if data.strip() == b"[DONE]":
            self.done = True
            return {}
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise RemoteError(f"it sent an event that is no chat completion: {error}") from None
        if event.error:
            code = event.error.get("code") if isinstance(event.error, dict) else None
            raise refusal(code if isinstance(code, int) else 500, event.error)
        self._usage = event.usage or self._usage
        if not event.choices:
            return {}
        choice = event.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise RemoteError(f"it gave up the reply ({choice.finish_reason})", transient=True)
        self.reason = choice.finish_reason or self.reason
        delta = choice.delta or _Delta()
        text = (delta.content or "") + (delta.refusal or "")
        reasoning = delta.reasoning_content or delta.reasoning or ""
        self.pieces += bool(text or reasoning or delta.tool_calls)
        for call in delta.tool_calls or ():
            self._extend(call)
        chunk = self._chunk(text, reasoning, last=False)
        return chunk if any(chunk.values()) else {}

    def finish(self) -> tuple[Payload, str]:
        """The last chunk, and why the reply is over."""
        if not (self.reason or self.done):
            raise RemoteError("it closed the stream before the reply was over", transient=True)
        chunk = self._chunk("", "", last=True) | msgspec.structs.asdict(self._usage)
        if self.reason == "content_filter":
            chunk["warnings"] = [
                *chunk.get("warnings", ()),
                "the server's content filter cut the reply short",
            ]
        elif self._must_call and not self._called:
            chunk["warnings"] = [
                *chunk.get("warnings", ()),
                "tool_choice demands a call, and the reply has none: "
                "the thinker's server, or its chat template, may ignore tool_choice",
            ]
        if self.reason == "length":
            return chunk, "length"
        return chunk, "tool_calls" if self._called else "stop"

    def _chunk(self, text: str, reasoning: str, last: bool) -> Payload:
        parts = self._parser.feed(text, last)
        calls = parts.tool_calls
        if last:
            # A call that the token limit cut keeps its arguments as far as they go.
            empty = "" if self.reason == "length" else "{}"
            calls += [{"name": c.name, "arguments": c.arguments or empty} for c in self._calls]
        self._called |= bool(calls)
        reasoning += parts.reasoning
        chunk = {"text": parts.text, "reasoning": reasoning or None, "tool_calls": calls or None}
        return chunk | {"warnings": parts.warnings} if parts.warnings else chunk

    def _extend(self, fragment: _Call) -> None:
        self._held += len(msgspec.json.encode(fragment))
        if self._held > MAX_HELD_BYTES:
            raise RemoteError(f"it sent tool calls of more than {MAX_HELD_BYTES} bytes")
        call = self._by_index.get(fragment.index)
        # Some servers give every call the same index, or none.
        if call is None or (fragment.id and call.id and fragment.id != call.id):
            call = self._by_index[fragment.index] = _OpenCall(fragment.id)
            self._calls.append(call)
        function = fragment.function or _Function()
        arguments = function.arguments
        if isinstance(arguments, dict):
            arguments = msgspec.json.encode(arguments).decode()
        call.name = call.name or function.name or ""
        call.arguments += arguments or ""
