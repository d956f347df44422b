"""/v1/audio/speech/stream and /v1/audio/speech/batch."""

import base64
import io
import json
import random
from itertools import pairwise

import pytest
import soundfile
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from tests.server.live import eventually, serving

WORD_BYTES = 9600


def open_socket(server, **options):
    return connect(f"ws://127.0.0.1:{server.port}/v1/audio/speech/stream", proxy=None, **options)


def send(socket, type, **fields):
    socket.send(json.dumps({"type": type, **fields}))


def until(socket, last):
    found = []
    while not (found and isinstance(found[-1], dict) and found[-1]["type"] == last):
        message = socket.recv(60)
        found.append(message if isinstance(message, bytes) else json.loads(message))
    return found


def say(socket, *pieces):
    for piece in pieces:
        send(socket, "input.text", text=piece)
    send(socket, "input.done")
    return until(socket, "session.done")


def of(messages, type):
    return [m for m in messages if isinstance(m, dict) and m["type"] == type]


def audio(messages):
    return b"".join(message for message in messages if isinstance(message, bytes))


def test_by_default_an_utterance_is_the_file_that_the_speech_route_gives(server, http):
    body = {"input": "One. Two three.", "voice": "onyx", "response_format": "wav"}
    with open_socket(server) as socket:
        send(socket, "session.config", voice="onyx")
        for index in range(2):
            start, file, done, end = say(socket, "One. T", "wo three.")
            assert file == http.post("/v1/audio/speech", json=body).content
            assert (start["sentence_text"], start["format"]) == (body["input"], "wav")
            assert (done["total_bytes"], done["error"]) == (len(file), False)
            assert end == {"type": "session.done", "utterance_index": index, "total_sentences": 1}
        assert say(socket, " ")[0]["total_sentences"] == 0
        send(socket, "session.close")
        with pytest.raises(ConnectionClosed):
            socket.recv(60)


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        ("sentence", ["Hello there, Dr. Kim, how now?", "It is 2.5 km"]),
        ("clause", ["Hello there,", "Dr. Kim,", "how now?", "It is 2.5 km"]),
    ],
)
def test_segments_leave_early_and_do_not_depend_on_the_cuts(server, split, expected):
    text, draw = " ".join(expected), random.Random(0)
    with open_socket(server) as socket:
        send(socket, "session.config", split_granularity=split, stream_audio=True)
        send(socket, "input.text", text=expected[0] + " ")
        assert len(audio(until(socket, "audio.done"))) == WORD_BYTES * len(expected[0].split())
        say(socket)
        for _ in range(5):
            cuts = [0, *sorted(draw.choices(range(len(text)), k=8)), None]
            got = say(socket, *(text[a:b] for a, b in pairwise(cuts)))
            assert [start["sentence_text"] for start in of(got, "audio.start")] == expected
            assert len(audio(got)) == WORD_BYTES * len(text.split())


def test_word_timestamps_come_with_the_last_chunk(server):
    with open_socket(server) as socket:
        send(socket, "session.config", stream_audio=True, word_timestamps=True)
        *chunks, last = of(say(socket, "one two"), "audio.chunk")
    assert sum(len(base64.b64decode(chunk["audio_b64"])) for chunk in chunks) == 2 * WORD_BYTES
    assert last["timestamps"][1] == {"word": "two", "start_ms": 200, "end_ms": 400}
    assert last["chunk_start_ms"] == chunks[-1]["chunk_end_ms"] == 400


def test_errors_name_their_cause_and_the_session_goes_on(server):
    with open_socket(server) as socket:
        for message, cause in [
            ("{", "JSON"),
            (b"1", "text frame"),
            ({"type": ["x"]}, "session.config"),
            ({"type": "input.text", "text": "a"}, "session.config first"),
            ({"type": "session.config", "voice": "nobody"}, "nobody"),
            ({"type": "session.config", "sped": 2}, "sped"),
            ({"type": "session.config", "input": "a"}, "input"),
            ({"type": "session.config", "sample_rate": 7}, "sample_rate"),
            ({"type": "session.config", "word_timestamps": True}, "stream_audio"),
        ]:
            socket.send(json.dumps(message) if isinstance(message, dict) else message)
            assert cause in until(socket, "error")[0]["message"]
        send(socket, "session.config", split_granularity="sentence")
        got = say(socket, "Now raise@vocoder here. Fine.")
        assert [done["error"] for done in of(got, "audio.done")] == [True, False]
        assert "told to raise" in of(got, "error")[0]["message"]
        got = say(socket, "a" * 200_001, "More.")
        assert "max_text_chars" in got[0]["message"] and got[1]["total_sentences"] == 0


def test_hanging_up_cancels(server):
    with open_socket(server, close_timeout=0) as socket:
        send(socket, "session.config", stream_audio=True)
        send(socket, "input.text", text="word " * 30_000)
        send(socket, "input.done")
        server.wait_for_requests(1)
    server.wait_for_requests(0)


def test_the_key_the_origin_the_pause_and_draining():
    key = {"additional_headers": {"Authorization": "Bearer k"}}
    with serving("--api-key", "k", "--set", "limits.slow_client_seconds=3") as server:
        for options, status in [({}, 401), ({**key, "origin": "http://other.example"}, 403)]:
            with pytest.raises(InvalidStatus, match=str(status)):
                open_socket(server, **options)
        with open_socket(server, **key) as resting, open_socket(server, **key) as silent:
            for socket in (resting, silent):
                send(socket, "session.config", split_granularity="sentence")
            send(silent, "input.text", text="And then")
            assert "slow_client_seconds" in until(silent, "error")[0]["message"]
            send(resting, "input.text", text="One. Two")
            until(resting, "audio.done")
            server.process.terminate()
            eventually(lambda: "stopping" in server.log)
            assert say(resting, " three.")[-1]["total_sentences"] == 2
            assert say(resting, "Four.")[-1]["total_sentences"] == 1
            with pytest.raises(InvalidStatus, match="503"):
                open_socket(server, **key)


def test_a_batch_keeps_its_order_and_its_items_fail_alone(http):
    items = [{"input": "word " * count} for count in range(12, 0, -1)]
    items[3] = {"input": "raise@vocoder"}
    items[4] |= {"voice": "nobody"}
    items[5] |= {"voice": "alloy", "response_format": "pcm"}
    shared = {"voice": "onyx", "sample_rate": 16_000, "response_format": "wav"}
    reply = http.post("/v1/audio/speech/batch", json={"items": items, **shared}).json()
    results = reply["results"]
    assert (reply["total"], reply["succeeded"], reply["failed"]) == (12, 10, 2)
    assert [result["index"] for result in results] == list(range(12))
    assert "told to raise" in results[3]["error"] and "nobody" in results[4]["error"]
    for index in (0, 5, 11):
        alone = http.post("/v1/audio/speech", json=shared | items[index])
        assert base64.b64decode(results[index]["audio_data"]) == alone.content
        assert results[index]["media_type"] == alone.headers["content-type"]
    assert soundfile.info(io.BytesIO(base64.b64decode(results[0]["audio_data"]))).duration == 2.4


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"items": []}, "items"),
        ({"items": [{"input": "a"}] * 33}, "items"),
        ({"items": [{"input": "a" * 100_001}] * 2}, "items"),
        ({"items": [{"input": "a", "stream": True}]}, "items[0].stream"),
        ({"items": [{"input": "a"}], "priority": "live"}, "priority"),
    ],
)
def test_a_batch_is_bounded_before_it_begins(http, body, param):
    reply = http.post("/v1/audio/speech/batch", json=body)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
