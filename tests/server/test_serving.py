"""The server as its operator sees it: flags, limits, clients that leave, and shutting down."""

import functools
import json
import os
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import psutil
import pytest

from tests.server.live import PYTHON, ROOT, TINY, eventually, serving

SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"
ENDLESS = "one " + "sleep@vocoder " * 9000
KEY = {"authorization": "Bearer sesame"}


def send(server, body, path=SPEECH, length=None):
    """A request from a client that has yet to read anything."""
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer sesame\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length or len(data)}\r\n\r\n".encode()
        + data
    )
    return connection


def show(http, url):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    return http.post(CHAT, json={"messages": [image, {"role": "user", "content": "inspect"}]})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files") / "media"
    (folder / "sub").mkdir(parents=True)
    (folder / "a b.png").write_bytes(b"\1\2")
    (folder / "big.png").write_bytes(bytes(1001))
    (folder.parent / "outside.png").write_bytes(b"\3")
    (folder / "link.png").symlink_to(folder.parent / "outside.png")
    return folder


@pytest.fixture(scope="module")
def host(folder):
    """A web server over that folder, which notes what it is asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            host.asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as host:
        host.asked, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def strict(folder, host):
    limits = {"requests": 2, "body_bytes": 300_000, "media_bytes": 1000}
    with (
        serving(
            *(f"--set=limits.max_{name}={value}" for name, value in limits.items()),
            "--set=limits.slow_client_seconds=2",
            *("--cors-origin", "http://app.test"),
            *("--allow-media-host", host.name, "--allow-media-folder", str(folder)),
            env={"OMNI_SERVE_API_KEY": "sesame"},
        ) as server,
        httpx.Client(base_url=server.url, headers=KEY, timeout=60) as server.http,
    ):
        yield server


def test_lists_health_and_metrics(server, client, http):
    assert server.url.startswith("http://127.0.0.1:")
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("org/any").id == "tiny"
    assert http.get("/v1/audio/models").json()["models"][0]["id"] == "tiny"
    stages = http.get("/health").raise_for_status().json()["stages"]
    assert [stage["name"] for stage in stages] == ["thinker", "vocoder"]
    http.post(SPEECH, json={"input": "one"})
    eventually(lambda: 'omni_stage_batch_size_count{stage="vocoder"}' in http.get("/metrics").text)


def test_the_key_guards_work_and_not_lists(strict):
    for path in (SPEECH, CHAT):
        for key in (b"", b"Bearer wrong", b"sesame", b"Bearer \xe9"):
            response = strict.http.post(path, json={}, headers={"authorization": key})
            assert (response.status_code, response.json()["error"]["code"]) == (
                401,
                "invalid_api_key",
            )
    for path in ("/v1/models", "/v1/audio/models", "/v1/audio/voices", "/health", "/metrics"):
        assert strict.http.get(path, headers={"authorization": ""}).status_code == 200


def test_cors_is_off_unless_an_origin_is_named(strict, http):
    def allowed(http, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return http.options(SPEECH, headers=headers).headers.get("access-control-allow-origin")

    assert allowed(strict.http, "http://app.test") == "http://app.test"
    assert allowed(strict.http, "http://other.test") is allowed(http, "http://app.test") is None
    refused = strict.http.post(SPEECH, json={}, headers={"origin": "http://app.test"})
    assert refused.headers["access-control-allow-origin"] == "http://app.test"


def test_by_default_no_url_is_fetched_and_no_path_opened(http, folder, host):
    host.asked.clear()
    for url in (f"http://{host.name}/big.png", (folder / "big.png").as_uri(), f"{folder}/big.png"):
        assert "--allow-media" in show(http, url).json()["error"]["message"]
    assert not host.asked


def test_allowed_media_are_loaded(strict, folder, host):
    for url in (f"http://{host.name}/a%20b.png", (folder / "a b.png").as_uri()):
        seen = json.loads(show(strict.http, url).json()["choices"][0]["message"]["content"])
        assert seen["messages"][0]["content"] == [{"type": "image", "data": "0102"}]


def test_allowed_media_stay_within_what_was_allowed(strict, folder, host):
    for url, says in [
        (f"http://{host.name}/big.png", "max_media_bytes"),
        (f"http://{host.name}/sub", "answered 301"),
        (f"{strict.url}/health", "not in --allow-media-host"),
        (f"http://{host.name}@127.0.0.1:{strict.port}/health", "not in --allow-media-host"),
        (f"file://{folder}/big.png", "max_media_bytes"),
        (f"file://{folder}/../outside.png", "not a readable file"),
        (f"file://{folder}/link.png", "not a readable file"),
        (f"file://{folder}/%00", "not a readable file"),
        ("data:image/png;base64," + "AAAA" * 334, "max_media_bytes"),
    ]:
        response = show(strict.http, url)
        assert response.status_code == 400
        assert says in response.json()["error"]["message"]


def test_a_large_body_is_refused_declared_or_not(strict):
    with send(strict, {}, length=10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    pieces = iter([b" " * 100_000] * 4)
    response = strict.http.post(
        SPEECH, content=pieces, headers={"content-type": "application/json"}
    )
    assert "max_body_bytes" in response.json()["error"]["message"]


def test_the_excess_gets_429_with_retry_after(strict):
    with send(strict, {"input": ENDLESS}), send(strict, {"input": ENDLESS}):
        strict.wait_for_requests(2)
        response = strict.http.post(SPEECH, json={"input": "one"})
    assert response.status_code == 429
    assert int(response.headers["retry-after"]) >= 1
    strict.wait_for_requests(0)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (SPEECH, {"input": ENDLESS}),
        (SPEECH, {"input": ENDLESS, "response_format": "wav"}),
        (CHAT, {"messages": [{"role": "user", "content": ENDLESS}], "modalities": ["audio"]}),
    ],
    ids=["stream", "whole speech", "whole chat"],
)
def test_hanging_up_cancels(server, path, body):
    with send(server, body, path):
        server.wait_for_requests(1)
    server.wait_for_requests(0)


def test_aborts_leave_nothing_behind(server, http):
    descriptors = psutil.Process(server.process.pid).num_fds
    assert http.post(SPEECH, json={"input": "one"}).status_code == 200
    before, logged = descriptors(), len(server.log)
    for format in ["mp3", "opus", "aac", "flac", "pcm"] * 20:
        body = {"input": "one " * 5000, "response_format": format, "stream": True, "speed": 1.1}
        with send(server, body) as connection:
            assert connection.recv(12) == b"HTTP/1.1 200"
    server.wait_for_requests(0)
    eventually(lambda: descriptors() <= before)
    assert "Traceback" not in server.log[logged:]
    assert http.get("/health").status_code == 200


def test_clients_that_stall_are_dropped_and_hold_up_no_one(strict):
    with (
        send(strict, {"input": "one " * 40_000, "response_format": "pcm"}) as deaf,
        send(strict, {}, length=100) as half_sent,
        socket.create_connection(("127.0.0.1", strict.port), timeout=30) as mute,
        socket.create_connection(("127.0.0.1", strict.port), timeout=30) as half_a_head,
        socket.create_connection(("127.0.0.1", strict.port), timeout=30) as refused,
    ):
        half_a_head.sendall(b"GET /health HTTP/1.1\r\n\r\nGET /health HTTP/1.1\r\nHost")
        refused.sendall(f"POST {SPEECH} HTTP/1.1\r\nContent-Length: 100\r\n\r\n".encode())
        assert refused.recv(12) == b"HTTP/1.1 401"
        eventually(lambda: f"POST {SPEECH!r} 401" in strict.log)
        refused.sendall(b"{")
        strict.wait_for_requests(1)
        assert strict.http.post(SPEECH, json={"input": "one"}).status_code == 200
        eventually(lambda: "dropped a client" in strict.log)
        strict.wait_for_requests(0)
        assert half_sent.recv(12) == b"HTTP/1.1 408"
        assert mute.recv(1) == b""
        assert half_a_head.makefile("rb").read().count(b"HTTP/1.1 200") == 1
        assert b"invalid_api_key" in refused.makefile("rb").read()
        assert len(deaf.makefile("rb").read()) < 10_000_000


def test_sigterm_lets_short_requests_finish_and_fails_the_rest():
    with serving("--set=supervision.drain_seconds=3") as server, ThreadPoolExecutor() as pool:
        stages = psutil.Process(server.process.pid).children(recursive=True)
        post = functools.partial(httpx.post, server.url + SPEECH, timeout=60)
        endless = pool.submit(post, json={"input": ENDLESS, "response_format": "wav"})
        server.wait_for_requests(1)
        body = {"input": "one sleep@vocoder two", "response_format": "pcm"}
        with httpx.stream("POST", server.url + SPEECH, json=body, timeout=60) as short:
            server.process.send_signal(signal.SIGTERM)
            assert len(short.read()) == 3 * 9600
        assert endless.result().status_code == 503
        assert server.process.wait(30) == 0
        assert stages
        assert not psutil.wait_procs(stages, timeout=5)[1]
        assert "Traceback" not in server.log


def test_a_second_signal_stops_at_once():
    with serving("--set=supervision.drain_seconds=500") as server, send(server, {"input": ENDLESS}):
        server.wait_for_requests(1)
        server.process.send_signal(signal.SIGINT)
        eventually(lambda: "stopping" in server.log)
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def test_health_is_503_once_a_stage_is_gone_for_good():
    with serving("--set=supervision.max_restarts=0") as server:
        stages = httpx.get(f"{server.url}/health").json()["stages"]
        os.kill(stages[1]["replicas"][0]["pid"], signal.SIGKILL)
        eventually(lambda: httpx.get(f"{server.url}/health").status_code == 503)
        assert httpx.post(server.url + SPEECH, json={"input": "one"}).status_code == 503


def test_a_port_in_use_is_reported_before_a_model_loads(server):
    flags = ["--port", str(server.port), f"--set=thinker.engine_args.fail_to_start_if={TINY}"]
    command = [PYTHON, "-m", "omni_serve", "serve", "--config", TINY, *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 2
    assert f"port {server.port} on 127.0.0.1 is in use" in done.stderr


def test_sighup_stops_the_server_in_order_and_says_so():
    with serving() as server:
        server.process.send_signal(signal.SIGHUP)
        assert server.process.wait(30) == 0
        assert "SIGHUP" in server.log
