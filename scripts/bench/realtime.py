"""A Realtime session's delays: speech to first audio, stage by stage, and cancel to silence.

Starts `omni-serve serve` twice, with and without the head start, and speaks to it in real time.
What follows `--` goes to the server: -- --set thinker.dtype=float32
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time
from base64 import b64encode
from collections import defaultdict
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from websockets.asyncio.client import ClientConnection, connect

from scripts.bench.support import contenders
from scripts.bench.support.report import Report

QUESTIONS = (
    "What is the capital of France?",
    "Why is the sky blue?",
    "How do I boil an egg?",
    "Can you name three large animals?",
    "What should I pack for a rainy weekend?",
    "Who wrote Romeo and Juliet?",
)
STORY = "Tell me a long story about a dragon, in ten sentences or more."
AUDIO = "response.output_audio.delta"
SETTLE_SECONDS = 1.0
"""Nothing else is asked for this long after a cancel, so any step in it is the reply's."""
PIECE_SECONDS, BYTES_PER_SECOND = 0.02, 48_000

Event = dict[str, Any]
Spans = dict[str, list[tuple[float, float]]]


def spoken(address: str, text: str) -> bytes:
    """It ends with its last audible sample."""
    body = {"input": text, "response_format": "pcm", "seed": 1}
    reply = httpx.post(f"http://{address}/v1/audio/speech", json=body, timeout=300)
    samples = np.frombuffer(reply.raise_for_status().content, "<i2")
    return samples[: np.flatnonzero(np.abs(samples) > 500)[-1]].tobytes()


async def send(socket: ClientConnection, type: str, **fields: Any) -> None:
    await socket.send(json.dumps({"type": type, **fields}))


async def until(socket: ClientConnection, *types: str) -> list[Event]:
    events: list[Event] = []
    while not events or events[-1]["type"] not in types:
        event = json.loads(await asyncio.wait_for(socket.recv(), 120))
        failed = event.get("response", {}).get("status") == "failed"
        if failed or event.get("error", {}).get("code") not in (None, "response_cancel_not_active"):
            raise RuntimeError(f"the server said {event}")
        events.append({**event, "at": time.monotonic()})
    return events


async def turn(address: str, speech: bytes) -> tuple[float, list[Event]]:
    """When the speech ended, and the events up to the first audio."""
    async with connect(f"ws://{address}/v1/realtime", proxy=None) as socket:
        began, size = time.monotonic(), int(PIECE_SECONDS * BYTES_PER_SECOND)
        speech = bytes(10 * size) + speech
        answer, sent = asyncio.create_task(until(socket, AUDIO, "response.done")), 0
        while not answer.done():
            piece, sent = speech[sent : sent + size].ljust(size, b"\0"), sent + size
            # A microphone delivers a piece when its last sample has been spoken.
            await asyncio.sleep(began + sent / BYTES_PER_SECOND - time.monotonic())
            await send(socket, "input_audio_buffer.append", audio=b64encode(piece).decode())
        return began + len(speech) / BYTES_PER_SECOND, answer.result()


async def cancel(address: str, delay: float) -> tuple[float, list[Event]]:
    """When the cancel was sent, and the events from the first audio on."""
    async with connect(f"ws://{address}/v1/realtime", proxy=None) as socket:
        item = {"type": "message", "role": "user"}
        content = [{"type": "input_text", "text": STORY}]
        await send(socket, "response.create", response={"input": [{**item, "content": content}]})
        first = (await until(socket, AUDIO))[-1]
        rest = asyncio.create_task(until(socket, "response.done"))
        await asyncio.sleep(delay)
        sent = time.monotonic()
        await send(socket, "response.cancel")
        events = [first, *await rest]
        await asyncio.sleep(SETTLE_SECONDS)
        return sent, events


def steps(trace: Path) -> dict[str, Spans]:
    """For each request, its steps at each stage. The server's clock is this machine's too."""
    events = json.loads(trace.read_text())
    ids = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    found: dict[str, Spans] = defaultdict(lambda: defaultdict(list))
    for event in events:
        if event["ph"] == "X" and event["tid"]:
            span = event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6
            found[ids[event["pid"]]][event["name"]].append(span)
    return found


def milestones(events: list[Event], requests: dict[str, Spans]) -> dict[str, float]:
    first = {event["type"]: event for event in reversed(events)}
    item = first["input_audio_buffer.committed"]["item_id"]
    times = {"silence confirmed": first["input_audio_buffer.speech_stopped"]["at"]}
    # Earlier pauses in the turn had transcriptions of their own. The last is the one that counted.
    for id in [id for id in requests if id.startswith(item)][-1:]:
        for stage, spans in requests[id].items():
            times |= {f"{stage} starts": spans[0][0], f"{stage} is done": spans[-1][1]}
    for stage, spans in requests[first[AUDIO]["response_id"]].items():
        times |= {f"{stage} starts": spans[0][0], f"{stage}: first step done": spans[0][1]}
    return {**times, "first audio at the client": first[AUDIO]["at"]}


def measure(flags: list[str], turns: int, cancels: int) -> tuple[dict[str, list[float]], ...]:
    with tempfile.TemporaryDirectory() as name:
        trace, draw = Path(name) / "trace.json", random.Random(0)
        with contenders.ours("server", [*flags, "--trace", str(trace)], Path(name)) as server:
            address = server.url.removeprefix("http://")
            speech = [spoken(address, text) for text in QUESTIONS]
            asyncio.run(turn(address, speech[-1]))  # warms up
            said = [asyncio.run(turn(address, speech[n % len(speech)])) for n in range(turns)]
            cut = [asyncio.run(cancel(address, draw.uniform(0, 0.3))) for _ in range(cancels)]
        requests = steps(trace)
    # A step that outlives its request is on the stage's own track only.
    every_step = [span for spans in requests["stages"].values() for span in spans]
    after_speech, after_cancel = defaultdict(list), defaultdict(list)
    for ended, events in said:
        if events[-1]["type"] == AUDIO:
            for what, at in milestones(events, requests).items():
                after_speech[what].append(at - ended)
    for sent, events in cut:
        if events[-1]["response"]["status"] == "cancelled":
            last = max(event["at"] for event in events if event["type"] == AUDIO)
            work = max(end for start, end in every_step if start < sent + SETTLE_SECONDS)
            times = {
                "last audio": last,
                "response.done": events[-1]["at"],
                "last step of any stage": work,
            }
            for what, at in times.items():
                after_cancel[what].append(max(0.0, at - sent))
    return after_speech, after_cancel


def table(report: Report, title: str, columns: dict[str, dict[str, list[float]]]) -> None:
    rows = next(iter(columns.values()))
    counts = [f"{name} (n={len(next(iter(c.values()), []))})" for name, c in columns.items()]
    report.table(f"{title}, ms: median (worst)", *counts)
    for row in rows:
        cells = [
            f"{1000 * statistics.median(column[row]):.0f} ({1000 * max(column[row]):.0f})"
            for column in columns.values()
        ]
        report.row(row, *cells, seconds={name: column[row] for name, column in columns.items()})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="voice")
    parser.add_argument("--turns", type=int, default=12)
    parser.add_argument("--cancels", type=int, default=20)
    parser.add_argument("server_flags", nargs="*")


def run(args: argparse.Namespace, report: Report) -> None:
    flags = ["--config", args.config, *args.server_flags]
    early, cancels = measure(flags, args.turns, args.cancels)
    late, _ = measure([*flags, "--no-head-start"], args.turns, 0)
    table(report, "After the end of speech", {"Head start": early, "--no-head-start": late})
    table(report, "After response.cancel", {"Cancelled replies": cancels})
