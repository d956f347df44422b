"""What omni-serve itself costs: a hop, many streams, the wait to be ready, a batch job nearby."""

import argparse
import asyncio
import itertools
import math
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from omni_serve import AsyncOmni
from omni_serve.bench import workload
from omni_serve.bench.playback import Player
from omni_serve.cli.pipeline_flags import parse_overrides
from omni_serve.client.stream import Stream
from omni_serve.config.schema import Pipeline
from omni_serve.errors import Overloaded
from omni_serve.pipeline.loader import load_pipeline
from scripts.bench.support.report import Report

HOPS = 3
STREAMS = 500
CHUNKS = 20

_ONE_STAGE = """
import json, sys
from omni_serve.pipeline.plugins import load_engine
from omni_serve.config.schema import Pipeline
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
from omni_serve.config.schema import Pipeline
with Omni(Pipeline.model_validate(json.loads(sys.argv[1]))):
    print("ready", flush=True)
"""


async def _play(stream: Stream) -> Player:
    """Reads as a player does, a second ahead, so that the stream stays open to its end."""
    player = Player()
    sent = time.perf_counter()
    async with stream:
        async for delta in stream:
            if delta.audio is not None:
                pcm = (delta.audio * 32767).astype("<i2").tobytes()
                player.receive(time.perf_counter() - sent, pcm)
                await asyncio.sleep(player.seconds - 1 - (time.perf_counter() - sent))
    return player


async def _idle_engines() -> dict[str, float]:
    file = Path(__file__).parent / "support/idle_engines.py"
    stages: dict[str, dict[str, Any]] = {
        "thinker": {"engine": f"{file}:Relay", "output": "text"},
        "talker": {"engine": f"{file}:Relay", "input": {"from": "thinker"}},
        "vocoder": {"engine": f"{file}:Hum", "input": {"from": "talker"}, "output": "audio"},
    }
    wide = {name: stage | {"max_batch_size": 64} for name, stage in stages.items()}

    async def one_client(delay: float) -> Player | None:
        await asyncio.sleep(delay)
        try:
            return await _play(omni.stream("word " * CHUNKS, modalities=["audio"]))
        except Overloaded:
            return None

    async with AsyncOmni(Pipeline.model_validate({"stages": wide})) as omni:
        await one_client(0)  # admission follows what it has measured
        trips = []
        for _ in range(500):
            start = time.perf_counter()
            async with omni.stream("tick", modalities=["audio"]) as stream:
                await anext(stream)
                trips.append(time.perf_counter() - start)
        players = await asyncio.gather(*(one_client(4 * n / STREAMS) for n in range(STREAMS)))
    held = [p for p in players if p and not p.stalls and (p.first_audio or 0) < 1.5]
    return {"hop_ms": 1000 * statistics.median(trips) / HOPS, "streams_held": len(held)}


async def _beside_a_batch(pipeline: Pipeline) -> dict[str, float]:
    """Live streams in turn, on an idle pipeline and while 16 batch requests keep it full."""

    async def live_streams() -> tuple[float, int]:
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
        idle, _ = await live_streams()
        start = time.perf_counter()
        jobs = [asyncio.create_task(batch()) for _ in range(16)]
        await asyncio.sleep(1)
        busy, stalls = await live_streams()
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")


def run(args: argparse.Namespace, report: Report) -> None:
    pipeline = load_pipeline(overrides=parse_overrides(args.set))
    described = pipeline.model_dump_json(by_alias=True)
    _seconds_to_ready(_ALL_STAGES, described)  # brings the files onto the disk and into its cache
    results = []
    for _ in range(args.runs):
        results.append(asyncio.run(_idle_engines()) | asyncio.run(_beside_a_batch(pipeline)))
    starts = []
    for _ in range(3 * args.runs):  # one start is one sample, and cheap
        alone = [_seconds_to_ready(_ONE_STAGE, described, name) for name in pipeline.stages]
        starts.append({"ready": _seconds_to_ready(_ALL_STAGES, described), "alone": max(alone)})
    median = {
        key: statistics.median(run[key] for run in group)
        for group in (results, starts)
        for key in group[0]
    }
    ready = median["ready"]
    alone_seconds = median["alone"]
    report.figures |= {"median": median, "runs": results, "starts": starts}
    report.table("Our own cost", "Measured", "Target")
    report.row(
        "A hop into a stage that does nothing and back", f"{median['hop_ms']:.2f} ms", "1 ms"
    )
    report.row(f"Live streams held, of {STREAMS}", f"{median['streams_held']:g}", STREAMS)
    times = f"{ready / alone_seconds:.2f} times ({ready:.1f} s, {alone_seconds:.1f} s)"
    report.row("Start to ready, against the slowest stage alone", times, "1.2 times")
    beside = (
        "{first_busy:.3f} s ({first_idle:.3f} s idle), {busy_stalls:g} stalls; "
        "the batch made {batch_rate:.1f} s of audio a second"
    )
    report.row("First audio beside a batch job", beside.format(**median), "")
