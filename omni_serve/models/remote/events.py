"""Reads the events of a streamed chat completion into the stage's chunks. It does no I/O."""

from dataclasses import dataclass
from typing import Any

import msgspec

from omni_serve.generation.grammar.reply_parser import ReplyDelta, ReplyParser
from omni_serve.generation.text.reasoning import only_reasoning_error
from omni_serve.models.remote.errors import AttemptFailed, failure_for_status
from omni_serve.payload import Payload
from omni_serve.types.query import Query

MAX_HELD_BYTES = 4 << 20
"""The most that is held in memory of one event, or of a reply's tool calls."""


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _ToolCallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _FunctionDelta | None = None


class _MessageDelta(msgspec.Struct):
    content: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCallDelta] | None = None


class _ChunkChoice(msgspec.Struct):
    delta: _MessageDelta | None = None
    finish_reason: str | None = None


class _CompletionUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _CompletionChunk(msgspec.Struct):
    choices: list[_ChunkChoice] | None = None
    usage: _CompletionUsage | None = None
    error: Any = None


@dataclass
class _PartialToolCall:
    id: str | None
    name: str = ""
    arguments: str = ""


class CompletionReader:
    """Reads the reply to one attempt. Tool calls arrive in fragments, and go out whole at the end.

    Args:
        query: The prompt that the reply answers.
        spoken: Whether the reply will be spoken.
        max_deltas: A limit on tokens that the server was not told of. Each delta has at least one
            token, so a reply is never cut before it has that many.
    """

    def __init__(self, query: Query, spoken: bool = False, max_deltas: int | None = None) -> None:
        # A server without a parser for its model leaves the tags in the text.
        self._parser = ReplyParser(
            tools=bool(query.tools),
            in_reasoning=False,
            structured=query.json_schema is not None,
            spoken=spoken,
        )
        self._spoken = spoken
        self._max_deltas = max_deltas
        self._must_call_tool = query.tool_choice not in ("auto", "none")
        self._partial_calls: list[_PartialToolCall] = []
        self._calls_by_index: dict[int | None, _PartialToolCall] = {}
        self._tool_call_bytes = 0
        self._has_tool_calls = False
        self._has_reasoning = False
        self._usage = _CompletionUsage()
        self._finish_reason: str | None = None
        self.num_deltas = 0
        """How many events have brought a part of the reply."""
        self.done = False
        """Whether nothing more is wanted from the stream."""

    @property
    def is_complete(self) -> bool:
        """Whether the whole reply has arrived. Its token counts may still be to come."""
        return self.done or bool(self._finish_reason)

    def feed(self, data: str) -> Payload:
        """Read one event's data, and return its chunk, which is empty if there is nothing yet."""
        if data.strip() == "[DONE]":
            self.done = True
            return {}
        event = _decode_event(data)
        self._usage = event.usage or self._usage
        if not event.choices:
            return {}
        choice = event.choices[0]
        if choice.finish_reason in ("abort", "error"):
            raise AttemptFailed(f"it gave up the reply ({choice.finish_reason})", transient=True)
        self._finish_reason = choice.finish_reason or self._finish_reason

        delta = choice.delta or _MessageDelta()
        text = (delta.content or "") + (delta.refusal or "")
        reasoning = delta.reasoning_content or delta.reasoning or ""
        if not (text or reasoning or delta.tool_calls):
            return {}
        self.num_deltas += 1
        if self.num_deltas == self._max_deltas and not self._finish_reason:
            self._finish_reason = "length"
            self._usage = _CompletionUsage(self._usage.prompt_tokens, self.num_deltas)
            self.done = True
        for fragment in delta.tool_calls or ():
            self._add_tool_call_fragment(fragment)
        if reasoning.strip():
            self._has_reasoning = True

        parsed = self._parser.feed(text)
        parsed.reasoning = reasoning + parsed.reasoning
        if parsed == ReplyDelta():
            return {}
        return self._chunk(parsed)

    def finish(self) -> tuple[Payload, str]:
        """Return the last chunk and the finish reason.

        Raises InvalidRequest for a reply that was to be spoken and is only reasoning.
        """
        if not self.is_complete:
            raise AttemptFailed("it closed the stream before the reply was over", transient=True)
        parsed = self._parser.feed("", last=True)
        for call in self._partial_calls:
            # A call that the token limit cut keeps its arguments as far as they go.
            if not call.arguments and self._finish_reason != "length":
                call.arguments = "{}"
            parsed.tool_calls.append({"name": call.name, "arguments": call.arguments})
        has_tool_calls = self._has_tool_calls or bool(parsed.tool_calls)

        if self._finish_reason == "length":
            finish_reason = "length"
        elif has_tool_calls:
            finish_reason = "tool_calls"
        else:
            finish_reason = "stop"

        has_reasoning = self._has_reasoning or self._parser.has_reasoning
        has_content = self._parser.has_answer or has_tool_calls
        if self._finish_reason == "content_filter":
            parsed.warnings.append("the server's content filter cut the reply short")
        elif self._spoken and has_reasoning and not has_content:
            raise only_reasoning_error(finish_reason)
        elif self._must_call_tool and not has_tool_calls:
            parsed.warnings.append(
                "tool_choice demands a call, and the reply has none: "
                "the thinker's server, or its chat template, may ignore tool_choice"
            )
        return self._chunk(parsed) | msgspec.structs.asdict(self._usage), finish_reason

    def _chunk(self, parsed: ReplyDelta) -> Payload:
        if parsed.tool_calls:
            self._has_tool_calls = True
        return {
            "text": parsed.text,
            "reasoning": parsed.reasoning or None,
            "tool_calls": parsed.tool_calls or None,
            "warnings": parsed.warnings or None,
        }

    def _add_tool_call_fragment(self, fragment: _ToolCallDelta) -> None:
        self._tool_call_bytes += len(msgspec.json.encode(fragment))
        if self._tool_call_bytes > MAX_HELD_BYTES:
            raise AttemptFailed(f"it sent tool calls of more than {MAX_HELD_BYTES} bytes")
        call = self._calls_by_index.get(fragment.index)
        # Some servers give every call the same index, or none, so a new id also starts a call.
        if call is None or (fragment.id and call.id and fragment.id != call.id):
            call = _PartialToolCall(fragment.id)
            self._calls_by_index[fragment.index] = call
            self._partial_calls.append(call)
        function = fragment.function or _FunctionDelta()
        arguments = function.arguments
        if isinstance(arguments, dict):
            arguments = msgspec.json.encode(arguments).decode()
        call.name = call.name or function.name or ""
        call.arguments += arguments or ""


def _decode_event(data: str) -> _CompletionChunk:
    """Parse an event's JSON, and raise the error that it reports, if any."""
    try:
        event = msgspec.json.decode(data, type=_CompletionChunk)
    except (msgspec.DecodeError, RecursionError) as error:
        raise AttemptFailed("it sent an event that is no chat completion", str(error)) from None
    if not event.error:
        return event
    status = 500
    if isinstance(event.error, dict) and isinstance(event.error.get("code"), int):
        status = event.error["code"]
    raise failure_for_status(status, event.error)
