"""Sends each listener's request on time and plays the reply as it comes."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec

from omni_serve.bench.playback import Player
from omni_serve.bench.workload import Ask

_ENCODED = (b"RIFF", b"OggS", b"fLaC", b"ID3")


@dataclass
class Listener:
    arrival: float
    player: Player = field(default_factory=Player)
    ended: float | None = None
    """In seconds since the run began. None: the run was stopped first."""
    refused: bool = False
    error: str | None = None
    tokens: int = 0


class _BadReply(Exception):
    pass


def connect(url: str, api_key: str | None = None, timeout: float = 120) -> httpx.AsyncClient:
    # No proxy from the environment: it would be measured too. No connection is kept, so that
    # every listener pays for its own and none meets one that the server has just closed.
    return httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=timeout,
        trust_env=False,
    )


async def drive(
    client: httpx.AsyncClient,
    ask: Ask,
    arrivals: Sequence[float],
    texts: Sequence[str],
    seed: int,
    give_up: Callable[[Listener], bool] = lambda listener: False,
) -> list[Listener]:
    """Run one listener for each arrival, until all have ended or one ends as `give_up` says."""
    listeners = [Listener(arrival) for arrival in arrivals]
    start = time.perf_counter()

    async def arrive(index: int, listener: Listener) -> None:
        await asyncio.sleep(start + listener.arrival - time.perf_counter())
        await listen(client, ask, ask.body(texts[index], seed * 100_000 + index), listener)
        listener.ended = time.perf_counter() - start
        if give_up(listener):
            for task in tasks:
                task.cancel()

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(arrive(*pair)) for pair in enumerate(listeners)]
    return listeners


async def listen(
    client: httpx.AsyncClient, ask: Ask, body: dict[str, Any], listener: Listener
) -> None:
    sent = time.perf_counter()
    try:
        async with client.stream("POST", ask.path, json=body) as reply:
            if reply.status_code == 429:
                listener.refused = True
                return
            if reply.status_code != 200:
                raise _BadReply(f"HTTP {reply.status_code}: {(await reply.aread())[:300]!r}")
            pieces = reply.aiter_bytes() if ask.route == "speech" else _chat_audio(reply, listener)
            async for pcm in pieces:
                if not listener.player.seconds and pcm.startswith(_ENCODED):
                    raise _BadReply("the server sent an audio file, not raw pcm")
                listener.player.receive(time.perf_counter() - sent, pcm)
        listener.player.end(time.perf_counter() - sent)
        if ask.route == "text" and not listener.tokens:
            raise _BadReply("the reply had no count of tokens")
        if ask.route != "text" and listener.player.first_audio is None:
            raise _BadReply("the reply had nothing audible")
    except _BadReply as error:
        listener.error = str(error)
    except httpx.HTTPError as error:
        listener.error = f"{type(error).__name__}: {error}"


async def _chat_audio(reply: httpx.Response, listener: Listener) -> AsyncIterator[bytes]:
    rest, done = b"", False
    async for piece in reply.aiter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data = line[5:].strip()
                done = done or data == b"[DONE]"
                if not done and (pcm := _read_event(data, listener)):
                    yield pcm
    if not done and b"[DONE]" not in rest:
        raise _BadReply("the stream ended without [DONE]")


def _read_event(data: bytes, listener: Listener) -> bytes:
    try:
        event = msgspec.json.decode(data)
        if event.get("error"):
            raise _BadReply(f"the stream reported {event['error']!r:.300}")
        listener.tokens = (event.get("usage") or {}).get("completion_tokens") or listener.tokens
        delta = (event.get("choices") or [{}])[0].get("delta") or {}
        return base64.b64decode((delta.get("audio") or {}).get("data") or "")
    except (msgspec.DecodeError, ValueError, AttributeError, LookupError, TypeError) as error:
        raise _BadReply(f"not a chat event: {data[:100]!r}") from error
