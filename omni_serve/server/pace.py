"""Keeps one client's long work from filling the event loop, which all listeners share."""

import asyncio
import time

SLICE_SECONDS = 0.004
_LONGEST_REST = 0.25


class Pace:
    """Call `rest` between the slices of some work, and it leaves the loop idle half of the time.

    Yielding once would not do: another request needs dozens of the loop's turns, and would wait
    for a slice in each. Nor would a thread, which holds the GIL.
    """

    def __init__(self) -> None:
        self._start()

    async def rest(self) -> None:
        if (busy := time.thread_time() - self._cpu) > SLICE_SECONDS:
            idle = time.monotonic() - self._wall - busy
            await asyncio.sleep(min(busy - idle, _LONGEST_REST))
            self._start()

    def _start(self) -> None:
        self._cpu, self._wall = time.thread_time(), time.monotonic()
