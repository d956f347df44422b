"""Reads and writes the events of one Wyoming connection, within the server's limits.

The wyoming library's own reader takes an event of any size, and cannot tell a malformed event from
a hang-up, so only its writer is used.
"""

import asyncio
from typing import Any, TypeVar

import msgspec
from pydantic import JsonValue
from wyoming.event import Event, Eventable, async_write_event
from wyoming.ping import Pong

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.parsing import check_json, read_json
from omni_serve.server.throttle import LoopThrottle

MAX_PAYLOAD_BYTES = 1 << 20
"""This holds half a minute of Home Assistant's audio, which comes in hundredths of a second."""
_LINGER_SECONDS = 1.0

_T = TypeVar("_T")


class _EventHeader(msgspec.Struct):
    type: str
    data: dict[str, Any] | None = None
    data_length: int | None = None
    payload_length: int | None = None


def max_json_bytes(limits: Limits) -> int:
    """Return the limit on an event's header, and on its data. It fits the longest text, escaped."""
    return 6 * limits.max_text_chars + (1 << 16)


def validate(value: JsonValue, schema: type[_T], subject: str) -> _T:
    """Convert parsed JSON to `schema`, or raise an InvalidRequest that begins with `subject`."""
    try:
        return msgspec.convert(value, schema)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{subject}: {error}") from None


class WyomingConnection:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, limits: Limits
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._limits = limits
        self._pace = LoopThrottle()
        self._read_ahead: asyncio.Task[Event] | None = None

    async def read(self, with_timeout: bool = True) -> Event:
        """Return the next event, or raise EOFError if the client has gone.

        A `ping` has been answered already, since one may come in the middle of any request.
        """
        read_ahead = self._read_ahead
        self._read_ahead = None
        seconds = self._limits.slow_client_seconds
        try:
            async with asyncio.timeout(seconds if with_timeout else None):
                return await (read_ahead or self._read_and_answer_ping())
        except TimeoutError:
            message = f"no event came for {seconds:g} s (limits.slow_client_seconds)"
            raise InvalidRequest(message) from None

    def answer_pings_meanwhile(self) -> None:
        """Answer pings until the next `read`, which gets the first event of another type."""

        async def read_past_pings() -> Event:
            while True:
                event = await self._read_and_answer_ping()
                if event.type != "ping" or self._read_ahead is None:
                    return event

        self._read_ahead = asyncio.create_task(read_past_pings())

    async def stop_reading_ahead(self) -> None:
        if self._read_ahead:
            self._read_ahead.cancel()
            # Its outcome is of no use, because no further request will be served.
            await asyncio.gather(self._read_ahead, return_exceptions=True)
        self._read_ahead = None

    async def write(self, message: Eventable) -> None:
        try:
            async with asyncio.timeout(self._limits.slow_client_seconds):
                await async_write_event(message.event(), self._writer)
        except TimeoutError:
            raise ConnectionError("it read nothing (limits.slow_client_seconds)") from None

    async def write_last(self, message: Eventable) -> None:
        """Write a final event and hang up. Raises an OSError if the client does not hang up too."""
        await self.stop_reading_ahead()
        await self.write(message)
        self._writer.write_eof()
        # Closing with input unread would reset the connection, and the event could be lost.
        async with asyncio.timeout(_LINGER_SECONDS):
            while await self._reader.read(1 << 16):
                pass

    async def _read_and_answer_ping(self) -> Event:
        # Buffered events are read without waiting, so a burst would hold up every other stream.
        await asyncio.sleep(0)
        await self._pace.rest()
        event = await self._read_event()
        if event.type == "ping":
            await self.write(Pong(event.data.get("text")))
        return event

    async def _read_event(self) -> Event:
        json_limit = max_json_bytes(self._limits)
        try:
            line = await self._reader.readuntil()
        except asyncio.LimitOverrunError:
            raise InvalidRequest(f"an event's header has more than {json_limit} bytes") from None
        header = validate(await self._parse(line), _EventHeader, "an event's header")
        data_length = header.data_length or 0
        payload_length = header.payload_length or 0
        _check_length("data_length", data_length, json_limit)
        _check_length("payload_length", payload_length, MAX_PAYLOAD_BYTES)

        data = header.data or {}
        if data_length:
            more_data = await self._parse(await self._reader.readexactly(data_length))
            data |= validate(more_data, dict, "an event's data")
        payload = await self._reader.readexactly(payload_length)
        return Event(header.type, data, payload)

    async def _parse(self, data: bytes) -> JsonValue:
        value = await read_json(data, self._limits)
        check_json(value, self._limits)
        return value


def _check_length(name: str, length: int, limit: int) -> None:
    if not 0 <= length <= limit:
        raise InvalidRequest(f"{name} is {length}; the limit is {limit} bytes")
