"""Streams for models that schedule themselves, such as vLLM or a remote server.

Each request is a coroutine on a background thread, and the stage's steps collect what it has put.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

Put = Callable[[Any], Awaitable[None]]
"""Hands one item of a request to the stage."""
ResultT = TypeVar("ResultT")

BUFFERED_ITEMS = 1024
"""When this many of a request's items wait for a step, `put` waits too."""
_RECHECK_SECONDS = 0.1
_SIGN_OF_LIFE_SECONDS = 5.0


@dataclass
class _RequestStream:
    items: deque[Any] = field(default_factory=deque)
    stepped_at: float = field(default_factory=time.monotonic)
    task: Future[None] = field(init=False)


class Streams:
    """Runs one coroutine for each request. Call it from the stage's thread only."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._streams: dict[str, _RequestStream] = {}
        self._waking = False
        self._progress_at = 0.0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="streams", daemon=True).start()

    def start(self, coroutine: Coroutine[None, None, ResultT]) -> Future[ResultT]:
        """Run a coroutine on the background thread."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def open(self, id: str, run: Callable[[Put], Awaitable[None]]) -> None:
        """Steps give what `run` puts, and then the exception that ends it, if one does."""
        stream = self._streams[id] = _RequestStream()
        stream.task = self.start(self._run(run, partial(self._put, stream)))

    def __contains__(self, id: str) -> bool:
        return id in self._streams

    def ready(self, id: str) -> bool:
        stream = self._streams.get(id)
        if stream is None:
            return False
        # A request that queues while others advance takes an empty step now and then. Otherwise
        # the stage would take it for stuck.
        return bool(stream.items) or self._progress_at - stream.stepped_at > _SIGN_OF_LIFE_SECONDS

    def step(self, ids: Sequence[str]) -> dict[str, Any]:
        """The next item of each request that has one."""
        items = {}
        for id in ids:
            stream = self._streams.get(id)
            if stream:
                stream.stepped_at = time.monotonic()
                if stream.items:
                    items[id] = stream.items.popleft()
        return items

    def drop(self, id: str) -> None:
        stream = self._streams.pop(id, None)
        if stream:
            stream.task.cancel()

    async def _run(self, run: Callable[[Put], Awaitable[None]], put: Put) -> None:
        try:
            await run(put)
        except Exception as error:
            await put(error)

    async def _put(self, stream: _RequestStream, item: object) -> None:
        while len(stream.items) >= BUFFERED_ITEMS:
            await asyncio.sleep(_RECHECK_SECONDS)
        stream.items.append(item)
        if not self._waking:
            # Wake the stage once for all the tokens of one of the model's steps.
            self._waking = True
            self._loop.call_soon(self._wake_stage)

    def _wake_stage(self) -> None:
        self._waking = False
        self._progress_at = time.monotonic()
        self._wake()
