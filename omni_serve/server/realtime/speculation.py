"""Work on a turn that may be over, done while the silence that would confirm it runs."""

import asyncio
import contextlib
from typing import TYPE_CHECKING, Any

from omni_serve.client.stream import Stream
from omni_serve.errors import OmniError
from omni_serve.server.realtime.conversation import Item, Part
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.history import History
from omni_serve.server.realtime.settings import Settings, request, to_answer
from omni_serve.server.service import Service

if TYPE_CHECKING:
    from omni_serve.server.realtime.history import Transcribing

_HOLD_SECONDS = 10.0
_TEXT_SECONDS = 1.0
"""The session reads no audio while it waits for the words, so it does not wait long."""


class HeadStart:
    """Transcribes the turn, then starts its reply and leaves it unread. The client sees nothing.

    A response takes the reply over only if it would have made the very same request, so whatever
    the client changes in the meantime, it cannot get a stale answer.
    """

    def __init__(
        self,
        service: Service,
        history: History,
        settings: Settings,
        item_id: str,
        wav: bytes,
        answer: bool,
    ) -> None:
        self.response_id = new_id("resp")
        self._service, self._history, self._settings = service, history, settings
        self._transcribing = history.transcribe(wav, item_id, settings)
        self._request: dict[str, Any] | None = None
        self._stream: Stream | None = None
        turn = Item(item_id, role="user", parts=[Part("input_audio", data=wav)])
        self._task = asyncio.create_task(self._answer(turn)) if answer else None

    async def text(self) -> str | None:
        """What was said, if the listener can tell soon."""
        if not (task := self._transcribing):
            return None
        done, _ = await asyncio.wait([task], timeout=_TEXT_SECONDS)
        return task.result().text if done and not task.exception() else None

    def transcription(self) -> "Transcribing | None":
        """The turn is over: hand its transcription on, and start nothing more."""
        if self._task:
            self._task.cancel()
        task, self._transcribing = self._transcribing, None
        return None if task and task.done() and task.exception() else task

    def reply(self, wanted: dict[str, Any]) -> Stream | None:
        stream = None
        if wanted == self._request:
            stream, self._stream = self._stream, None
        self.discard()
        return stream

    def discard(self) -> None:
        for running in (self._task, self._transcribing, self._stream):
            if running:
                running.cancel()
        self._stream = None

    async def _answer(self, turn: Item) -> None:
        # If the turn is over, the real request meets the same error, and reports it.
        with contextlib.suppress(OmniError):
            if task := self._transcribing:
                if not (text := (await asyncio.shield(task)).text.strip()):
                    return
                turn.parts = [Part("input_audio", text)]
            items = [*self._history.conversation.items, turn]
            items = to_answer(self._settings, items, self._service)
            await self._history.settled(items)
            self._request = request(self._settings, items, self._service)
            self._stream = self._service.omni.stream(**self._request, request_id=self.response_id)
            # If the client's audio stops in the pause, the reply must not keep a listener's place.
            patience = self._service.omni.pipeline.limits.slow_client_seconds
            await asyncio.sleep(min(_HOLD_SECONDS, patience / 2))
            self._stream.cancel()
            self._stream = None
