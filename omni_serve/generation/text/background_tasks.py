"""Work that grows with a request's size, done on other threads while the stage's steps go on."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_THREADS = 2
"""Of each lane. More would take the cores from the steps."""


class BackgroundTasks:
    """One at a time for each request. Call it from the stage's thread only."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._text = ThreadPoolExecutor(_THREADS, "text")
        self._media = ThreadPoolExecutor(_THREADS, "media")
        self._running: dict[str, Future[Any]] = {}

    def start(self, id: str, work: Callable[[], Any], media: bool = False) -> None:
        """`work` may outlive its request, so it must store nothing. Text never waits for media."""
        self._running[id] = (self._media if media else self._text).submit(work)
        self._running[id].add_done_callback(lambda _: self._wake())

    def __contains__(self, id: str) -> bool:
        return id in self._running

    def ready(self, id: str) -> bool:
        return id in self._running and self._running[id].done()

    def take(self, ids: Sequence[str]) -> dict[str, Any]:
        """What each finished one returned or raised."""
        done = {id: self._running.pop(id) for id in ids if self.ready(id)}
        return {id: future.exception() or future.result() for id, future in done.items()}

    def drop(self, id: str) -> None:
        if future := self._running.pop(id, None):
            future.cancel()
