"""The server's lifecycle: bind the ports, load the pipeline, serve, and drain on a signal."""

import asyncio
import contextlib
import errno
import gc
import ipaddress
import signal
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import uvicorn

from omni_serve.client.api import AsyncOmni
from omni_serve.config.schema import Pipeline
from omni_serve.errors import ConfigError
from omni_serve.server.app import create_app
from omni_serve.server.connections import Connections
from omni_serve.server.request_log import log
from omni_serve.server.service import ServerOptions, Service
from omni_serve.vad import silero
from omni_serve.version import VERSION

if TYPE_CHECKING:
    from omni_serve.server.wyoming.server import WyomingServer

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 75
"""Longer than clients keep idle connections, or they would send on one that we have just closed."""


async def run_server(pipeline: Pipeline, options: ServerOptions, trace: Path | None = None) -> None:
    """Serve the pipeline until a signal arrives.

    The ports are bound first, so that a wrong address is reported before any model loads.
    """
    log.info("omni-serve %s is starting", VERSION)
    signals = _SignalHandler()
    with contextlib.ExitStack() as ports:
        http_port = ports.enter_context(_bind(options.host, options.port, "--host", "--port"))
        if options.api_key is None and not http_port.is_loopback:
            log.warning("anyone who can reach %s can use this server: set --api-key", options.host)

        wyoming = None
        if options.wyoming_port is not None:
            wyoming = ports.enter_context(_bind_wyoming(options, options.wyoming_port, http_port))

        async with AsyncOmni(pipeline, trace=trace) as omni:
            service = Service(omni, options)
            _load_turn_detection(service)
            signals.serving = True
            await _serve(service, http_port, wyoming, signals.drain_requested)


class _SignalHandler:
    """Turns signals into a shutdown of the task that creates it.

    The first signal asks the server to drain. A second signal, or one that arrives while the models
    load, cancels the task.
    """

    def __init__(self) -> None:
        self.serving = False
        self.drain_requested = asyncio.Event()
        self._task = asyncio.current_task()
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGTERM, self._stop)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup has it ignored.
            loop.add_signal_handler(signal.SIGHUP, self._stop_on_hangup)

    def _stop(self) -> None:
        if self.serving and not self.drain_requested.is_set():
            self.drain_requested.set()
        elif self._task and not self._task.cancelling():
            self._task.cancel()

    def _stop_on_hangup(self) -> None:
        log.warning("stopping on SIGHUP: nothing is reloaded without a restart")
        self._stop()


@dataclass(frozen=True)
class _BoundPort:
    """A socket that holds its port. It refuses connections until `listen` is called."""

    sock: socket.socket
    host_flag: str
    port_flag: str

    @property
    def is_loopback(self) -> bool:
        host = self.sock.getsockname()[0]
        return ipaddress.ip_address(host).is_loopback

    @property
    def address(self) -> str:
        """The host and port as they stand in a URL."""
        host, port = self.sock.getsockname()[:2]
        if ":" in host:
            return f"[{host}]:{port}"
        return f"{host}:{port}"

    def listen(self) -> None:
        # Two servers that start together can both bind a port. The later one finds out here.
        host, port = self.sock.getsockname()[:2]
        with _explain_socket_errors(host, port, self.host_flag, self.port_flag):
            self.sock.listen(_BACKLOG)


@contextlib.contextmanager
def _bind(host: str, port: int, host_flag: str, port_flag: str) -> Iterator[_BoundPort]:
    """Hold a port. The two flags are the ones that an error tells the operator to change."""
    with contextlib.ExitStack() as cleanup:
        with _explain_socket_errors(host, port, host_flag, port_flag):
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
            family, kind, protocol, _, address = found[0]
            sock = cleanup.enter_context(socket.socket(family, kind, protocol))
            # Without this, a restart would have to wait for old connections to time out.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(address)
        yield _BoundPort(sock, host_flag, port_flag)


@contextlib.contextmanager
def _explain_socket_errors(host: str, port: int, host_flag: str, port_flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(
                f"port {port} on {host} is in use. Stop what uses it, or choose another with "
                f"{port_flag}"
            ) from None
        raise ConfigError(
            f"cannot listen on {host} port {port}: {error}. Check {host_flag} and {port_flag}"
        ) from None


@dataclass(frozen=True)
class _WyomingPort:
    port: _BoundPort
    server: "WyomingServer"


@contextlib.contextmanager
def _bind_wyoming(
    options: ServerOptions, number: int, http_port: _BoundPort
) -> Iterator[_WyomingPort]:
    host = options.wyoming_host
    if host is None:
        # An operator who sets a key does not expect a second port to be open without it.
        if options.api_key is not None and not http_port.is_loopback:
            raise ConfigError(
                f"Wyoming has no authentication, so on {options.host} it would give anyone the "
                "models and the stored voices without the API key. Say where it may listen with "
                "--wyoming-host: 127.0.0.1 for this machine alone, or this machine's address on a "
                "network that you trust"
            )
        host = options.host

    try:
        from omni_serve.server.wyoming.server import WyomingServer
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"--wyoming-port needs {error.name}: pip install 'omni-serve[wyoming]'"
        ) from None

    with _bind(host, number, "--wyoming-host", "--wyoming-port") as port:
        if not port.is_loopback:
            log.warning("anyone who can reach %s can use --wyoming-port: it has no key", host)
        yield _WyomingPort(port, WyomingServer(port.sock, options.wyoming_discovery))


