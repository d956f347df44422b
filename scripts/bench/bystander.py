"""What a large or odd request costs another listener, and /health.

Starts `omni-serve serve --config voice`. A listener asks for speech and for a spoken chat in turn,
first alone and then beside each case. The targets: first audio within 3 times its idle median, no
stall, /health within 0.25 s. Exit status 1 means that one was missed.
What follows `--` goes to the server: -- --set thinker.dtype=float32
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

from omni_serve.bench.listeners import Listener, connect, listen
from omni_serve.bench.workload import Ask
from scripts.bench.support import contenders
from scripts.bench.support.heavy import CASES, SENT
from scripts.bench.support.report import Report

MOST_RATIO, MOST_HEALTH = 3.0, 0.25
TEXTS = {
    "speech": "The morning train left the station so quietly that nobody noticed it go.",
    "chat": "Why is the sky blue?",
}
WATCH_SECONDS = 2.0
"""From when a case has been sent; twice that while it has no status. Then its sender hangs up."""
PATIENCE_SECONDS = 10.0


@dataclass
class Seen:
    firsts: dict[str, list[float]] = field(default_factory=lambda: {route: [] for route in TEXTS})
    health: list[float] = field(default_factory=list)
    stalls: int = 0
    failures: list[str] = field(default_factory=list)


async def watch(url: str, begin: Callable[[], None], over: Callable[[float], bool]) -> Seen:
    """Listens and polls from `begin` on, until `over` says so of the seconds since."""
    seen = Seen()

    async def poll() -> None:
        while True:
            asked = time.perf_counter()
            if (status := (await client.get("/health")).status_code) != 200:
                seen.failures.append(f"/health {status}")
            seen.health.append(time.perf_counter() - asked)
            if done:
                return
            await asyncio.sleep(0.05)

    async def hear(route: str) -> None:
        ask, listener = Ask(route, max_tokens=16), Listener(0)
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                await listen(client, ask, ask.body(TEXTS[route], 1) | {"seed": 1}, listener)
        except TimeoutError:
            listener.error = f"{route} took over {PATIENCE_SECONDS:g} s"
        if listener.refused or listener.error:
            seen.failures.append(listener.error or f"{route} refused")
        if listener.player.first_audio is not None:
            seen.firsts[route].append(listener.player.first_audio)
        seen.stalls += listener.player.stalls

    async with connect(url) as client:
        await client.get("/health")  # The client's first request imports much of it.
        done, polling, began = False, asyncio.create_task(poll()), time.perf_counter()
        begin()
        for count, route in enumerate(itertools.cycle(TEXTS), start=1):
            await hear(route)
            if done := count >= len(TEXTS) and over(time.perf_counter() - began):
                break
            await asyncio.sleep(0.05)
        await polling
    return seen


def sender(name: str, url: str, pcm: bytes, parent: Connection) -> None:
    """A process of its own, which builds its bytes first and then yields to all others."""
    send, lock = CASES[name](pcm), threading.Lock()

    def say(status: str) -> None:
        with lock:
            parent.send(status)

    os.nice(19)
    say("ready")
    parent.recv()
    send(url, say)
    threading.Event().wait()


def beside(name: str, url: str, pcm: bytes) -> tuple[Seen, str]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=sender, args=(name, url, pcm, theirs)
    )
    process.start()
    theirs.close()
    statuses: Counter[str] = Counter()
    sent_by = PATIENCE_SECONDS

    def over(seconds: float) -> bool:
        nonlocal sent_by
        while ours.poll():
            statuses[ours.recv()] += 1
            sent_by = min(sent_by, seconds)
        return seconds > sent_by + WATCH_SECONDS * (1 if statuses.keys() - {SENT} else 2)

    try:
        ours.recv()
        seen = asyncio.run(watch(url, lambda: ours.send("go"), over))
    finally:
        process.kill()
        process.join()
    unanswered = "running" if statuses.pop(SENT, 0) else "still being sent"
    told = (status if n == 1 else f"{n} × {status}" for status, n in statuses.items())
    return seen, ", ".join(told) or unanswered


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(CASES)
    parser.add_argument("--only", nargs="+", choices=CASES, metavar="NAME", help=f"of: {names}")
    parser.add_argument("flags", nargs="*", help="for the server")


def run(args: argparse.Namespace, report: Report) -> int:
    with (
        tempfile.TemporaryDirectory() as work,
        contenders.ours("voice", ["--config=voice", *args.flags], Path(work)) as server,
    ):
        url, missed = server.url, []
        body = {"input": "What is the capital of France?", "response_format": "pcm", "seed": 1}
        reply = httpx.post(f"{url}/v1/audio/speech", json=body, timeout=120, trust_env=False)
        pcm = reply.raise_for_status().content
        asyncio.run(watch(url, lambda: None, lambda seconds: True))  # to warm up
        alone = asyncio.run(watch(url, lambda: None, lambda seconds: seconds > 5))
        if alone.failures:
            raise SystemExit(f"the listener fails on an idle server: {alone.failures}")
        idle = {route: statistics.median(times) for route, times in alone.firsts.items()}
        shown = ", ".join(f"{route} {seconds:.3f} s" for route, seconds in idle.items())
        report.note(f"First audio when idle: {shown}", idle=idle)
        report.table("Case", "Its status", "Speech", "Chat", "Stalls", "/health, s", "Targets")
        for name in args.only or CASES:
            seen, status = beside(name, url, pcm)
            ratios = [max(times, default=0) / idle[route] for route, times in seen.firsts.items()]
            health = max(seen.health)
            met = max(ratios) <= MOST_RATIO and health <= MOST_HEALTH
            if not met or seen.stalls or seen.failures:
                missed.append(name)
            verdict = "; ".join(["MISSED", *set(seen.failures)]) if name in missed else "met"
            report.row(
                *(name, status, *(f"{ratio:.1f}×" if ratio else "none" for ratio in ratios)),
                *(seen.stalls, f"{health:.3f}", verdict),
                **vars(seen),
            )
            contenders.settle([server])
    report.note(f"Missed: {', '.join(missed) or 'none'}", missed=missed)
    return 1 if missed else 0
