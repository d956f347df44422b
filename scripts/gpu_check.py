"""Check and time the codec talkers and their vocoders on one GPU, without a network.

    python scripts/gpu_check.py                        # needs 7 GB for temporary files
    python scripts/gpu_check.py --device cpu --tiny    # as the tests run it

It makes random weights of the released sizes, and runs them in the shipped pipeline's processes.
It is meant to take under ten minutes on one H100, and has run only in its second form. It checks:

- Greedy in float32, eager steps, graphs and generate() give audio within 1e-4, also while requests
  wait for a full KV pool. On a GPU one reply of the eight may differ, for a near tie. Qwen3-TTS has
  no generate() here, because qwen-tts needs an older transformers.
- Every graph is captured, in float32 and in bfloat16.
- While another process holds all free GPU memory, no stage restarts, and each request is served or
  told of the lack of memory.
- A reply goes on to its end when the talker and the vocoder are killed in the middle of it.

It then prints first audio, stalls and throughput in bfloat16, beside their targets on one H100.
The exit status is 1 if a check fails. A target for speed that is missed does not change it.
"""

import argparse
import asyncio
import gc
import os
import random
import signal
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_letters
from typing import Any

import numpy as np
import psutil
import torch
import transformers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from omni_serve import AsyncOmni
from omni_serve.bench.playback import Player
from omni_serve.errors import OmniError, Overloaded
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.types.request import SAMPLE_RATE
from scripts.bench.support.families import FAMILIES, Generate
from scripts.bench.support.report import Report

STAGES = ("talker", "vocoder")
FIRST_AUDIO_SECONDS = 0.05
TIMES_GENERATE = 10
FRAME_SAMPLES = 1920
LONG_FRAMES = 180
"""More than a stage may send ahead of its reader, so a kill at the first chunk is in mid-reply."""
SMALL_POOL = 1300
"""Positions: room for about five of the compared replies, so that the others must wait."""
PATIENCE_SECONDS = 300


def texts(count: int, frames: int) -> list[str]:
    return ["".join(random.Random(n).choices(ascii_letters, k=frames)) for n in range(count)]


