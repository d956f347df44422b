"""What every WebSocket shares: who may connect, and how it ends."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any
from urllib.parse import unquote

from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_serve.errors import Overloaded
from omni_serve.server import request_log
from omni_serve.server.errors import explain
from omni_serve.server.middleware import check_key, check_origin
from omni_serve.server.service import Service

LONG_EVENT_BYTES = 1 << 20
"""A longer frame comes as bytes, whatever its type: making a str of it would hold up the loop."""
_KEY_PROTOCOL = "openai-insecure-api-key."
_SERVICE_RESTART = 1012


def admit(socket: WebSocket, service: Service) -> None:
    check_origin(socket.headers, service.options)
    # A page cannot set headers, and must percent-encode a "/" or "=" in a subprotocol.
    offered = (name for name in socket.scope["subprotocols"] if name.startswith(_KEY_PROTOCOL))
    bearer = next((f"Bearer {name.removeprefix(_KEY_PROTOCOL)}" for name in offered), "")
    given = socket.headers.get("authorization", unquote(bearer, "latin-1"))
    check_key(given, service.options.api_key)
    if len(service.sessions) >= (limit := service.omni.pipeline.limits.max_requests):
        raise Overloaded(f"{limit} sessions are open already (limits.max_requests)")


async def deny(socket: WebSocket, id: str, error: Exception) -> None:
    failure = explain(error, id)
    what = f"{id} WebSocket {socket.scope['path']!r} {failure.status}"
    request_log.write(what, reason=failure.reason)
    await socket.send_denial_response(failure.response())


@contextlib.contextmanager
def counted(socket: WebSocket, id: str, service: Service) -> Iterator[None]:
    began = time.monotonic()
    service.sessions.add(id)
    try:
        with contextlib.suppress(WebSocketDisconnect, OSError):  # The client left.
            yield
    finally:
        service.sessions.discard(id)
        request_log.write(f"{id} WebSocket {socket.scope['path']!r} closed", began)


def event_of(message: Message) -> bytes | None:
    """None for a binary frame."""
    if (text := message.get("text")) is not None:
        return text.encode()
    return message["bytes"] if len(message["bytes"]) > LONG_EVENT_BYTES else None


async def converse(
    socket: WebSocket,
    service: Service,
    *jobs: Callable[[], Coroutine[Any, Any, None]],
    finish: Callable[[], Coroutine[Any, Any, Any]],
) -> None:
    """Accept, and run the jobs until one ends. A server that is stopping waits for `finish`."""

    async def drain() -> None:
        await service.stopping.wait()
        await finish()
        await socket.close(_SERVICE_RESTART, "the server is stopping")

    await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
    tasks = [asyncio.create_task(job()) for job in (*jobs, drain)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
