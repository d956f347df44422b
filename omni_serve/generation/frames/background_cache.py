"""Prepares what a talker needs of a voice, once, on a thread beside the talker's steps."""

from collections import Counter
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from cachetools import LRUCache

from omni_serve.generation.torch.placement import use_threads

ValueT = TypeVar("ValueT")


class BackgroundCache(Generic[ValueT]):
    """Keeps the `max_values` most recently used. `wake` is called when one has been computed."""

    def __init__(self, max_values: int, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._executor = ThreadPoolExecutor(1, "voices", initializer=use_threads, initargs=(1,))
        self._futures: LRUCache[Hashable, Future[ValueT]] = LRUCache(max_values)
        self._reference_counts: Counter[Future[ValueT]] = Counter()

    def acquire(self, key: Hashable, compute: Callable[[], ValueT]) -> Future[ValueT]:
        """Find the value, or start on it. `release` it at the request's end."""
        future = self._futures.get(key)
        if future is None or _has_failed(future):
            future = self._executor.submit(compute)
            future.add_done_callback(lambda _: self._wake())
            self._futures[key] = future
        self._reference_counts[future] += 1
        return future

    def release(self, future: Future[ValueT]) -> None:
        """Cancel the work if it is this cache's, has not begun, and no other request waits."""
        if future not in self._reference_counts:
            return
        self._reference_counts -= Counter([future])
        if future not in self._reference_counts:
            future.cancel()


def _has_failed(future: Future[ValueT]) -> bool:
    return future.cancelled() or (future.done() and future.exception() is not None)
