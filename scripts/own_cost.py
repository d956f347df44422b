#!/usr/bin/env python3
"""What omni-serve itself costs: a hop, many streams, the wait to be ready, a batch job nearby."""

import asyncio
import itertools
import math
import statistics
import subprocess
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.bench.playback import Player
from omni_serve.engines import Engine, Job, Output
from omni_serve.payload import Payload, per_request, shared
from omni_serve.types.schema import Pipeline

HOPS = 3
STREAMS = 500
CHUNK_SECONDS, CHUNKS = 0.5, 20

_ONE_STAGE = """
import json, sys
from omni_serve.config.plugins import load_engine
from omni_serve.types.schema import Pipeline
from omni_serve.engines import Setup
from omni_serve.runtime.cores import usable_cores
pipeline = Pipeline.model_validate(json.loads(sys.argv[1]))
stage = pipeline.stages[sys.argv[2]]
load_engine(stage.engine)(Setup(sys.argv[2], stage, usable_cores(), pipeline.voice))
print("ready", flush=True)
"""
_ALL_STAGES = """
import json, sys
from omni_serve import Omni
from omni_serve.types.schema import Pipeline
with Omni(Pipeline.model_validate(json.loads(sys.argv[1]))):
    print("ready", flush=True)
"""


class Relay(Engine):
    """Does nothing: it passes on each word, one a step."""

    outputs = {"text": per_request()}

    def __init__(self, setup: Any) -> None:
        self.waiting: dict[str, deque[str]] = {}
        self.ended: set[str] = set()

    def open(self, job: Job) -> None:
        self.waiting[job.request.id] = deque()

    def add(self, id: str, payload: Payload) -> None:
        self.waiting[id] += (payload.get("text") or payload["messages"][0]["content"]).split()

    def end(self, id: str) -> None:
        self.ended.add(id)

    def ready(self, id: str) -> bool:
        return bool(self.waiting[id]) or id in self.ended

    def step(self, ids: list[str]) -> Output:
        words = {id: self.waiting[id].popleft() for id in ids if self.waiting[id]}
        finished = {id: "stop" for id in ids if id in self.ended and not self.waiting[id]}
        return Output(list(words), self.fields(list(words.values())), finished=finished)

    def fields(self, words: list[str]) -> dict[str, Any]:
        return {"text": words}

    def drop(self, id: str) -> None:
        del self.waiting[id]
        self.ended.discard(id)


class Hum(Relay):
    """A constant for each word: half a second of it, or one sample for the word `tick`."""

    outputs = {"audio": per_request(), "sample_rate": shared()}

    def fields(self, words: list[str]) -> dict[str, Any]:
        sizes = [1 if word == "tick" else int(CHUNK_SECONDS * 24_000) for word in words]
        return {"audio": [np.full(n, 0.1, np.float32) for n in sizes], "sample_rate": 24_000}


async def _play(stream: Any) -> Player:
    """Reads as a player does, a second ahead, so that the stream stays open to its end."""
    player, sent = Player(), time.perf_counter()
    async with stream:
        async for delta in stream:
            if delta.audio is not None:
                pcm = (delta.audio * 32767).astype("<i2").tobytes()
                player.receive(time.perf_counter() - sent, pcm)
                await asyncio.sleep(player.seconds - 1 - (time.perf_counter() - sent))
    return player


async def _idle_engines() -> dict[str, float]:
    from omni_serve import AsyncOmni
    from omni_serve.errors import Overloaded

    here = Path(__file__).resolve()
    stages: dict[str, dict[str, Any]] = {
        "thinker": {"engine": f"{here}:Relay", "output": "text"},
        "talker": {"engine": f"{here}:Relay", "input": {"from": "thinker"}},
        "vocoder": {"engine": f"{here}:Hum", "input": {"from": "talker"}, "output": "audio"},
    }
    wide = {name: stage | {"max_batch_size": 64} for name, stage in stages.items()}

    async def listener(delay: float) -> Player | None:
        await asyncio.sleep(delay)
        try:
            return await _play(omni.stream("word " * CHUNKS, modalities=["audio"]))
        except Overloaded:
            return None

    async with AsyncOmni(Pipeline.model_validate({"stages": wide})) as omni:
        await listener(0)  # admission follows what it has measured
        trips = []
        for _ in range(500):
            start = time.perf_counter()
            async with omni.stream("tick", modalities=["audio"]) as stream:
                await anext(stream)
                trips.append(time.perf_counter() - start)
        players = await asyncio.gather(*(listener(4 * n / STREAMS) for n in range(STREAMS)))
    held = [p for p in players if p and not p.stalls and (p.first_audio or 0) < 1.5]
    return {"hop_ms": 1000 * statistics.median(trips) / HOPS, "streams_held": len(held)}


