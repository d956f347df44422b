"""Keeps one client's long work from filling the event loop, which all streams share."""

import asyncio
import time

SLICE_SECONDS = 0.004
"""The CPU time that one client's work may take before it has to let others run."""
_MAX_SLEEP_SECONDS = 0.25


class LoopThrottle:
    """Throttles a long piece of work, so that the event loop stays idle for half of the time.

    Call `rest` between the slices of the work. Yielding to the loop once would not be enough,
    because another request needs dozens of the loop's iterations and would wait for a slice in
    each. A thread would not help either, because the work holds the GIL.
    """

    def __init__(self) -> None:
        self._start_slice()

    async def rest(self) -> None:
        """If the slice is used up, sleep until the loop has been idle as long as it was busy."""
        busy_seconds = time.thread_time() - self._cpu_start
        if busy_seconds <= SLICE_SECONDS:
            return
        idle_seconds = time.monotonic() - self._wall_start - busy_seconds
        await asyncio.sleep(min(busy_seconds - idle_seconds, _MAX_SLEEP_SECONDS))
        self._start_slice()

    def _start_slice(self) -> None:
        self._cpu_start = time.thread_time()
        self._wall_start = time.monotonic()
