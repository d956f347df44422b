"""A response that is worked on only while its client is there, and that cannot fail unseen."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omni_serve.server.errors import explain

EVENT_STREAM = "text/event-stream"


def event(data: Any) -> bytes:
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class Reply(Response):
    """Sends what `pieces` yields. A whole reply is a stream that sets its Content-Length.

    Status and headers wait for the first piece, so that an early error gets its true status and
    `pieces` can add to `headers` until then.
    """

    def __init__(
        self, pieces: AsyncGenerator[bytes, None], media_type: str, headers: dict[str, str]
    ) -> None:
        super().__init__(media_type=media_type)
        self._pieces = pieces
        self._late_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.create_task(self._send(scope, send))
        # The body has been read, so the next message is the disconnect.
        gone = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            work.cancel()
            await asyncio.wait([work])
        if work.cancelled():
            raise ClientDisconnect
        work.result()

    async def _send(self, scope: Scope, send: Send) -> None:
        async def body(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async with aclosing(self._pieces) as pieces:
            first = b""
            async for first in pieces:
                if first:
                    break
            headers = {
                "content-type": str(self.media_type),
                "cache-control": "no-store",
                "x-accel-buffering": "no",  # Or nginx holds the stream back.
                **self._late_headers,
            }
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
            await body(first)
            try:
                async for piece in pieces:
                    if piece:
                        await body(piece)
            except Exception as error:
                failure = explain(error, scope["request_id"])
                if self.media_type == EVENT_STREAM:
                    await body(event({"type": "error", **failure.body()}))
                # Left unfinished, the connection is broken. Some clients ignore error events, and
                # would take half an utterance for a whole one.
                return
        await body(b"", more=False)
