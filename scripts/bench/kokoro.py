"""Times `--config kokoro` against kokoro-onnx, on the same graph, voice and cores.

python -m venv .venv-peer && .venv-peer/bin/pip install kokoro-onnx
python scripts/bench kokoro --peer-python .venv-peer/bin/python [--voices FOLDER]

The peer speaks sentence by sentence, in order of arrival, as one process on all cores and as a
process for each core. Each row takes the better.

  first-audio  The time to the first audible sample of a short sentence and of a paragraph.
  throughput   A batch of --sentences, and a live request of about 16 s for each core. All sides
               are credited with the same seconds of audio.
  listeners    The most live streams, arriving a second apart for about 16 s each, that all begin
               within 5 s and never stall.
  quality      The mean difference from the original graph's audio in 80 mel bands, down to 80 dB
               below the peak: for whole sentences, for chunks, and after Opus at 64 kbit/s.
"""

import argparse
import asyncio
import re
import statistics
import struct
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from omni_serve import AsyncOmni
from omni_serve.bench import workload
from omni_serve.bench.playback import Player
from omni_serve.errors import Overloaded
from omni_serve.loading import hub
from omni_serve.models.kokoro.talker import KokoroTalker
from omni_serve.models.kokoro.voices import KokoroVoices
from scripts.bench.support import kokoro_quality
from scripts.bench.support.report import Report, cores

OURS = "omni-serve"
VOICE = "af_heart"
PEER = Path(__file__).parent / "support" / "peer" / "kokoro.py"
TEXTS = {
    "a short sentence": "Good morning, and welcome aboard.",
    "a paragraph": "The kettle had just begun to whistle when the doorbell rang. Nobody was "
    "expected. She dried her hands, turned off the stove and went to see who it was. On the step "
    "stood a boy with a very large parcel.",
}
GROUPS = ("first-audio", "throughput", "listeners", "quality")
ARRIVAL_INTERVAL = 1.0
"""Seconds between the starts of live streams."""
LONGEST_WAIT = 5.0
"""A stream counts as served if its first audio comes within so many seconds."""

Priority = Literal["live", "batch"]
Speak = Callable[[str, Priority], AsyncIterator[np.ndarray]]


async def ours(omni: AsyncOmni, text: str, priority: Priority) -> AsyncIterator[np.ndarray]:
    async with omni.stream(text, verbatim=True, voice=VOICE, priority=priority) as stream:
        async for delta in stream:
            if delta.audio is not None:
                yield delta.audio


async def theirs(idle: asyncio.Queue, text: str, priority: Priority) -> AsyncIterator[np.ndarray]:
    for sentence in re.split(r"(?<=[.!?]) +", text):
        worker = await idle.get()
        worker.stdin.write(sentence.encode() + b"\n")
        (size,) = struct.unpack("q", await worker.stdout.readexactly(8))
        audio = np.frombuffer(await worker.stdout.readexactly(size), np.float32)
        idle.put_nowait(worker)
        await asyncio.sleep(0)  # so that one who has been waiting gets it
        yield audio


async def start(args: argparse.Namespace, stack: AsyncExitStack) -> dict[str, Speak]:
    archive = Path(stack.enter_context(tempfile.TemporaryDirectory()), "voices.npz")
    np.savez(
        archive,
        af_heart=KokoroVoices(KokoroTalker.default_model, args.voices).styles(VOICE)[:, None],
    )
    command = args.peer_python, "-P", PEER, hub.fetch(KokoroTalker.default_model, "onnx/model.onnx")
    systems: dict[str, Speak] = {}
    for processes, threads in {(1, cores()), (cores(), 1)}:
        idle: asyncio.Queue = asyncio.Queue()
        for _ in range(processes):
            pipe = asyncio.subprocess.PIPE
            worker = await asyncio.create_subprocess_exec(
                *command, archive, VOICE, str(threads), stdin=pipe, stdout=pipe
            )
            stack.push_async_callback(worker.communicate, b"\n")  # an empty line ends it
            idle.put_nowait(worker)
        systems[f"{processes} x {threads} threads"] = partial(theirs, idle)
    omni = AsyncOmni("kokoro", overrides={"talker.engine_args.voices": args.voices})
    systems[OURS] = partial(ours, await stack.enter_async_context(omni))
    for speak in systems.values():
        await play_all(speak, ["Warming up."] * cores())
    return systems


