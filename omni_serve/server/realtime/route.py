"""The WebSocket route: it moves frames between the socket and a `RealtimeSession`."""

import asyncio
import contextlib

from starlette.websockets import WebSocket

from omni_serve.server import sockets
from omni_serve.server.pace import Pace
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.session import RealtimeSession
from omni_serve.server.service import Service


async def realtime(socket: WebSocket) -> None:
    """Serve one connection, until the client leaves or the server stops."""
    service: Service = socket.app.state.service
    session_id = new_id("sess")
    query = socket.query_params
    try:
        sockets.admit(socket, service)
        session = RealtimeSession(service, session_id, query.get("model"), query.get("intent"))
    except Exception as error:
        await sockets.deny(socket, session_id, error)
        return

    async def receive_events() -> None:
        throttle = Pace()
        while True:
            message = await socket.receive()
            if message["type"] != "websocket.receive":
                return
            await session.handle(sockets.event_of(message))
            await session.outbox.wait_for_room()
            # Receiving does not yield while frames are queued, so without these two lines one
            # client's burst of events would hold up the audio of every other client.
            await asyncio.sleep(0)
            await throttle.rest()

    async def send_events() -> None:
        # Starlette and uvicorn raise RuntimeError for a send after the close frame has left.
        with contextlib.suppress(RuntimeError):
            await session.outbox.send_forever(socket.send_text)

    with sockets.counted(socket, session_id, service), contextlib.closing(session):
        await sockets.converse(socket, service, receive_events, send_events, finish=session.drain)
