"""The server's life: take the port, serve, drop clients that stall, and drain."""

import asyncio
import contextlib
import errno
import gc
import socket
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from omni_serve.errors import ConfigError
from omni_serve.server.app import create_app
from omni_serve.server.errors import log
from omni_serve.server.pace import SLICE_SECONDS
from omni_serve.server.realtime.settings import hears
from omni_serve.server.service import Options
from omni_serve.server.sockets import LONG_EVENT_BYTES
from omni_serve.vad import silero

if TYPE_CHECKING:
    from omni_serve.client.api import AsyncOmni
    from omni_serve.server.wyoming.server import Wyoming

MAX_HEAD_BYTES = 1 << 16
MAX_PIPELINED = 64
_READ_BYTES = 1 << 14
"""asyncio's 256 KiB can hold 40,000 frames or chunks, which are all parsed in one go."""


def bind(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Take the port without listening: until the models are loaded, connections are refused."""
    with _advice(host, port, flag), contextlib.ExitStack() as undo:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        listener = undo.enter_context(socket.socket(family, kind, protocol))
        # Or a restart would have to wait for old connections to time out.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        undo.pop_all()
        return listener


@contextlib.contextmanager
def _advice(host: str, port: int, flag: str = "--port") -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is in use. Stop what uses it, or choose another with {flag}"
            ) from None
        raise ConfigError(
            f"cannot listen on {host} port {port}: {error}. Check --host and {flag}"
        ) from None


async def serve(
    omni: "AsyncOmni",
    options: Options,
    listener: socket.socket,
    stop: asyncio.Event,
    wyoming: "Wyoming | None" = None,
) -> None:
    """Serve until `stop` is set, then give running requests `supervision.drain_seconds` to end."""
    drain_seconds = omni.pipeline.supervision.drain_seconds
    limits = omni.pipeline.limits

    class Connection(_Connection):
        patience = limits.slow_client_seconds

    class WebSocket(_WebSocket):
        patience = limits.slow_client_seconds

    app = create_app(omni, options)
    if hears(app.state.service):
        try:
            silero.model()  # Now, because loading holds the GIL, and every listener with it.
        except ConfigError as error:
            log.warning("%s", error)
        if name := omni.pipeline.turn_model:
            app.state.service.turn_model.load(name)
    config = uvicorn.Config(
        app,
        http=Connection,
        ws=WebSocket,
        ws_max_size=limits.max_body_bytes,
        ws_ping_timeout=limits.slow_client_seconds,
        ws_per_message_deflate=False,  # It would cost the event loop more than all the rest.
        lifespan="off",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        # Longer than clients keep idle connections, or they would send on one that we just closed.
        timeout_keep_alive=75,
    )
    gc.freeze()  # Or each full collection walks all that was imported, while listeners wait.
    server = _Server(config)
    host, port = listener.getsockname()[:2]
    with _advice(host, port):  # Two servers that start together can both bind.
        listener.listen(config.backlog)
    others = []
    if wyoming:
        with _advice(host, wyoming.port, "--wyoming-port"):
            others.append(await wyoming.start(app.state.service))
    log.info("serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)
    running = asyncio.create_task(server.serve([listener]))
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([running, stopping, *others], return_when=asyncio.FIRST_COMPLETED)
        log.info("stopping: running requests have %g s to finish", drain_seconds)
        server.should_exit = True
        app.state.service.stopping.set()
        _, late = await asyncio.wait([running, *others], timeout=drain_seconds)
        if late:
            await omni.close()  # Fails what still runs, with a cause that reaches the clients.
            await asyncio.wait(late, timeout=1)
    finally:
        for task in (stopping, *others):
            task.cancel()
        server.should_exit = True
        while not running.done():  # The port stays open a moment longer, and pages reconnect.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([running], timeout=0.05)
        running.result()
        for task in others:
            with contextlib.suppress(asyncio.CancelledError):
                await task


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again when done, before the stages are closed.
        yield


class _Patient(asyncio.Protocol):
    """Paces a client whose bytes are slow to parse, and drops one that reads nothing for
    `patience` seconds.

    An application cannot: closing a connection waits until all that was written has been read.
    """

    patience: float
    unsent_bytes: int
    """What the kernel may queue beyond what is on its way."""
    transport: asyncio.Transport
    _timer: asyncio.TimerHandle | None = None
    _blocked = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.max_size = _READ_BYTES
        transport.set_write_buffer_limits(0)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            # The kernel would queue megabytes, and wake us only when a third of them are gone:
            # minutes of mp3, in which a client that plays as it reads would look stalled.
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, self.unsent_bytes
            )

    def data_received(self, data: bytes) -> None:
        began = time.thread_time()
        super().data_received(data)
        if (took := time.thread_time() - began) > SLICE_SECONDS and self.transport.is_reading():
            self.transport.pause_reading()
            asyncio.get_running_loop().call_later(took, self.transport.resume_reading)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._blocked = True
        self._wait()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._blocked = False
        self._relax()

    def connection_lost(self, exc: Exception | None) -> None:
        self._relax()
        super().connection_lost(exc)

    def _wait(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(self.patience, self._drop)

    def _relax(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _drop(self) -> None:
        if self._blocked:
            log.warning("dropped a client that read nothing (limits.slow_client_seconds)")
        self.transport.abort()


class _Connection(_Patient, HttpToolsProtocol):
    """Also drops a client that sends no request, endless headers or endless requests."""

    unsent_bytes = 1 << 16
    _head_bytes = 0
    """Read since the last byte of a body. uvicorn keeps all of a head, and of trailers."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._wait()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The URL and headers have more than {MAX_HEAD_BYTES} bytes.")
        elif len(self.pipeline) > MAX_PIPELINED:
            log.warning("dropped a client that pipelined more than %d requests", MAX_PIPELINED)
            self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._wait()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self._blocked:
            self._relax()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)
        if self.cycle.response_complete:  # Refused unread, so no route is timing this body.
            self._wait()


class _WebSocket(_Patient, WebSocketsSansIOProtocol):
    # Audio that the kernel holds cannot be cancelled.
    unsent_bytes = 1 << 12

    def send_receive_event_to_app(self) -> None:
        if sum(map(len, self.frames)) > LONG_EVENT_BYTES:
            self.curr_msg_data_type = "bytes"
        super().send_receive_event_to_app()

    def shutdown(self) -> None:
        """uvicorn would hang up at once. A session closes itself when its responses are done."""
