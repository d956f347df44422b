"""For models that schedule themselves: requests run on a thread, and a step collects."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

Put = Callable[[Any], Awaitable[None]]

BUFFERED_ITEMS = 1024
"""With this many waiting for a step, `put` waits too."""
_RECHECK_SECONDS = 0.1
_SIGN_OF_LIFE_SECONDS = 5.0


@dataclass
class _Stream:
    items: deque[Any] = field(default_factory=deque)
    heard_at: float = field(default_factory=time.monotonic)
    task: Future[None] = field(init=False)


class Streams:
    """Runs one coroutine for each request. Call it from the stage's thread only."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._streams: dict[str, _Stream] = {}
        self._waking = False
        self._progress_at = 0.0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="streams", daemon=True).start()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def open(self, id: str, run: Callable[[Put], Awaitable[None]]) -> None:
        """Steps give what `run` puts, and then the exception that ends it, if one does."""
        stream = self._streams[id] = _Stream()
        stream.task = self.start(self._run(run, partial(self._put, stream)))

    def __contains__(self, id: str) -> bool:
        return id in self._streams

    def ready(self, id: str) -> bool:
        if (stream := self._streams.get(id)) is None:
            return False
        # A request that queues while others advance takes an empty step now and then. Otherwise
        # the stage would take it for stuck.
        return bool(stream.items) or self._progress_at - stream.heard_at > _SIGN_OF_LIFE_SECONDS

    def step(self, ids: Sequence[str]) -> dict[str, Any]:
        """The next item of each request that has one."""
        items = {}
        for id in ids:
            if stream := self._streams.get(id):
                stream.heard_at = time.monotonic()
                if stream.items:
                    items[id] = stream.items.popleft()
        return items

    def drop(self, id: str) -> None:
        if stream := self._streams.pop(id, None):
            stream.task.cancel()

    async def _run(self, run: Callable[[Put], Awaitable[None]], put: Put) -> None:
        try:
            await run(put)
        except Exception as error:
            await put(error)

    async def _put(self, stream: _Stream, item: Any) -> None:
        while len(stream.items) >= BUFFERED_ITEMS:
            await asyncio.sleep(_RECHECK_SECONDS)
        stream.items.append(item)
        if not self._waking:
            # Wake the stage once for all the tokens of one of the model's steps.
            self._waking = True
            self._loop.call_soon(self._wake_stage)

    def _wake_stage(self) -> None:
        self._waking, self._progress_at = False, time.monotonic()
        self._wake()
