"""What a body may cost before it is refused: counted, never timed."""

import asyncio
import base64
import json
import random
import socket

import pytest
from fastapi.exceptions import RequestValidationError

from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server import parsing, schemas
from omni_serve.server.errors import to_api_error
from omni_serve.server.openai import chat_body, transcriptions
from omni_serve.server.realtime import events, settings
from tests.server.realtime.client import message, session

LIMITS = Limits()
CHAT = "/v1/chat/completions"
HELLO = {"role": "user", "content": "Hi"}
LONG = "word " * 1_600_000


def read(data):
    parsing.check_json(value := asyncio.run(parsing.read_json(data, LIMITS)), LIMITS)
    return value


def drawn(draw, depth=0):
    text = "".join(draw.choices('\\\\"",[{u😀', k=draw.randrange(8)))
    size = draw.randrange(1, 4)
    match draw.randrange(3) if depth < 4 else 0:
        case 0:
            return text, 0, 0
        case kind:
            items, values, objects = zip(
                *(drawn(draw, depth + 1) for _ in range(size)), strict=True
            )
            made = list(items) if kind == 1 else {f"{n}{text}": v for n, v in enumerate(items)}
            return made, size + sum(values), (kind == 2) + sum(objects)


def test_the_scanner_counts_nothing_inside_strings_wherever_the_pieces_are_cut():
    draw = random.Random(0)
    for _ in range(500):
        value, *counts = drawn(draw)
        data = json.dumps(value, ensure_ascii=draw.random() < 0.5).encode()
        scanner, size = parsing._JsonScanner(LIMITS), draw.randrange(1, 9)
        for at in range(0, len(data), size):
            scanner.feed(data[at : at + size])
        assert [scanner.num_values, scanner.num_objects] == counts, data


@pytest.mark.parametrize(
    ("make", "most", "says"),
    [
        (lambda n: [1] * n, 50_000, "50000 values"),
        (lambda n: [{}] * n, 10_000, "10000 objects"),
        (lambda n: ["," * n], 1_000_000, "max_text_chars"),
        (lambda n: {"k" * n: 1}, 1_000_000, "max_text_chars"),
        (lambda n: {"tools": [{"audio": "a" * n}]}, 1_000_000 - 10, "max_text_chars"),
    ],
)
def test_each_limit_is_where_the_docs_put_it(make, most, says):
    assert read(json.dumps(make(most)).encode()) == make(most)
    with pytest.raises(InvalidRequest, match=says):
        read(json.dumps(make(most + 1)).encode())


def test_media_may_be_long_unless_it_is_slow_to_parse():
    long = "AAA/" * 2_100_000
    assert read(json.dumps({"audio": long}).replace("/", "\\/").encode())["audio"] == long
    for text in ("😀" + long, long + "😀", "\n" * len(long)):
        with pytest.raises(InvalidRequest, match="beyond ASCII"):
            read(json.dumps({"audio": text}).encode())


def test_base64_is_the_same_in_slices_of_any_size(monkeypatch):
    monkeypatch.setattr(parsing, "_BASE64_SLICE_CHARS", 16)
    draw = random.Random(0)

    async def check():
        for size in range(120):
            data = draw.randbytes(size)
            text = base64.encodebytes(data).decode()
            assert await parsing.from_base64(f"x,{text}", "p", 2) == data
            for bad in (f"{text}A", f"{text}AA==AAAA", f"{text}AAA!", f"{text}AAAé"):
                with pytest.raises(InvalidRequest, match="p is not valid base64"):
                    await parsing.from_base64(bad, "p")

    asyncio.run(check())


