"""One reply over HTTP, with its time-outs and retries."""

import asyncio
import contextlib
import json
import logging
import random
import time

import httpx

from omni_serve.errors import InvalidRequest, OmniError
from omni_serve.generation.streams import Put
from omni_serve.models.remote.args import RemoteArgs
from omni_serve.models.remote.events import Completion, EventStream, Loading, RemoteError, refusal
from omni_serve.payload import Payload
from omni_serve.types.query import Query

log = logging.getLogger("omni_serve")

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 10.0
LOADING_PAUSE_SECONDS = 0.5
_ERROR_BYTES = 1 << 16
_MESSAGE_CHARS = 600


class Client:
    def __init__(self, args: RemoteArgs) -> None:
        self._args = args
        self._key = args.key()
        self._turns = asyncio.Semaphore(args.max_connections)
        headers = {
            "content-type": "application/json",
            "accept": "text/event-stream",
            "accept-encoding": "identity",  # a compressor would hold tokens back
        }
        self._http = httpx.AsyncClient(
            headers=headers | ({"authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=httpx.Timeout(None, connect=args.connect_seconds),
            limits=httpx.Limits(max_connections=None),
        )

    async def complete(
        self, body: bytes, query: Query, spoken: bool, deliver: Put
    ) -> tuple[Payload, str]:
        """Deliver all chunks but the last. Cancelling closes the connection, to stop the server."""
        retries, patient_until = 0, time.monotonic() + self._args.first_token_seconds
        while True:
            completion = Completion(query, spoken)
            try:
                async with self._turns:
                    await self._attempt(body, completion, deliver)
                return completion.finish()
            except InvalidRequest as error:
                raise InvalidRequest(self._safe(error), error.param) from None
            except RemoteError as error:
                if isinstance(error, Loading) and time.monotonic() < patient_until:
                    await asyncio.sleep(LOADING_PAUSE_SECONDS)
                    continue
                problem = self._safe(f"the server at {self._args.base_url}: {error}")
                # The server's own words may quote the prompt, so only the caller gets them.
                logged = f"the server at {self._args.base_url}: {str(error).partition(': ')[0]}"
                # After the first token, another attempt would say something else, or say it twice.
                hopeless = completion.pieces or error.wait > LONGEST_PAUSE_SECONDS
                if hopeless or not error.transient or retries == self._args.retries:
                    log.warning("%s", self._safe(logged))
                    raise RemoteError(problem) from None
                backoff = min(FIRST_PAUSE_SECONDS * 2 ** min(retries, 16), LONGEST_PAUSE_SECONDS)
                pause = max(error.wait, backoff * random.uniform(0.5, 1))
            log.warning("%s; trying again in %.1f s", self._safe(logged), pause)
            await asyncio.sleep(pause)
            retries += 1

    async def _attempt(self, body: bytes, completion: Completion, deliver: Put) -> None:
        args = self._args
        try:
            async with (
                asyncio.timeout(args.first_token_seconds) as timer,
                self._http.stream("POST", f"{args.base_url}/chat/completions", content=body) as got,
            ):
                await _check(got)
                await self._read(got, completion, deliver, timer)
        except (TimeoutError, httpx.RequestError) as error:
            if completion.reason or completion.done:
                return  # the reply is whole, and at most its token counts are missing
            if isinstance(error, TimeoutError):
                name = "next_token_seconds" if completion.pieces else "first_token_seconds"
                problem = f"it sent no token for {getattr(args, name):g} s ({name})"
            elif isinstance(error, httpx.ConnectTimeout):
                problem = f"no connection in {args.connect_seconds:g} s (connect_seconds)"
            elif isinstance(error, httpx.ConnectError):
                problem = f"cannot connect ({error}); is it running?"
            else:
                problem = f"the connection broke ({str(error) or type(error).__name__})"
            raise RemoteError(problem, transient=True) from None

    async def _read(
        self, got: httpx.Response, completion: Completion, deliver: Put, timer: asyncio.Timeout
    ) -> None:
        events, clock = EventStream(), asyncio.get_running_loop().time
        # Reading to the body's end, past [DONE], leaves the connection fit for the next request.
        async for data in got.aiter_bytes():
            for event in events.feed(data):
                if timer.expired() or completion.done:
                    break
                pieces = completion.pieces
                if chunk := completion.feed(event):
                    timer.reschedule(None)  # a slow listener is not the server's fault
                    await deliver(chunk)
                if completion.done:
                    timer.reschedule(clock() + FIRST_PAUSE_SECONDS)
                elif completion.pieces > pieces:
                    timer.reschedule(clock() + self._args.next_token_seconds)

    def _safe(self, error: object) -> str:
        """Fit for logs and callers: servers repeat a key that they refuse."""
        text = str(error).replace(self._key, "[key]") if self._key else str(error)
        return " ".join(text.split())[:_MESSAGE_CHARS]


async def _check(response: httpx.Response) -> None:
    kind = response.headers.get("content-type", "")
    if response.status_code == 200 and kind.lower().startswith("text/event-stream"):
        return
    if response.is_success:
        raise RemoteError(f"it answered with {kind or 'no content type'}, not a stream of events")
    raise await _refusal(response)


async def _refusal(response: httpx.Response) -> OmniError:
    body = b""
    async for data in response.aiter_bytes():
        body += data
        if len(body) > _ERROR_BYTES:
            break
    detail = body.decode(errors="replace") or response.reason_phrase
    with contextlib.suppress(ValueError, RecursionError):  # a proxy's page is shown as it is
        detail = json.loads(detail)
    wait = response.headers.get("retry-after", "")
    return refusal(response.status_code, detail, float(wait) if wait.isdecimal() else 0.0)
