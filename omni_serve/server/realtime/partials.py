"""Transcribes a turn while it is spoken, with what time the models have to spare."""

import asyncio
import contextlib

from omni_serve.errors import OmniError
from omni_serve.server.realtime.captions import Captions
from omni_serve.server.realtime.history import History
from omni_serve.server.realtime.microphone import Buffer
from omni_serve.server.realtime.settings import Settings


class Partials:
    def __init__(self, history: History, buffer: Buffer, item_id: str) -> None:
        self.captions = Captions(buffer.start)
        self._history, self._buffer, self._item_id = history, buffer, item_id
        self._task: asyncio.Task[None] | None = None

    def keep_up(self, settings: Settings) -> None:
        """More audio has come. One guess runs at a time."""
        idle = self._task is None or self._task.done()
        if idle and (span := self.captions.due(self._buffer.end)):
            wav = self._buffer.wav_until(span[1], since=span[0])
            self._task = asyncio.create_task(self._guess(wav, settings))

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def _guess(self, wav: bytes, settings: Settings) -> None:
        # The turn's own transcription reports an error that lasts, and has all the words.
        with contextlib.suppress(OmniError):
            text = await self._history.guess(wav, settings)
            self._history.caption(self._item_id, self.captions.guessed(text))
