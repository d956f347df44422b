"""A Realtime session: the state of one connection, and what each client event does to it."""

import asyncio
from collections.abc import Sequence
from typing import Any

from omni_serve.audio import encode
from omni_serve.errors import InvalidRequest, Overloaded, Unavailable
from omni_serve.server import request_log
from omni_serve.server.media import MediaLoader
from omni_serve.server.parsing import check_json, read_json
from omni_serve.server.realtime import events, input_audio
from omni_serve.server.realtime.conversation import (
    ROOT_ID,
    Conversation,
    ConversationItem,
    ConversationSize,
    ItemPart,
)
from omni_serve.server.realtime.events import (
    Outbox,
    RealtimeError,
    ResponseCreateParams,
    error_fields,
    new_id,
)
from omni_serve.server.realtime.input_audio import InputAudioBuffer
from omni_serve.server.realtime.response import RealtimeResponse, SpeculativeResponse, default_input
from omni_serve.server.realtime.settings import (
    SessionSettings,
    apply_update,
    settings_for_response,
)
from omni_serve.server.realtime.transcription import InputTranscriber
from omni_serve.server.service import Service
from omni_serve.server.throttle import LoopThrottle

_MAX_RESPONSES = 128
_MAX_RUNNING_OUT_OF_BAND = 4
"""Further out-of-band responses wait in order. Some clients ask for every sentence of a long text
at once, and play them in turn. If all of those ran together, the pipeline would refuse most."""
_TRUNCATE_TOLERANCE_MS = 100
"""A client's playback clock may run this far beyond the end of a reply's audio."""
_DECODE_CHUNK_SECONDS = 10
_CONTENT_TYPES_BY_ROLE = {
    "system": ("input_text",),
    "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}


class RealtimeSession:
    """Handles one client's events, one at a time. Responses run beside that, each in its own task.

    The session never touches the socket. Whatever the client is to see goes into `outbox`.
    """

    def __init__(
        self,
        service: Service,
        session_id: str,
        settings: SessionSettings,
        warnings: Sequence[str] = (),
    ) -> None:
        """The `warnings` are about the `settings`, and go out with `session.created`."""
        self.id = session_id
        self.outbox = Outbox()
        self.settings = settings
        self._service = service
        self._limits = service.omni.pipeline.limits
        self._conversation = Conversation(self._limits, self.outbox)
        self._transcriber = InputTranscriber(service.omni, self.outbox)
        self._input_audio = InputAudioBuffer(
            service, self, self._conversation, self._transcriber, self.outbox
        )
        self._responses: dict[str, RealtimeResponse] = {}
        """The responses that are in progress, by id."""
        self._out_of_band_slots = asyncio.Semaphore(_MAX_RUNNING_OUT_OF_BAND)
        self._response_ended = asyncio.Event()
        self._has_unanswered_turn = False
        """Whether a turn has ended during a response that it was not allowed to interrupt."""
        self._send_session("session.created", warnings)

    # Calls from the route.

    async def handle(self, frame: bytes | None) -> None:
        """Act on a text frame's UTF-8, or refuse a binary frame, which is given as None.

        Any failure becomes an `error` event, and the session goes on.
        """
        event_id = None
        throttle = LoopThrottle()
        try:
            if frame is None:
                raise InvalidRequest("send each event as JSON in a text frame, audio as base64")
            event = await read_json(frame, self._limits)
            if not isinstance(event, dict):
                raise InvalidRequest("an event is a JSON object")
            # The id is read before any check, so that an error can say which event it is about.
            given_id = event.get("event_id")
            if isinstance(given_id, str):
                event_id = given_id[: events.MAX_EVENT_ID_CHARS]
            check_json(event, self._limits)
            await throttle.rest()  # Parsing a large event may have held the event loop for long.
            await self._dispatch(event)
        except Exception as error:
            self.send_error(error, event_id)

    async def wait_until_idle(self) -> None:
        """Wait until no response is in progress, and the client has been sent every event."""
        while self._responses:
            self._response_ended.clear()
            await self._response_ended.wait()
        await self.outbox.wait_until_empty()

    def close(self) -> None:
        """Cancel all of the session's work, because its connection has ended."""
        self._has_unanswered_turn = False
        self._input_audio.close()
        self._transcriber.close()
        for response in list(self._responses.values()):
            response.cancel("client_cancelled")

    # Calls from the input audio buffer, as it detects turns.

    @property
    def is_responding(self) -> bool:
        """Whether a response is writing to the conversation."""
        return self._conversation_response() is not None

    def interrupt(self) -> None:
        """Stop the reply because the user has begun to speak, and cut it to what they have heard.

        Audio is sent faster than it plays, so replies that are already done may be cut too.
        """
        self._has_unanswered_turn = False  # The turn that now begins will bring a response.
        # This comes before the cancel, after which the running reply no longer counts as playing.
        played_ms = self._conversation.played_ms_of_unfinished_replies()
        response = self._conversation_response()
        if response:
            response.cancel("turn_detected")
        for item, audio_end_ms in played_ms.items():
            self._conversation.truncate(item, audio_end_ms)

    def respond_to_turn(self, speculative: SpeculativeResponse | None = None) -> None:
        """Answer the turn that has just been committed, as soon as no other response is writing.

        The `speculative` response is either passed on to the real one or cancelled.
        """
        self._has_unanswered_turn = self.is_responding
        if not self._has_unanswered_turn:
            try:
                self._start_response(ResponseCreateParams(), speculative=speculative)
                return
            except (InvalidRequest, Overloaded, Unavailable) as error:
                self.send_error(error)
        if speculative:
            speculative.cancel()

    def send_error(self, error: Exception, event_id: str | None = None) -> None:
        """Send an `error` event. `event_id` is that of the client's event that caused it."""
        fields = error_fields(error, self.id)
        self.outbox.put("error", error={**fields, "event_id": event_id})
        request_log.write(f"{self.id} refused an event", reason=request_log.current().reason)

    # The client's events.

    async def _dispatch(self, event: dict[str, Any]) -> None:
        """Validate an event with the model for its type, and pass it to its handler."""
        events.refuse_beta_event(event)
        event_type = event.get("type")
        match event_type:
            case "input_audio_buffer.append":
                append = events.InputAudioBufferAppendEvent.checked(event)
                await self._input_audio.append(append.audio)
            case "input_audio_buffer.commit":
                events.ClientEvent.checked(event)
                self._input_audio.commit()
            case "input_audio_buffer.clear":
                events.ClientEvent.checked(event)
                self._input_audio.clear()
            case "session.update":
                await self._update_session(events.SessionUpdateEvent.checked(event))
            case "conversation.item.create":
                await self._create_item(events.ConversationItemCreateEvent.checked(event))
            case "conversation.item.retrieve":
                self._retrieve_item(events.ConversationItemEvent.checked(event))
            case "conversation.item.delete":
                self._delete_item(events.ConversationItemEvent.checked(event))
            case "conversation.item.truncate":
                self._truncate_item(events.ConversationItemTruncateEvent.checked(event))
            case "response.create":
                await self._create_response(events.ResponseCreateEvent.checked(event))
            case "response.cancel":
                self._cancel_response(events.ResponseCancelEvent.checked(event))
            case _:
                message = f"this server takes no event of the type {event_type!r:.100}"
                raise RealtimeError("invalid_event", message, "type")

    async def _update_session(self, event: events.SessionUpdateEvent) -> None:
        settings, warnings = await apply_update(self.settings, event.session, self._service)
        self.settings = settings
        self._input_audio.on_settings_changed()
        self._send_session("session.updated", warnings)

    def _send_session(self, event_type: str, warnings: Sequence[str]) -> None:
        fields: dict[str, Any] = {"session": {"id": self.id, **self.settings.to_json()}}
        if warnings:
            fields["warnings"] = warnings
        self.outbox.put(event_type, **fields)

    async def _create_item(self, event: events.ConversationItemCreateEvent) -> None:
        parser = ItemParser(self._service, self.settings.audio.input.format)
        item = await parser.parse(event.item, "item", self._conversation.items)
        self._conversation.insert(item, event.previous_item_id, self.settings.may_drop_items)
        self._conversation.send_added(item)
        self._conversation.send_done(item)
        self._transcriber.transcribe_item(item, self.settings)

    def _retrieve_item(self, event: events.ConversationItemEvent) -> None:
        item = self._conversation.find(event.item_id, "item_id", "item_retrieve_invalid_item_id")
        self.outbox.put("conversation.item.retrieved", item=item.to_json())

    def _delete_item(self, event: events.ConversationItemEvent) -> None:
        item = self._conversation.find(event.item_id, "item_id", "item_delete_invalid_item_id")
        self._cancel_response_writing(item)
        self._conversation.delete([item])

    def _truncate_item(self, event: events.ConversationItemTruncateEvent) -> None:
        item = self._conversation.find(event.item_id, "item_id", "item_truncate_invalid_item_id")
        if item.playback is None:
            message = "only a reply that this session spoke can be truncated"
            raise RealtimeError("unsupported_content_type", message, "item_id")
        sent_ms = round(1000 * item.playback.sent_seconds)
        if event.audio_end_ms > sent_ms + _TRUNCATE_TOLERANCE_MS:
            raise InvalidRequest(f"the item has only {sent_ms} ms of audio", "audio_end_ms")
        self._cancel_response_writing(item)
        self._conversation.truncate(item, event.audio_end_ms)

    async def _create_response(self, event: events.ResponseCreateEvent) -> None:
        params = event.response
        items = None
        if params.input is not None:
            items = await self._parse_response_input(params.input)
        self._start_response(params, items)

    async def _parse_response_input(
        self, item_params: Sequence[events.ItemParam | events.ItemReferenceParam]
    ) -> list[ConversationItem]:
        max_messages = self._limits.max_messages
        if len(item_params) > max_messages:
            message = f"input has more than {max_messages} items (limits.max_messages)"
            raise InvalidRequest(message, "response.input")

        parser = ItemParser(self._service, self.settings.audio.input.format)
        throttle = LoopThrottle()
        items: list[ConversationItem] = []
        for index, given in enumerate(item_params):
            param = f"response.input[{index}]"
            if isinstance(given, events.ItemReferenceParam):
                items.append(self._conversation.find(given.id, f"{param}.id"))
            else:
                items.append(await parser.parse(given, param, items))
            await throttle.rest()

        # The event's size is no bound, because references can repeat a large item many times.
        limit_name = ConversationSize(items).exceeded_limit(self._limits)
        if limit_name:
            message = f"the items add up to more than limits.{limit_name}"
            raise InvalidRequest(message, "response.input")
        return items

    def _cancel_response(self, event: events.ResponseCancelEvent) -> None:
        if event.response_id:
            response = self._responses.get(event.response_id)
            message = f"no response {event.response_id!r} is in progress"
        else:
            response = self._conversation_response()
            message = "no response of the conversation is in progress"
        if response is None:
            raise RealtimeError("response_cancel_not_active", message, "response_id")
        response.cancel("client_cancelled")

    # The responses in progress.

    def _start_response(
        self,
        params: ResponseCreateParams,
        items: list[ConversationItem] | None = None,
        speculative: SpeculativeResponse | None = None,
    ) -> None:
        """Start a response to the items, which by default are those of the conversation."""
        service = self._service
        is_out_of_band = params.conversation == "none"
        if service.drain_expired.is_set():
            raise Unavailable("the server is stopping")
        active = self._conversation_response()
        if active and not is_out_of_band:
            message = f"the conversation has a response in progress already: {active.id}"
            raise RealtimeError("conversation_already_has_active_response", message)
        if len(self._responses) >= _MAX_RESPONSES:
            raise Overloaded(f"this session has {_MAX_RESPONSES} responses in progress already")
        settings = settings_for_response(self.settings, params, service)

        slots = None
        if is_out_of_band:
            held_input_size = sum(other.input_size for other in self._responses.values())
            if held_input_size > self._limits.max_body_bytes:
                message = "this session's responses hold more input than limits.max_body_bytes"
                raise Overloaded(message)
            slots = self._out_of_band_slots
        if items is None:
            items = default_input(self._conversation.items, settings, service)

        response = RealtimeResponse(
            service, self._conversation, self.outbox, settings, params, speculative
        )
        self._responses[response.id] = response
        response.start(items, slots, self._on_response_done)

    def _on_response_done(self, response: RealtimeResponse) -> None:
        del self._responses[response.id]
        self._response_ended.set()
        if self._has_unanswered_turn and not response.is_out_of_band:
            # Whatever cancelled this response may be about to truncate or delete its message, and
            # the next response has to see that.
            asyncio.get_running_loop().call_soon(self._respond_to_unanswered_turn)

    def _respond_to_unanswered_turn(self) -> None:
        if self._has_unanswered_turn:
            self.respond_to_turn()

    def _conversation_response(self) -> RealtimeResponse | None:
        """Return the response that is writing to the conversation. There is at most one."""
        for response in self._responses.values():
            if not response.is_out_of_band:
                return response
        return None

    def _cancel_response_writing(self, item: ConversationItem) -> None:
        """Cancel the response that is still writing this item, if there is one."""
        response = self._conversation_response()
        if response and response.output.message is item:
            response.cancel("client_cancelled")


class ItemParser:
    """Checks the items in one client event, and loads their audio and images.

    Each method's `param` is the place of its argument in the event, for errors to name.
    """

    def __init__(self, service: Service, audio_format: events.AudioFormat) -> None:
        self._service = service
        self._limits = service.omni.pipeline.limits
        self._audio_format = audio_format
        self._media_loader = MediaLoader(service.options, self._limits)
        self._num_audio_bytes = 0
        """The size of all the event's audio once it is decoded. Decoding quadruples G.711."""

    async def parse(
        self, given: events.ItemParam, param: str, earlier_items: Sequence[ConversationItem]
    ) -> ConversationItem:
        """Return the item. A function's output must have its call among the `earlier_items`."""
        item = ConversationItem(given.id or new_id("item"), given.type)
        if item.id == ROOT_ID:
            raise InvalidRequest('"root" stands for the start of the conversation', f"{param}.id")

        if isinstance(given, events.MessageParam):
            item.role = given.role
            for index, content in enumerate(given.content):
                part = await self._parse_content(content, given.role, f"{param}.content[{index}]")
                item.parts.append(part)
            return item

        call_id = given.call_id or new_id("call")
        item.function_fields = given.model_dump(exclude={"id", "type"})
        item.function_fields["call_id"] = call_id
        if isinstance(given, events.FunctionCallOutputParam):
            calls = [other for other in earlier_items if other.type == "function_call"]
            if not any(call.function_fields["call_id"] == call_id for call in calls):
                message = f"no function call has the call_id {call_id!r}"
                raise RealtimeError("invalid_tool_call_id", message, f"{param}.call_id")
        return item

    async def _parse_content(self, content: events.ContentParam, role: str, param: str) -> ItemPart:
        allowed_types = _CONTENT_TYPES_BY_ROLE[role]
        if content.type not in allowed_types:
            message = f"a message of the {role} takes {' or '.join(allowed_types)}"
            raise InvalidRequest(message, f"{param}.type")

        if content.type in ("input_text", "output_text"):
            return ItemPart(content.type, _required(content.text, f"{param}.text"))
        if content.type == "input_image":
            url = _required(content.image_url, f"{param}.image_url")
            if "image" not in self._service.omni.prompts:
                raise InvalidRequest(f"{param}: this model does not take image input", param)
            image = await self._media_loader.from_url(url, f"{param}.image_url")
            return ItemPart(content.type, data=image)
        if content.type == "input_audio" and content.audio:
            wav = await self._decode_audio(content.audio, f"{param}.audio")
            return ItemPart(content.type, content.transcript, wav)
        # A client that restores an earlier conversation has only the transcripts of its audio.
        return ItemPart(content.type, _required(content.transcript, f"{param}.transcript"))

    async def _decode_audio(self, audio_base64: str, param: str) -> bytes:
        """Return audio in the session's input format as a wav file."""
        data = await input_audio.read_audio_field(audio_base64, param, self._service)
        bytes_per_second = self._audio_format.bytes_per_second
        if 1000 * len(data) > input_audio.max_audio_ms(self._limits) * bytes_per_second:
            raise input_audio.audio_too_long(self._limits, param)
        self._num_audio_bytes += len(data) * 2 * input_audio.SAMPLE_RATE // bytes_per_second
        if self._num_audio_bytes > self._limits.max_media_bytes:
            message = "the audio of these items adds up to more than limits.max_media_bytes"
            raise InvalidRequest(message, param)

        decoder = input_audio.PcmDecoder(self._audio_format)
        chunk_bytes = _DECODE_CHUNK_SECONDS * bytes_per_second
        pcm = bytearray()
        for start in range(0, len(data), chunk_bytes):
            samples = await asyncio.to_thread(decoder.feed, data[start : start + chunk_bytes])
            pcm += samples.tobytes()
        return encode.wav(pcm, input_audio.SAMPLE_RATE)


def _required(value: str | None, param: str) -> str:
    if value is None:
        raise InvalidRequest(f"{param} is required", param)
    return value
