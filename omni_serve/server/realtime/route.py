"""A connection's life: who may connect, and how it ends."""

import asyncio
import contextlib
import time
from urllib.parse import unquote

from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from omni_serve.errors import Overloaded
from omni_serve.server import request_log
from omni_serve.server.errors import explain
from omni_serve.server.gate import check_key, check_origin
from omni_serve.server.pace import Pace
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.session import Session
from omni_serve.server.service import Service

LONG_EVENT_BYTES = 1 << 20
"""A longer frame comes as bytes, whatever its type: making a str of it would hold up the loop."""
_KEY_PROTOCOL = "openai-insecure-api-key."
_SERVICE_RESTART = 1012


async def realtime(socket: WebSocket) -> None:
    service: Service = socket.app.state.service
    id, began, query = new_id("sess"), time.monotonic(), socket.query_params
    try:
        _admit(socket, service)
        session = Session(service, id, query.get("model"), query.get("intent"))
    except Exception as error:
        failure = explain(error, id)
        request_log.write(f"{id} WebSocket '/v1/realtime' {failure.status}", reason=failure.reason)
        return await socket.send_denial_response(failure.response())
    service.sessions.add(id)
    try:
        with contextlib.suppress(WebSocketDisconnect, OSError):  # The client left.
            await socket.accept("realtime" if "realtime" in socket.scope["subprotocols"] else None)
            await _converse(socket, session, service)
    finally:
        service.sessions.discard(id)
        session.close()
        request_log.write(f"{id} WebSocket '/v1/realtime' closed", began)


def _admit(socket: WebSocket, service: Service) -> None:
    check_origin(socket.headers, service.options)
    # A page cannot set headers, and must percent-encode a "/" or "=" in a subprotocol.
    offered = (name for name in socket.scope["subprotocols"] if name.startswith(_KEY_PROTOCOL))
    bearer = next((f"Bearer {name.removeprefix(_KEY_PROTOCOL)}" for name in offered), "")
    given = socket.headers.get("authorization", unquote(bearer, "latin-1"))
    check_key(given, service.options.api_key)
    if len(service.sessions) >= (limit := service.omni.pipeline.limits.max_requests):
        raise Overloaded(f"{limit} sessions are open already (limits.max_requests)")


def _event(message: Message) -> bytes | None:
    if (text := message.get("text")) is not None:
        return text.encode()
    return message["bytes"] if len(message["bytes"]) > LONG_EVENT_BYTES else None


async def _converse(socket: WebSocket, session: Session, service: Service) -> None:
    async def read() -> None:
        pace = Pace()
        while (message := await socket.receive())["type"] == "websocket.receive":
            await session.handle(_event(message))
            await session.outbox.room()
            await asyncio.sleep(0)  # Or a burst of events would hold up every other listener.
            await pace.rest()

    async def write() -> None:
        # What Starlette and uvicorn raise once a close frame has left, ours or uvicorn's own.
        with contextlib.suppress(RuntimeError):
            await session.outbox.run(socket.send_text)

    async def drain() -> None:
        await service.stopping.wait()
        await session.finish()
        await socket.close(_SERVICE_RESTART, "the server is stopping")

    tasks = [asyncio.create_task(job()) for job in (read, write, drain)]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
