"""The port's life: accept, answer one request at a time on each connection, and drain."""

import asyncio
import contextlib
import secrets
import socket
import time

from wyoming.error import Error
from wyoming.event import Event
from wyoming.ping import Pong

from omni_serve.errors import Overloaded
from omni_serve.server import request_log
from omni_serve.server.errors import explain, log
from omni_serve.server.service import Service
from omni_serve.server.wyoming.discovery import addresses_of, announced
from omni_serve.server.wyoming.info import describe
from omni_serve.server.wyoming.recognition import Recognition
from omni_serve.server.wyoming.speech import synthesize, synthesize_stream
from omni_serve.server.wyoming.wire import Wire, most_json_bytes

_SPEECH = {"synthesize": synthesize, "synthesize-start": synthesize_stream}
_RECOGNITION = ("transcribe", "audio-start", "audio-chunk")
_LINGER_SECONDS = 1.0


class Wyoming:
    def __init__(self, listener: socket.socket, discovery: bool) -> None:
        self._listener = listener
        self._host, self.port = listener.getsockname()[:2]
        self._addresses = addresses_of(self._host) if discovery else []
        self._open: set[asyncio.Task[None]] = set()
        self._idle: set[asyncio.Task[None]] = set()

    async def start(self, service: Service) -> asyncio.Task[None]:
        """The task lasts until the service stops, and its running requests have ended."""
        self._service, self._limits = service, service.omni.pipeline.limits
        self._recognition = Recognition(service)
        server = await asyncio.start_server(
            self._accept, sock=self._listener, limit=most_json_bytes(self._limits)
        )
        shown = f"[{self._host}]" if ":" in self._host else self._host
        log.info("Wyoming on tcp://%s:%d", shown, self.port)
        return asyncio.create_task(self._serve(server))

    async def _serve(self, server: asyncio.Server) -> None:
        try:
            async with announced(self._addresses, self.port):
                await self._service.stopping.wait()
                server.close()
            for task in self._idle:
                task.cancel()
            await asyncio.gather(*self._open, return_exceptions=True)
        finally:
            server.close()
            for task in self._open:
                task.cancel()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._open) >= 2 * self._limits.max_requests:  # too many even to tell them so
            return writer.transport.abort()
        # Then a write has left when it returns, and closing has nothing to wait for.
        writer.transport.set_write_buffer_limits(0)
        full = len(self._open) >= self._limits.max_requests
        task = asyncio.create_task(self._connection(reader, writer, full))
        self._open.add(task)
        task.add_done_callback(self._open.discard)
        task.add_done_callback(lambda _: writer.transport.abort())

    async def _connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, full: bool
    ) -> None:
        wire, id = Wire(reader, writer, self._limits), _new_id()
        request_log.begin(writer.get_extra_info("peername"))
        try:
            if full:
                limit = self._limits.max_requests
                raise Overloaded(f"{limit} connections are open already (limits.max_requests)")
            while not self._service.stopping.is_set():
                await self._answer(await self._next(wire), wire, id)
                id = _new_id()
        except (EOFError, OSError):
            pass  # The client left.
        except Exception as error:
            failure = explain(error, id).body()["error"]
            request_log.write(f"{id} Wyoming closed", reason=request_log.current().reason)
            # Home Assistant ignores an error, and would wait for ever: so the connection ends.
            with contextlib.suppress(OSError):
                await wire.write(Error(failure["message"], failure["code"]))
                writer.write_eof()
                # Closing with input unread resets the connection, and the error may be lost.
                async with asyncio.timeout(_LINGER_SECONDS):
                    while await reader.read(1 << 16):
                        pass

    async def _next(self, wire: Wire) -> Event:
        task = asyncio.current_task()
        assert task is not None
        self._idle.add(task)
        try:
            return await wire.read()
        finally:
            self._idle.discard(task)

    async def _answer(self, event: Event, wire: Wire, id: str) -> None:
        """The protocol says to skip events that one does not know."""
        if event.type == "describe":
            await wire.write(describe(self._service))
        elif event.type == "ping":
            await wire.write(Pong(event.data.get("text")))
        elif event.type in (*_SPEECH, *_RECOGNITION):
            began, outcome = time.monotonic(), "cut short"
            try:
                if event.type in _SPEECH:
                    await _SPEECH[event.type](event, wire, self._service, id)
                else:
                    await self._recognition.transcribe(event, wire, id)
                outcome = "done"
            finally:
                voice = request_log.current().voice if event.type in _SPEECH else None
                request_log.write(f"{id} Wyoming {event.type} {outcome}", began, voice)


def _new_id() -> str:
    return f"req_{secrets.token_hex(12)}"
