"""The WebSocket route: it moves frames between the socket and a `RealtimeSession`."""

import asyncio
import contextlib

from starlette.websockets import WebSocket

from omni_serve.server import client_secrets, sockets
from omni_serve.server.client_secrets import ClientSecret, SecretSealer
from omni_serve.server.middleware import bearer_token, check_key, check_origin, is_key
from omni_serve.server.realtime.events import new_id
from omni_serve.server.realtime.session import RealtimeSession
from omni_serve.server.realtime.settings import apply_update, initial_settings
from omni_serve.server.service import Service
from omni_serve.server.throttle import LoopThrottle


async def realtime(socket: WebSocket) -> None:
    """Serve one connection, until the client leaves or the server stops."""
    service: Service = socket.app.state.service
    session_id = new_id("sess")
    try:
        session = await _open_session(socket, service, session_id)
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

    with (
        sockets.track_session(socket, session_id, service, "realtime"),
        contextlib.closing(session),
    ):
        await sockets.run_session(
            socket, service, receive_events, send_events, finish=session.wait_until_idle
        )


async def _open_session(socket: WebSocket, service: Service, session_id: str) -> RealtimeSession:
    """Check the handshake, and return a session with the settings of its URL and its secret."""
    check_origin(socket.headers, service.options)
    secret = await _authenticate(socket, service)
    query = socket.query_params
    settings = initial_settings(service, query.get("model"), query.get("intent"))
    warnings: list[str] = []
    if secret:
        service = service.for_client_secret(secret.voice)
        settings, warnings = await apply_update(settings, secret.session, service)
    # This comes after all waiting, so that no other session can take the room before this one.
    sockets.check_room(service)
    return RealtimeSession(service, session_id, settings, warnings)


async def _authenticate(socket: WebSocket, service: Service) -> ClientSecret | None:
    """Return the client's secret, or None if it has the API key. Raise 401 if it has neither."""
    authorization = sockets.authorization(socket)
    token = bearer_token(authorization)
    api_key = service.options.api_key
    if token.startswith(client_secrets.PREFIX) and not is_key(token, api_key):
        sealer: SecretSealer = socket.app.state.secret_sealer
        return await sealer.open(token)
    check_key(authorization, api_key)
    return None
