"""The HTTP response of every route that runs a request on the pipeline."""

import asyncio
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing

import msgspec
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from omni_serve.server.errors import to_api_error

EVENT_STREAM = "text/event-stream"


def sse_event(data: Mapping[str, object]) -> bytes:
    """Encode a JSON object as one server-sent event."""
    return b"data: " + msgspec.json.encode(data) + b"\n\n"


class PipelineResponse(Response):
    """Sends the bytes that `pieces` yields, and cancels `pieces` as soon as the client leaves.

    Unlike Starlette's `StreamingResponse`, it holds back the status and the headers until the first
    piece. An early error thus gets its true status, and `pieces` can add to `headers` until then.
    A whole reply is a stream that sets its Content-Length in that way.
    """

    def __init__(
        self, pieces: AsyncGenerator[bytes, None], media_type: str, headers: dict[str, str]
    ) -> None:
        super().__init__(media_type=media_type)
        self._pieces = pieces
        self._late_headers = headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.create_task(self._send_response(scope["request_id"], send))
        # The request's body has been read, so the next message can only be the disconnect.
        disconnect = asyncio.ensure_future(receive())
        try:
            await asyncio.wait([sending, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            sending.cancel()
            await asyncio.wait([sending])
        if sending.cancelled():
            raise ClientDisconnect
        sending.result()

    async def _send_response(self, request_id: str, send: Send) -> None:
        async with aclosing(self._pieces) as pieces:
            first_piece = b""
            async for first_piece in pieces:
                if first_piece:
                    break
            await send({"type": "http.response.start", "status": 200, "headers": self._head()})
            await _send_body(send, first_piece)
            try:
                async for piece in pieces:
                    if piece:
                        await _send_body(send, piece)
            except Exception as error:
                failure = to_api_error(error, request_id)
                if self.media_type == EVENT_STREAM:
                    await _send_body(send, sse_event({"type": "error", **failure.body()}))
                # Leaving the body unfinished breaks the connection. Some clients ignore error
                # events, and would otherwise take half an utterance for a whole one.
                return
        await _send_body(send, b"", more_body=False)

    def _head(self) -> list[tuple[bytes, bytes]]:
        headers = {
            "content-type": str(self.media_type),
            "cache-control": "no-store",
            "x-accel-buffering": "no",  # Without this, nginx holds the stream back.
            **self._late_headers,
        }
        return [(name.encode(), value.encode()) for name, value in headers.items()]


async def _send_body(send: Send, data: bytes, more_body: bool = True) -> None:
    await send({"type": "http.response.body", "body": data, "more_body": more_body})
