"""A connection's events, within limits.

The library's own reader takes a frame of any size, and cannot tell a bad one from a hang-up.
"""

import asyncio
from typing import Any, TypeVar

import msgspec
from wyoming.event import Event, Eventable, async_write_event

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.pace import Pace
from omni_serve.server.parsing import check_json, read_json

MAX_PAYLOAD_BYTES = 1 << 20
"""Half a minute of Home Assistant's audio, which it sends in hundredths of a second."""

T = TypeVar("T")


class _Header(msgspec.Struct):
    type: str
    data: dict[str, Any] | None = None
    data_length: int | None = None
    payload_length: int | None = None


def most_json_bytes(limits: Limits) -> int:
    """Of a header, and of its data: room for the longest text, written in escapes."""
    return 6 * limits.max_text_chars + (1 << 16)


def checked(value: Any, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InvalidRequest(f"{name}: {error}") from None


class Wire:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, limits: Limits
    ) -> None:
        self._reader, self._writer, self._limits = reader, writer, limits
        self._pace = Pace()

    async def read(self, timed: bool = True) -> Event:
        """Raises EOFError once the client has gone."""
        await asyncio.sleep(0)  # Or a burst of events would hold up every other listener.
        await self._pace.rest()
        limit = self._limits.slow_client_seconds
        try:
            async with asyncio.timeout(limit if timed else None):
                return await self._read()
        except TimeoutError:
            cause = f"no event came for {limit:g} s (limits.slow_client_seconds)"
            raise InvalidRequest(cause) from None

    async def write(self, message: Eventable) -> None:
        try:
            async with asyncio.timeout(self._limits.slow_client_seconds):
                await async_write_event(message.event(), self._writer)
        except TimeoutError:
            raise ConnectionError("it read nothing (limits.slow_client_seconds)") from None

    async def _read(self) -> Event:
        most = most_json_bytes(self._limits)
        try:
            line = await self._reader.readuntil()
        except asyncio.LimitOverrunError:
            raise InvalidRequest(f"an event's header has more than {most} bytes") from None
        header = checked(await self._json(line), _Header, "an event's header")
        data_length = _length(header.data_length, "data_length", most)
        payload_length = _length(header.payload_length, "payload_length", MAX_PAYLOAD_BYTES)
        data = header.data or {}
        if data_length:
            more = await self._json(await self._reader.readexactly(data_length))
            data |= checked(more, dict, "an event's data")
        return Event(header.type, data, await self._reader.readexactly(payload_length))

    async def _json(self, data: bytes) -> Any:
        value = await read_json(data, self._limits)
        check_json(value, self._limits)
        return value


def _length(given: int | None, name: str, most: int) -> int:
    if not 0 <= (given or 0) <= most:
        raise InvalidRequest(f"{name} is {given}; the limit is {most} bytes")
    return given or 0
