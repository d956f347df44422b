"""What a request passes before its route: its id and log line, the API key and the rules for pages.

The rules for web pages exist because a server on localhost often has no key, while any site that
its user visits can make the browser send requests to it.
"""

import logging
import re
import secrets
import time
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from omni_serve.server import request_log
from omni_serve.server.errors import to_api_error
from omni_serve.server.service import ServerOptions, Service

_BROWSER_AGENT = re.compile(r"AppleWebKit/|Gecko/")
_LOCALHOST_OR_IP = re.compile(
    r"(([a-z0-9-]+\.)*localhost|[0-9]+(\.[0-9]+){3}|\[[0-9a-f:.]+\])(:[0-9]+)?"
)


def new_request_id() -> str:
    return f"req_{secrets.token_hex(12)}"


class RequestMiddleware:
    """Gives each HTTP request an id and a log line, applies `check_page`, and answers errors.

    While the server drains, it lets through only the requests that start no work.
    """

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        log_entry = request_log.begin(scope.get("client"))
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        request_id = new_request_id()
        scope["request_id"] = request_id
        path = scope["path"]
        began = time.monotonic()
        status = 0
        outcome = " (cut short)"

        async def send_and_record(message: Message) -> None:
            nonlocal status, outcome
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
                if self._service.draining.is_set():
                    # The client's next request then goes through its load balancer again.
                    message["headers"].append((b"connection", b"close"))
            elif not message.get("more_body"):
                outcome = ""
            await send(message)

        try:
            # The playground's own files load under any host name, so that it can show a refusal.
            if path != "/" and not path.startswith("/playground/static/"):
                check_page(scope["method"], Headers(scope=scope), self._service.options)
            if scope["method"] not in ("GET", "HEAD"):
                self._service.refuse_if_draining()
            await self._app(scope, receive, send_and_record)
        except ClientDisconnect:
            outcome = " (the client left)"
        except Exception as error:
            failure = to_api_error(error, request_id)
            if not status:
                await failure.response()(scope, receive, send_and_record)
        finally:
            route = _route_template(scope)
            if status:
                self._service.metrics.count_response(route, status)
            summary = f"{request_id} {scope['method']} {route!r} {status or '-'}{outcome}"
            request_log.write(summary, began, log_entry.voice, log_entry.reason, _log_level(path))


def _route_template(scope: Scope) -> str:
    """Return the path as the route declares it, so that the log holds no names of a client's."""
    route = scope.get("route")
    if route:
        return route.path
    for route in scope["app"].routes:
        if getattr(route, "path", None) == scope["path"]:
            return scope["path"]
    return "(unknown path)"


def _log_level(path: str) -> int:
    is_polled = path in ("/health", "/metrics") or path.startswith("/playground/")
    return logging.DEBUG if is_polled else logging.INFO


def bearer_token(authorization: str) -> str:
    """Return the token in an Authorization header's value, which is empty for another scheme."""
    scheme, _, token = authorization.partition(" ")
    if scheme.lower() != "bearer":
        return ""
    return token.strip()


def is_key(token: str, key: str | None) -> bool:
    return key is not None and secrets.compare_digest(token.encode("latin-1"), key.encode())


def check_key(authorization: str, key: str | None) -> None:
    """Raise 401 unless the server has no key or the Authorization header's value carries it."""
    if key is not None and not is_key(bearer_token(authorization), key):
        raise HTTPException(
            401,
            "wrong or missing API key: send Authorization: Bearer KEY",
            {"WWW-Authenticate": "Bearer"},
        )


def check_origin(headers: Mapping[str, str], options: ServerOptions) -> None:
    """Refuse another site's page. Browsers let any page open a WebSocket or post a form."""
    origin = headers.get("origin")
    if origin is None or _is_allowed_origin(origin, options):
        return
    host = headers.get("host", "").lower()
    if origin.lower() not in (f"http://{host}", f"https://{host}"):
        raise HTTPException(403, "pages of this origin may not connect (--cors-origin)")
    _check_dns_rebinding(host, options)


def check_host(headers: Mapping[str, str], options: ServerOptions) -> None:
    """Refuse a rebound page by its Host. Browsers send no Origin when a page reads its own site."""
    host = headers.get("host", "").lower()
    if not any(_is_allowed_origin(f"{scheme}://{host}", options) for scheme in ("http", "https")):
        _check_dns_rebinding(host, options)


def check_page(method: str, headers: Mapping[str, str], options: ServerOptions) -> None:
    """Apply `check_host` to a request that may come from a page. Other clients may use any name."""
    if _may_come_from_rebound_page(method, headers, options):
        check_host(headers, options)


def _may_come_from_rebound_page(
    method: str, headers: Mapping[str, str], options: ServerOptions
) -> bool:
    page = headers.get("origin") or headers.get("referer")
    if page is None:
        if "sec-fetch-site" in headers:
            return True
        # Over plain http, a page's GET has neither Origin nor Sec-Fetch-Site. Its POST has Origin.
        is_browser = _BROWSER_AGENT.search(headers.get("user-agent", "")) is not None
        return is_browser and method in ("GET", "HEAD")
    if _is_allowed_origin(page, options):
        return False
    # A page under another name is behind a proxy that sets Host, or its browser applies CORS.
    return _host_name(page) in ("null", _host_name(headers.get("host", "")))


def _host_name(address: str) -> str:
    without_scheme = address.lower().split("://", 1)[-1]
    host_and_port = without_scheme.partition("/")[0]
    return host_and_port.partition(":")[0]


def _is_allowed_origin(origin: str, options: ServerOptions) -> bool:
    return origin in options.cors_origins or "*" in options.cors_origins


def _check_dns_rebinding(host: str, options: ServerOptions) -> None:
    """Refuse a page under a DNS name, unless the server has a key.

    A site can point its own name at this machine, and its pages then pass for ours. It cannot do
    that with an IP address or with localhost, and it does not have the key.
    """
    if options.api_key is None and not _LOCALHOST_OR_IP.fullmatch(host):
        raise HTTPException(
            403,
            f"a server without a key takes pages only at localhost or an IP address, not at "
            f"{host[:100]!r}. Start it with --api-key, or name the page with --cors-origin",
        )
