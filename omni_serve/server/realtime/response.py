"""A response: one request to the pipeline, whose deltas become the events of its output items."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Literal

from omni_serve.audio import g711
from omni_serve.client.stream import Stream
from omni_serve.errors import InvalidRequest, OmniError
from omni_serve.server import request_log
from omni_serve.server.encoding import AsyncEncoder, EncodedDelta, encode_stream, word_to_json
from omni_serve.server.realtime.conversation import (
    ROOT_ID,
    Conversation,
    ConversationItem,
    ItemPart,
    PlaybackTracker,
    TranscriptionTask,
    is_only_noise,
    items_not_yet_read,
    text_to_read,
    wait_for_transcripts,
    without_oldest_turns,
)
from omni_serve.server.realtime.events import Outbox, ResponseCreateParams, error_fields, new_id
from omni_serve.server.realtime.prompt import chat_messages
from omni_serve.server.realtime.settings import SessionSettings, is_speech_only
from omni_serve.server.service import Service
from omni_serve.server.tools import tool_prompt_fields
from omni_serve.server.warnings import Warnings
from omni_serve.types.results import Word

_MAX_DELTA_SECONDS = 0.1
"""Audio deltas are short, since an interruption cannot take back what the socket has been given."""
_MAX_SPECULATION_SECONDS = 10.0
"""A speculative request is cancelled if its turn has neither ended nor gone on after this long."""

ResponseStatus = Literal["in_progress", "completed", "incomplete", "cancelled", "failed"]
CancelReason = Literal["client_cancelled", "turn_detected"]


def default_input(
    items: Sequence[ConversationItem], settings: SessionSettings, service: Service
) -> list[ConversationItem]:
    """Return those of a conversation's items that a response gets if it names no `input`."""
    if is_speech_only(settings, service):
        return items_not_yet_read(items)
    return list(items)


def request_arguments(
    items: Sequence[ConversationItem], settings: SessionSettings, service: Service
) -> dict[str, Any]:
    """Return the arguments of `AsyncOmni.stream` for a response to the items."""
    arguments: dict[str, Any] = {
        "modalities": service.modalities(settings.outputs_audio),
        # The voice is looked up again, because a stored one may have been deleted since it was set.
        "voice": service.voice(settings.audio.output.voice, "session.audio.output.voice"),
        "speed": settings.audio.output.speed,
        **settings.reading_arguments(),
    }
    if settings.allow_voice_tags and service.granted_voices is not None:
        arguments["allow_voice_tags"] = "presets"
    if is_speech_only(settings, service):
        arguments["prompt"] = text_to_read(items)
        arguments["verbatim"] = True
        return arguments

    messages = chat_messages(settings.instructions, items, service.omni.pipeline.limits)
    tool_fields = tool_prompt_fields(settings.tools, settings.tool_choice)
    arguments["prompt"] = {"messages": messages, **tool_fields}
    if settings.max_output_tokens != "inf":
        arguments["sampling"] = {"max_tokens": settings.max_output_tokens}
    return arguments


