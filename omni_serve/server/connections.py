"""The limits on a TCP connection that uvicorn has no setting for.

An ASGI application never sees its connection, so it cannot drop a client that has stopped reading,
nor bound what arrives before a request is whole. Each connection therefore gets a guard: an asyncio
protocol that stands between the transport and uvicorn's own protocol, and passes every call on.
"""

import asyncio
import contextlib
import socket
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import httptools
import uvicorn
import websockets.http11
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from uvicorn.server import ServerState
from websockets.frames import Frame

from omni_serve.server.request_log import log
from omni_serve.server.throttle import SLICE_SECONDS

if TYPE_CHECKING:
    from uvicorn._types import ASGIReceiveEvent

MAX_HEAD_BYTES = 1 << 16
"""The most bytes of a request's URL and headers. httptools would keep any amount in memory."""
MAX_PIPELINED = 64
"""The most requests that may wait behind the one being answered. uvicorn would queue any number."""
LONG_MESSAGE_BYTES = 1 << 20
"""A longer text message of a WebSocket reaches the application undecoded."""
UNDECODED_TEXT_KEY = "undecoded_text"
"""The key that is true in an ASGI message whose `bytes` were sent as text."""

_READ_BYTES = 1 << 14
"""asyncio reads 256 KiB at a time, which can hold 40,000 chunks or frames to parse in one go."""
_HTTP_UNSENT_BYTES = 1 << 16
_WEBSOCKET_UNSENT_BYTES = 1 << 12
"""Less than for HTTP, because a Realtime response cannot cancel audio that the kernel holds."""

_GUARD_KEY = "connection_guard"
_HEAD_TOO_LARGE = (
    "HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\n"
    f"The URL and headers have more than {MAX_HEAD_BYTES} bytes."
).encode()


class Connections:
    """The open connections of one server. It gives uvicorn its protocols and its application."""

    def __init__(self, app: ASGIApp, slow_client_seconds: float) -> None:
        self.slow_client_seconds = slow_client_seconds
        self.transports: set[asyncio.Transport] = set()
        self.read_buffer = memoryview(bytearray(_READ_BYTES))
        """All guards share this buffer, since each copies its bytes out before the next reads."""
        self._app = app
        self._num_running = 0
        # On shutdown, uvicorn hangs up at once on the WebSockets in its own state. In a state of
        # their own, sessions can finish their responses and then close themselves.
        self._websocket_state = ServerState()
        # A handshake is parsed twice, and the second parser would refuse a header of over 8 KiB,
        # such as a client secret with long instructions.
        websockets.http11.MAX_LINE_LENGTH = MAX_HEAD_BYTES

    def http_protocol(
        self,
        config: uvicorn.Config,
        server_state: ServerState,
        app_state: dict[str, Any],
        _loop: asyncio.AbstractEventLoop | None = None,
    ) -> asyncio.BaseProtocol:
        # uvicorn copies this state into the scope of each request, where `run_app` finds the guard.
        state = dict(app_state)
        guard = _HttpGuard(HttpToolsProtocol(config, server_state, state), self)
        state[_GUARD_KEY] = guard
        return guard

    def websocket_protocol(
        self, config: uvicorn.Config, server_state: ServerState, app_state: dict[str, Any]
    ) -> asyncio.BaseProtocol:
        protocol = _LongTextAsBytes(config, self._websocket_state, app_state)
        return _ConnectionGuard(protocol, self, _WEBSOCKET_UNSENT_BYTES)

    async def run_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        guard: _HttpGuard = scope["state"].pop(_GUARD_KEY)
        self._num_running += 1
        try:
            await self._app(scope, receive, send)
        finally:
            self._num_running -= 1
            guard.num_unanswered -= 1

    async def wait_until_idle(self) -> None:
        """Wait until no HTTP request is running and no WebSocket is open."""
        while self._num_running:
            await asyncio.sleep(0.05)

    async def wait_closed(self) -> None:
        while self.transports or self._num_running:
            await asyncio.sleep(0.05)

    def abort_all(self) -> None:
        for transport in list(self.transports):
            transport.abort()


