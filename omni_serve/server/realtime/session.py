"""One connection: what each of the client's events does."""

import asyncio
import contextlib
from typing import Any

from omni_serve.errors import InvalidRequest, Overloaded, Unavailable
from omni_serve.server import request_log
from omni_serve.server.pace import Pace
from omni_serve.server.parsing import check_json, read_json
from omni_serve.server.realtime import events, settings
from omni_serve.server.realtime.beta import refuse_beta
from omni_serve.server.realtime.conversation import Item, check_input
from omni_serve.server.realtime.events import Refused, ResponseOptions
from omni_serve.server.realtime.history import History
from omni_serve.server.realtime.input_audio import Ears
from omni_serve.server.realtime.items import Reader
from omni_serve.server.realtime.outbox import Outbox, described
from omni_serve.server.realtime.response import Response
from omni_serve.server.realtime.speculation import HeadStart
from omni_serve.server.service import Service

MAX_RESPONSES = 128
PARALLEL_RESPONSES = 4
"""Of those outside the conversation. A client that sends every sentence of a long text at once
plays them in turn; as so many listeners, most would be refused."""
_CLOCK_SLACK_MS = 100
_NO_TURN_MODEL = "semantic_vad has become server_vad, because the server's turn_model is not loaded"


class Session:
    def __init__(
        self, service: Service, id: str, model: str | None, intent: str | None = None
    ) -> None:
        self.id = id
        self.outbox = Outbox()
        self.settings = settings.initial(service, model, intent)
        self._service, self._limits = service, service.omni.pipeline.limits
        self._history = History(service.omni, self.outbox)
        self._ears = Ears(service, self, self._history, self.outbox)
        self._responses: dict[str, Response] = {}
        self._turns = asyncio.Semaphore(PARALLEL_RESPONSES)
        self._owed = False
        """A turn ended while a reply that it may not interrupt was running."""
        self._idle = asyncio.Event()
        self._show("session.created")

    async def handle(self, message: bytes | None) -> None:
        """`message` is None for a binary frame. Whatever is wrong with it, the session goes on."""
        event_id, pace = None, Pace()
        try:
            if message is None:
                raise InvalidRequest("send each event as JSON in a text frame, audio as base64")
            event = await read_json(message, self._limits)
            if not isinstance(event, dict):
                raise InvalidRequest("an event is a JSON object")
            given_id = event.get("event_id")
            if isinstance(given_id, str):
                event_id = given_id[:512]
            check_json(event, self._limits)
            await pace.rest()
            await self._dispatch(event)
        except Exception as error:
            self.report(error, event_id)

    def report(self, error: Exception, event_id: str | None = None) -> None:
        self.outbox.put("error", error={**described(error, self.id), "event_id": event_id})
        request_log.write(f"{self.id} refused an event", reason=request_log.current().reason)

    async def finish(self) -> None:
        """Wait until no response is running and the client has been sent everything."""
        while self._responses:
            self._idle.clear()
            await self._idle.wait()
        await self.outbox.empty()

    def close(self) -> None:
        self._owed = False
        self._ears.close()
        self._history.close()
        for response in list(self._responses.values()):
            response.cancel("client_cancelled")

    @property
    def answering(self) -> bool:
        return self._reply() is not None

    def interrupt(self) -> None:
        """The user speaks: stop the reply, and forget what they will now never hear."""
        self._owed = False
        playing = self._history.playing()
        if reply := self._reply():
            reply.cancel("turn_detected")
        for item, ms in playing:
            self._history.truncate(item, ms)

    def answer(self, head_start: HeadStart | None = None) -> None:
        """The user's turn is over."""
        self._owed = self.answering
        if not self._owed:
            try:
                return self._respond(ResponseOptions(), None, head_start)
            except (InvalidRequest, Overloaded, Unavailable) as error:
                self.report(error)
        if head_start:
            head_start.discard()

    async def _dispatch(self, event: dict[str, Any]) -> None:
        refuse_beta(event)
        match kind := event.get("type"):
            case "input_audio_buffer.append":
                await self._ears.append(events.Append.checked(event).audio)
            case "input_audio_buffer.commit":
                events.Event.checked(event)
                self._ears.commit()
            case "input_audio_buffer.clear":
                events.Event.checked(event)
                self._ears.clear()
            case "session.update":
                await self._update(events.UpdateSession.checked(event).session)
            case "conversation.item.create":
                await self._create_item(events.CreateItem.checked(event))
            case "conversation.item.retrieve":
                item = self._item(events.AboutItem.checked(event), "retrieve")
                self.outbox.put("conversation.item.retrieved", item=item.wire())
            case "conversation.item.delete":
                item = self._item(events.AboutItem.checked(event), "delete")
                self._stop_writing(item)
                self._history.delete([item])
            case "conversation.item.truncate":
                self._truncate(events.Truncate.checked(event))
            case "response.create":
                options = events.CreateResponse.checked(event).response
                self._respond(options, await self._input(options), None)
            case "response.cancel":
                self._cancel(events.CancelResponse.checked(event).response_id)
            case _:
                message = f"this server takes no event of the type {kind!r:.100}"
                raise Refused("invalid_event", message, "type")

    async def _update(self, changes: dict[str, Any]) -> None:
        new, warnings = settings.updated(self.settings, changes, self._service), []
        asked = new.audio.input.turn_detection
        if isinstance(asked, settings.SemanticVad) and not await self._service.turn_model.ready():
            new.audio.input.turn_detection = asked.by_silence()
            warnings.append(_NO_TURN_MODEL)
        self.settings = new
        self._ears.retune()
        self._show("session.updated", *warnings)

    def _show(self, event: str, *more: str) -> None:
        # An update does not keep the hints of the one before, so each is warned of once.
        warnings = [*self.settings.ignored_field_warnings("session."), *more]
        noted = {"warnings": warnings} if warnings else {}
        self.outbox.put(event, session={"id": self.id, **self.settings.wire()}, **noted)

    def _item(self, event: events.AboutItem, verb: str) -> Item:
        code = f"item_{verb}_invalid_item_id"
        return self._history.conversation.find(event.item_id, "item_id", code)

    async def _create_item(self, event: events.CreateItem) -> None:
        reader = Reader(self._service, self.settings.audio.input.format)
        item = await reader.item(event.item, "item", self._history.conversation.items)
        self._history.add(item, self.settings, event.previous_item_id)
        self._history.announce(item, "added", "done")
        self._history.listen(item, self.settings)

    def _truncate(self, event: events.Truncate) -> None:
        item = self._item(event, "truncate")
        if item.playback is None:
            message = "only a reply that this session spoke can be truncated"
            raise Refused("unsupported_content_type", message, "item_id")
        length = round(1000 * item.playback.seconds)
        if event.audio_end_ms > length + _CLOCK_SLACK_MS:
            raise InvalidRequest(f"the item has only {length} ms of audio", "audio_end_ms")
        self._stop_writing(item)
        self._history.truncate(item, event.audio_end_ms)

    def _stop_writing(self, item: Item) -> None:
        if (reply := self._reply()) and reply.output.message is item:
            reply.cancel("client_cancelled")

    async def _input(self, options: ResponseOptions) -> list[Item] | None:
        if options.input is None:
            return None
        limits = self._limits
        if len(options.input) > limits.max_messages:
            message = f"input has more than {limits.max_messages} items (limits.max_messages)"
            raise InvalidRequest(message, "response.input")
        reader = Reader(self._service, self.settings.audio.input.format)
        items: list[Item] = []
        pace = Pace()
        for index, given in enumerate(options.input):
            param = f"response.input[{index}]"
            if isinstance(given, events.Reference):
                items.append(self._history.conversation.find(given.id, f"{param}.id"))
            else:
                items.append(await reader.item(given, param, items))
            await pace.rest()
        check_input(items, limits)
        return items

    def _respond(
        self, options: ResponseOptions, items: list[Item] | None, head_start: HeadStart | None
    ) -> None:
        if self._service.stopping.is_set():
            raise Unavailable("the server is stopping")
        if options.conversation == "auto" and (reply := self._reply()):
            message = f"the conversation has a response in progress already: {reply.id}"
            raise Refused("conversation_already_has_active_response", message)
        if len(self._responses) >= MAX_RESPONSES:
            raise Overloaded(f"this session has {MAX_RESPONSES} responses in progress already")
        own = settings.for_response(self.settings, options, self._service)
        if items is None:
            items = settings.to_answer(own, self._history.conversation.items, self._service)
        held = sum(other.input_size for other in self._responses.values())
        if options.conversation == "none" and held > self._limits.max_body_bytes:
            raise Overloaded("this session's responses hold more input than limits.max_body_bytes")
        response = Response(self._service, self._history, self.outbox, own, options, head_start)
        self._responses[response.id] = response
        response.start(
            items,
            contextlib.nullcontext() if response.in_conversation else self._turns,
            self._ended,
        )

    def _ended(self, response: Response) -> None:
        del self._responses[response.id]
        self._idle.set()
        if self._owed and response.in_conversation:
            # Later, so that whatever cancelled this reply has finished with its item.
            asyncio.get_running_loop().call_soon(self._answer_if_owed)

    def _answer_if_owed(self) -> None:
        if self._owed:
            self.answer()

    def _cancel(self, id: str | None) -> None:
        response = self._responses.get(id) if id else self._reply()
        if response is None:
            message = f"no response {id!r} is" if id else "no response of the conversation is"
            raise Refused("response_cancel_not_active", f"{message} in progress", "response_id")
        response.cancel("client_cancelled")

    def _reply(self) -> Response | None:
        return next((r for r in self._responses.values() if r.in_conversation), None)