class SpeculativeResponse:
    """A request that is started in a pause, in case the user's turn is over.

    A turn ends only after some hundreds of milliseconds of silence, in which the models would be
    idle. So the request starts early, and its stream is left unread: the client sees nothing. If
    the user goes on speaking, it is cancelled. If the turn ends, the `RealtimeResponse` takes the
    stream over, but only if it would have made the very same request. So the client cannot get a
    stale answer, whatever it has changed in the meantime.

    The manual and the flags of `omni-serve serve` call this the head start.
    """

    def __init__(
        self,
        service: Service,
        conversation: Conversation,
        settings: SessionSettings,
        turn: ConversationItem,
        transcription: TranscriptionTask | None,
    ) -> None:
        """`turn` is not in the conversation yet. With no `transcription`, its audio is sent."""
        self.response_id = new_id("resp")
        self._service = service
        self._conversation = conversation
        self._settings = settings
        self._arguments: dict[str, Any] | None = None
        self._stream: Stream | None = None
        self._task = asyncio.create_task(self._run(turn, transcription))

    def on_turn_ended(self) -> None:
        """Keep the request if it has started. If it has not, leave that to the real response."""
        self._task.cancel()

    def take_stream(self, arguments: dict[str, Any]) -> Stream | None:
        """Hand over the request if it was made with these arguments, and otherwise cancel it."""
        stream = None
        if arguments == self._arguments:
            stream = self._stream
            self._stream = None
        self.cancel()
        return stream

    def cancel(self) -> None:
        self._task.cancel()
        self._cancel_stream()

    def _cancel_stream(self) -> None:
        if self._stream:
            self._stream.cancel()
        self._stream = None

    async def _run(self, turn: ConversationItem, transcription: TranscriptionTask | None) -> None:
        service = self._service
        # An error is no loss here. If the turn is over, the real response meets it and reports it.
        with contextlib.suppress(OmniError):
            if transcription:
                # Cancelling this task must not cancel the transcription, which the turn needs.
                transcript = await asyncio.shield(transcription)
                if not transcript.text:
                    return
                turn.parts = [ItemPart("input_audio", transcript.text)]
            items = default_input([*self._conversation.items, turn], self._settings, service)
            await wait_for_transcripts(items)
            self._arguments = request_arguments(items, self._settings, service)
            self._stream = service.omni.stream(**self._arguments, request_id=self.response_id)

            # If the client's audio stops in the pause, the turn never ends. The request must then
            # give up its place in the pipeline, and do so before it is dropped as a slow client.
            slow_client_seconds = service.omni.pipeline.limits.slow_client_seconds
            await asyncio.sleep(min(_MAX_SPECULATION_SECONDS, slow_client_seconds / 2))
            self._cancel_stream()


