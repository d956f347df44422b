"""The WebSocket route: it moves frames between the socket and a `RealtimeSession`."""

import asyncio
import contextlib

from starlette.websockets import WebSocket

from omni_serve.server import sockets
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.session import RealtimeSession
from omni_serve.server.service import Service
from omni_serve.server.throttle import LoopThrottle


async def realtime(socket: WebSocket) -> None:
    """Serve one connection, until the client leaves or the server stops."""
    service: Service = socket.app.state.service
    session_id = new_id("sess")
    query = socket.query_params
    try:
        sockets.check_handshake(socket, service)
        session = RealtimeSession(service, session_id, query.get("model"), query.get("intent"))
    except Exception as error:
        await sockets.refuse_handshake(socket, session_id, error)
        return

    async def receive_events() -> None:
        throttle = LoopThrottle()
        while True:
            message = await socket.receive()
            if message["type"] != "websocket.receive":
                return
            await session.handle(sockets.frame_text(message))
            await session.outbox.wait_for_room()
            # Receiving does not yield while frames are queued, so without these two lines one
            # client's burst of events would hold up the audio of every other client.
            await asyncio.sleep(0)
            await throttle.rest()

    async def send_events() -> None:
        # Starlette and uvicorn raise RuntimeError for a send after the close frame has left.
        with contextlib.suppress(RuntimeError):
            await session.outbox.send_forever(socket.send_text)

    with sockets.track_session(socket, session_id, service), contextlib.closing(session):
        await sockets.run_session(
            socket, service, receive_events, send_events, finish=session.wait_until_idle
        )
