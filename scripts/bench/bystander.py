"""What a large or odd request costs another listener, and /health.

Starts `omni-serve serve --config voice`. A listener asks for speech and for a spoken chat in turn,
first alone and then beside each case. The targets: first audio within 3 times its idle median, no
stall, /health within 0.25 s. Exit status 1 means that one was missed.
What follows `--` goes to the server: -- --set thinker.dtype=float32

Each case is built beforehand, sent by a process of the lowest priority, and hung up on a few
seconds after its last byte. A worst case is noisy: on two cores, any busy neighbour can double the
time to first audio.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import httpx

from omni_serve.bench.clients import SimulatedClient, connect, send_request
from omni_serve.bench.workload import RequestTemplate
from scripts.bench.support import contenders
from scripts.bench.support.heavy import CASES, SENT
from scripts.bench.support.report import Report

MAX_FIRST_AUDIO_RATIO = 3.0
MAX_HEALTH_SECONDS = 0.25
TEXTS = {
    "speech": "The morning train left the station so quietly that nobody noticed it go.",
    "chat": "Why is the sky blue?",
}
WATCH_SECONDS = 2.0
"""How long a case is watched once it has been sent, or twice that while it has no status."""
TIMEOUT_SECONDS = 10.0


@dataclass
class Observed:
    """What the bystander met during one case."""

    firsts: dict[str, list[float]] = field(default_factory=lambda: {route: [] for route in TEXTS})
    """The seconds to first audio, by route."""
    health: list[float] = field(default_factory=list)
    stalls: int = 0
    failures: list[str] = field(default_factory=list)


async def watch(url: str, begin: Callable[[], None], is_over: Callable[[float], bool]) -> Observed:
    """Call `begin`, then ask for audio and poll /health until `is_over` the seconds since."""
    observed = Observed()
    done = False

    async def poll_health() -> None:
        while True:
            asked = time.perf_counter()
            response = await client.get("/health")
            observed.health.append(time.perf_counter() - asked)
            if response.status_code != 200:
                observed.failures.append(f"/health {response.status_code}")
            if done:
                return
            await asyncio.sleep(0.05)

    async def request_audio(route: str) -> None:
        ask = RequestTemplate(route, max_tokens=16)
        listener = SimulatedClient(0)
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await send_request(client, ask, ask.body(TEXTS[route], 1) | {"seed": 1}, listener)
        except TimeoutError:
            listener.error = f"{route} took over {TIMEOUT_SECONDS:g} s"
        if listener.refused or listener.error:
            observed.failures.append(listener.error or f"{route} refused")
        if listener.player.first_audio is not None:
            observed.firsts[route].append(listener.player.first_audio)
        observed.stalls += listener.player.stalls

    async with connect(url) as client:
        await client.get("/health")  # The client's first request imports much of its library.
        polling = asyncio.create_task(poll_health())
        began = time.perf_counter()
        begin()
        for count, route in enumerate(itertools.cycle(TEXTS), start=1):
            await request_audio(route)
            done = count >= len(TEXTS) and is_over(time.perf_counter() - began)
            if done:
                break
            await asyncio.sleep(0.05)
        await polling
    return observed


def send_case(name: str, url: str, pcm: bytes, parent: Connection) -> None:
    """Build a case's bytes, and send them at the lowest priority once the parent says so."""
    send = CASES[name](pcm)
    lock = threading.Lock()

    def report_status(status: str) -> None:
        with lock:
            parent.send(status)

    os.nice(19)
    report_status("ready")
    parent.recv()
    send(url, report_status)
    threading.Event().wait()  # The parent ends this process.


def watch_beside(name: str, url: str, pcm: bytes) -> tuple[Observed, str]:
    """Return what the bystander met while a case ran, and the statuses that the case got."""
    pipe, childs_pipe = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=send_case, args=(name, url, pcm, childs_pipe)
    )
    process.start()
    childs_pipe.close()
    statuses: Counter[str] = Counter()
    sent_by = TIMEOUT_SECONDS

    def is_over(seconds: float) -> bool:
        nonlocal sent_by
        while pipe.poll():
            statuses[pipe.recv()] += 1
            sent_by = min(sent_by, seconds)
        if statuses.keys() - {SENT}:
            return seconds > sent_by + WATCH_SECONDS
        return seconds > sent_by + 2 * WATCH_SECONDS

    try:
        pipe.recv()
        observed = asyncio.run(watch(url, lambda: pipe.send("go"), is_over))
    finally:
        process.kill()
        process.join()
    return observed, _describe_statuses(statuses)


def _describe_statuses(statuses: Counter[str]) -> str:
    answers = []
    for status, count in statuses.items():
        if status != SENT:
            answers.append(status if count == 1 else f"{count} × {status}")
    if answers:
        return ", ".join(answers)
    if SENT in statuses:
        return "running"
    return "still being sent"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(CASES)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="NAME", help=f"of: {names}")
    parser.add_argument("flags", nargs="*", help="for the server")


def run(args: argparse.Namespace, report: Report) -> int:
    with (
        tempfile.TemporaryDirectory() as work,
        contenders.ours("voice", ["--config=voice", *args.flags], Path(work)) as server,
    ):
        url = server.url
        body = {"input": "What is the capital of France?", "response_format": "pcm", "seed": 1}
        reply = httpx.post(f"{url}/v1/audio/speech", json=body, timeout=120, trust_env=False)
        pcm = reply.raise_for_status().content
        idle = _idle_first_audio(url)
        shown = ", ".join(f"{route} {seconds:.3f} s" for route, seconds in idle.items())
        report.note(f"First audio when idle: {shown}", idle=idle)

        report.table("Case", "Its status", "Speech", "Chat", "Stalls", "/health, s", "Targets")
        missed = []
        for name in args.only or CASES:
            observed, status = watch_beside(name, url, pcm)
            if not _report_case(report, name, status, observed, idle):
                missed.append(name)
            contenders.settle([server])
    report.note(f"Missed: {', '.join(missed) or 'none'}", missed=missed)
    return 1 if missed else 0


def _idle_first_audio(url: str) -> dict[str, float]:
    """Warm the server up, and return each route's median seconds to first audio."""
    asyncio.run(watch(url, lambda: None, lambda seconds: True))
    alone = asyncio.run(watch(url, lambda: None, lambda seconds: seconds > 5))
    if alone.failures:
        raise SystemExit(f"the listener fails on an idle server: {alone.failures}")
    return {route: statistics.median(times) for route, times in alone.firsts.items()}


def _report_case(
    report: Report, name: str, status: str, observed: Observed, idle: dict[str, float]
) -> bool:
    """Write a case's row, and return whether it met every target."""
    ratios = [max(times, default=0) / idle[route] for route, times in observed.firsts.items()]
    health = max(observed.health)
    in_time = max(ratios) <= MAX_FIRST_AUDIO_RATIO and health <= MAX_HEALTH_SECONDS
    met = in_time and not observed.stalls and not observed.failures
    verdict = "met"
    if not met:
        verdict = "; ".join(["MISSED", *set(observed.failures)])
    ratio_cells = [f"{ratio:.1f}×" if ratio else "none" for ratio in ratios]
    cells = [name, status, *ratio_cells, observed.stalls, f"{health:.3f}", verdict]
    report.row(*cells, **vars(observed))
    return met
