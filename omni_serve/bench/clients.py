"""Simulated clients, each of which sends one request on time and plays the reply as it arrives."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

import httpx
import msgspec
from httpx_sse import EventSource

from omni_serve.bench.playback import Player
from omni_serve.bench.workload import RequestTemplate

_AUDIO_FILE_SIGNATURES = (b"RIFF", b"OggS", b"fLaC", b"ID3")


@dataclass
class SimulatedClient:
    """One simulated client, and what became of its request."""

    arrival: float
    """When the request is due, in seconds since the run began."""
    player: Player = field(default_factory=Player)
    ended: float | None = None
    """When the reply ended, in seconds since the run began. None if the run was stopped first."""
    refused: bool = False
    """Whether the server answered 429."""
    error: str | None = None
    tokens: int = 0
    """The number of completion tokens, by the server's own count."""


class _BadReply(Exception):
    """The server's reply cannot count as a measurement."""


class _SpeechData(msgspec.Struct):
    data: bytes | None = None


class _ChunkDelta(msgspec.Struct):
    audio: _SpeechData | None = None


class _StreamedChoice(msgspec.Struct):
    delta: _ChunkDelta | None = None


class _ChunkUsage(msgspec.Struct):
    completion_tokens: int | None = None


class _ChatChunk(msgspec.Struct):
    """The fields of a streamed chat completion that a measurement needs."""

    choices: list[_StreamedChoice] | None = None
    usage: _ChunkUsage | None = None
    error: object = None


def connect(url: str, api_key: str | None = None, timeout: float = 120) -> httpx.AsyncClient:
    """Returns an HTTP client for the server at `url`, which may end in /v1."""
    headers = {}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    return httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers=headers,
        # Every request pays for its own connection, and none gets one that has just been closed.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        timeout=timeout,
        # A proxy from the environment would be measured along with the server.
        trust_env=False,
    )


async def run_clients(
    http: httpx.AsyncClient,
    template: RequestTemplate,
    arrivals: Sequence[float],
    texts: Sequence[str],
    seed: int,
    give_up: Callable[[SimulatedClient], bool] = lambda client: False,
) -> list[SimulatedClient]:
    """Runs one client for each arrival time, and returns them all when they have ended.

    `give_up` is called with each client as it ends. If it returns true, the rest are cancelled.
    """
    clients = [SimulatedClient(arrival) for arrival in arrivals]
    start = time.perf_counter()

    async def run_client(index: int, client: SimulatedClient) -> None:
        await asyncio.sleep(start + client.arrival - time.perf_counter())
        body = template.body(texts[index], seed * 100_000 + index)
        await send_request(http, template, body, client)
        client.ended = time.perf_counter() - start
        if give_up(client):
            for task in tasks:
                task.cancel()

    async with asyncio.TaskGroup() as group:
        tasks = [
            group.create_task(run_client(index, client)) for index, client in enumerate(clients)
        ]
    return clients


async def send_request(
    http: httpx.AsyncClient,
    template: RequestTemplate,
    body: dict[str, object],
    client: SimulatedClient,
) -> None:
    """Sends one request and plays its reply. The outcome, even a failure, is put in `client`."""
    sent = time.perf_counter()
    try:
        async with http.stream("POST", template.path, json=body) as response:
            if response.status_code == 429:
                client.refused = True
                return
            if response.status_code != 200:
                content = await response.aread()
                raise _BadReply(f"HTTP {response.status_code}: {content[:300]!r}")
            if template.route == "speech":
                chunks = response.aiter_bytes()
            else:
                chunks = _chat_audio(response, client)
            async for pcm in chunks:
                if not client.player.seconds and pcm.startswith(_AUDIO_FILE_SIGNATURES):
                    raise _BadReply("the server sent an audio file, not raw pcm")
                client.player.receive(time.perf_counter() - sent, pcm)
        client.player.end(time.perf_counter() - sent)
        if template.route == "text" and not client.tokens:
            raise _BadReply("the reply had no count of tokens")
        if template.route != "text" and client.player.first_audio is None:
            raise _BadReply("the reply had nothing audible")
    except _BadReply as error:
        client.error = str(error)
    except httpx.HTTPError as error:
        client.error = f"{type(error).__name__}: {error}"


async def _chat_audio(response: httpx.Response, client: SimulatedClient) -> AsyncIterator[bytes]:
    """Yields the audio of a streamed chat completion, and puts its token count in `client`."""
    done = False
    async for event in EventSource(response).aiter_sse():
        if event.data == "[DONE]":
            done = True
        if done or not event.data:
            continue
        chunk = _parse_chunk(event.data)
        if chunk.usage and chunk.usage.completion_tokens:
            client.tokens = chunk.usage.completion_tokens
        if chunk.choices:
            delta = chunk.choices[0].delta
            if delta and delta.audio and delta.audio.data:
                yield delta.audio.data
    if not done:
        raise _BadReply("the stream ended without [DONE]")


def _parse_chunk(data: str) -> _ChatChunk:
    try:
        chunk = msgspec.json.decode(data, type=_ChatChunk)
    except msgspec.DecodeError as error:
        raise _BadReply(f"not a chat event: {data[:100]!r}") from error
    if chunk.error:
        raise _BadReply(f"the stream reported {chunk.error!r:.300}")
    return chunk
