"""What becomes of calls when the server is told to stop."""

import json

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.server.live import eventually, serving
from tests.server.realtime.client import audio, joined, session


def begin_to_drain(server):
    server.process.terminate()
    eventually(lambda: "stopping" in server.log)


def test_open_calls_go_on_and_new_work_is_refused_until_the_last_caller_hangs_up():
    with serving("--set=supervision.drain_seconds=500") as server:
        with session(server) as idle, session(server) as busy:
            busy.add("one " + "sleep@vocoder " * 6)
            busy.send("response.create")
            events = busy.until("response.output_audio.delta")
            begin_to_drain(server)

            health = httpx.get(f"{server.url}/health")
            assert (health.status_code, health.json()["status"]) == (503, "draining")
            assert httpx.get(f"{server.url}/metrics").status_code == 200
            with pytest.raises(InvalidStatus, match="503"), session(server):
                pass
            refused = httpx.post(f"{server.url}/v1/audio/speech", json={"input": "one"})
            assert refused.status_code == 503 and "stopping" in refused.text
            assert refused.headers["connection"] == "close"

            events += busy.until("response.done")
            assert events[-1]["response"]["status"] == "completed"
            assert len(audio(events)) == 7 * 9600
            assert joined(idle.ask("Still there?")) == "Still there?"
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


def test_at_the_end_of_the_drain_replies_fail_with_a_cause_and_sockets_close_with_1012():
    with (
        serving("--set=supervision.drain_seconds=1") as server,
        session(server) as idle,
        session(server) as busy,
        connect(f"ws://127.0.0.1:{server.port}/v1/audio/speech/stream", proxy=None) as speech,
    ):
        speech.send(json.dumps({"type": "session.config"}))
        busy.add("sleep@vocoder " * 2000)
        busy.send("response.create")
        busy.until("response.output_audio.delta")
        begin_to_drain(server)

        details = busy.until("response.done")[-1]["response"]["status_details"]
        assert details["error"]["code"] == "unavailable"
        for socket in (idle.socket, busy.socket, speech):
            with pytest.raises(ConnectionClosed, match="1012"):
                socket.recv(60)
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
