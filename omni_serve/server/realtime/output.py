"""The items that one response makes, and their events."""

import time
from collections.abc import Sequence
from typing import Any

from omni_serve.audio import g711
from omni_serve.server.realtime.conversation import Item, Part
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.history import History
from omni_serve.server.realtime.outbox import Outbox
from omni_serve.server.realtime.playback import Playback
from omni_serve.server.realtime.settings import Settings
from omni_serve.types.results import Word

DELTA_SECONDS = 0.1
"""Audio leaves in pieces no longer than this: what has been handed to the socket cannot be
taken back."""


class Output:
    def __init__(
        self,
        response_id: str,
        settings: Settings,
        outbox: Outbox,
        history: History | None,
    ) -> None:
        """`history` is None for a response outside the conversation."""
        self.items: list[Item] = []
        self.message: Item | None = None
        self._id, self._settings = response_id, settings
        self._outbox, self._history = outbox, history
        # The reply follows what it answers, even if the client adds items before it begins.
        self._last = history.conversation.items[-1:] if history else []
        self._playback = Playback(settings.audio.output.speed)
        self._new_words: list[Word] = []
        self._where: dict[str, Any] = {}
        self._text_event = "output_audio_transcript" if settings.speaks else "output_text"

    def text(self, delta: str) -> None:
        self._playback.text += delta
        if self.message is None:
            if not self._playback.text.strip():
                return  # Space around a function call is no message.
            self.message, delta = self._open(), self._playback.text
        self.message.parts[0].text = self._playback.text
        self._outbox.put(f"response.{self._text_event}.delta", **self._where, delta=delta)

    def begin(self) -> None:
        """For a reply in speech alone, which has no text to open its message."""
        self.message = self.message or self._open()

    async def audio(self, pcm: bytes, words: Sequence[Word]) -> None:
        if self.message is None:
            return  # A reply with nothing to say is a moment of silence.
        format = self._settings.audio.output.format
        self._playback.words += words
        self._new_words += words
        size = 2 * int(DELTA_SECONDS * format.sample_rate)
        for at in range(0, len(pcm), size):
            await self._outbox.empty()
            piece = pcm[at : at + size]
            self._playback.sent(len(piece) / 2 / format.sample_rate, time.monotonic())
            spans = [
                {"word": word.text, "start": round(word.start, 3), "end": round(word.end, 3)}
                for word in self._new_words
            ]
            self._new_words = []
            self._outbox.put(
                "response.output_audio.delta",
                **self._where,
                delta=g711.compress(piece, format.law) if format.law else piece,
                **({"words": spans} if spans else {}),
            )

    def call(self, function: dict[str, Any]) -> None:
        name, arguments = function["name"], function["arguments"]
        called = any(item.type == "function_call" for item in self.items)
        if called and not self._settings.parallel_tool_calls:
            return
        call = {"call_id": new_id("call"), "name": name, "arguments": ""}
        item = Item(new_id("item"), "function_call", call=call, status="in_progress")
        where = {**self._add(item), "call_id": call["call_id"]}
        call["arguments"] = arguments
        self._outbox.put("response.function_call_arguments.delta", **where, delta=arguments)
        self._outbox.put(
            "response.function_call_arguments.done", **where, name=name, arguments=arguments
        )
        self._done(item, "completed")

    def close(self, status: str) -> None:
        """`status` is the response's."""
        if (item := self.message) is None:
            return
        playback = self._playback
        playback.whole = status in ("completed", "incomplete")
        if self._settings.speaks:
            self._outbox.put("response.output_audio.done", **self._where)
        part = self._part()
        written = {key: value for key, value in part.items() if key != "type"}
        self._outbox.put(f"response.{self._text_event}.done", **self._where, **written)
        self._outbox.put("response.content_part.done", **self._where, part=part)
        if item.playback and status == "cancelled":
            item.cut(playback.position(time.monotonic()))
        elif item.playback and status == "failed":
            item.parts[0].text = playback.heard(playback.seconds)
        self._done(item, "completed" if status == "completed" else "incomplete")

    def _open(self) -> Item:
        item = Item(new_id("item"), role="assistant", status="in_progress")
        self._where = {**self._add(item), "content_index": 0}
        item.parts = [Part("output_audio" if self._settings.speaks else "output_text", "")]
        if self._settings.speaks and self._history:
            # The client plays it after the replies that it is playing now.
            earlier = (other.playback for other in self._history.conversation.items)
            self._playback.dry_at = max((p.dry_at for p in earlier if p), default=0.0)
            item.playback = self._playback
        self._outbox.put("response.content_part.added", **self._where, part=self._part(""))
        return item

    def _part(self, text: str | None = None) -> dict[str, str]:
        text = self._playback.text if text is None else text
        if self._settings.speaks:
            return {"type": "audio", "transcript": text}
        return {"type": "text", "text": text}

    def _add(self, item: Item) -> dict[str, Any]:
        where = {"response_id": self._id, "output_index": len(self.items)}
        if self._history:
            there = self._history.conversation.items
            after = next((last.id for last in self._last if last in there), None)
            self._history.add(item, self._settings, after if self._last else "root")
        self.items.append(item)
        self._last = [item]
        self._outbox.put("response.output_item.added", **where, item=item.wire())
        if self._history:
            self._history.announce(item, "added")
        return {**where, "item_id": item.id}

    def _done(self, item: Item, status: str) -> None:
        item.status = status
        if self._history:
            self._history.announce(item, "done")
        self._outbox.put(
            "response.output_item.done",
            response_id=self._id,
            output_index=self.items.index(item),
            item=item.wire(),
        )
