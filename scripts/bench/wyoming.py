"""Times first audio over Wyoming against wyoming-piper, on the same voice and cores.

python -m venv .venv-wyoming && .venv-wyoming/bin/pip install wyoming-piper
python scripts/bench wyoming --peer-python .venv-wyoming/bin/python

Events go in Home Assistant's order, on a new connection for each request. Streamed text comes a
word at a time, and is timed from its first word. The peer runs as shipped and with a thread for
each core, and the better of the two counts. The servers take turns.
"""

import argparse
import asyncio
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
from wyoming.client import AsyncTcpClient
from wyoming.tts import Synthesize, SynthesizeChunk, SynthesizeStart, SynthesizeStop

from omni_serve.models.piper import voice as voices
from omni_serve.models.piper.engine import PiperEngine
from scripts.bench.support.contenders import Contender, ours, settle
from scripts.bench.support.report import Report, cores

TARGET = 3.0
TEXTS = [
    "Turned on the kitchen lights.",
    "The front door is locked and the alarm is set for the night.",
    "It is cloudy in the garden right now, with light rain expected later this afternoon.",
    "You have three things on your calendar tomorrow. The first is a dentist's visit at nine.",
    "The washing machine finished its cycle about twenty minutes ago and nobody has opened the "
    "door since then. Shall I remind you again later?",
]
_PEER = """
import sys, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv.pop(1))
onnxruntime.SessionOptions = lambda: options
from wyoming_piper.__main__ import run
run()
"""


async def first_audio(port: int, text: str, word_seconds: float | None) -> float:
    """Return the seconds to first audio. With `word_seconds`, the text is sent word by word."""

    async def write() -> None:
        if word_seconds is None:
            return await client.write_event(Synthesize(text).event())
        await client.write_event(SynthesizeStart().event())
        for number, word in enumerate(re.findall(r"\s*\S+", text)):
            await asyncio.sleep(began + number * word_seconds - time.perf_counter())
            await client.write_event(SynthesizeChunk(word).event())
        await client.write_event(Synthesize(text).event())
        await client.write_event(SynthesizeStop().event())

    began = time.perf_counter()
    chunk_times = []
    last_type = "audio-stop" if word_seconds is None else "synthesize-stopped"
    async with AsyncTcpClient("127.0.0.1", port, read_timeout=60) as client:
        writing = asyncio.create_task(write())
        event = await client.read_event()
        while event and event.type not in (last_type, "error"):
            if event.type == "audio-chunk" and event.payload:
                chunk_times.append(time.perf_counter() - began)
            event = await client.read_event()
        if not (event and event.type == last_type and chunk_times):
            raise RuntimeError(f"the server on port {port} ended with {event}")
        await writing
    return chunk_times[0]


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _peer(python: str, threads: int, graph: Path, work: Path) -> Iterator[tuple[int, Contender]]:
    """Run wyoming-piper. With 0 threads, ONNX Runtime chooses, as in the peer as shipped."""
    port = _free_port()
    log = work / f"peer-{threads}.log"
    command = [python, "-c", _PEER, str(threads), "--uri", f"tcp://127.0.0.1:{port}"]
    command += ["--voice", graph.stem, "--data-dir", str(graph.parent), "--download-dir", str(work)]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as process:
        try:
            watched = psutil.Process(process.pid)
            while process.poll() is None and not watched.net_connections():
                time.sleep(0.1)
            if process.poll() is not None:
                sys.exit(f"wyoming-piper did not start:\n{log.read_text()[-2000:]}")
            yield port, Contender(f"wyoming-piper, threads {threads or 'unset'}", roots=[watched])
        finally:
            process.kill()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer-python", required=True, help="a Python that has wyoming-piper")
    parser.add_argument("--rounds", type=int, default=2, help="default: %(default)s")
    parser.add_argument("--words-per-second", type=float, default=50, help="default: %(default)s")


def run(args: argparse.Namespace, report: Report) -> None:
    graph = voices.find(PiperEngine.default_model, voices.DEFAULT).graph
    modes = {"plain": None, "streamed, all at once": 0.0}
    modes[f"streamed, {args.words_per_second:g} words a second"] = 1 / args.words_per_second
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        work = Path(folder)
        port = _free_port()
        flags = ["--wyoming-port", str(port), "--set", f"voice={voices.DEFAULT}"]
        servers = {port: stack.enter_context(ours("omni-serve", flags, work))}
        for threads in (0, cores()):
            servers.update([stack.enter_context(_peer(args.peer_python, threads, graph, work))])
        for port in servers:
            asyncio.run(first_audio(port, TEXTS[-1], None))
        for text in TEXTS * args.rounds:
            for port, server in servers.items():
                settle(list(servers.values()))
                for mode, pace in modes.items():
                    times[mode, server.name].append(asyncio.run(first_audio(port, text, pace)))
    report.table("Text", "omni-serve (ms)", "wyoming-piper (ms)", "Times sooner", "Target")
    for mode in modes:
        medians = {s.name: statistics.median(times[mode, s.name]) for s in servers.values()}
        own, *peers = medians.values()
        ratio = min(peers) / own
        cells = f"{1000 * own:.0f}", f"{1000 * min(peers):.0f}", f"{ratio:.2f}"
        verdict = f"{TARGET:g}: {'met' if ratio >= TARGET else 'missed'}"
        report.row(mode, *cells, verdict, seconds={name: times[mode, name] for name in medians})
