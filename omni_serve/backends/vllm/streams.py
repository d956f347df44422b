"""vLLM schedules itself. Its event loop runs on a thread, and tokens wait here for the stage."""

import asyncio
import logging
import os
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

log = logging.getLogger("omni_serve")

_WATCH_SECONDS = 0.5
_SIGN_OF_LIFE_SECONDS = 5.0


@dataclass
class _Stream:
    items: deque[Any] = field(default_factory=deque)
    """vLLM cannot pause a request, so up to `max_tokens` small items gather here."""
    heard_at: float = field(default_factory=time.monotonic)
    task: Future[None] | None = None


class Streams:
    """Runs one async generator for each request. Call it from the stage's thread only."""

    def __init__(self, llm: Any, wake: Callable[[], None]) -> None:
        self._llm, self._wake = llm, wake
        self._streams: dict[str, _Stream] = {}
        self._waking = False
        self._progress_at = 0.0
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="vllm", daemon=True).start()
        self._watcher = asyncio.run_coroutine_threadsafe(self._watch(), self._loop)

    def call(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run it on vLLM's loop, and wait."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def open(self, id: str, source: AsyncGenerator[Any, None]) -> None:
        self.drop(id)
        stream = self._streams[id] = _Stream()
        stream.task = asyncio.run_coroutine_threadsafe(self._pump(source, stream), self._loop)

    def __contains__(self, id: str) -> bool:
        return id in self._streams

    def ready(self, id: str) -> bool:
        stream = self._streams[id]
        # A request that queues inside a working vLLM takes an empty step now and then. Otherwise
        # the stage would take it for stuck.
        return bool(stream.items) or self._progress_at - stream.heard_at > _SIGN_OF_LIFE_SECONDS

    def take(self, id: str) -> Any:
        """The next item, the exception that ended the source, or None."""
        stream = self._streams[id]
        stream.heard_at = time.monotonic()
        return stream.items.popleft() if stream.items else None

    def drop(self, id: str) -> None:
        """Closing AsyncLLM's generator is what aborts a request."""
        if (stream := self._streams.pop(id, None)) and stream.task:
            stream.task.cancel()

    async def _pump(self, source: AsyncGenerator[Any, None], stream: _Stream) -> None:
        try:
            async with aclosing(source):
                async for item in source:
                    self._put(stream, item)
        except Exception as error:
            self._exit_if_dead()
            self._put(stream, error)

    def _put(self, stream: _Stream, item: Any) -> None:
        stream.items.append(item)
        if not self._waking:
            # Wake the stage once for all the tokens of one of vLLM's steps.
            self._waking = True
            self._loop.call_soon(self._wake_stage)

    def _wake_stage(self) -> None:
        self._waking, self._progress_at = False, time.monotonic()
        self._wake()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            self._exit_if_dead()

    def _exit_if_dead(self) -> None:
        """A dead vLLM stays dead. The supervisor restarts the stage and resumes its requests."""
        if self._llm.errored:
            log.error("vLLM's engine has died, so its stage ends")
            os._exit(1)
