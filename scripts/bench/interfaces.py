"""Times the same speech and transcription through every way in, on a small and a large input.

python scripts/bench interfaces BOOK.txt [--config voice]

The small input is the text's first sentence, and the large one its first --chars characters. The
recordings are the pipeline's own readings of those. The commands' times include their start, and
the others ask a pipeline that is running. Each figure is the median of --rounds for the small
input, and one run for the large. Python is the yardstick, since every other way is built on it.
"""

import argparse
import asyncio
import base64
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
import soundfile
from websockets.asyncio.client import connect
from wyoming.asr import Transcribe
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.tts import Synthesize

from omni_serve import AsyncOmni
from omni_serve.types.request import SAMPLE_RATE
from scripts.bench.support import contenders
from scripts.bench.support.report import Report

PCM_CHUNK_BYTES = 9_600


class Job(NamedTuple):
    text: str
    recording: Path

    def pcm_chunks(self) -> list[bytes]:
        pcm = soundfile.read(self.recording, dtype="int16")[0].tobytes()
        return [pcm[at : at + PCM_CHUNK_BYTES] for at in range(0, len(pcm), PCM_CHUNK_BYTES)]


Way = Callable[[Job], AsyncIterator[object]]
"""Yields each piece of the result as it arrives."""


async def python_speech(omni: AsyncOmni, job: Job) -> AsyncIterator[object]:
    async for delta in omni.stream(job.text, verbatim=True, seed=0):
        if delta.audio is not None:
            yield delta


async def python_transcript(omni: AsyncOmni, job: Job) -> AsyncIterator[object]:
    yield await omni.transcribe(job.recording)


async def http_speech(
    client: httpx.AsyncClient, audio_format: str, job: Job
) -> AsyncIterator[object]:
    body = {"input": job.text, "response_format": audio_format, "seed": 0}
    async with client.stream("POST", "/v1/audio/speech", json=body) as reply:
        async for piece in reply.raise_for_status().aiter_raw():
            yield piece


async def http_transcript(client: httpx.AsyncClient, job: Job) -> AsyncIterator[object]:
    files = {"file": job.recording.read_bytes()}
    reply = await client.post("/v1/audio/transcriptions", files=files)
    yield reply.raise_for_status()


async def socket_speech(url: str, job: Job) -> AsyncIterator[object]:
    events = [
        {"type": "session.config", "split_granularity": "sentence", "stream_audio": True},
        {"type": "input.text", "text": job.text},
        {"type": "input.done"},
        {"type": "session.close"},
    ]
    async with connect(f"ws{url.removeprefix('http')}/v1/audio/speech/stream") as socket:
        for event in events:
            await socket.send(json.dumps(event))
        async for message in socket:
            if isinstance(message, bytes):
                yield message
            elif json.loads(message)["type"] == "error":
                raise RuntimeError(message)


async def realtime(
    url: str, query: str, events: list[dict], wanted: str, last: str
) -> AsyncIterator[object]:
    async with connect(f"ws{url.removeprefix('http')}/v1/realtime?{query}") as socket:
        for event in events:
            await socket.send(json.dumps(event))
        async for message in socket:
            kind = json.loads(message)["type"]
            if kind == "error" or kind.endswith(".failed"):
                raise RuntimeError(message)
            if kind == wanted:
                yield message
            if kind == last:
                return


def realtime_speech(url: str, job: Job) -> AsyncIterator[object]:
    content = [{"type": "input_text", "text": job.text}]
    item = {"type": "message", "role": "user", "content": content}
    events: list[dict] = [
        {"type": "conversation.item.create", "item": item},
        {"type": "response.create"},
    ]
    return realtime(url, "model=tts", events, "response.output_audio.delta", "response.done")


def realtime_transcript(url: str, job: Job) -> AsyncIterator[object]:
    session = {"type": "transcription", "audio": {"input": {"turn_detection": None}}}
    events: list[dict] = [{"type": "session.update", "session": session}]
    for chunk in job.pcm_chunks():
        audio = base64.b64encode(chunk).decode()
        events.append({"type": "input_audio_buffer.append", "audio": audio})
    events.append({"type": "input_audio_buffer.commit"})
    completed = "conversation.item.input_audio_transcription.completed"
    return realtime(url, "intent=transcription", events, completed, completed)


async def wyoming_events(client: AsyncTcpClient, wanted: str, last: str) -> AsyncIterator[object]:
    while True:
        event = await client.read_event()
        if event is None or event.type == "error":
            raise RuntimeError(f"Wyoming ended with {event}")
        if event.type == wanted:
            yield event
        if event.type == last:
            return