async def _beside_a_batch(pipeline: Pipeline) -> dict[str, float]:
    """One listener after another, on an idle pipeline and while 16 batch requests keep it full."""
    from omni_serve import AsyncOmni
    from omni_serve.bench import workload

    async def listeners() -> tuple[float, int]:
        players = [await _play(omni.stream(text, verbatim=True)) for text in texts[:5]]
        firsts = [player.first_audio or math.inf for player in players]
        return statistics.median(firsts), sum(player.stalls for player in players)

    async def batch() -> None:
        for text in itertools.cycle(texts):
            async with omni.stream(text, verbatim=True, priority="batch") as stream:
                async for delta in stream:
                    made.append(0 if delta.audio is None else len(delta.audio) / 24_000)

    texts = [text.partition(". ")[0] + "." for text in workload.texts("speech", 50, 0)]
    made: list[float] = []
    async with AsyncOmni(pipeline) as omni:
        idle, _ = await listeners()
        start, jobs = time.perf_counter(), [asyncio.create_task(batch()) for _ in range(16)]
        await asyncio.sleep(1)
        busy, stalls = await listeners()
        rate = sum(made) / (time.perf_counter() - start)
        for job in jobs:
            job.cancel()
    return {"first_idle": idle, "first_busy": busy, "busy_stalls": stalls, "batch_rate": rate}


def _seconds_to_ready(code: str, *arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-c", code, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        if "ready\n" not in (process.stdout or ()):
            sys.exit("the pipeline did not start")
        return time.perf_counter() - start


def measure(runs: int, overrides: list[str]) -> dict[str, Any]:
    """Print the rows and return every run's figures. `overrides` are KEY=VALUE, as for --set."""
    from omni_serve.cli.pipeline_flags import parse_overrides
    from omni_serve.config.loader import load_pipeline

    pipeline = load_pipeline(overrides=parse_overrides(overrides))
    described = pipeline.model_dump_json(by_alias=True)
    _seconds_to_ready(_ALL_STAGES, described)  # brings the files onto the disk and into its cache
    results = []
    for _ in range(runs):
        results.append(asyncio.run(_idle_engines()) | asyncio.run(_beside_a_batch(pipeline)))
    starts = []
    for _ in range(3 * runs):  # one start is one sample, and cheap
        alone = [_seconds_to_ready(_ONE_STAGE, described, name) for name in pipeline.stages]
        starts.append({"ready": _seconds_to_ready(_ALL_STAGES, described), "alone": max(alone)})
    median = {
        key: statistics.median(run[key] for run in group)
        for group in (results, starts)
        for key in group[0]
    }
    ready, alone_seconds = median["ready"], median["alone"]
    print("\n| Our own cost | Measured | Target |\n|---|---|---|")
    print(f"| A hop into a stage that does nothing and back | {median['hop_ms']:.2f} ms | 1 ms |")
    print(f"| Live streams held, of {STREAMS} | {median['streams_held']:g} | {STREAMS} |")
    times = f"{ready / alone_seconds:.2f} times ({ready:.1f} s, {alone_seconds:.1f} s)"
    print(f"| Start to ready, against the slowest stage alone | {times} | 1.2 times |")
    beside = (
        "{first_busy:.3f} s ({first_idle:.3f} s idle), {busy_stalls:g} stalls; "
        "the batch made {batch_rate:.1f} s of audio a second"
    )
    print(f"| First audio beside a batch job | {beside.format(**median)} | |")
    return {"median": median, "runs": results, "starts": starts}


if __name__ == "__main__":
    measure(3, sys.argv[1:])
