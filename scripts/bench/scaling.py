"""Time and memory for inputs of the usual size and of ten times that, on the default pipeline."""

import argparse
import asyncio
import io
import json
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import soundfile

from omni_serve import AsyncOmni
from omni_serve.audio.decode import decode_audio
from omni_serve.config.schema import Limits
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.server.parsing import check_json, read_json
from omni_serve.text import spoken_form
from scripts.bench.intelligibility import SENTENCES
from scripts.bench.support.report import Report

PROSE = SENTENCES.read_text().replace("\n", " ") * 20
Cost = tuple[float, float]
"""Seconds, and bytes at the peak above the level before."""


async def in_pipeline(omni: AsyncOmni, prompt: Any, **options: Any) -> Cost:
    processes = [psutil.Process(), *psutil.Process().children()]

    def memory() -> int:
        return sum(process.memory_info().rss for process in processes)

    before = peak = memory()
    start = time.perf_counter()
    async for _ in omni.stream(prompt, sampling={"max_tokens": 1}, **options):
        peak = max(peak, memory())
    return time.perf_counter() - start, peak - before


def in_process(work: Callable[[], object]) -> Cost:
    work()
    start = time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    tracemalloc.start()
    work()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def text(characters: int) -> Cost:
    sample = PROSE[:characters]
    return in_process(lambda: spoken_form(sample))


def body(messages: int) -> Cost:
    data = json.dumps({"messages": [{"role": "user", "content": PROSE[:2000]}] * messages}).encode()
    limits = Limits(max_text_chars=len(data))
    return in_process(lambda: check_json(asyncio.run(read_json(data, limits)), limits))


def media(seconds: int) -> Cost:
    file = io.BytesIO()
    soundfile.write(file, np.sin(np.arange(seconds * 44_100) / 20) / 2, 44_100, format="FLAC")
    return in_process(lambda: decode_audio(file.getvalue(), 16_000, 1_800))


def config(voices: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "many.yaml")
        lines = "".join(f"  v{n}: en_US-john-medium\n" for n in range(voices))
        path.write_text(f"extends: default\nvoices:\n{lines}")
        return in_process(lambda: load_pipeline(path))


def row(report: Report, title: str, usual: int, small: Cost, large: Cost) -> None:
    cells = [f"{seconds * 1000:,.1f} ms, {size / 1e6:.1f} MB" for seconds, size in (small, large)]
    report.row(f"{title}: {usual:,}", *cells, f"{large[0] / small[0]:.1f}", costs=[small, large])


async def measure(report: Report) -> None:
    report.table("Input, usual size", "Usual", "Ten times", "Ratio of times")
    async with AsyncOmni() as omni:
        await in_pipeline(omni, PROSE[-200:])
        costs = [await in_pipeline(omni, PROSE[:n], verbatim=True) for n in (400, 4_000)]
        row(report, "Characters read aloud", 400, *costs)
        costs = [
            await in_pipeline(omni, PROSE[n : 2 * n], modalities=["text"]) for n in (600, 6_000)
        ]
        row(report, "Characters in a prompt", 600, *costs)


def run(args: argparse.Namespace, report: Report) -> None:
    asyncio.run(measure(report))
    for title, usual, cost in [
        ("Characters put in spoken form", 10_000, text),
        ("Messages in a JSON body", 200, body),
        ("Seconds of audio decoded", 60, media),
        ("Keys in a YAML file", 200, config),
    ]:
        row(report, title, usual, cost(usual), cost(10 * usual))
