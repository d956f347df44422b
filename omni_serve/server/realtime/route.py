"""A connection's life: events in, and events out."""

import asyncio
import contextlib

from starlette.websockets import WebSocket

from omni_serve.server import sockets
from omni_serve.server.pace import Pace
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.session import Session
from omni_serve.server.service import Service


async def realtime(socket: WebSocket) -> None:
    service: Service = socket.app.state.service
    id, query = new_id("sess"), socket.query_params
    try:
        sockets.admit(socket, service)
        session = Session(service, id, query.get("model"), query.get("intent"))
    except Exception as error:
        return await sockets.deny(socket, id, error)

    async def read() -> None:
        pace = Pace()
        while (message := await socket.receive())["type"] == "websocket.receive":
            await session.handle(sockets.event_of(message))
            await session.outbox.room()
            await asyncio.sleep(0)  # Or a burst of events would hold up every other listener.
            await pace.rest()

    async def write() -> None:
        # What Starlette and uvicorn raise once a close frame has left, ours or uvicorn's own.
        with contextlib.suppress(RuntimeError):
            await session.outbox.run(socket.send_text)

    with sockets.counted(socket, id, service), contextlib.closing(session):
        await sockets.converse(socket, service, read, write, finish=session.finish)
