"""Who may connect, what bounds a session, and how it ends when the server does."""

import contextlib
import json
import signal
import socket
import time

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.server.live import eventually, serving
from tests.server.realtime.client import audio, joined, message, of, session

KEY = {"additional_headers": {"authorization": "Bearer sesame"}}
SETTINGS = [
    "thinker.engine=tests.server.realtime.engines:CrampedParrot",
    "limits.max_messages=12",
    "limits.max_requests=3",
    "limits.max_body_bytes=100000",
    "limits.slow_client_seconds=3",
]


@pytest.fixture(scope="module")
def guarded():
    flags = ["--api-key", "sesame", "--cors-origin", "https://app.example"]
    with serving(*flags, *(f"--set={setting}" for setting in SETTINGS)) as server:
        yield server


@pytest.fixture
def client(guarded):
    with session(guarded, **KEY) as client:
        yield client


def refusal(server, **options):
    with pytest.raises(InvalidStatus) as caught, session(server, **options):
        pass
    response = caught.value.response
    return response.status_code, json.loads(response.body)["error"]["message"]


def test_the_key_comes_in_a_header_or_from_a_browser_as_a_subprotocol(guarded):
    assert refusal(guarded)[0] == 401
    assert refusal(guarded, subprotocols=["realtime", "openai-insecure-api-key.wrong"])[0] == 401
    with session(guarded, subprotocols=["openai-insecure-api-key.sesame", "realtime"]) as client:
        assert client.socket.subprotocol == "realtime"
    assert "sesame" not in guarded.log


def test_only_our_own_pages_and_allowed_ones_connect(guarded):
    for origin in (guarded.url, "https://app.example"):
        with session(guarded, origin=origin, **KEY) as client:
            assert client.session["type"] == "realtime"
    for origin in ("https://other.example", "null", "http://127.0.0.1:1", f"{guarded.url}.example"):
        status, cause = refusal(guarded, origin=origin, **KEY)
        assert status == 403 and "--cors-origin" in cause


def test_overload_is_reported_with_its_cause(guarded, client):
    with session(guarded, **KEY), session(guarded, **KEY):
        status, cause = refusal(guarded, **KEY)
        assert status == 429 and "limits.max_requests" in cause
    for _ in range(4):
        options = {"conversation": "none", "input": [message("sleep@vocoder " * 200)]}
        client.send("response.create", response=options)
    error = client.until("response.done")[-1]["response"]["status_details"]["error"]
    assert error["code"] == "rate_limit_exceeded" and "limits.max_" in error["message"]


def test_a_pipeline_that_cannot_hear_says_so(client):
    assert client.session["audio"]["input"]["turn_detection"] is None
    client.append(bytes(100))
    assert "does not take audio input" in client.receive("error")["error"]["message"]


def test_the_oldest_turns_make_room_at_max_messages_unless_that_is_disabled(client):
    client.add(message("rules", "system"))
    ids = [client.add(str(n)) for n in range(11)]
    client.send("conversation.item.create", item=message("11"))
    assert [e["item_id"] for e in of(client.sync(), "conversation.item.deleted")] == ids[:1]
    client.update(truncation="disabled")
    client.send("conversation.item.create", item=message("12"))
    assert "limits.max_messages" in client.receive("error")["error"]["message"]
    client.update(truncation="auto")
    assert [turn["content"].split()[0] for turn in client.inspect()["messages"]] == ["rules", "3"]


def test_a_conversation_that_outgrows_the_context_goes_on_with_its_latest_turns(client):
    client.add(message("rules", "system"))
    turns = [client.ask(f"filler {n}", output_modalities=["text"]) for n in range(4)]
    assert [joined(events, "response.output_text.delta")[-1] for events in turns] == [*"0123"]
    assert [len(of(events, "conversation.item.deleted")) for events in turns] == [0, 0, 0, 4]
    assert "longer than the context" in turns[3][-1]["response"]["warnings"][0]
    kept = [turn["content"] for turn in client.inspect()["messages"]]
    assert kept == ["rules", "filler 2", "filler 2", "filler 3", "filler 3"]
    events = client.ask("filler " * 6)
    assert "context" in events[-1]["response"]["status_details"]["error"]["message"]
    assert not of(events, "conversation.item.deleted")


