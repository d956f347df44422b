"""What a request passes before its route: an id, a log line, the API key and the body's limits."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server import request_log
from omni_serve.server.errors import explain
from omni_serve.server.pace import Pace
from omni_serve.server.parsing import check_json, read_json
from omni_serve.server.service import Options

_BROWSER = re.compile(r"AppleWebKit/|Gecko/")
_NO_DNS = re.compile(r"(([a-z0-9-]+\.)*localhost|[0-9]+(\.[0-9]+){3}|\[[0-9a-f:.]+\])(:[0-9]+)?")


class Tracked:
    """Middleware: a request gets an id, a log line and the rule for pages; an error, a body."""

    def __init__(self, app: ASGIApp, options: Options) -> None:
        self._app, self._options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        entry = request_log.begin(scope.get("client"))
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        id = scope["request_id"] = f"req_{secrets.token_hex(12)}"
        began = time.monotonic()
        status, outcome = 0, " (cut short)"

        async def tracked(message: Message) -> None:
            nonlocal status, outcome
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", id.encode())]
            elif not message.get("more_body"):
                outcome = ""
            await send(message)

        try:
            # The playground's own files load under any name, so that it can show the refusal.
            if scope["path"] != "/" and not scope["path"].startswith("/playground/static/"):
                check_page(scope["method"], Headers(scope=scope), self._options)
            await self._app(scope, receive, tracked)
        except ClientDisconnect:
            outcome = " (the client left)"
        except Exception as error:
            failure = explain(error, id)
            if not status:
                await failure.response()(scope, receive, tracked)
        finally:
            path = scope["path"]
            polled = path in ("/health", "/metrics") or path.startswith("/playground/")
            what = f"{id} {scope['method']} {_route(scope)!r} {status or '-'}{outcome}"
            level = logging.DEBUG if polled else logging.INFO
            request_log.write(what, began, entry.voice, entry.reason, level)


def _route(scope: Scope) -> str:
    """The path as we wrote it, without a client's own names."""
    if route := scope.get("route"):
        return route.path
    known = any(scope["path"] == getattr(route, "path", None) for route in scope["app"].routes)
    return scope["path"] if known else "(unknown path)"


class WorkRoute(APIRoute):
    """A route that does work: it needs the key, and only then reads a JSON body, within limits."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            service = request.app.state.service
            check_key(request.headers.get("authorization", ""), service.options.api_key)
            # Any web page may post other types to a server on loopback, unasked.
            kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
            if kind != "application/json":
                raise InvalidRequest("send JSON, with the header Content-Type: application/json")
            limits = service.omni.pipeline.limits
            body = await read_body(request, limits)
            pace = Pace()
            check_json(value := await read_json(body, limits), limits)
            await pace.rest()
            return await handler(_Parsed(request, body, value))

        return guarded


class _Parsed(Request):
    def __init__(self, request: Request, body: bytearray, value: Any) -> None:
        super().__init__(request.scope, request.receive)
        self._start, self._value = bytes(body[:1]), value

    async def body(self) -> bytes:
        """FastAPI asks only whether there is one, and a copy of it all would take a while."""
        return self._start

    async def json(self) -> Any:
        return self._value


def check_key(authorization: str, key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = authorization.partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(
        given.strip().encode("latin-1"), key.encode()
    ):
        raise HTTPException(
            401,
            "wrong or missing API key: send Authorization: Bearer KEY",
            {"WWW-Authenticate": "Bearer"},
        )


def check_origin(headers: Mapping[str, str], options: Options) -> None:
    """For what browsers let any page do unasked: open a WebSocket, or post a form."""
    origin, host = headers.get("origin"), headers.get("host", "").lower()
    if origin is None or _allowed(origin, options):
        return
    if origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "pages of this origin may not connect (--cors-origin)")
    _check_name(host, options)


def check_host(headers: Mapping[str, str], options: Options) -> None:
    """For what a page reads from its own server: browsers send no Origin with that."""
    host = headers.get("host", "").lower()
    if not any(_allowed(f"{scheme}://{host}", options) for scheme in ("http", "https")):
        _check_name(host, options)


def check_page(method: str, headers: Mapping[str, str], options: Options) -> None:
    """`check_host` for what may come from a rebound page. Other clients may use any name."""
    page = headers.get("origin") or headers.get("referer")
    if page is None:
        # Over plain http, a page's GET has neither Origin nor Sec-Fetch-Site. Its POST has Origin.
        reads = method in ("GET", "HEAD") and _BROWSER.search(headers.get("user-agent", ""))
        if not reads and "sec-fetch-site" not in headers:
            return
    elif _allowed(page, options) or _name(page) not in ("null", _name(headers.get("host", ""))):
        # Under another name, it is behind a proxy that sets Host, or its browser applies CORS.
        return
    check_host(headers, options)


def _name(address: str) -> str:
    return address.lower().split("://", 1)[-1].partition("/")[0].partition(":")[0]


def _allowed(origin: str, options: Options) -> bool:
    return origin in options.cors_origins or "*" in options.cors_origins


def _check_name(host: str, options: Options) -> None:
    """A site can point its name at this machine (DNS rebinding), and its pages then pass for ours.

    It cannot do that with an address or with localhost, and it does not have the key.
    """
    if options.api_key is None and not _NO_DNS.fullmatch(host):
        raise HTTPException(
            403,
            f"a server without a key takes pages only at localhost or an IP address, not at "
            f"{host[:100]!r}. Start it with --api-key, or name the page with --cors-origin",
        )


async def read_body(request: Request, limits: Limits) -> bytearray:
    def check(size: int) -> None:
        if size > limits.max_body_bytes:
            raise HTTPException(
                413,
                f"the body is larger than {limits.max_body_bytes} bytes (limits.max_body_bytes)",
            )

    check(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.slow_client_seconds) as timer:
            async for piece in request.stream():
                body += piece
                check(len(body))
                timer.reschedule(asyncio.get_running_loop().time() + limits.slow_client_seconds)
    except TimeoutError:
        raise HTTPException(
            408, "the body stopped coming (limits.slow_client_seconds)", {"Connection": "close"}
        ) from None
    return body