async def wyoming_speech(port: int, job: Job) -> AsyncIterator[object]:
    async with AsyncTcpClient("127.0.0.1", port) as client:
        await client.write_event(Synthesize(job.text).event())
        async for event in wyoming_events(client, "audio-chunk", "audio-stop"):
            yield event


async def wyoming_transcript(port: int, job: Job) -> AsyncIterator[object]:
    async with AsyncTcpClient("127.0.0.1", port) as client:
        await client.write_event(Transcribe().event())
        await client.write_event(AudioStart(SAMPLE_RATE, 2, 1).event())
        for chunk in job.pcm_chunks():
            await client.write_event(AudioChunk(SAMPLE_RATE, 2, 1, chunk).event())
        await client.write_event(AudioStop().event())
        async for event in wyoming_events(client, "transcript", "transcript"):
            yield event


async def command(arguments: list[str], given: str = "") -> AsyncIterator[object]:
    line = [sys.executable, "-m", "omni_serve", *arguments]
    yield subprocess.run(line, input=given.encode(), capture_output=True, check=True)


def command_ways(config: str, work: Path) -> dict[str, Way]:
    def say(job: Job) -> AsyncIterator[object]:
        return command(["say", "--config", config, "-o", str(work / "said.wav")], job.text)

    def book(job: Job) -> AsyncIterator[object]:
        folder = Path(tempfile.mkdtemp(dir=work))
        (folder / "book.txt").write_text(job.text)
        paths = ["--document", folder / "book.txt", "--output-wav", folder / "paragraphs"]
        return command(["run", "--config", config, *map(str, paths), f"--join={folder}/book.wav"])

    def transcribe(job: Job) -> AsyncIterator[object]:
        return command(["transcribe", str(job.recording)])

    return {"`say`": say, "`run --document --join`": book, "`transcribe`": transcribe}


async def first_and_last(way: Way, job: Job) -> tuple[float, float]:
    began = time.perf_counter()
    times = [time.perf_counter() - began async for _ in way(job)]
    return times[0], times[-1]


async def measure(ways: dict[str, Way], jobs: list[Job], rounds: int, report: Report) -> None:
    small, large = jobs
    seconds = soundfile.info(large.recording).duration
    for name, way in ways.items():
        waits = [(await first_and_last(way, small))[0] for _ in range(rounds)]
        wait = statistics.median(waits)
        first, last = await first_and_last(way, large)
        cells = [f"{1000 * wait:.0f} ms", f"{1000 * first:.0f} ms", f"{seconds / last:.0f}"]
        report.row(name, *cells, small=waits, first=first, last=last)


async def compare(args: argparse.Namespace, work: Path, report: Report) -> None:
    text = args.text.read_text()[: args.chars].strip()
    sentence = re.split(r"(?<=[.!?])\s", text, maxsplit=1)[0]
    jobs = [Job(sentence, work / "small.wav"), Job(text, work / "large.wav")]
    report.table("Way in", "Small: first result", "Large: first result", "Large: audio a second")

    async with AsyncOmni(args.config) as omni:
        for job in jobs:
            result = await omni.stream(job.text, verbatim=True, seed=0).result()
            soundfile.write(job.recording, result.audio, SAMPLE_RATE)
        ways: dict[str, Way] = {
            "Python, speech": partial(python_speech, omni),
            "Python, transcript": partial(python_transcript, omni),
        }
        await measure(ways, jobs, args.rounds, report)

    flags = ["--config", args.config, "--wyoming-port", "0"]
    with contenders.ours("ours", flags, work) as server:
        announced = re.findall(r"Wyoming on tcp://\S+:(\d+)", (work / "ours.log").read_text())
        port = int(announced[0])
        client = httpx.AsyncClient(base_url=server.url, timeout=600, trust_env=False)
        ways = {
            "HTTP, pcm": partial(http_speech, client, "pcm"),
            "HTTP, mp3": partial(http_speech, client, "mp3"),
            "HTTP, opus": partial(http_speech, client, "opus"),
            "Speech socket": partial(socket_speech, server.url),
            "Realtime, speech": partial(realtime_speech, server.url),
            "Wyoming, speech": partial(wyoming_speech, port),
            "HTTP, transcript": partial(http_transcript, client),
            "Realtime, transcript": partial(realtime_transcript, server.url),
            "Wyoming, transcript": partial(wyoming_transcript, port),
        }
        async with client:
            await measure(ways, jobs, args.rounds, report)
    await measure(command_ways(args.config, work), jobs, args.rounds, report)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("text", type=Path, help="a file of prose, such as a book's chapter")
    parser.add_argument("--config", default="voice", help="one with ASR; default: %(default)s")
    parser.add_argument("--chars", type=int, default=4_000, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")


def run(args: argparse.Namespace, report: Report) -> None:
    with tempfile.TemporaryDirectory() as work:
        asyncio.run(compare(args, Path(work), report))