def _load_turn_detection(service: Service) -> None:
    """Load Realtime's models now: loading holds the GIL, and would stall every stream later."""
    if not service.takes_audio:
        return
    try:
        silero.model()
    except ConfigError as error:
        log.warning("%s", error)
    turn_model = service.omni.pipeline.turn_model
    if turn_model:
        service.turn_model.load(turn_model)


def _log_devices(service: Service) -> None:
    """Say where each stage runs, so that one which fell back to the CPU does not go unnoticed."""
    for stage in service.omni.health()["stages"]:
        for replica in stage["replicas"]:
            if replica["device"]:
                dtype = replica["dtype"] or "its own dtype"
                log.info("%s runs on %s in %s", stage["name"], replica["device"], dtype)


async def _serve(
    service: Service,
    http_port: _BoundPort,
    wyoming: _WyomingPort | None,
    drain_requested: asyncio.Event,
) -> None:
    """Serve until a drain is requested or one of the servers fails, and then drain."""
    http = _HttpServer(service)
    # Without this, each full collection would walk all that was imported while streams wait.
    gc.freeze()

    _log_devices(service)
    http_port.listen()
    cancellable: list[asyncio.Task[None]] = []
    if wyoming:
        wyoming.port.listen()
        cancellable.append(await wyoming.server.start(service))
        log.info("Wyoming on tcp://%s", wyoming.port.address)
    http_task = asyncio.create_task(http.serve([http_port.sock]))
    log.info("serving on http://%s", http_port.address)

    servers = [http_task, *cancellable]
    signalled = asyncio.create_task(drain_requested.wait())
    try:
        await asyncio.wait([*servers, signalled], return_when=asyncio.FIRST_COMPLETED)
        await _drain(service, http, http_task, cancellable)
    finally:
        signalled.cancel()
        for task in cancellable:
            task.cancel()
        http.should_exit = True
        # The port stays open a moment longer, and the playground reconnects, so once is not enough.
        while not http_task.done():
            http.connections.abort_all()
            await asyncio.wait([http_task], timeout=0.05)
        for task in servers:
            with contextlib.suppress(asyncio.CancelledError):
                await task


async def _drain(
    service: Service,
    http: "_HttpServer",
    http_task: asyncio.Task[None],
    other_servers: list[asyncio.Task[None]],
) -> None:
    """Give open sessions and running requests `supervision.drain_seconds`, and then end the rest.

    The HTTP port stays open meanwhile, so that `/health` can tell a load balancer of the drain.
    """
    drain_seconds = service.omni.pipeline.supervision.drain_seconds
    log.info(
        "stopping: open sessions and running requests have %g s to finish. "
        "A second signal stops at once",
        drain_seconds,
    )
    service.draining.set()
    try:
        async with asyncio.timeout(drain_seconds):
            if other_servers:
                await asyncio.wait(other_servers)
            await http.connections.wait_until_idle()
            http.should_exit = True
            await asyncio.wait([http_task])
    except TimeoutError:
        service.drain_expired.set()
        http.should_exit = True
        # Closing the pipeline fails its requests with a cause that still reaches their clients.
        await service.omni.close()
        await asyncio.wait([http_task, *other_servers], timeout=1)


class _HttpServer(uvicorn.Server):
    """uvicorn's server, with guarded connections and with signals left to `_SignalHandler`."""

    def __init__(self, service: Service) -> None:
        limits = service.omni.pipeline.limits
        self.connections = Connections(create_app(service), limits.slow_client_seconds)
        config = uvicorn.Config(
            self.connections.run_app,
            interface="asgi3",
            # uvicorn only calls these two, so factories serve as well as the classes it asks for.
            http=self.connections.http_protocol,  # type: ignore[arg-type]
            ws=self.connections.websocket_protocol,  # type: ignore[arg-type]
            ws_max_size=limits.max_body_bytes,
            ws_ping_timeout=limits.slow_client_seconds,
            # Compression would cost the event loop more than all of its other work.
            ws_per_message_deflate=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        await super().serve(sockets)
        await self.connections.wait_closed()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn would raise the signal again when it is done, before the stages are closed.
        yield
