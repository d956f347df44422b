"""Soaks a real server with mixed requests, hang-ups and killed stages, and checks every answer.

Each request is one of a few seeded kinds whose right answer is recorded first, so any sample that
is lost, repeated or someone else's shows. Exit status 1 means that something went wrong.
"""

import argparse
import asyncio
import base64
import hashlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from typing import Any

import httpx
import psutil

from scripts.bench.support.report import Report

TEXTS = ["Ready.", "Good morning.", "Red door. Blue door.", "It costs $5.", "Turn left, then stop."]
QUESTIONS = ["Name a fruit.", "Why is the sky blue?", "Say hello."]
Kind = tuple[str, dict[str, Any]]


def kinds() -> list[Kind]:
    made: list[Kind] = []
    for seed, text in enumerate(TEXTS):
        for form, priority in (("pcm", "live"), ("wav", "live"), ("flac", "batch")):
            body = {"input": text, "voice": "alloy", "response_format": form, "priority": priority}
            made.append(("/v1/audio/speech", {"model": "tts-1", "seed": seed, **body}))
    for seed, question in enumerate(QUESTIONS):
        chat = {"model": "gpt-audio", "seed": seed, "max_tokens": 6, "stream": True}
        chat["messages"] = [{"role": "user", "content": question}]
        spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
        made += [("/v1/chat/completions", chat), ("/v1/chat/completions", chat | spoken)]
    return made


async def ask(client: httpx.AsyncClient, kind: Kind) -> str:
    """A digest of the answer's text and audio."""
    while (reply := await client.post(kind[0], json=kind[1])).status_code == 429:
        await asyncio.sleep(float(reply.headers["Retry-After"]))
    reply.raise_for_status()
    if "speech" in kind[0]:
        return hashlib.sha256(reply.content).hexdigest()
    text = ""
    audio = hashlib.sha256()
    for line in reply.text.splitlines():
        if line.startswith("data: {"):
            delta = json.loads(line[6:])["choices"][0]["delta"]
            sound = delta.get("audio") or {}
            text += delta.get("content") or sound.get("transcript") or ""
            audio.update(base64.b64decode(sound.get("data", "")))
    return text + audio.hexdigest()


async def abandon(client: httpx.AsyncClient, kind: Kind, after: float) -> None:
    asking = asyncio.create_task(ask(client, kind))
    await asyncio.sleep(after)
    asking.cancel()
    await asyncio.gather(asking, return_exceptions=True)


async def healthy(client: httpx.AsyncClient, server: subprocess.Popen[bytes]) -> dict[str, Any]:
    while server.poll() is None:
        try:
            reply = await client.get("/health")
            if reply.status_code == 200:
                return reply.json()
        except httpx.TransportError:
            pass  # it is not listening yet
        await asyncio.sleep(0.2)
    raise SystemExit("the server has exited")


def footprint(pid: int) -> list[int]:
    """MiB and descriptors of the front process, then of all stages."""
    front = psutil.Process(pid)
    figures = []
    for group in ([front], front.children()):
        figures.append(sum(process.memory_info().rss for process in group) >> 20)
        figures.append(sum(process.num_fds() for process in group))
    return figures


async def soak(
    args: argparse.Namespace, url: str, server: subprocess.Popen[bytes], report: Report
) -> bool:
    rng = random.Random(args.seed)
    menu = kinds()
    outcomes: Counter[str] = Counter()
    limits = httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=url, timeout=120, limits=limits, trust_env=False
    ) as client:
        await healthy(client, server)
        right = [await ask(client, kind) for kind in menu]
        kill_at = set(rng.sample(range(args.requests), args.kills))
        turns = asyncio.Semaphore(args.concurrency)
        killing = asyncio.Lock()

        async def one(number: int, which: int, leave_after: float | None, victim: int) -> None:
            async with turns:
                if number in kill_at:
                    async with killing:
                        stage = (await healthy(client, server))["stages"][victim]
                        os.kill(stage["replicas"][0]["pid"], signal.SIGKILL)
                        outcomes[f"kills of the {stage['name']}"] += 1
                        await asyncio.sleep(0.2)
                try:
                    if leave_after is not None:
                        await abandon(client, menu[which], leave_after)
                        outcomes["abandoned"] += 1
                    else:
                        same = await ask(client, menu[which]) == right[which]
                        outcomes["right" if same else "WRONG"] += 1
                except (httpx.HTTPError, KeyError) as error:
                    outcomes[f"FAILED {error!r}"] += 1

        report.table("Requests", "Front, MiB", "Descriptors", "Stages, MiB", "Descriptors")
        started = time.monotonic()
        rounds = 5
        for part in range(rounds):
            numbers = range(part * args.requests // rounds, (part + 1) * args.requests // rounds)
            leaving = [rng.uniform(0, 0.3) if rng.random() < 0.2 else None for _ in numbers]
            await asyncio.gather(
                *(
                    one(number, rng.randrange(len(menu)), after, rng.randrange(3))
                    for number, after in zip(numbers, leaving, strict=True)
                )
            )
            await healthy(client, server)
            await asyncio.sleep(0.5)
            report.row(numbers.stop, *footprint(server.pid))
        if "omni_requests_in_flight 0.0" not in (await client.get("/metrics")).text:
            outcomes["FAILED requests are left in flight"] += 1
    report.note(f"{time.monotonic() - started:.0f} s: {dict(outcomes)}", outcomes=outcomes)
    return not any(outcome.startswith(("WRONG", "FAILED")) for outcome in outcomes)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for name, default in {"requests": 2000, "kills": 20, "concurrency": 8, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)


def run(args: argparse.Namespace, report: Report) -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "omni_serve", "serve", f"--port={port}"]
    with subprocess.Popen([*command, "--set=thinker.dtype=float32"]) as server:
        try:
            return 0 if asyncio.run(soak(args, f"http://127.0.0.1:{port}", server, report)) else 1
        finally:
            server.terminate()
