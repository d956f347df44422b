"""The events on their way to the client."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from omni_serve.server.errors import explain
from omni_serve.server.realtime.events import Refused, new_id

BACKLOG_BYTES = 1 << 20


class Outbox:
    """`put` never waits, so a change of state and its events are one step.

    It stays bounded because a response waits until it is `empty` before each delta, and the
    session waits for `room` before it reads an event. So a cancel finds at most one delta here.
    """

    def __init__(self) -> None:
        self._queue: deque[bytes] = deque()
        self._bytes = 0
        self._filled, self._emptied = asyncio.Event(), asyncio.Event()
        self._emptied.set()

    def put(self, type: str, **fields: Any) -> None:
        # msgspec writes bytes as base64.
        data = msgspec.json.encode({"type": type, "event_id": new_id("event"), **fields})
        self._queue.append(data)
        self._bytes += len(data)
        self._emptied.clear()
        self._filled.set()

    async def empty(self) -> None:
        await self._emptied.wait()

    async def room(self) -> None:
        if self._bytes > BACKLOG_BYTES:
            await self.empty()

    async def run(self, send: Callable[[str], Awaitable[None]]) -> None:
        while await self._filled.wait():
            while self._queue:
                data = self._queue.popleft()
                await send(data.decode())
                self._bytes -= len(data)
            self._filled.clear()
            self._emptied.set()


def described(error: Exception, id: str) -> dict[str, Any]:
    """The error that HTTP would give. `id` is what the log calls the work that failed."""
    body = explain(error, id).body()["error"]
    return {**body, "code": error.code} if isinstance(error, Refused) else body
