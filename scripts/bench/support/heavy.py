"""Requests that are large or odd, and those at each limit and just under it.

A case builds its bytes and returns a function that sends them. That function calls `say` with SENT
after the last byte, and with the status as soon as it is known. It may go on reading until its
process is ended.
"""

import asyncio
import io
import json
import socket
import threading
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, AnyStr

import httpx
import numpy as np
import soundfile
from pydantic import JsonValue
from websockets.asyncio.client import connect

from omni_serve.audio.encode import wav
from omni_serve.config.schema import Limits
from omni_serve.server import parsing
from omni_serve.server.connections import MAX_HEAD_BYTES

Say = Callable[[str], None]
Send = Callable[[str, Say], None]
Case = Callable[[bytes], Send]
"""A case is given about two seconds of speech, as pcm."""

CHAT = "/v1/chat/completions"
SPEECH = "/v1/audio/speech"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
SENT = "sent"
LIMITS = Limits()
HELLO = {"role": "user", "content": "Hello."}
MANUAL = {"type": "session.update", "session": {"audio": {"input": {"turn_detection": None}}}}
COMMIT = {"type": "input_audio_buffer.commit"}


def encoded(value: dict[str, Any]) -> bytes:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def post(path: str, body: bytes, kind: str = "application/json", times: int = 1) -> Send:
    def send(url: str, say: Say) -> None:
        def pieces() -> Iterator[bytes]:
            yield from (body[at : at + (1 << 18)] for at in range(0, len(body), 1 << 18))
            say(SENT)

        def one() -> None:
            headers = {"content-type": kind, "content-length": str(len(body))}
            try:
                with client.stream("POST", path, content=pieces(), headers=headers) as reply:
                    say(str(reply.status_code))
                    for _ in reply.iter_raw():
                        pass
            except httpx.TransportError:
                say("closed")

        many = httpx.Limits(max_connections=None)
        client = httpx.Client(
            base_url=url, timeout=None, limits=many, trust_env=False, verify=False
        )
        for _ in range(times):
            threading.Thread(target=one).start()

    return send


def chat(content: str | list[Any] = "Hello.", times: int = 1, **fields: Any) -> Send:
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8, **fields}
    return post(CHAT, encoded(body), times=times)


def speech(text: str, **fields: Any) -> Send:
    return post(SPEECH, encoded({"input": text, "response_format": "pcm", **fields}))


def upload(file: bytes) -> Send:
    form = httpx.Request("POST", "http://localhost", files={"file": file}, data={"stream": "true"})
    return post(TRANSCRIPTIONS, form.read(), form.headers["content-type"])


def events(*sent: dict[str, Any]) -> Send:
    """The status is "error" for each that is refused, and "taken" once all have been read."""
    last = {"type": "input_audio_buffer.clear"}
    frames = [encoded(event) for event in (*sent, last)]

    async def converse(url: str, say: Say) -> None:
        async def write() -> None:
            for frame in frames:
                await client.send(frame, text=True)
            say(SENT)

        address = f"{url.replace('http', 'ws', 1)}/v1/realtime"
        async with (
            connect(address, proxy=None, max_size=None, ping_interval=None) as client,
            asyncio.TaskGroup() as group,
        ):
            group.create_task(write())
            async for event in client:
                if str(event).startswith('{"type":"error"'):
                    say("error")
                elif str(event).startswith('{"type":"input_audio_buffer.cleared"'):
                    say("taken")

    return lambda url, say: asyncio.run(converse(url, say))


def raw(data: bytes) -> Send:
    def send(url: str, say: Say) -> None:
        address = httpx.URL(url)
        with socket.create_connection((address.host, address.port)) as connection:
            try:
                connection.sendall(data)
                say(SENT)
                say(connection.recv(12)[9:].decode() or "closed")
            except ConnectionError:
                say("closed")

    return send


def append(pcm: bytes) -> dict[str, Any]:
    return {"type": "input_audio_buffer.append", "audio": b64encode(pcm).decode()}


def item(content: list[Any]) -> dict[str, Any]:
    message = {"type": "message", "role": "user", "content": content}
    return {"type": "conversation.item.create", "item": message}


def filled(unit: AnyStr, length: int) -> AnyStr:
    return (unit * (length // len(unit) + 1))[:length]


def tool(**fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "f", **fields}}


def chained(count: int) -> dict[str, Any]:
    links: dict[str, Any] = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(count)}
    schema = {"$defs": {**links, f"d{count}": {"type": "string"}}, "$ref": "#/$defs/d0"}
    return {"type": "json_schema", "json_schema": {"schema": schema}}


def nested(depth: int) -> JsonValue:
    return [nested(depth - 1)] if depth else 1


