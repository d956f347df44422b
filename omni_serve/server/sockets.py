"""What the WebSocket routes share: the checks of a handshake, and a session's start and end."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any
from urllib.parse import unquote

from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_serve.errors import Overloaded
from omni_serve.server import request_log
from omni_serve.server.connections import UNDECODED_TEXT_KEY
from omni_serve.server.errors import to_api_error
from omni_serve.server.metrics import SessionProtocol
from omni_serve.server.middleware import check_key, check_origin
from omni_serve.server.service import Service

_KEY_SUBPROTOCOL_PREFIX = "openai-insecure-api-key."
_CLOSE_CODE_SERVICE_RESTART = 1012


def check_handshake(socket: WebSocket, service: Service) -> None:
    """Raise unless the client's origin and key are allowed and there is room for a session."""
    check_origin(socket.headers, service.options)
    check_key(authorization(socket), service.options.api_key)
    check_room(service)


def check_room(service: Service) -> None:
    """Raise unless the server takes another session."""
    service.refuse_if_draining()
    limit = service.omni.pipeline.limits.max_requests
    if len(service.sessions) >= limit:
        raise Overloaded(f"{limit} sessions are open already (limits.max_requests)")


def authorization(socket: WebSocket) -> str:
    """Return the handshake's Authorization header, or what a page has sent in its place."""
    if "authorization" in socket.headers:
        return socket.headers["authorization"]
    # A page cannot set headers, so it sends the key as a subprotocol, with "/" and "=" escaped.
    for subprotocol in socket.scope["subprotocols"]:
        if subprotocol.startswith(_KEY_SUBPROTOCOL_PREFIX):
            key = unquote(subprotocol.removeprefix(_KEY_SUBPROTOCOL_PREFIX), "latin-1")
            return f"Bearer {key}"
    return ""


async def refuse_handshake(socket: WebSocket, session_id: str, error: Exception) -> None:
    """Answer a handshake with the HTTP error that stands for `error`."""
    failure = to_api_error(error, session_id)
    summary = f"{session_id} WebSocket {socket.scope['path']!r} {failure.status}"
    request_log.write(summary, reason=failure.reason)
    socket.app.state.service.metrics.count_response(socket.scope["path"], failure.status)
    await socket.send_denial_response(failure.response())


@contextlib.contextmanager
def track_session(
    socket: WebSocket, session_id: str, service: Service, protocol: SessionProtocol
) -> Iterator[None]:
    """Count the session as open during the block, and log its end. A client may leave at will."""
    began = time.monotonic()
    service.sessions.add(session_id)
    try:
        with (
            service.metrics.open_session(protocol),
            contextlib.suppress(WebSocketDisconnect, OSError),
        ):
            yield
    finally:
        service.sessions.discard(session_id)
        request_log.write(f"{session_id} WebSocket {socket.scope['path']!r} closed", began)


def frame_text(message: Message) -> bytes | None:
    """Return the UTF-8 of a received text frame, or None for a binary frame."""
    text = message.get("text")
    if text is not None:
        return text.encode()
    if message.get(UNDECODED_TEXT_KEY):
        return message["bytes"]
    return None


async def run_session(
    socket: WebSocket,
    service: Service,
    *loops: Callable[[], Coroutine[Any, Any, None]],
    finish: Callable[[], Awaitable[None]],
) -> None:
    """Accept the connection, and run the session's `loops` side by side until one of them ends.

    If the session outlasts the server's drain, this awaits `finish` and then closes the connection.
    """

    async def close_on_shutdown() -> None:
        await service.drain_expired.wait()
        await finish()
        await socket.close(_CLOSE_CODE_SERVICE_RESTART, "the server is stopping")

    subprotocol = "realtime" if "realtime" in socket.scope["subprotocols"] else None
    await socket.accept(subprotocol)
    tasks = [asyncio.create_task(loop()) for loop in (*loops, close_on_shutdown)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
