"""Which pages count as the server's own."""

import contextlib
from functools import partial

import httpx
import pytest
from starlette.exceptions import HTTPException

from omni_serve.server.middleware import check_host, check_origin, check_page
from omni_serve.server.service import ServerOptions

CHROME = {"user-agent": "Mozilla/5.0 (X11) AppleWebKit/537.36 (KHTML, like Gecko) Chrome/140.0"}
UPGRADE = {
    "connection": "Upgrade",
    "upgrade": "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def passes(check, host, **options):
    try:
        check({"host": host, "origin": f"http://{host}"}, ServerOptions(**options))
    except HTTPException:
        return False
    return True


@pytest.mark.parametrize("check", [check_origin, check_host, partial(check_page, "POST")])
def test_a_page_under_a_name_needs_a_key_or_the_operators_leave(check):
    for host in ("localhost", "LOCALHOST:80", "app.localhost:1", "192.0.2.1:8000", "[::1]:8000"):
        assert passes(check, host), host
    for host in ("box", "a.example:80", "localhost.example", "127.0.0.1.example", "xlocalhost"):
        assert not passes(check, host), host
        assert not passes(check, host, cors_origins=("http://b.example",))
        assert passes(check, host, cors_origins=(f"http://{host}",))
        assert passes(check, host, cors_origins=("*",))
        assert passes(check, host, api_key="k")


def test_a_rebound_page_is_told_why_and_a_proxy_keeps_its_routes(server):
    def status(path, headers, **options):
        method = "POST" if options else "GET"
        with httpx.stream(method, server.url + path, headers=headers, **options) as response:
            if response.status_code == 403:
                assert b"'a.example'" in response.read() and b"--api-key" in response.content
            return response.status_code

    proxied = {"host": "a.example"}
    page = {**proxied, "origin": "http://a.example"}
    assert status("/v1/realtime", page | UPGRADE) == 403
    assert status("/v1/audio/transcriptions", page, files={"file": b"x"}) == 403
    assert status("/playground/state", proxied) == 403
    assert status("/playground/timeline?id=x", proxied) == 403
    assert status("/v1/realtime", proxied | UPGRADE) == 101
    assert status("/v1/audio/speech", page, json={"input": "one"}) == 403
    assert status("/v1/chat/completions", page, json={}) == 403
    assert status("/v1/models", proxied | CHROME) == status("/metrics", page) == 403
    assert status("/v1/audio/speech", proxied, json={"input": "one"}, timeout=60) == 200
    assert status("/", proxied | CHROME) == status("/v1/models", proxied) == 200


@pytest.mark.parametrize(
    ("method", "headers", "refused"),
    [
        ("POST", {"origin": "http://box:8000"}, True),
        ("POST", {"origin": "null"}, True),
        ("GET", CHROME, True),
        ("GET", {"user-agent": "forged", "referer": "http://BOX:8000/page"}, True),
        ("GET", {"sec-fetch-site": "same-origin"}, True),
        # curl, Node's fetch, a program that passes for a browser, and PowerShell.
        ("GET", {}, False),
        ("POST", {"user-agent": "node", "sec-fetch-mode": "cors"}, False),
        ("POST", CHROME, False),
        ("GET", {"user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"}, False),
        # A proxy that sets its own Host, and an extension.
        ("POST", CHROME | {"origin": "https://voice.example"}, False),
        ("GET", CHROME | {"referer": "https://voice.example/"}, False),
        ("POST", CHROME | {"origin": "chrome-extension://abc"}, False),
    ],
)
def test_only_what_a_rebound_page_could_send_is_held_to_the_name(method, headers, refused):
    check_page(method, headers | {"host": "192.0.2.1:8000"}, ServerOptions())
    with pytest.raises(HTTPException) if refused else contextlib.nullcontext():
        check_page(method, headers | {"host": "box:8000"}, ServerOptions())