class _LongTextAsBytes(WebSocketsSansIOProtocol):
    """uvicorn's WebSocket protocol, except that it does not decode a long text message.

    A message of 64 MiB holds the event loop for 90 ms. Decoding it makes that 145 ms, or 265 ms if
    it has an emoji, which is past the targets of the bystander benchmark. These hooks are not
    public, so the class reads none of uvicorn's state.
    """

    def __init__(
        self, config: uvicorn.Config, server_state: ServerState, app_state: dict[str, Any]
    ) -> None:
        super().__init__(config, server_state, app_state)
        self._is_text = False
        self._message_bytes = 0
        self._undecoded_flags: deque[bool] = deque()
        """For each message that waits for the application, whether it is undecoded text."""

    def handle_bytes(self, event: Frame) -> None:
        self._is_text = False
        super().handle_bytes(event)

    def handle_text(self, event: Frame) -> None:
        self._is_text = True
        self._message_bytes = len(event.data)
        super().handle_text(event)

    def handle_cont(self, event: Frame) -> None:
        self._message_bytes += len(event.data)
        super().handle_cont(event)

    def send_receive_event_to_app(self) -> None:
        is_long_text = self._is_text and self._message_bytes > LONG_MESSAGE_BYTES
        self._undecoded_flags.append(is_long_text)
        if is_long_text:
            self.curr_msg_data_type = "bytes"
        super().send_receive_event_to_app()

    async def receive(self) -> "ASGIReceiveEvent":
        message = await super().receive()
        if message["type"] == "websocket.receive" and self._undecoded_flags.popleft():
            return cast("ASGIReceiveEvent", {**message, UNDECODED_TEXT_KEY: True})
        return message


class _Deadline:
    """Calls `on_expiry` some seconds after `start`. A second `start` does not postpone it."""

    def __init__(self, seconds: float, on_expiry: Callable[[], None]) -> None:
        self._seconds = seconds
        self._on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self._seconds, self._on_expiry)

    def cancel(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


class _ConnectionGuard(asyncio.BufferedProtocol):
    """Slows a client whose bytes are costly to parse, and drops a client that reads nothing."""

    _transport: asyncio.Transport

    def __init__(
        self, protocol: asyncio.Protocol, connections: Connections, unsent_bytes: int
    ) -> None:
        """`unsent_bytes` is how much the kernel may queue beyond what is already on its way."""
        self._protocol = protocol
        self._connections = connections
        self._unsent_bytes = unsent_bytes
        self._write_deadline = _Deadline(connections.slow_client_seconds, self._drop_slow_reader)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.transports.add(self._transport)
        self._protocol.connection_made(transport)
        self._transport.set_write_buffer_limits(0)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            # The kernel would queue megabytes and wake us only when a third of them are gone. That
            # is minutes of mp3, in which a client that plays as it reads would look stalled.
            sock = transport.get_extra_info("socket")
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, self._unsent_bytes)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.transports.discard(self._transport)
        self._write_deadline.cancel()
        self._protocol.connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._connections.read_buffer

    def buffer_updated(self, nbytes: int) -> None:
        began = time.thread_time()
        self.data_received(bytes(self._connections.read_buffer[:nbytes]))
        cpu_seconds = time.thread_time() - began
        if cpu_seconds > SLICE_SECONDS and self._transport.is_reading():
            # The client waits for as long as it kept the event loop busy.
            self._transport.pause_reading()
            asyncio.get_running_loop().call_later(cpu_seconds, self._transport.resume_reading)

    def data_received(self, data: bytes) -> None:
        self._protocol.data_received(data)

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def pause_writing(self) -> None:
        self._protocol.pause_writing()
        self._write_deadline.start()

    def resume_writing(self) -> None:
        self._write_deadline.cancel()
        self._protocol.resume_writing()

    def _drop_slow_reader(self) -> None:
        log.warning("dropped a client that read nothing (limits.slow_client_seconds)")
        self._abort()

    def _abort(self) -> None:
        # `close` would wait until the client has read all that was written.
        self._transport.abort()


class _HttpGuard(_ConnectionGuard):
    """Also drops a client that sends no request, endless headers or endless requests.

    It runs an HTTP parser of its own to learn where requests begin. The `on_` methods are that
    parser's callbacks.
    """

    def __init__(self, protocol: asyncio.Protocol, connections: Connections) -> None:
        super().__init__(protocol, connections, _HTTP_UNSENT_BYTES)
        self.num_unanswered = 0
        self._parser = httptools.HttpRequestParser(self)
        self._request_deadline = _Deadline(connections.slow_client_seconds, self._abort)
        self._head_bytes = 0
        """The bytes read since the last head or piece of a body, so that trailers count too."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._request_deadline.start()

    def connection_lost(self, exc: Exception | None) -> None:
        self._request_deadline.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        # uvicorn's parser meets the same error or upgrade in these bytes, and answers it.
        with contextlib.suppress(httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._parser.feed_data(data)

        if self._head_bytes > MAX_HEAD_BYTES:
            self._transport.write(_HEAD_TOO_LARGE)
            self._transport.close()
        elif self.num_unanswered > 1 + MAX_PIPELINED:
            log.warning("dropped a client that pipelined more than %d requests", MAX_PIPELINED)
            self._abort()
        else:
            super().data_received(data)

    def on_message_begin(self) -> None:
        self._request_deadline.start()

    def on_headers_complete(self) -> None:
        self._request_deadline.cancel()
        self._head_bytes = 0
        self.num_unanswered += 1

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        if self.num_unanswered == 0:
            # The request was refused before its body was read, so no route is timing that body.
            self._request_deadline.start()
