"""Which pages count as the server's own."""

import httpx
import pytest
from starlette.exceptions import HTTPException

from omni_serve.server.gate import check_host, check_origin
from omni_serve.server.service import Options

UPGRADE = {
    "connection": "Upgrade",
    "upgrade": "websocket",
    "sec-websocket-version": "13",
    "sec-websocket-key": "AAAAAAAAAAAAAAAAAAAAAA==",
}


def passes(check, host, **options):
    try:
        check({"host": host, "origin": f"http://{host}"}, Options(**options))
    except HTTPException:
        return False
    return True


@pytest.mark.parametrize("check", [check_origin, check_host])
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
    assert status("/v1/audio/speech", page, json={"input": "one"}, timeout=60) == 200
    assert status("/", proxied) == status("/v1/models", page) == 200