class RealtimeResponse:
    """One response, from `response.created` to `response.done`. Its work is in `_run`."""

    def __init__(
        self,
        service: Service,
        conversation: Conversation,
        outbox: Outbox,
        settings: SessionSettings,
        params: ResponseCreateParams,
        speculative: SpeculativeResponse | None,
    ) -> None:
        """`settings` are the session's, with the overrides in `params` applied already."""
        if speculative:
            self.id = speculative.response_id  # It is also the id of the request in the pipeline.
        else:
            self.id = new_id("resp")
        self.is_out_of_band = params.conversation == "none"
        self.input_size = 0
        """The characters and the bytes of media that its input holds in memory."""
        if self.is_out_of_band:
            self.output = ResponseOutput(self.id, settings, outbox, conversation=None)
        else:
            self.output = ResponseOutput(self.id, settings, outbox, conversation)

        self._service = service
        self._conversation = conversation
        self._earlier_items = list(conversation.items)
        self._outbox = outbox
        self._settings = settings
        self._params = params
        self._speculative = speculative
        self._stream: Stream | None = None
        self._held_call: dict[str, str] | None = None
        """The latest function call, which is sent only once it is known to be whole."""
        self._warnings = Warnings()
        self._created_at = time.monotonic()

    def start(
        self,
        items: list[ConversationItem],
        slots: asyncio.Semaphore | None,
        on_done: Callable[["RealtimeResponse"], None],
    ) -> None:
        """Respond to the items in a new task, which first waits for one of the `slots`, if given.

        `on_done` is called exactly once, however the response ends.
        """
        self._on_done = on_done
        self.input_size = sum(item.num_chars + item.num_media_bytes for item in items)
        self._outbox.put("response.created", response=self._to_json("in_progress"))
        self._task = asyncio.create_task(self._run(items, slots))

    def cancel(self, reason: CancelReason) -> None:
        """End the response now. On return the stages have been told, and no delta can follow."""
        self._task.cancel()
        self._finish("cancelled", reason=reason)

    async def _run(self, items: list[ConversationItem], slots: asyncio.Semaphore | None) -> None:
        try:
            async with slots or contextlib.nullcontext():
                await wait_for_transcripts(items)
                self._check_transcriptions(items)
                # A response with instructions of its own has work, whatever the user last said.
                if self._params.instructions or not is_only_noise(items):
                    await self._generate(items)
        except Exception as error:
            self._finish("failed", error=error)
        else:
            if self._reached_token_limit():
                self._finish("incomplete", reason="max_output_tokens")
            else:
                self._finish("completed")

    def _check_transcriptions(self, items: list[ConversationItem]) -> None:
        """Warn of turns that were not transcribed, and raise if the one to answer is such."""
        for error in _transcription_errors(items[:-1]):
            self._warnings.add([f"an earlier turn was not transcribed: {error}"])
        errors = _transcription_errors(items[-1:])
        if not errors:
            return
        if not self._params.instructions:
            raise errors[0]
        # The response's instructions may be to apologise for the failure, so it goes ahead.
        cause = error_fields(errors[0], self.id)["message"]
        self._warnings.add([f"the last turn was not transcribed: {cause}"])

    async def _generate(self, items: list[ConversationItem]) -> None:
        """Run the request, and send all of its output."""
        first_delta, later_deltas = await self._start_request(items)
        async with contextlib.aclosing(later_deltas):
            await self._send_delta(first_delta)
            async for encoded in later_deltas:
                await self._send_delta(encoded)

        if self._held_call and self._reached_token_limit():
            name = self._held_call["name"]
            self._warnings.add([f"the token limit cut off a call of {name!r:.300}"])
        else:
            self._send_held_call()

    async def _start_request(
        self, items: list[ConversationItem]
    ) -> tuple[EncodedDelta, AsyncGenerator[EncodedDelta, None]]:
        """Start the request with as many of the items as fit. Return its first delta and the rest.

        Only the thinker knows its tokenizer and its context, so the way to find out what fits is to
        try. A refusal comes in place of the first delta.
        """
        kept = items
        refusal: InvalidRequest | None = None
        while True:
            arguments = request_arguments(kept, self._settings, self._service)
            encoder = AsyncEncoder("pcm", self._settings.audio.output.format.sample_rate)
            try:
                self._stream = self._open_stream(arguments)
                deltas = encode_stream(self._stream, encoder, self._warnings)
                first_delta = await anext(deltas)
                break
            except InvalidRequest as error:
                fewer = self._items_for_retry(kept, error)
                if fewer is None:
                    raise
                kept = fewer
                refusal = error

        if refusal:
            self._warnings.add([f"the oldest turns were left out, because {refusal}"])
            if not self.is_out_of_band:
                self._conversation.delete(set(items) - set(kept))
        return first_delta, deltas

    def _open_stream(self, arguments: dict[str, Any]) -> Stream:
        """Take over the speculative request if it is the same as this one, or make a new one."""
        if self._speculative:
            stream = self._speculative.take_stream(arguments)
            if stream:
                return stream
        return self._service.omni.stream(**arguments, request_id=self.id)

    def _items_for_retry(
        self, items: list[ConversationItem], error: InvalidRequest
    ) -> list[ConversationItem] | None:
        """Return fewer items to try after a refusal, or None if the refusal has to stand."""
        settings = self._settings
        blames_the_items = error.param in (None, "messages")
        if not blames_the_items or not settings.may_drop_items:
            return None
        # Nothing is left out of an input that the client chose, or of a text to be read aloud.
        if self._params.input is not None or is_speech_only(settings, self._service):
            return None
        return without_oldest_turns(items, settings.retention_ratio)

    async def _send_delta(self, encoded: EncodedDelta) -> None:
        """Send the text, the function calls and the audio in one of the request's deltas."""
        delta = encoded.delta
        # A call that the token limit cut off looks whole, because the grammar closes its JSON. Only
        # the output that follows a call shows that it was not cut.
        if delta.text.strip() or delta.reasoning:
            self._send_held_call()
        if delta.text:
            await self.output.send_text(delta.text)
        for call in delta.tool_calls:
            self._send_held_call()
            self._held_call = call

        # A message is opened by its first text, which some pipelines do not put out.
        if delta.audio is not None and "text" not in self._service.omni.outputs:
            self.output.open_message()
        await self.output.send_audio(encoded.audio, delta.words)

    def _send_held_call(self) -> None:
        if self._held_call:
            self.output.send_function_call(self._held_call["name"], self._held_call["arguments"])
        self._held_call = None

    def _reached_token_limit(self) -> bool:
        return self._stream is not None and self._stream.finish_reason == "length"

    def _finish(
        self, status: ResponseStatus, reason: str | None = None, error: Exception | None = None
    ) -> None:
        """Stop whatever still runs, and send `response.done`."""
        if self._stream:
            self._stream.cancel()
        if self._speculative:
            self._speculative.cancel()
        self.output.close_message(status)
        # A text that the client cancelled is done with, even if none of it had been spoken yet.
        if self.output.message or reason == "client_cancelled":
            self._mark_input_as_spoken_for()

        status_details: dict[str, Any] | None = None
        log_reason = reason
        if error:
            fields = error_fields(error, self.id)
            del fields["param"]  # OpenAI's errors have none in this place.
            status_details = {"type": status, "error": fields}
            log_reason = request_log.current().reason  # `error_fields` has just noted it.
        elif reason:
            status_details = {"type": status, "reason": reason}

        response = self._to_json(status)
        response["status_details"] = status_details
        response["usage"] = self._usage()
        if self._warnings.all:
            response["warnings"] = self._warnings.all
        self._outbox.put("response.done", response=response)
        request_log.write(f"{self.id} {status}", self._created_at, self._log_voice(), log_reason)
        self._on_done(self)

    def _mark_input_as_spoken_for(self) -> None:
        if self._settings.outputs_audio and not self.is_out_of_band:
            for item in self._earlier_items:
                item.is_spoken_for = True

    def _usage(self) -> dict[str, Any]:
        """Return the thinker's token counts."""
        input_tokens = 0
        output_tokens = 0
        if self._stream:
            input_tokens = self._stream.prompt_tokens
            output_tokens = self._stream.completion_tokens
        return {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
            "input_token_details": {"text_tokens": input_tokens},
            "output_token_details": {"text_tokens": output_tokens},
        }

    def _log_voice(self) -> str | None:
        """Return the voice's name if it is one of the server's. The log holds no client's text."""
        if self._stream and self._stream.voice in self._service.omni.voices:
            return self._stream.voice
        return None

    def _to_json(self, status: ResponseStatus) -> dict[str, Any]:
        settings = self._settings
        audio_output = settings.audio.output.model_dump(exclude={"speed"}, exclude_none=True)
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "output": [item.to_json() for item in self.output.items],
            "conversation_id": None if self.is_out_of_band else self._conversation.id,
            "output_modalities": settings.output_modalities,
            "max_output_tokens": settings.max_output_tokens,
            "audio": {"output": audio_output},
            "metadata": self._params.metadata,
        }


