"""Whether admission is right under overload: nobody admitted stalls, and capacity is used.

The targets: no stall, no wait past limits.max_wait_seconds, and at least 70% of
omni_listener_capacity in use if anyone is refused. Exit status 1 means that one was missed.
What follows `--` goes to the server: -- --set scheduler=fifo
"""

import argparse
import asyncio
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import httpx

from omni_serve.bench import workload
from omni_serve.bench.clients import SimulatedClient, connect, run_clients
from omni_serve.bench.summary import summarise
from omni_serve.config.schema import Limits
from scripts.bench.support import contenders
from scripts.bench.support.report import Report

LEAST_SHARE = 0.7


class Case(NamedTuple):
    config: str
    arrivals: list[float]
    warm: bool = False


CASES = {
    "kokoro-cold": Case("kokoro", workload.crowd(4, 4, seed=0)),
    "kokoro-warm": Case("kokoro", workload.poisson(0.7, 30, seed=0), warm=True),
    "piper-cold": Case("default", workload.crowd(100, 4, seed=0)),
}


async def send_streams(url: str, arrivals: list[float], seed: int) -> list[SimulatedClient]:
    async with connect(url) as client:
        await client.get("/health")  # The client's first request imports much of it.
        texts = workload.texts("speech", len(arrivals), seed)
        return await run_clients(client, workload.RequestTemplate(), arrivals, texts, seed)


def capacity(url: str) -> float:
    metrics = httpx.get(f"{url}/metrics", trust_env=False).text
    return float(re.findall(r"(?m)^omni_listener_capacity (\S+)", metrics)[0])


def measure(name: str, args: argparse.Namespace, work: Path, report: Report) -> bool:
    case = CASES[name]
    flags = [f"--config={case.config}", f"--set=limits.max_wait_seconds={args.max_wait}"]
    if case.config == "kokoro" and args.kokoro_voices:
        flags.append(f"--set=talker.engine_args.voices={args.kokoro_voices.resolve()}")
    with contenders.ours(name, [*flags, *args.flags], work) as server:
        if case.warm:
            asyncio.run(send_streams(server.url, [0.0], seed=1))
        found = summarise(asyncio.run(send_streams(server.url, case.arrivals, seed=0)))
        carried = capacity(server.url)
    wait = found["first_audio_max"] or 0
    share = found["audio_per_second"] / carried
    met = not (found["stalls"] or found["errors"]) and wait <= args.max_wait
    met = met and (share >= LEAST_SHARE or not found["refused"])
    report.row(
        *(name, found["listeners"] - found["refused"], found["refused"], found["stalls"]),
        *(f"{wait:.2f}", f"{found['audio_per_second']:.1f}", f"{carried:g}", f"{share:.0%}"),
        "met" if met else "; ".join(["MISSED", *found["errors"]]),
        **found,
        capacity=carried,
    )
    return met


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument(
        "--kokoro-voices",
        type=Path,
        metavar="DIR",
        help="a folder of .bin files, such as voices/ of npm's kokoro-js; default: the model's own",
    )
    parser.add_argument(
        "--max-wait",
        type=float,
        default=Limits().max_wait_seconds,
        help="the server's limits.max_wait_seconds; default: %(default)s",
    )
    parser.add_argument("flags", nargs="*", help="for the server")


def run(args: argparse.Namespace, report: Report) -> int:
    report.table(
        *("Case", "Admitted", "Refused", "Stalls", "Worst first audio, s"),
        *("Audio, s a second", "Capacity", "Share", "Targets"),
    )
    with tempfile.TemporaryDirectory() as work:
        met = [measure(name, args, Path(work), report) for name in args.only or CASES]
    return 0 if all(met) else 1
