"""What the connection guards give the application."""

import asyncio
import socket

import uvicorn
from starlette.websockets import WebSocket
from websockets.asyncio.client import connect

from omni_serve.server.connections import LONG_MESSAGE_BYTES, Connections
from omni_serve.server.sockets import frame_text


def test_only_long_text_is_left_undecoded_and_a_binary_frame_is_no_event():
    longest = "a" * LONG_MESSAGE_BYTES
    texts = [longest, longest + "é", [longest, "a"], ["a", "é"]]
    binaries = [b"a", longest.encode() + b"a", [longest.encode(), b"a"]]
    sent = [*binaries, *texts, *binaries]
    received = []

    async def app(scope, receive, send):
        websocket = WebSocket(scope, receive, send)
        await websocket.accept()
        received.extend([await websocket.receive() for _ in sent])
        await websocket.close()

    async def exchange(port):
        connections = Connections(app, slow_client_seconds=60)
        config = uvicorn.Config(
            connections.run_app,
            interface="asgi3",
            http=connections.http_protocol,
            ws=connections.websocket_protocol,
            lifespan="off",
            log_config=None,
        )
        server = uvicorn.Server(config)
        serving = asyncio.create_task(server.serve([port]))
        async with connect(f"ws://127.0.0.1:{port.getsockname()[1]}", proxy=None) as client:
            for message in sent:
                await client.send(message)
            await client.wait_closed()
        server.should_exit = True
        await serving
        await connections.wait_closed()

    with socket.create_server(("127.0.0.1", 0)) as port:
        asyncio.run(exchange(port))
    assert ["text" in message for message in received[3:7]] == [True, False, False, True]
    encoded = ["".join(message).encode() for message in texts]
    assert [frame_text(message) for message in received] == [None] * 3 + encoded + [None] * 3
