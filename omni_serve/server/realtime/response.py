"""One response: a request to the pipeline, from `response.created` to `response.done`."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from typing import Any

from omni_serve.client.stream import Stream
from omni_serve.errors import InvalidRequest
from omni_serve.server import request_log
from omni_serve.server.encoding import AsyncEncoder, EncodedDelta, encode_stream
from omni_serve.server.realtime.conversation import Item, only_noise, shortened
from omni_serve.server.realtime.events import ResponseOptions, new_id
from omni_serve.server.realtime.history import History
from omni_serve.server.realtime.outbox import Outbox, described
from omni_serve.server.realtime.output import Output
from omni_serve.server.realtime.settings import Settings, reads_verbatim, request
from omni_serve.server.realtime.speculation import HeadStart
from omni_serve.server.service import Service
from omni_serve.server.warnings import Warnings


class Response:
    def __init__(
        self,
        service: Service,
        history: History,
        outbox: Outbox,
        settings: Settings,
        options: ResponseOptions,
        head_start: HeadStart | None,
    ) -> None:
        self.id = head_start.response_id if head_start else new_id("resp")
        self.in_conversation = options.conversation == "auto"
        self.output = Output(self.id, settings, outbox, history if self.in_conversation else None)
        self._service, self._history, self._outbox = service, history, outbox
        self._settings, self._options, self._head_start = settings, options, head_start
        self._stream: Stream | None = None
        self._warnings = Warnings()
        self._began = time.monotonic()

    def start(
        self,
        items: list[Item],
        turn: AbstractAsyncContextManager[Any],
        ended: Callable[["Response"], None],
    ) -> None:
        """It runs once it holds `turn`. `ended` is called exactly once."""
        self._ended = ended
        self.input_size = sum(item.chars + item.media_bytes for item in items)
        self._outbox.put("response.created", response=self._wire("in_progress"))
        self._task = asyncio.create_task(self._run(items, turn))

    def cancel(self, reason: str) -> None:
        """When this returns, the stages have been told, and no further delta will be queued."""
        self._task.cancel()
        self._end("cancelled", reason=reason)

    async def _run(self, items: list[Item], turn: AbstractAsyncContextManager[Any]) -> None:
        try:
            async with turn:
                await self._history.settled(items)
                if self._has_work(items):
                    first, rest = await self._begin(items)
                    async with aclosing(rest):
                        await self._relay(first, rest)
        except Exception as error:
            failure = described(error, self.id)
            self._end("failed", error={key: failure[key] for key in ("type", "code", "message")})
        else:
            if self._stream and self._stream.finish_reason == "length":
                self._end("incomplete", reason="max_output_tokens")
            else:
                self._end("completed")

    def _has_work(self, items: list[Item]) -> bool:
        """Instructions of its own are work whatever the user last said. A cough is none."""
        for error in (part.error for item in items[:-1] for part in item.parts if part.error):
            self._warnings.add([f"an earlier turn was not transcribed: {error}"])
        lost = next((part.error for item in items[-1:] for part in item.parts if part.error), None)
        if self._options.instructions:
            if lost:
                cause = described(lost, self.id)["message"]
                self._warnings.add([f"the last turn was not transcribed: {cause}"])
            return True
        if lost:
            raise lost
        return not only_noise(items)

    async def _begin(
        self, items: list[Item]
    ) -> tuple[EncodedDelta, AsyncGenerator[EncodedDelta, None]]:
        """Start the request, with as much of the conversation as the model takes.

        Only the stage knows its tokenizer and its context, so the way to find out is to ask.
        """
        service, settings, kept = self._service, self._settings, items
        whole = self._options.input is None and not reads_verbatim(settings, service)
        retention, refusal = settings.retention if whole else None, ""
        while True:
            arguments = request(settings, kept, service)
            encoder = AsyncEncoder("pcm", settings.audio.output.format.sample_rate)
            try:
                begun = self._head_start and self._head_start.reply(arguments)
                self._stream = begun or service.omni.stream(**arguments, request_id=self.id)
                encoded_deltas = encode_stream(self._stream, encoder, self._warnings)
                first = await anext(encoded_deltas)
            except InvalidRequest as error:
                if retention is None or error.param not in (None, "messages"):
                    raise
                if (fewer := shortened(kept, retention)) is None:
                    raise
                kept, refusal = fewer, str(error)
            else:
                if refusal:
                    self._warnings.add([f"the oldest turns were left out, because {refusal}"])
                if self.in_conversation:
                    self._history.delete(set(items) - set(kept))
                return first, encoded_deltas

    async def _relay(self, first: EncodedDelta, rest: AsyncIterator[EncodedDelta]) -> None:
        output = self.output
        # Only what follows a call shows that it is whole: a grammar closes the JSON of a cut one.
        held: list[dict[str, Any]] = []
        encoded: EncodedDelta | None = first
        while encoded is not None:
            delta = encoded.delta
            if held and (delta.text.strip() or delta.reasoning or delta.tool_calls):
                output.call(held.pop())
            if delta.text:
                await self._outbox.empty()
                output.text(delta.text)
            held += delta.tool_calls
            while len(held) > 1:
                output.call(held.pop(0))
            if delta.audio is not None and "text" not in self._service.omni.outputs:
                output.begin()
            await output.audio(encoded.audio, delta.words)
            encoded = await anext(rest, None)
        for call in held:
            if self._stream and self._stream.finish_reason == "length":
                self._warnings.add([f"the token limit cut off a call of {call['name']!r:.300}"])
            else:
                output.call(call)

    def _end(self, status: str, **details: Any) -> None:
        if self._stream:
            self._stream.cancel()
        if self._head_start:
            self._head_start.discard()
        self.output.close(status)
        taken = self._stream.prompt_tokens if self._stream else 0
        given = self._stream.completion_tokens if self._stream else 0
        response = self._wire(status)
        response["status_details"] = {"type": status, **details} if details else None
        response["usage"] = {
            "input_tokens": taken,
            "output_tokens": given,
            "total_tokens": taken + given,
            "input_token_details": {"text_tokens": taken},
            "output_token_details": {"text_tokens": given},
        }
        if self._warnings.all:
            response["warnings"] = self._warnings.all
        self._outbox.put("response.done", response=response)
        voice = self._stream and self._stream.voice
        voice = voice if voice in self._service.omni.voices else None
        reason = request_log.current().reason if status == "failed" else details.get("reason")
        request_log.write(f"{self.id} {status}", self._began, voice, reason)
        self._ended(self)

    def _wire(self, status: str) -> dict[str, Any]:
        settings = self._settings
        output = settings.audio.output.model_dump(exclude={"speed"}, exclude_none=True)
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "output": [item.wire() for item in self.output.items],
            "conversation_id": self._history.id if self.in_conversation else None,
            "output_modalities": settings.output_modalities,
            "max_output_tokens": settings.max_output_tokens,
            "audio": {"output": output},
            "metadata": self._options.metadata,
        }
