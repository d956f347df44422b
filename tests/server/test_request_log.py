import json
import re

import httpx
import pytest
from websockets.sync.client import connect

from tests.server.live import eventually, serving

SECRET = "xyzzy"
SPEECH = "/v1/audio/speech"


@pytest.fixture(scope="module")
def logged():
    with serving("--set=limits.max_text_chars=100") as server:
        yield server
        assert SECRET not in server.log and "ValueError: told" not in server.log


def line(server, start):
    return eventually(lambda: re.search(rf".* INFO {start}.*", server.log))[0]


@pytest.mark.parametrize(
    ("path", "body", "ending"),
    [
        (SPEECH, {"voice": "ONYX"}, "200 in # ms client=127.0.0.1 voice='onyx'"),
        (SPEECH, {"voice": SECRET}, "400 in # ms client=127.0.0.1 reason='invalid_value voice'"),
        (SPEECH, {SECRET: 1}, "reason='invalid_value (unknown field)'"),
        (SPEECH, {"response_format": SECRET}, "reason='invalid_value response_format'"),
        (SPEECH, {"input": SECRET * 50}, "reason='invalid_value input limits.max_text_chars'"),
        (SPEECH, {"input": "raise@vocoder"}, "voice='default' reason='internal_error'"),
        (f"/{SECRET}", {}, "'(unknown path)' 404 in # ms client=127.0.0.1 reason='not_found'"),
        (f"/v1/models/{SECRET}", {}, "reason='method_not_allowed'"),
    ],
)
def test_a_request_has_its_time_client_voice_duration_and_reason(logged, path, body, ending):
    reply = httpx.post(logged.url + path, json={"input": SECRET, **body}, timeout=60)
    written = line(logged, reply.headers["x-request-id"])
    assert re.match(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d", written)
    assert re.sub(r"\d+ ms", "# ms", written).endswith(ending)
    assert SECRET not in logged.log


def test_a_realtime_session_logs_its_responses_and_refusals(logged):
    said = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": SECRET}]}
    wrong = {"type": "realtime", "audio": {"output": {"voice": SECRET}}}
    with connect(f"ws://127.0.0.1:{logged.port}/v1/realtime?model={SECRET}") as socket:
        socket.send(json.dumps({"type": "session.update", "session": wrong}))
        socket.send(json.dumps({"type": "conversation.item.create", "item": said}))
        socket.send(json.dumps({"type": "response.create"}))
        while json.loads(socket.recv(60))["type"] != "response.done":
            pass
    assert line(logged, r"resp_\w+ completed in").endswith("client=127.0.0.1 voice='low'")
    assert line(logged, r"sess_\w+ refused").endswith("session.audio.output.voice'")
    assert line(logged, r"sess_\w+ WebSocket").endswith("client=127.0.0.1")
