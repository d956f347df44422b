"""The Wyoming server: it accepts connections, answers one request at a time on each, and drains."""

import asyncio
import contextlib
import socket
import time

from wyoming.error import Error
from wyoming.event import Event

from omni_serve.errors import Overloaded
from omni_serve.server import request_log
from omni_serve.server.errors import to_api_error
from omni_serve.server.middleware import new_request_id
from omni_serve.server.service import Service
from omni_serve.server.wyoming.asr import AsrHandler
from omni_serve.server.wyoming.connection import WyomingConnection, max_json_bytes
from omni_serve.server.wyoming.discovery import announce, reachable_addresses
from omni_serve.server.wyoming.info import describe
from omni_serve.server.wyoming.tts import Synthesis

_FIRST_TTS_EVENTS = ("synthesize", "synthesize-start")
_FIRST_ASR_EVENTS = ("transcribe", "audio-start", "audio-chunk")


class WyomingServer:
    """Serves a bound socket. It is created before the models load, to check its address early."""

    def __init__(self, sock: socket.socket, discovery: bool) -> None:
        self._socket = sock
        host, self._port = sock.getsockname()[:2]
        self._announced_addresses = reachable_addresses(host) if discovery else []
        self._connection_tasks: set[asyncio.Task[None]] = set()
        self._idle_tasks: set[asyncio.Task[None]] = set()
        """The connections that are between requests, which a shutdown closes at once."""

    async def start(self, service: Service) -> asyncio.Task[None]:
        """Begin to accept. The returned task ends once the service has stopped and drained."""
        self._service = service
        self._limits = service.omni.pipeline.limits
        self._asr = AsrHandler(service)
        server = await asyncio.start_server(
            self._accept, sock=self._socket, limit=max_json_bytes(self._limits)
        )
        return asyncio.create_task(self._serve_until_stopped(server))

    async def _serve_until_stopped(self, server: asyncio.Server) -> None:
        draining = self._service.draining
        try:
            async with asyncio.TaskGroup() as background:
                if self._announced_addresses:
                    background.create_task(
                        announce(self._announced_addresses, self._port, draining)
                    )
                await draining.wait()
                server.close()
                for task in self._idle_tasks:
                    task.cancel()
                await asyncio.gather(*self._connection_tasks, return_exceptions=True)
        finally:
            server.close()
            for task in self._connection_tasks:
                task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        num_open = len(self._connection_tasks)
        if num_open >= 2 * self._limits.max_requests:
            # There are too many connections even to send each of them an error.
            writer.transport.abort()
            return
        # With no buffer, a write has left when it returns, and closing has nothing to wait for.
        writer.transport.set_write_buffer_limits(0)
        is_excess = num_open >= self._limits.max_requests
        task = asyncio.create_task(self._serve_connection(reader, writer, is_excess))
        self._connection_tasks.add(task)
        task.add_done_callback(self._connection_tasks.discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _serve_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, is_excess: bool
    ) -> None:
        connection = WyomingConnection(reader, writer, self._limits)
        request_log.begin(writer.get_extra_info("peername"))
        request_id = new_request_id()
        try:
            if is_excess:
                limit = self._limits.max_requests
                raise Overloaded(f"{limit} connections are open already (limits.max_requests)")
            with self._service.metrics.open_session("wyoming"):
                while not self._service.draining.is_set():
                    event = await self._wait_for_request(connection)
                    await self._answer(event, connection, request_id)
                    request_id = new_request_id()
        except (EOFError, OSError):
            pass  # The client left.
        except Exception as error:
            failure = to_api_error(error, request_id)
            request_log.write(f"{request_id} Wyoming closed", reason=failure.reason)
            # Older Home Assistants ignore an error event and would wait on, so the connection ends.
            with contextlib.suppress(OSError):
                await connection.write_last(Error(failure.detail().message, failure.code))
        finally:
            await connection.stop_reading_ahead()

    async def _wait_for_request(self, connection: WyomingConnection) -> Event:
        task = asyncio.current_task()
        assert task is not None
        self._idle_tasks.add(task)
        try:
            return await connection.read()
        finally:
            self._idle_tasks.discard(task)

    async def _answer(self, event: Event, connection: WyomingConnection, request_id: str) -> None:
        """Answer the request that `event` begins. The protocol says to skip unknown events."""
        if event.type == "describe":
            await connection.write(describe(self._service))
        elif event.type in _FIRST_TTS_EVENTS or event.type in _FIRST_ASR_EVENTS:
            await self._run_and_log(event, connection, request_id)

    async def _run_and_log(
        self, event: Event, connection: WyomingConnection, request_id: str
    ) -> None:
        log_entry = request_log.current()
        log_entry.voice = None  # The entry lasts as long as the connection.
        began = time.monotonic()
        outcome = "cut short"
        try:
            if event.type in _FIRST_TTS_EVENTS:
                await Synthesis(event, connection, self._service, request_id).run()
            else:
                await self._asr.transcribe(event, connection, request_id)
            outcome = "done"
        finally:
            summary = f"{request_id} Wyoming {event.type} {outcome}"
            request_log.write(summary, began, log_entry.voice)