@pytest.mark.parametrize("cut", ['{"city": "Os', '{"city": ""}}</tool_call>'], ids=["open", "shut"])
def test_a_call_that_the_token_limit_cut_off_is_a_warning_and_no_call(client, cut):
    start = '<tool_call>{"name": "weather", "arguments": '
    options = {"tools": [{"name": "weather"}], "output_modalities": ["text"]}
    events = client.ask(f"{start}{{}}}}</tool_call>{start}{cut}", max_output_tokens=9, **options)
    response = events[-1]["response"]
    assert [item["arguments"] for item in response["output"]] == ["{}"]
    assert len(of(events, "response.function_call_arguments.done")) == 1
    assert response["status"] == "incomplete" and "cut off a call" in response["warnings"][0]


def test_waiting_responses_cannot_hold_any_amount_of_input(client):
    options = {"conversation": "none", "input": [message("sleep@vocoder " * 4500)]}
    for _ in range(3):
        client.send("response.create", response=options)
    assert "limits.max_body_bytes" in client.until("error")[-1]["error"]["message"]


def test_an_event_beyond_the_limit_of_a_body_closes_the_connection(client):
    client.send("conversation.item.create", item=message("x" * 100_000))
    with pytest.raises(ConnectionClosed) as caught:
        client.receive()
    assert caught.value.rcvd.code == 1009


def test_a_connection_that_closes_with_events_on_their_way_is_no_fault_of_the_servers(guarded):
    for _ in range(5):
        with session(guarded, "tts", **KEY) as client, pytest.raises(ConnectionClosed):
            client.add("word " * 9000)
            client.send("response.create")
            client.until("response.output_audio.delta")
            client.socket.send("x" * 100_001)
            client.until("response.done")
    assert "Traceback" not in guarded.log


@contextlib.contextmanager
def behind(server, **options):
    """A client that has stopped reading, in a reply of half an hour."""
    with socket.socket() as raw:
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8192)
        raw.connect(("127.0.0.1", server.port))
        with session(server, "tts", sock=raw, max_queue=1, **options) as client:
            client.add("word " * 9000)
            made = server.metric("omni_stage_batch_size_sum")
            client.send("response.create")
            eventually(lambda: server.metric("omni_stage_batch_size_sum") > made + 50)
            yield client


def test_a_cancel_does_not_queue_behind_the_audio_of_a_slow_reader(server):
    with behind(server) as client:
        client.send("response.cancel")
        server.wait_for_requests(0)
        # All of this was in the client's own buffers, but for a delta or two.
        assert len(audio(client.until("response.done"))) / 48_000 < 2


def test_a_client_that_reads_nothing_is_dropped(guarded):
    with behind(guarded, **KEY):
        eventually(lambda: "dropped a client that read nothing" in guarded.log)
        guarded.wait_for_requests(0)


def test_the_input_buffer_is_bounded_with_and_without_turn_detection(server):
    with session(server) as client:
        client.append(bytes(48_000 * 25), 48_000)
        client.send("input_audio_buffer.commit")
        client.sync()
        (part,) = client.inspect()["messages"][0]["content"]
        assert len(part["data"]) / 2 / 32_000 == pytest.approx(10, abs=0.01)
        client.update(audio={"input": {"turn_detection": None, "format": {"type": "audio/pcmu"}}})
        client.append(bytes(8000 * 1100), 10**8)
        assert client.receive("error")["error"]["code"] == "audio_too_long"


def test_a_client_that_connects_during_a_hard_stop_does_not_keep_the_server_alive():
    handshake = (
        b"GET /v1/realtime HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    )
    with serving() as server, contextlib.ExitStack() as clients:
        server.wait_for_requests(0)
        for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGCONT):
            server.process.send_signal(number)
        with contextlib.suppress(ConnectionError):
            for _ in range(20):
                address = "127.0.0.1", server.port
                clients.enter_context(socket.create_connection(address)).sendall(handshake)
                time.sleep(0.01)
        assert server.process.wait(60) is not None
