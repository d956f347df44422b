"""Fetches replies from the server over HTTP, with time-outs and retries."""

import asyncio
import contextlib
import json
import logging
import random
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable

import httpx
from httpx_sse import EventSource

from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.streams import Put
from omni_serve.generation.text.reasoning import NO_REASONING, asks_for_reasoning
from omni_serve.models.remote.args import RemoteArgs
from omni_serve.models.remote.body import JsonObject
from omni_serve.models.remote.errors import (
    AttemptFailed,
    ModelLoading,
    RequestRefused,
    failure_for_status,
)
from omni_serve.models.remote.events import MAX_HELD_BYTES, CompletionReader
from omni_serve.payload import Payload

log = logging.getLogger("omni_serve")

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10.0
LOADING_PAUSE_SECONDS = 0.5

_DRAIN_SECONDS = 0.25
"""How long the response may stay open after its last event, before we close the connection."""

_MAX_ERROR_BYTES = 1 << 16
_EVENT_STREAM = "text/event-stream"

_REASONING_SWITCHES: tuple[JsonObject, ...] = (
    {"chat_template_kwargs": NO_REASONING, "reasoning_effort": "none"},
    {"chat_template_kwargs": NO_REASONING},
    {"reasoning_effort": "none"},
    {},
)
"""The fields that switch reasoning off, in the order in which they are tried.

Servers differ in which of the two they obey. Some ignore a field that they do not know, and others
refuse the request.
"""


class RemoteClient:
    """The connections to one server. Its coroutines all run on one event loop."""

    def __init__(self, args: RemoteArgs) -> None:
        self._args = args
        self._api_key = args.read_api_key()
        try:
            self._url = httpx.URL(f"{args.base_url}/chat/completions")
        except httpx.InvalidURL:
            raise ConfigError("base_url is not a valid address") from None
        self._connections = asyncio.Semaphore(args.max_connections)
        self._reasoning_switches = _REASONING_SWITCHES
        """Once the server has accepted one of the switches, only that one is left here."""
        headers = {
            "content-type": "application/json",
            "accept": _EVENT_STREAM,
            "accept-encoding": "identity",  # A compressor would hold tokens back.
        }
        if self._api_key:
            headers["authorization"] = f"Bearer {self._api_key}"
        self._http = httpx.AsyncClient(
            headers=headers,
            timeout=httpx.Timeout(None, connect=args.connect_seconds),
            limits=httpx.Limits(max_connections=None),
        )

    async def complete(
        self, body: JsonObject, spoken: bool, new_reader: Callable[[], CompletionReader], put: Put
    ) -> tuple[Payload, str]:
        """Put all of a reply's chunks but the last, and return that one with the finish reason.

        Cancelling this closes the connection, which stops the server's work.
        """
        switches_reasoning_off = spoken and not _asks_for_reasoning(body)
        switches: list[JsonObject] = [{}]
        if switches_reasoning_off:
            switches = list(self._reasoning_switches)
        loading_deadline = time.monotonic() + self._args.first_token_seconds
        num_retries = 0
        while True:
            reader = new_reader()
            try:
                async with self._connections:
                    await self._attempt(_encode(body, switches[0]), reader, put)
                return reader.finish()
            except AttemptFailed as failure:
                # After the first token, another attempt would say something else, or say it twice.
                if reader.num_deltas:
                    raise self._give_up(failure) from None
                if _may_be_about_a_field(failure) and len(switches) > 1:
                    del switches[0]
                elif isinstance(failure, ModelLoading) and time.monotonic() < loading_deadline:
                    await asyncio.sleep(LOADING_PAUSE_SECONDS)
                elif self._may_retry(failure, num_retries):
                    await self._back_off(failure, num_retries)
                    num_retries += 1
                else:
                    raise self._give_up(failure) from None
            finally:
                if switches_reasoning_off and reader.num_deltas:
                    self._reasoning_switches = (switches[0],)

    def _may_retry(self, failure: AttemptFailed, num_retries: int) -> bool:
        can_wait = failure.retry_after <= LONGEST_PAUSE_SECONDS
        return failure.transient and can_wait and num_retries < self._args.retries

    async def _back_off(self, failure: AttemptFailed, num_retries: int) -> None:
        longest = min(FIRST_PAUSE_SECONDS * 2 ** min(num_retries, 16), LONGEST_PAUSE_SECONDS)
        pause = max(failure.retry_after, longest * random.uniform(0.5, 1))
        log.warning("%s; trying again in %.1f s", self._for_log(failure), pause)
        await asyncio.sleep(pause)

    def _give_up(self, failure: AttemptFailed) -> Exception:
        """Log a failure of the server's, and return the error for the caller."""
        if not isinstance(failure, RequestRefused):
            log.warning("%s", self._for_log(failure))
        return failure.for_caller(self._args.base_url, self._api_key)

    def _for_log(self, failure: AttemptFailed) -> str:
        line = f"the server at {self._args.base_url}: {failure}"
        if isinstance(failure.__cause__, httpx.ConnectError):
            line += f" ({failure.__cause__})"
        return line

    async def _attempt(self, content: bytes, reader: CompletionReader, put: Put) -> None:
        try:
            async with (
                asyncio.timeout(self._args.first_token_seconds) as timer,
                self._http.stream("POST", self._url, content=content) as response,
            ):
                await _check_response(response)
                await self._read_reply(response, reader, put, timer)
        except (OSError, httpx.RequestError) as error:  # A TimeoutError is an OSError.
            if not reader.is_complete:
                raise AttemptFailed(self._describe(error, reader), transient=True) from error

    def _describe(self, error: Exception, reader: CompletionReader) -> str:
        """Describe a network error without its own text, which may hold an address."""
        args = self._args
        if isinstance(error, TimeoutError) and reader.num_deltas:
            return f"it sent no token for {args.next_token_seconds:g} s (next_token_seconds)"
        if isinstance(error, TimeoutError):
            return f"it sent no token for {args.first_token_seconds:g} s (first_token_seconds)"
        if isinstance(error, httpx.ConnectTimeout):
            return f"no connection in {args.connect_seconds:g} s (connect_seconds)"
        if isinstance(error, httpx.ConnectError):
            return "cannot connect; is it running?"
        return f"the connection broke ({type(error).__name__})"

    async def _read_reply(
        self, response: httpx.Response, reader: CompletionReader, put: Put, timer: asyncio.Timeout
    ) -> None:
        loop = asyncio.get_running_loop()
        async with contextlib.aclosing(read_events(response.aiter_bytes())) as events:
            async for data in events:
                # Reading on to the end of the body leaves the connection fit for the next request.
                if reader.done or timer.expired():
                    continue
                num_deltas_before = reader.num_deltas
                chunk = reader.feed(data)
                if chunk:
                    timer.reschedule(None)  # A slow listener is not the server's fault.
                    await put(chunk)
                if reader.done:
                    timer.reschedule(loop.time() + _DRAIN_SECONDS)
                elif reader.num_deltas > num_deltas_before:
                    timer.reschedule(loop.time() + self._args.next_token_seconds)