FUNCTION = {"name": "f", "parameters": {}}
ANSWERING = {"output_modalities": ["text"], "tools": [FUNCTION], "tool_choice": "auto"}
SAMPLES = {
    schemas.SpeechRequest: {"input": "a", "voice": {"id": "a"}},
    transcriptions.TranscriptionRequest: {
        "file": b"a",
        "timestamp_granularities": ["word"],
        "languages": ["en"],
    },
    chat_body.ChatRequest: {
        "messages": [
            {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": "a"}}],
                "tool_calls": [{"function": {"name": "f", "arguments": ""}}],
            }
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "modalities": ["text"],
        "stop": ["a"],
        "logit_bias": {},
        "sampling_params_list": [{"stop": ["a"], "logit_bias": {}}],
        "mm_processor_kwargs": {},
        "audio": {},
    },
    events.ConversationItemCreateEvent: {"type": "a", "item": message("a")},
    events.ResponseCreateEvent: {
        "type": "a",
        "response": {**ANSWERING, "input": [message("a")], "metadata": {}, "audio": {"output": {}}},
    },
    settings.SessionSettings: {
        **ANSWERING,
        "model": "a",
        "include": [],
        "audio": {"input": {"transcription": {"languages": ["en"]}}},
    },
}


def swollen(value):
    """`value` with each of its lists and dicts in turn given a thousand bad members."""
    if isinstance(value, list):
        yield value + [[]] * 1000
        yield from ([changed] for item in value for changed in swollen(item))
    elif isinstance(value, dict):
        yield value | {f"k{n}": [] for n in range(1000)}
        for key, item in value.items():
            yield from (value | {key: changed} for changed in swollen(item))


@pytest.mark.parametrize("schema", SAMPLES)
def test_no_list_or_dict_gives_an_error_for_each_member(schema):
    schema.checked(SAMPLES[schema])
    counts = []
    for body in swollen(SAMPLES[schema]):
        try:
            schema.checked(body)
        except RequestValidationError as error:
            counts.append(len(error.errors()))
            assert len(to_api_error(error, "id").response().body) < 1000
    assert 1 <= max(counts) <= 20


def test_an_error_that_quotes_its_input_keeps_its_two_ends():
    said = to_api_error(InvalidRequest(f"cause {LONG} cure"), "id").body()["error"]["message"]
    assert len(said) == 2000 and said.startswith("cause") and said.endswith("cure")


@pytest.mark.parametrize("length", [200_001, len(LONG)])
def test_tools_and_calls_count_as_text_over_http_and_realtime(server, http, length):
    text = LONG[:length]
    tool, call = {"name": "f", "description": text}, {"name": "f", "arguments": text}
    for key, value in {
        "tools": [{"type": "function", "function": tool}],
        "messages": [{"role": "assistant", "tool_calls": [{"function": call}]}, HELLO],
    }.items():
        error = http.post(CHAT, json={"messages": [HELLO], key: value}).json()["error"]
        assert error["param"] == key and "max_text_chars" in error["message"]
    with session(server) as client:
        client.send(
            "conversation.item.create", item={"type": "function_call", **call}, event_id="e"
        )
        error = client.receive("error")["error"]
        assert error["event_id"] == "e" and "max_text_chars" in error["message"]
        client.send("response.create", response={"tools": [tool], "input": [message("Hi")]})
        while (event := client.receive())["type"] == "response.created":
            pass
        assert "max_text_chars" in json.dumps(event)


@pytest.mark.parametrize(
    "data",
    [
        b"GET /health HTTP/1.1\r\n" + b"a:b\r\n" * 20_000 + b"\r\n",
        b"GET /health HTTP/1.1\r\na:" + b"b" * 100_000 + b"\r\n\r\n",
        b"GET /health HTTP/1.1\r\n\r\n" * 200,
    ],
    ids=["many headers", "a long header", "pipelined"],
)
def test_endless_headers_or_requests_end_the_connection(server, data):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        try:
            client.sendall(data)
            answer = client.recv(100)
        except ConnectionError:
            answer = b""
    assert not answer or answer.startswith(b"HTTP/1.1 400")


def test_pipelined_requests_within_the_limit_are_all_answered_however_many_follow(server):
    request = b"GET /v1/models HTTP/1.1\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as client:
        for _ in range(3):
            client.sendall(request * 64)
            answers = b""
            while answers.count(b"owned_by") < 64:
                piece = client.recv(1 << 16)
                assert piece
                answers += piece