def _transcription_errors(items: Sequence[ConversationItem]) -> list[Exception]:
    parts = [part for item in items for part in item.parts]
    return [part.transcription_error for part in parts if part.transcription_error]


class ResponseOutput:
    """Builds a response's output items, and sends their events in the order that OpenAI does.

    The output is at most one assistant's message, with one content part, and any function calls.
    """

    def __init__(
        self,
        response_id: str,
        settings: SessionSettings,
        outbox: Outbox,
        conversation: Conversation | None,
    ) -> None:
        """The items also go into the `conversation`, which is None for an out-of-band response."""
        self.items: list[ConversationItem] = []
        self.message: ConversationItem | None = None
        self._response_id = response_id
        self._settings = settings
        self._outbox = outbox
        self._conversation = conversation
        self._previous_item: ConversationItem | None = None
        """The item after which the next one goes. A reply has to follow what it answers, even if
        the client adds other items before the reply begins."""
        if conversation and conversation.items:
            self._previous_item = conversation.items[-1]
        self._text = ""
        self._playback = PlaybackTracker(settings.audio.output.speed)
        self._unsent_words: list[Word] = []
        self._part_ids: dict[str, str | int] = {}
        """The fields by which an event names the message's content part."""

    async def send_text(self, delta: str) -> None:
        """Send more of the message's text, which for a spoken message is its transcript."""
        await self._outbox.wait_until_empty()
        self._text += delta
        self._playback.text = self._text
        if self.message is None:
            if not self._text.strip():
                return  # The white space around a function call makes no message.
            delta = self._text
        message = self.open_message()
        message.parts[0].text = self._text
        if self._settings.outputs_audio:
            event_type = "response.output_audio_transcript.delta"
        else:
            event_type = "response.output_text.delta"
        self._outbox.put(event_type, **self._part_ids, delta=delta)

    async def send_audio(self, pcm: bytes, words: Sequence[Word]) -> None:
        """Send 16-bit samples as short deltas, as fast as the client's socket takes them."""
        if self.message is None:
            return  # A reply with no text, such as a function call, yields a moment of silence.
        self._playback.words += words
        self._unsent_words += words
        format = self._settings.audio.output.format
        max_bytes = 2 * int(_MAX_DELTA_SECONDS * format.sample_rate)
        for start in range(0, len(pcm), max_bytes):
            await self._outbox.wait_until_empty()
            audio = pcm[start : start + max_bytes]
            seconds = len(audio) / 2 / format.sample_rate
            self._playback.add_audio(seconds, time.monotonic())
            if format.g711_law:
                audio = g711.compress(audio, format.g711_law)

            fields: dict[str, Any] = {"delta": audio}
            if self._unsent_words:
                fields["words"] = [word_to_json(word) for word in self._unsent_words]
                self._unsent_words = []
            self._outbox.put("response.output_audio.delta", **self._part_ids, **fields)

    def send_function_call(self, name: str, arguments: str) -> None:
        """Send a whole call, whose arguments come as a single delta."""
        has_called = any(item.type == "function_call" for item in self.items)
        if has_called and not self._settings.parallel_tool_calls:
            return
        call_id = new_id("call")
        item = ConversationItem(
            new_id("item"),
            "function_call",
            function_fields={"call_id": call_id, "name": name, "arguments": ""},
            status="in_progress",
        )
        self._add_item(item)
        item.function_fields["arguments"] = arguments
        call_ids = {**self._output_ids(item), "item_id": item.id, "call_id": call_id}
        self._outbox.put("response.function_call_arguments.delta", **call_ids, delta=arguments)
        self._outbox.put(
            "response.function_call_arguments.done", **call_ids, name=name, arguments=arguments
        )
        self._finish_item(item, "completed")

    def open_message(self) -> ConversationItem:
        """Return the assistant's message, after adding it to the output if it is not there yet."""
        if self.message:
            return self.message
        item = ConversationItem(new_id("item"), role="assistant", status="in_progress")
        self._add_item(item)
        self.message = item
        self._part_ids = {**self._output_ids(item), "item_id": item.id, "content_index": 0}

        if self._settings.outputs_audio:
            item.parts = [ItemPart("output_audio", "")]
            if self._conversation:
                # The client plays this reply after those that it is still playing.
                self._playback.ends_at = self._conversation.playback_ends_at()
                item.playback = self._playback
        else:
            item.parts = [ItemPart("output_text", "")]
        self._outbox.put("response.content_part.added", **self._part_ids, part=self._part_json(""))
        return item

    def close_message(self, response_status: ResponseStatus) -> None:
        """Send the message's last events. If it was not all spoken, cut its text to what was."""
        item = self.message
        if item is None:
            return
        part_ids = self._part_ids
        text = self._text
        if self._settings.outputs_audio:
            self._outbox.put("response.output_audio.done", **part_ids)
            self._outbox.put("response.output_audio_transcript.done", **part_ids, transcript=text)
        else:
            self._outbox.put("response.output_text.done", **part_ids, text=text)
        self._outbox.put("response.content_part.done", **part_ids, part=self._part_json(text))

        playback = item.playback
        if playback:
            if response_status == "cancelled":
                item.truncate(playback.played_seconds(time.monotonic()))
            elif response_status == "failed":
                # Nothing tells the client to stop, so it plays all the audio that it was sent.
                item.parts[0].text = playback.text_until(playback.sent_seconds)
            else:
                playback.is_complete = True

        if response_status == "completed":
            self._finish_item(item, "completed")
        else:
            self._finish_item(item, "incomplete")

    def _add_item(self, item: ConversationItem) -> None:
        conversation = self._conversation
        if conversation:
            previous_item_id = self._previous_item_id(conversation)
            conversation.insert(item, previous_item_id, self._settings.may_drop_items)
        self.items.append(item)
        self._previous_item = item
        output_ids = self._output_ids(item)
        self._outbox.put("response.output_item.added", **output_ids, item=item.to_json())
        if conversation:
            conversation.send_added(item)

    def _previous_item_id(self, conversation: Conversation) -> str | None:
        if self._previous_item is None:
            return ROOT_ID
        if self._previous_item in conversation.items:
            return self._previous_item.id
        return None  # It has been deleted, so the next item goes at the end.

    def _finish_item(
        self, item: ConversationItem, status: Literal["completed", "incomplete"]
    ) -> None:
        item.status = status
        if self._conversation:
            self._conversation.send_done(item)
        self._outbox.put("response.output_item.done", **self._output_ids(item), item=item.to_json())

    def _output_ids(self, item: ConversationItem) -> dict[str, str | int]:
        """Return the fields by which an event names an item's place in this response."""
        return {"response_id": self._response_id, "output_index": self.items.index(item)}

    def _part_json(self, text: str) -> dict[str, str]:
        """Return the content part as the `response.content_part` events show it."""
        if self._settings.outputs_audio:
            return {"type": "audio", "transcript": text}
        return {"type": "text", "text": text}
