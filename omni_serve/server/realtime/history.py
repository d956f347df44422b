"""The conversation as the client sees it: each change with its events, and speech transcribed."""

import asyncio
import itertools
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from omni_serve.errors import InvalidRequest
from omni_serve.server.realtime.captions import Captions
from omni_serve.server.realtime.conversation import Conversation, Item, Part
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.outbox import Outbox, described
from omni_serve.server.realtime.settings import Settings, Transcription

if TYPE_CHECKING:
    from omni_serve.client.api import AsyncOmni
    from omni_serve.types.results import Transcript

    Transcribing = asyncio.Task[Transcript]

LIVE_TURNS = 3
"""A turn that finds this many waiting was not spoken just now, so it gives way to listeners."""
TELLING_SECONDS = 2.0
"""A shorter turn says too little of the session's language."""
_TRANSCRIPTION = "conversation.item.input_audio_transcription"
_numbers = itertools.count(1)
"""Clients choose the ids of items, and those of requests must differ across sessions."""


class History:
    def __init__(self, omni: "AsyncOmni", outbox: Outbox) -> None:
        self.id = new_id("conv")
        self.conversation = Conversation(omni.pipeline.limits)
        self._omni, self._outbox = omni, outbox
        self._pending: dict[Part, Transcribing] = {}
        self._ear = asyncio.Lock()
        self._language: str | None = None

    def add(self, item: Item, settings: Settings, after: str | None = None) -> None:
        may_drop = settings.retention is not None
        self._dropped(self.conversation.add(item, after, may_drop, self._pending))

    def announce(self, item: Item, *stages: str) -> None:
        previous = self.conversation.before(item)
        for stage in stages:
            self._outbox.put(
                f"conversation.item.{stage}", previous_item_id=previous, item=item.wire()
            )

    def delete(self, items: Iterable[Item]) -> None:
        gone = set(items)
        self._dropped([item for item in self.conversation.items if item in gone])
        self.conversation.items = [item for item in self.conversation.items if item not in gone]

    def truncate(self, item: Item, ms: int) -> None:
        item.cut(ms / 1000)
        self._outbox.put(
            "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=ms
        )

    def playing(self) -> list[tuple[Item, int]]:
        """The replies that the client is still playing, and how far it has got, in ms."""
        now = time.monotonic()
        return [
            (item, int(1000 * item.playback.position(now)))
            for item in self.conversation.items
            if item.playback and (item.playback.dry_at > now or item.status == "in_progress")
        ]

    def transcribe(self, wav: bytes, item_id: str, settings: Settings) -> "Transcribing | None":
        """None if the model hears for itself. A session has one turn transcribed at a time."""
        if "transcript" not in self._omni.outputs:
            return None
        # The id is for logs and traces, which a client's text does not enter.
        name = item_id if item_id.isascii() and item_id.isidentifier() else "item"
        id = f"{name}-{next(_numbers)}"
        priority = "live" if len(self._pending) < LIVE_TURNS else "batch"

        async def in_turn() -> "Transcript":
            async with self._ear:
                hints = self._hints(settings)
                return await self._omni.transcribe(wav, **hints, priority=priority, request_id=id)

        task = asyncio.create_task(in_turn())
        # The failure of a head start that is thrown away concerns no one.
        task.add_done_callback(lambda task: task.cancelled() or task.exception())
        return task

    async def guess(self, wav: bytes, settings: Settings) -> str:
        """The words in a piece of a turn. It gives way to every listener."""
        id, hints = f"partial-{next(_numbers)}", self._hints(settings)
        return (await self._omni.transcribe(wav, **hints, priority="batch", request_id=id)).text

    def caption(self, item_id: str, delta: str) -> None:
        if delta:
            where = {"item_id": item_id, "content_index": 0}
            self._outbox.put(f"{_TRANSCRIPTION}.delta", **where, delta=delta)

    def listen(
        self,
        item: Item,
        settings: Settings,
        begun: "Transcribing | None" = None,
        captions: Captions | None = None,
    ) -> None:
        """Replace the item's audio with its transcript, when that is ready."""
        for index, part in enumerate(item.parts):
            if part.type != "input_audio" or not part.data:
                continue
            report = settings.audio.input.transcription is not None
            where = {"item_id": item.id, "content_index": index} if report else None
            if task := begun or self.transcribe(part.data, item.id, settings):
                self._expect(part, task, where, captions)
            elif where:
                error = InvalidRequest("this pipeline has no listening stage to transcribe with")
                self._outbox.put(f"{_TRANSCRIPTION}.failed", **where, error=described(error, ""))

    async def settled(self, items: Sequence[Item]) -> None:
        """Wait until the items' audio has been transcribed."""
        parts = [part for item in items for part in item.parts]
        if tasks := [self._pending[part] for part in parts if part in self._pending]:
            await asyncio.wait(tasks)

    def close(self) -> None:
        for task in self._pending.values():
            task.cancel()

    def _hints(self, settings: Settings) -> dict[str, Any]:
        options = settings.audio.input.transcription or Transcription()
        hints = options.model_dump(exclude={"model"}, exclude_none=True)
        asr = self._omni.voice_registry.stage_abilities(self._omni.pipeline.tasks.transcribe)
        if "likely_language" in asr.hearing_options:
            hints["likely_language"] = self._language
        return hints

    def _expect(
        self,
        part: Part,
        task: "Transcribing",
        where: dict[str, object] | None,
        captions: Captions | None,
    ) -> None:
        def done(task: "Transcribing") -> None:
            del self._pending[part]
            part.data = None
            if task.cancelled():
                part.error = InvalidRequest("the item was deleted before it was transcribed")
                return
            if isinstance(error := task.exception(), Exception):
                part.error = error
                if where:
                    failure = described(error, "a transcription")
                    self._outbox.put(f"{_TRANSCRIPTION}.failed", **where, error=failure)
                return
            heard = task.result()
            part.text = text = heard.text.strip()
            if text and heard.seconds >= TELLING_SECONDS:
                self._language = heard.language
            if where:
                if delta := captions.rest(text) if captions else text:
                    self._outbox.put(f"{_TRANSCRIPTION}.delta", **where, delta=delta)
                self._outbox.put(
                    f"{_TRANSCRIPTION}.completed",
                    **where,
                    transcript=text,
                    usage={"type": "duration", "seconds": heard.seconds},
                    **({"warnings": heard.warnings} if heard.warnings else {}),
                )

        self._pending[part] = task
        task.add_done_callback(done)

    def _dropped(self, items: Iterable[Item]) -> None:
        for item in items:
            for part in item.parts:
                if part in self._pending:
                    self._pending[part].cancel()
            self._outbox.put("conversation.item.deleted", item_id=item.id)