async def play_all(
    speak: Speak, texts: list[str], priority: Priority = "live", interval: float = 0
) -> list[Player]:
    async def listen(n: int, text: str) -> Player:
        await asyncio.sleep(n * interval)
        player = Player()
        began = time.perf_counter()
        try:
            async for audio in speak(text, priority):
                pcm = (audio.clip(-1, 1) * 32767).astype("<i2").tobytes()
                player.receive(time.perf_counter() - began, pcm)
        except Overloaded:
            return Player()  # it has no first audio
        return player

    return await asyncio.gather(*(listen(n, text) for n, text in enumerate(texts)))


async def first_audio(systems: dict[str, Speak], text: str, rounds: int) -> dict[str, float]:
    """To the first audible sample, so that leading silence gains nothing."""
    waits: dict[str, list] = {name: [] for name in systems}
    first_sentence = re.split(r"(?<=[.!?]) ", text)[0]  # the peer's first audio needs no more
    for _ in range(rounds):
        for name, speak in systems.items():
            (player,) = await play_all(speak, [text if name == OURS else first_sentence])
            waits[name].append(player.first_audio)
    return {name: statistics.median(each) for name, each in waits.items()}


async def throughput(
    systems: dict[str, Speak], texts: list[str], priority: Priority
) -> dict[str, float]:
    """All are credited with the same seconds of audio, so that longer pauses gain nothing."""
    took = {}
    seconds = []
    for name, speak in systems.items():
        began = time.perf_counter()
        players = await play_all(speak, texts, priority)
        took[name] = time.perf_counter() - began
        if not all(player.seconds for player in players):
            raise RuntimeError(f"{name} refused a request")
        seconds.append(sum(player.seconds for player in players))
    return {name: min(seconds) / each for name, each in took.items()}


async def most_streams(speak: Speak, count: int) -> int:
    """The most live streams that are all served with no stall. The search begins at `count`."""

    async def holds(count: int) -> bool:
        players = await play_all(
            speak, workload.texts("speech", count, seed=0), interval=ARRIVAL_INTERVAL
        )
        return all(0 < (p.first_audio or 0) <= LONGEST_WAIT and not p.stalls for p in players)

    if await holds(count):
        while await holds(count + 1):
            count += 1
        return count
    for fewer in range(count - 1, 0, -1):
        if await holds(fewer):
            return fewer
    return 0


async def compare(args: argparse.Namespace, report: Report) -> None:
    def row(name: str, figures: dict[str, float], less_is_better: bool = False) -> None:
        peers = {layout: value for layout, value in figures.items() if layout != OURS}
        own = figures[OURS]
        if less_is_better:
            layout = min(peers, key=peers.__getitem__)
            numerator = peers[layout]
            denominator = own
        else:
            layout = max(peers, key=peers.__getitem__)
            numerator = own
            denominator = peers[layout]
        ratio = f"{numerator / denominator:.2f}" if denominator else ""
        report.row(name, f"{own:.3g}", f"{peers[layout]:.3g}", layout, ratio, figures=figures)

    async with AsyncExitStack() as stack:
        systems = await start(args, stack)
        report.table("Work", OURS, "kokoro-onnx", "Its processes and threads", "Times better")
        if "first-audio" in args.groups:
            for name, text in TEXTS.items():
                row(f"First audio, {name} (s)", await first_audio(systems, text, args.rounds), True)
        rates = dict.fromkeys(systems, float(args.first_count))
        if "throughput" in args.groups:
            loads: dict[Priority, list[str]] = {
                "batch": kokoro_quality.sentences(args.sentences),
                "live": workload.texts("speech", cores(), seed=1),
            }
            for priority, texts in loads.items():
                rates = await throughput(systems, texts, priority)
                row(f"Seconds of audio a second, {priority}", rates)
        if "listeners" in args.groups:
            held = {
                name: await most_streams(systems[name], round(rates[name]) or 1) for name in rates
            }
            row("Listeners with no stall", {**held})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer-python", required=True, help="a Python that has kokoro-onnx")
    parser.add_argument("--voices", help="a folder of .bin files, in place of the model's own")
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--rounds", type=int, default=3, help="of first audio; default: 3")
    parser.add_argument("--sentences", type=int, default=6, help="in the batch; default: 6")
    parser.add_argument(
        "--first-count", type=int, default=2, help="of listeners, if throughput is not measured"
    )


def run(args: argparse.Namespace, report: Report) -> None:
    if set(args.groups) != {"quality"}:
        asyncio.run(compare(args, report))
    if "quality" in args.groups:
        kokoro_quality.run(args.voices, args.sentences, report)
