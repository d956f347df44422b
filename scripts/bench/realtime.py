"""A Realtime session's delays: speech to first audio, stage by stage, and cancel to silence.

Starts `omni-serve serve` twice, with and without the head start, and speaks to it in real time.
With --recordings, people speak instead of Piper, and cut, missed and false turns are counted too.
What follows `--` goes to the server: -- --set thinker.dtype=float32

Each NAME.wav in --recordings has a NAME.txt of Audacity labels: a start and an end in seconds, and
on a line that also has text, one finished sentence. A label that no turn overlaps is missed, and a
turn that overlaps no label is false. Each sentence is sent alone, followed by digital silence, and
was cut short if it is not one turn. --turns of the uncut sentences are then spoken in real time,
and timed from the end of their label.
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
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np
from websockets.asyncio.client import ClientConnection, connect

from scripts.bench.support import contenders, labelled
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
TAIL_SECONDS = 5
"""Of silence after a recording: enough to end any turn."""
DETECTION = {
    "server_vad": {"type": "server_vad"},
    "semantic_vad": {"type": "semantic_vad"},
    "semantic_vad, low": {"type": "semantic_vad", "eagerness": "low"},
}
SERVER, SEMANTIC = ({"turn_detection": DETECTION[kind]} for kind in ("server_vad", "semantic_vad"))
HEARING = {
    "server_vad": SERVER,
    "semantic_vad": SEMANTIC,
    "with partials": {**SEMANTIC, "transcription": {"model": "any"}},
}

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


async def update(socket: ClientConnection, hearing: Event) -> list[Event]:
    """The events up to now: the server answers in order."""
    await send(socket, "session.update", session={"audio": {"input": hearing}})
    return await until(socket, "session.updated")


async def has_turn_model(address: str) -> bool:
    async with connect(f"ws://{address}/v1/realtime", proxy=None) as socket:
        return "warnings" not in (await update(socket, SEMANTIC))[-1]


async def found(address: str, pcm: bytes, kind: str, piece: int) -> list[labelled.Span]:
    """The turns in audio that is sent as fast as it is taken, with their padding and silence."""
    async with connect(f"ws://{address}/v1/realtime", proxy=None, max_queue=None) as socket:
        await update(socket, {"turn_detection": {**DETECTION[kind], "create_response": False}})
        pcm += bytes(TAIL_SECONDS * BYTES_PER_SECOND)
        for at in range(0, len(pcm), piece):
            audio = b64encode(pcm[at : at + piece]).decode()
            await send(socket, "input_audio_buffer.append", audio=audio)
        events = await update(socket, {})
    starts = [e["audio_start_ms"] / 1000 for e in events if "audio_start_ms" in e]
    ends = [e["audio_end_ms"] / 1000 for e in events if "audio_end_ms" in e]
    return list(zip(starts, ends, strict=True))


async def turn(address: str, speech: bytes, hearing: Event) -> tuple[float, list[Event]]:
    """When the speech ended, and the events up to the first audio."""
    async with connect(f"ws://{address}/v1/realtime", proxy=None) as socket:
        await update(socket, hearing)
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
    times = {"the turn ends": first["input_audio_buffer.speech_stopped"]["at"]}
    # Earlier pauses in the turn had transcriptions of their own. The last is the one that counted.
    for id in [id for id in requests if id.startswith(item)][-1:]:
        for stage, spans in requests[id].items():
            times |= {f"{stage} starts": spans[0][0], f"{stage} is done": spans[-1][1]}
    for stage, spans in requests[first[AUDIO]["response_id"]].items():
        times |= {f"{stage} starts": spans[0][0], f"{stage}: first step done": spans[0][1]}
    return {**times, "first audio at the client": first[AUDIO]["at"]}


@contextmanager
def serving(
    flags: list[str], requests: dict[str, Spans], clone: Path = contenders.THIS_CLONE
) -> Iterator[str]:
    """Gives the address. When the server has stopped, `requests` has its steps."""
    with tempfile.TemporaryDirectory() as name:
        trace = Path(name) / "trace.json"
        with contenders.ours(
            "server", [*flags, "--trace", str(trace)], Path(name), clone
        ) as server:
            yield server.url.removeprefix("http://")
        requests |= steps(trace)


def talk(address: str, speech: list[bytes], hearing: Event) -> list[tuple[float, list[Event]]]:
    return [asyncio.run(turn(address, one, hearing)) for one in speech]


def after_speech(
    said: list[tuple[float, list[Event]]], requests: dict[str, Spans], early: float = 0.0
) -> dict[str, list[float]]:
    """The speech ended `early` seconds before its audio did."""
    delays = defaultdict(list)
    for ended, events in said:
        if events[-1]["type"] == AUDIO:
            for what, at in milestones(events, requests).items():
                delays[what].append(at - ended + early)
    return delays


def after_cancel(
    cut: list[tuple[float, list[Event]]], requests: dict[str, Spans]
) -> dict[str, list[float]]:
    # A step that outlives its request is on the stage's own track only.
    every_step = [span for spans in requests["stages"].values() for span in spans]
    delays = defaultdict(list)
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
                delays[what].append(max(0.0, at - sent))
    return delays


def count_missed(
    report: Report, address: str, recordings: list[labelled.Recording], title: str
) -> None:
    """Both kinds of detection start turns alike."""
    total = sum(len(recording.speech) for recording in recordings)
    report.table(title, f"Missed, of {total} labels", "False turns")
    for level, gain in {"As recorded": 1.0, "20 dB quieter": 0.1}.items():
        missed = false = 0
        for recording in recordings:
            turns = asyncio.run(found(address, recording.pcm(gain), "server_vad", 8 << 20))
            turns = [(start + 0.3, end - 0.5) for start, end in turns]  # the defaults
            missed += labelled.untouched(recording.speech, turns)
            false += labelled.untouched(turns, recording.speech)
        report.row(level, missed, false)


def count_cut(report: Report, address: str, clips: list[bytes]) -> list[bytes]:
    """Gives the sentences that were one turn in every way."""
    report.table(f"{len(clips)} sentences", "Cut short", "Silence waited for, ms: median (mean)")
    whole = clips
    for kind in DETECTION:
        heard = {clip: asyncio.run(found(address, clip, kind, BYTES_PER_SECOND)) for clip in clips}
        whole = [clip for clip in whole if len(heard[clip]) == 1]
        waits = [
            1000 * (turns[-1][1] - len(clip) / BYTES_PER_SECOND + labelled.AFTER)
            for clip, turns in heard.items()
            if turns
        ]
        cut = sum(len(turns) > 1 for turns in heard.values())
        waited = f"{statistics.median(waits):.0f} ({statistics.mean(waits):.0f})"
        report.row(kind, cut, waited, waits=waits)
    return whole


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
    parser.add_argument(
        "--recordings", type=Path, metavar="DIR", help="labelled recordings of people"
    )
    parser.add_argument("--checkout", type=Path, help="with --recordings: a clone to compare with")
    parser.add_argument("server_flags", nargs="*")


def with_people(args: argparse.Namespace, flags: list[str], report: Report) -> None:
    recordings, requests = labelled.read(args.recordings), dict[str, Spans]()
    with serving(flags, requests) as address:
        if not asyncio.run(has_turn_model(address)):
            raise SystemExit("the server has no turn model: add -- --set turn_model=FOLDER")
        clips = [clip for recording in recordings for clip in recording.clips()]
        count_missed(report, address, recordings, "Whole recordings")
        clips = count_cut(report, address, clips)
        speech = random.Random(0).sample(clips, min(args.turns, len(clips)))
        talk(address, speech[:1], SEMANTIC)  # warms up
        said = {name: talk(address, speech, hearing) for name, hearing in HEARING.items()}
    if args.checkout:
        with serving(["--config", args.config], requests, args.checkout) as address:
            count_missed(report, address, recordings, "The checkout")
            said["the checkout's server_vad"] = talk(address, speech[:1] + speech, SERVER)[1:]
    columns = {name: after_speech(one, requests, labelled.AFTER) for name, one in said.items()}
    table(report, "After the end of a sentence", columns)


def with_piper(args: argparse.Namespace, flags: list[str], report: Report) -> None:
    requests, draw = dict[str, Spans](), random.Random(0)
    with serving(flags, requests) as address:
        questions = [spoken(address, text) for text in QUESTIONS]
        speech = [questions[n % len(questions)] for n in range(args.turns)]
        talk(address, questions[-1:], SERVER)  # warms up
        said = {"server_vad": talk(address, speech, SERVER)}
        if asyncio.run(has_turn_model(address)):
            said["semantic_vad"] = talk(address, speech, SEMANTIC)
        cut = [asyncio.run(cancel(address, draw.uniform(0, 0.3))) for _ in range(args.cancels)]
    cancels = after_cancel(cut, requests)
    with serving([*flags, "--no-head-start"], requests) as address:
        said["--no-head-start"] = talk(address, [questions[-1], *speech], SERVER)[1:]
    columns = {name: after_speech(one, requests) for name, one in said.items()}
    table(report, "After the end of speech", columns)
    table(report, "After response.cancel", {"Cancelled replies": cancels})


def run(args: argparse.Namespace, report: Report) -> None:
    measure = with_people if args.recordings else with_piper
    measure(args, ["--config", args.config, *args.server_flags], report)