def spoken_body(pcm: bytes, size: int) -> Send:
    """A chat of `size` bytes, nearly all of them two recordings."""
    data = b64encode(wav(filled(pcm, (size - 1000) * 3 // 16 * 2), 24_000)).decode()
    part = {"type": "input_audio", "input_audio": {"data": data}}
    body = {"messages": [{"role": "user", "content": [part, part]}], "stream": True}
    return post(CHAT, encoded(body).ljust(size))


def silence(seconds: float) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, np.zeros(int(seconds * 8000), "<i2"), 8000, format="FLAC")
    return file.getvalue()


def head(size: int) -> Send:
    start = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    return raw(start + b"a:b\r\n" * ((size - len(start) - 2) // 5) + b"\r\n")


_CHUNKED = f"POST {CHAT} HTTP/1.1\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked"
_OUTSIDE = {"conversation": "none", "input": [item([{"type": "input_text", "text": "Hi"}])["item"]]}
ODD: dict[str, Case] = {
    "ones": lambda _: chat([1] * 490_000),
    "messages": lambda _: chat(messages=[HELLO] * 150_000),
    "keys": lambda _: chat("Hello.", **{f"k{n}": 1 for n in range(490_000)}),
    "defs": lambda _: chat(response_format=chained(1000)),
    "description": lambda _: chat(tools=[tool(description="word " * 1_600_000)]),
    "arguments": lambda _: chat(
        messages=[{"role": "assistant", "tool_calls": [tool(arguments="word " * 1_600_000)]}, HELLO]
    ),
    "commits": lambda pcm: events(MANUAL, *[append(pcm), COMMIT] * 600),
    "minutes": lambda pcm: events(append(filled(pcm + bytes(48_000), 300 * 48_000))),
    "stops": lambda _: speech(". " * 100_000),
    "emoji": lambda _: speech("😀" * 200_000),
    "rules": lambda _: speech("---\n" * 50_000),
    "prefill": lambda _: chat("word " * 7_650, stream=True),
    "chats": lambda _: chat("Tell me a long story.", 200, max_tokens=1_000_000, stream=True),
    "ones-event": lambda _: events(item([1] * 490_000)),
    "updates": lambda _: events(
        *[{"type": "session.update", "session": {"instructions": "word " * 40_000}}] * 300
    ),
    "responses": lambda _: events(*[{"type": "response.create", "response": _OUTSIDE}] * 5000),
    "emoji-event": lambda _: events(append(b"") | {"audio": "A" * 60_000_000 + "😀"}),
    "escapes": lambda _: speech("\n" * 30_000_000),
    "chunks": lambda _: raw(f"{_CHUNKED}\r\n\r\n".encode() + b"1\r\n \r\n" * 10**6 + b"0\r\n\r\n"),
    "slowest": lambda _: speech(
        "Good morning to you. " * 9000, speed=0.25, sample_rate=48_000, response_format="opus"
    ),
}

_TEXT = "The morning train left the station at 9:15, and nobody noticed. "
_PART = {"type": "text", "text": "a"}
# Each with its limit, and what makes a request of that size. A chat has some values of its own.
_SIZED: dict[str, tuple[int, Callable[[bytes, int], Send]]] = {
    "text": (LIMITS.max_text_chars, lambda _, n: speech(filled(_TEXT, n))),
    "chat-text": (LIMITS.max_text_chars, lambda _, n: chat(filled(_TEXT, n))),
    "turns": (LIMITS.max_messages, lambda _, n: chat(messages=[HELLO] * n)),
    "values": (parsing.max_json_values(LIMITS), lambda _, n: chat(metadata=[1] * (n - 6))),
    "objects": (parsing.max_json_objects(LIMITS), lambda _, n: chat([_PART] * (n - 2))),
    "depth": (LIMITS.max_json_depth, lambda _, n: chat(metadata=nested(n - 1))),
    "tools": (512, lambda _, n: chat(tools=[tool(name=f"f{at}") for at in range(n)])),
    "stop": (64, lambda _, n: chat(stop=[f"{at:x<1000}" for at in range(n)], max_tokens=64)),
    "body": (LIMITS.max_body_bytes, spoken_body),
    "event": (
        LIMITS.max_body_bytes,
        lambda pcm, n: events(MANUAL, append(filled(pcm, (n - 48) // 8 * 6))),
    ),
    "media": (LIMITS.max_media_bytes, lambda pcm, n: upload(wav(filled(pcm, n - 44), 24_000))),
    "seconds": (int(LIMITS.max_media_seconds), lambda _, n: upload(silence(n))),
    "head": (MAX_HEAD_BYTES, lambda _, n: head(n)),
}


def _sized(make: Callable[[bytes, int], Send], size: int) -> Case:
    return lambda pcm: make(pcm, size)


CASES = ODD | {
    f"{name}-{where}": _sized(make, size)
    for name, (limit, make) in _SIZED.items()
    for where, size in (("at", limit), ("under", limit - max(1, limit // 100)))
}