def alike(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> int:
    """How many replies are within 1e-4 of each other, on a signal that is not near silence."""
    pairs = zip(ours, theirs, strict=True)
    return sum(a.shape == b.shape and b.std() > 0.01 and abs(a - b).max() < 1e-4 for a, b in pairs)


async def speak(omni: AsyncOmni, text: str) -> np.ndarray:
    result = await omni.stream(text, verbatim=True, priority="batch", seed=0).result()
    return np.zeros(0) if result.audio is None else result.audio


def replicas(omni: AsyncOmni) -> dict[str, dict[str, Any]]:
    return {stage["name"]: stage["replicas"][0] for stage in omni.health()["stages"]}


@dataclass
class Playback:
    first: float
    wall: float
    player: Player


async def listen(omni: AsyncOmni, text: str, delay: float) -> Playback | None:
    """Stream one reply after `delay` seconds. Returns None if the server refuses it."""
    await asyncio.sleep(delay)
    start = time.perf_counter()
    times = []
    player = Player()
    with suppress(Overloaded):
        async with omni.stream(text, verbatim=True, seed=0) as stream:
            async for delta in stream:
                if delta.audio is not None:
                    times.append(time.perf_counter() - start)
                    player.receive(times[-1], (delta.audio * 32767).astype("<i2").tobytes())
        return Playback(times[0], times[-1], player)
    return None


class Trial:
    """One family's checks and figures."""

    def __init__(self, name: str, folder: Path, args: argparse.Namespace, report: Report) -> None:
        self.name = name
        self.family = FAMILIES[name]
        self.folder = folder
        self.device = args.device
        self.tiny = args.tiny
        self.report = report
        self.on_gpu = self.device != "cpu"
        self.dtype = "bfloat16" if self.on_gpu else "float32"
        self.crowds: Sequence[int] = (1, 4) if self.tiny else (1, 8, 64)
        self.frames = 8 if self.tiny else 100
        self.compared = texts(8, 4 if self.tiny else 12)
        self.failed = False
        self.figures: list[tuple[str, str, str]] = []
        self.theirs: dict[str, float] = {}
        """generate()'s seconds of audio a second, by how it was run."""

    def check(self, title: str, passed: bool, found: str = "") -> None:
        self.failed |= not passed
        self.report.row(title, "passed" if passed else "FAILED", found)

    def compare(self, title: str, ours: list[np.ndarray], theirs: list[np.ndarray]) -> None:
        # A GPU sums in an order that depends on the batch, which now and then decides a near tie.
        count = alike(ours, theirs)
        self.check(title, count >= len(ours) - self.on_gpu, f"{count} of {len(ours)} replies")

    def figure(self, title: str, value: str, target: str = "", met: bool = False) -> None:
        judged = target and self.on_gpu and not self.tiny
        verdict = f": {'met' if met else 'MISSED'}" if judged else ""
        self.figures.append((title, value, target + verdict))

    async def run(self) -> None:
        self.report.table(f"{self.name}: check", "Result", "Found")
        numbers = self.family.write(self.folder, self.tiny, self.device)
        expected = self.family.reference and self.run_reference(self.family.reference)
        gc.collect()
        torch.cuda.empty_cache()
        memory = psutil.virtual_memory().total
        if self.on_gpu:
            memory = torch.cuda.mem_get_info(self.device)[1]

        greedy = {"talker.sampling.temperature": 0.0}
        async with self.pipeline("float32", False, greedy) as omni:
            eager = await asyncio.gather(*(speak(omni, text) for text in self.compared))
        if expected:
            self.compare("Eager steps equal generate()", eager, expected)
        small = {"talker.engine_args.cache_share": SMALL_POOL * numbers * 4 / memory}
        async with self.pipeline("float32", True, greedy | small) as omni:
            fixed = await asyncio.gather(*(speak(omni, text) for text in self.compared))
            self.compare("Graphs equal eager steps, with the KV pool full", fixed, eager)
            if expected:
                self.compare("Graphs equal generate()", fixed, expected)
            if self.tiny and not self.on_gpu:  # One start fewer, where no figure means anything.
                return await self.serve(omni)
        async with self.pipeline(self.dtype, True, {"talker.engine_args.cache_share": 0.1}) as omni:
            await self.serve(omni)

    def run_reference(
        self, reference: Callable[[Path, str, torch.dtype], Generate]
    ) -> list[np.ndarray]:
        """Times generate(), and returns its greedy audio in float32."""
        generate = reference(self.folder, self.device, getattr(torch, self.dtype))
        generate(texts(1, 2), False)
        for count in (1, self.crowds[-1]):
            start = time.perf_counter()
            try:
                samples = sum(map(len, generate(texts(count, self.frames), False)))
            except NotImplementedError as error:
                self.figure(f"generate(), {count} at once", str(error))
            else:
                rate = samples / SAMPLE_RATE / (time.perf_counter() - start)
                self.theirs[f"generate(), {count} at once"] = rate
        generate = reference(self.folder, self.device, torch.float32)
        return [generate([text], True)[0] for text in self.compared]

    @asynccontextmanager
    async def pipeline(
        self, dtype: str, graphs: bool, more: dict[str, Any]
    ) -> AsyncIterator[AsyncOmni]:
        settings = {**self.family.overrides, "talker.sampling.max_tokens": LONG_FRAMES + 10, **more}
        for stage in load_pipeline(self.name).stages:
            own = {"devices": self.device, "dtype": dtype, "max_batch_size": max(8, *self.crowds)}
            if stage in STAGES:
                own["engine_args.graphs"] = graphs
            settings |= {f"{stage}.{key}": value for key, value in own.items()}
        omni = AsyncOmni(self.name, str(self.folder), settings)
        with stages_log() as log:
            try:
                async with asyncio.timeout(PATIENCE_SECONDS), omni:
                    yield omni
            finally:
                log.seek(0)
                said = log.read()
        if graphs and self.on_gpu:
            self.check(f"Every graph is captured in {dtype}", "eagerly" not in said)

    async def serve(self, omni: AsyncOmni) -> None:
        await self.time_throughput(omni)
        for count in self.crowds:
            await self.time_listeners(omni, count)
        if self.family.record:
            await self.time_arrivals(omni, *self.family.record)
        if self.on_gpu:
            await self.fill_device(omni)
        await self.kill_stages(omni)

    async def time_throughput(self, omni: AsyncOmni) -> None:
        crowd = texts(self.crowds[-1], self.frames)
        await asyncio.gather(*(speak(omni, text[:4]) for text in crowd))
        start = time.perf_counter()
        replies = await asyncio.gather(*(speak(omni, text) for text in crowd))
        rate = sum(map(len, replies)) / SAMPLE_RATE / (time.perf_counter() - start)
        sound = sum(len(audio) > 0 and audio.std() > 0.01 for audio in replies)
        title = f"Replies in {self.dtype} are finite and audible"
        self.check(title, sound == len(crowd), f"{sound} of {len(crowd)}")
        self.figure(f"Seconds of audio a second, {len(crowd)} at once", f"{rate:.1f}")
        for way, theirs in self.theirs.items():
            times = rate / theirs
            target = f"{TIMES_GENERATE} times"
            found = f"{times:.1f} times its {theirs:.1f}"
            self.figure(f"Against {way}", found, target, times >= TIMES_GENERATE)

    async def time_listeners(self, omni: AsyncOmni, count: int) -> None:
        """Time `count` listeners that arrive evenly over one second."""
        crowd = enumerate(texts(count, self.frames))
        everyone = await asyncio.gather(*(listen(omni, text, n / count) for n, text in crowd))
        heard = [one for one in everyone if one]
        title = f"{count} listening:"
        first = [one.first for one in heard]
        found = f"{1000 * np.median(first):.0f} ms, at worst {1000 * max(first):.0f}"
        target = f"under {1000 * FIRST_AUDIO_SECONDS:.0f} ms" if count == 1 else ""
        self.figure(f"{title} first audio", found, target, max(first) < FIRST_AUDIO_SECONDS)
        factor = np.median([one.wall / one.player.seconds for one in heard])
        self.figure(f"{title} real-time factor", f"{factor:.2f}")
        stalls = sum(one.player.stalls for one in heard)
        refused = count - len(heard)
        found = f"{stalls}, and {refused} refused"
        self.figure(f"{title} stalls", found, "none", not stalls + refused)

    async def time_arrivals(self, omni: AsyncOmni, rate: float, record: float) -> None:
        """Time requests that arrive at random, `rate` a second, for about 20 seconds."""
        crowd = texts(4 if self.tiny else round(20 * rate), self.frames)
        delays = np.random.default_rng(0).exponential(1 / rate, len(crowd)).cumsum()
        everyone = await asyncio.gather(*map(partial(listen, omni), crowd, delays))
        first = np.percentile([one.first for one in everyone if one], 95)
        refused = sum(one is None for one in everyone)
        found = f"{1000 * first:.0f} ms, and {refused} refused"
        target = f"{1000 * record:.0f} ms"
        title = f"{rate:g} requests a second: p95 first audio"
        self.figure(title, found, target, first <= record and not refused)

    async def fill_device(self, omni: AsyncOmni) -> None:
        """Another program takes all the free memory, and prompts longer than any before arrive."""
        taken = []
        for size in (1 << 30, 64 << 20, 2 << 20):
            with suppress(torch.OutOfMemoryError):
                while True:
                    taken.append(torch.empty(size, dtype=torch.uint8, device=self.device))
        crowd = texts(self.crowds[-1], LONG_FRAMES)
        ends = await asyncio.gather(*(speak(omni, text) for text in crowd), return_exceptions=True)
        taken.clear()
        torch.cuda.empty_cache()
        errors = [end for end in ends if isinstance(end, BaseException)]
        explained = all(isinstance(e, Overloaded) or "out of memory" in str(e) for e in errors)
        restarts = sum(replica["restarts"] for replica in replicas(omni).values())
        served = len(await speak(omni, crowd[0])) > 0
        found = f"{len(errors)} of {len(crowd)} requests failed, {restarts} restarts"
        if errors:
            found += f". {errors[0]!s:.200}"
        self.check("A full device crashes no stage", explained and served and not restarts, found)

    async def kill_stages(self, omni: AsyncOmni) -> None:
        (text,) = texts(1, LONG_FRAMES)
        before = replicas(omni)
        async with omni.stream(text, verbatim=True, seed=0) as stream:
            pieces = []
            async for delta in stream:
                if delta.audio is not None:
                    pieces.append(delta.audio)
                    if len(pieces) == 1:
                        for stage in STAGES:
                            os.kill(before[stage]["pid"], signal.SIGKILL)
        after = replicas(omni)
        frames = sum(map(len, pieces)) / FRAME_SAMPLES
        restarted = all(after[s]["restarts"] == before[s]["restarts"] + 1 for s in STAGES)
        # In bfloat16 a new process goes on with other codes, but to the text's end all the same.
        complete = abs(frames - LONG_FRAMES) <= LONG_FRAMES / 10
        found = f"{frames:.0f} frames for {LONG_FRAMES} characters"
        self.check("A reply outlives its talker and its vocoder", restarted and complete, found)


@contextmanager
def stages_log() -> Iterator[Any]:
    """A file that stands in for stderr, which the stages inherit. It is shown at the end."""
    with tempfile.TemporaryFile("a+") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield log
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
            log.seek(0)
            sys.stderr.write(log.read())


def main(flags: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--family", choices=FAMILIES, action="append", help="default: all")
    parser.add_argument("--device", default="cuda:0", help="a GPU such as cuda:0, or cpu")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, to try the script")
    parser.add_argument("--json", type=Path, help="save the figures and the machine's description")
    args = parser.parse_args(flags)
    # TF32 would round float32's products to three digits, here and in the stages.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if args.device != "cpu" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. To try the script without one: --device cpu --tiny")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    report = Report(["gpu_check", *(flags or sys.argv[1:])], args.json)
    failed = False
    device = "No GPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    report.note(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in args.family or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            trial = Trial(name, Path(folder), args, report)
            try:
                asyncio.run(trial.run())
            except (OmniError, TimeoutError) as error:
                trial.check("The pipeline runs to the end", False, repr(error))
        report.table(f"{name}: figure", "Found", "Target on one H100")
        for row in trial.figures:
            report.row(*row)
        failed |= trial.failed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