async def read_events(body: AsyncIterator[bytes]) -> AsyncGenerator[str, None]:
    """Yield the data of each server-sent event in a body, and refuse an event that is too large."""
    pending_bytes = 0

    # httpx-sse has no limit of its own, so count what it reads between one event and the next.
    async def limited_body() -> AsyncIterator[bytes]:
        nonlocal pending_bytes
        async for data in body:
            pending_bytes += len(data)
            yield data
            if pending_bytes > MAX_HELD_BYTES:
                raise AttemptFailed(f"it sent an event of more than {MAX_HELD_BYTES} bytes")

    response = httpx.Response(200, headers={"content-type": _EVENT_STREAM}, content=limited_body())
    async for event in EventSource(response).aiter_sse():
        pending_bytes = 0
        if event.data:
            yield event.data


def _asks_for_reasoning(body: JsonObject) -> bool:
    return asks_for_reasoning(body) or asks_for_reasoning(body.get("chat_template_kwargs", {}))


def _may_be_about_a_field(failure: AttemptFailed) -> bool:
    return isinstance(failure, RequestRefused) and not failure.too_long


def _encode(body: JsonObject, switch: JsonObject) -> bytes:
    """Return the JSON of a body, with the fields of a reasoning switch beneath its own."""
    merged = switch | body
    if "chat_template_kwargs" in switch:
        merged["chat_template_kwargs"] = NO_REASONING | body.get("chat_template_kwargs", {})
    try:
        return json.dumps(merged, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the prompt cannot be sent as JSON: {error}") from error


async def _check_response(response: httpx.Response) -> None:
    """Raise AttemptFailed unless the response is a stream of events."""
    content_type = response.headers.get("content-type", "")
    if response.status_code == 200 and content_type.lower().startswith(_EVENT_STREAM):
        return
    if response.is_success:
        raise AttemptFailed("its answer is not a stream of events", content_type)

    content = b""
    async for data in response.aiter_bytes():
        content += data
        if len(content) > _MAX_ERROR_BYTES:
            break
    text = content.decode(errors="replace") or response.reason_phrase
    try:
        body = json.loads(text)
    except (ValueError, RecursionError):
        body = text  # It may be a proxy's page.
    retry_after = response.headers.get("retry-after", "")
    if not retry_after.isdecimal():
        retry_after = "0"
    raise failure_for_status(response.status_code, body, float(retry_after))
