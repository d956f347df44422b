"""Time the Pocket TTS pipeline against the pocket-tts package, and measure int8's error.

Both sides have the same random weights in a released model's shapes, and a preset of ten seconds.
Every piece runs to its limit, so both make the same frames. The package is timed with and without
its quantisation, and its best counts: for 8 requests it has a process on each core, and for one it
has all the cores.
"""

import argparse
import asyncio
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch

from omni_serve import AsyncOmni
from omni_serve.config.schema import Stage
from omni_serve.engines import Job, Setup
from omni_serve.generation.codec.decoder import CodecStream
from omni_serve.models.pocket_tts.talker import PocketTalker
from omni_serve.models.pocket_tts.vocoder import PocketVocoder
from omni_serve.types.request import SAMPLE_RATE, Request
from scripts import tiny_pocket_tts
from scripts.bench.support.kokoro_quality import log_mel_distance, through_opus
from scripts.bench.support.peer import run_pocket_tts
from scripts.bench.support.report import Report, cores

SENTENCE = "The morning train left the little town at nine, and we sat by the window."
CROWD = 8
FIRST_AUDIO_TRIES = 9
TARGETS = {"crowd": 3.0, "alone": 1.5, "first_audio": 2.0}


class Speed(NamedTuple):
    crowd: float
    """Seconds of audio a second, for `CROWD` requests at once."""
    alone: float
    first_audio: float
    """The median of the seconds until a lone request's first samples."""


def _peer_pool(config: Path, quantize: bool, processes: int, threads: int) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(processes, context, run_pocket_tts.load, (config, quantize, threads))
    # A pool starts its processes as work arrives. Each has loaded once it has taken some.
    started: set[int] = set()
    while len(started) < processes:
        futures = [pool.submit(_process_id) for _ in range(processes)]
        started |= {future.result() for future in futures}
    return pool


def _process_id() -> int:
    time.sleep(0.1)
    return os.getpid()


def _peer_rate(pool: ProcessPoolExecutor, count: int) -> float:
    start = time.perf_counter()
    timings = list(pool.map(run_pocket_tts.speak, [SENTENCE] * count))
    return sum(timing.audio_seconds for timing in timings) / (time.perf_counter() - start)


def time_peer(config: Path, quantize: bool) -> Speed:
    with _peer_pool(config, quantize, cores(), threads=1) as pool:
        crowd = _peer_rate(pool, CROWD)
        rates = [_peer_rate(pool, 1)]
        first_audio = [_peer_first_audio(pool)]
    with _peer_pool(config, quantize, 1, threads=cores()) as pool:
        rates.append(_peer_rate(pool, 1))
        first_audio.append(_peer_first_audio(pool))
    return Speed(crowd, max(rates), min(first_audio))


def _peer_first_audio(pool: ProcessPoolExecutor) -> float:
    return statistics.median(
        pool.submit(run_pocket_tts.speak, SENTENCE, max_frames=1).result().first_audio_seconds
        for _ in range(FIRST_AUDIO_TRIES)
    )


async def time_pipeline(config: Path) -> Speed:
    settings = {"talker.devices": "cpu", "vocoder.devices": "cpu", "voices": None}
    async with AsyncOmni("pocket-tts", str(config), settings) as omni:

        async def audio_seconds(seed: int) -> float:
            stream = omni.stream(SENTENCE, verbatim=True, seed=seed, priority="batch")
            audio = (await stream.result()).audio
            assert audio is not None
            return len(audio) / SAMPLE_RATE

        async def rate(count: int) -> float:
            start = time.perf_counter()
            made = await asyncio.gather(*map(audio_seconds, range(count)))
            return sum(made) / (time.perf_counter() - start)

        async def first_audio() -> float:
            await asyncio.sleep(0.1)  # The last request has been cancelled by then.
            start = time.perf_counter()
            async with omni.stream(SENTENCE, verbatim=True) as stream:
                async for delta in stream:
                    if delta.audio is not None:
                        return time.perf_counter() - start
            raise RuntimeError("the pipeline gave no audio")

        await rate(1)
        crowd = await rate(CROWD)
        alone = await rate(1)
        waits = [await first_audio() for _ in range(FIRST_AUDIO_TRIES)]
    return Speed(crowd, alone, statistics.median(waits))


def report_speed(config: Path, with_peer: bool, report: Report) -> None:
    report.table("", f"{CROWD} at once, s of audio per s", "One alone", "First audio, ms")

    def show(title: str, speed: Speed) -> Speed:
        cells = f"{speed.crowd:.1f}", f"{speed.alone:.1f}", f"{speed.first_audio * 1000:.1f}"
        report.row(title, *cells, **speed._asdict())
        return speed

    ours = show("omni-serve", asyncio.run(time_pipeline(config)))
    if not with_peer:
        return
    peers = [
        show("pocket-tts, float32", time_peer(config, quantize=False)),
        show("pocket-tts, quantised", time_peer(config, quantize=True)),
    ]
    times_better = {
        "crowd": ours.crowd / max(peer.crowd for peer in peers),
        "alone": ours.alone / max(peer.alone for peer in peers),
        "first_audio": min(peer.first_audio for peer in peers) / ours.first_audio,
    }
    cells = [f"{times:.1f} (target {TARGETS[key]:g})" for key, times in times_better.items()]
    report.row("Times better than its best", *cells, **times_better)


@torch.inference_mode()
def latents(config: Path, dtype: Literal["float32", "auto"], frames: int = 50) -> np.ndarray:
    """A talker's latents for one seed. Each is made from the ones before, so errors can add up."""
    stage = Stage(engine="pocket-tts.talker", model=str(config), devices="cpu", dtype=dtype)
    talker = PocketTalker(Setup("talker", stage))
    talker.open(Job(Request(id="only", seed=0), frozenset({"codes"})))
    talker.add("only", {"text": SENTENCE})
    made: list[np.ndarray] = []
    while len(made) < frames:
        made += talker.step(["only"]).fields.get("codes", [])
    return np.concatenate(made)


def samples(config: Path, dtype: Literal["float32", "auto"], frames: np.ndarray) -> np.ndarray:
    stage = Stage(engine="pocket-tts.vocoder", model=str(config), devices="cpu", dtype=dtype)
    return PocketVocoder(Setup("vocoder", stage)).runner.decode([CodecStream()], [frames])[0]


def report_quality(config: Path, report: Report) -> None:
    report.table("The default precision against float32", "Error")
    exact = latents(config, "float32")
    error = float((latents(config, "auto") - exact).std() / exact.std())
    report.row("The talker's latents, as a share of their spread", f"{error:.2%}", error=error)
    exact_audio = samples(config, "float32", exact)
    heard = {
        "The vocoder": samples(config, "auto", exact),
        "64 kbit/s Opus, for comparison": through_opus(exact_audio),
    }
    for name, audio in heard.items():
        distance = log_mel_distance(audio, exact_audio)
        report.row(f"{name}: log-mel distance", f"{distance:.3f} dB", distance=distance)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="english", help="the model whose shapes to take")
    parser.add_argument("--no-peer", action="store_true", help="time only our pipeline")
    parser.add_argument("--no-quality", action="store_true", help="do not measure the error")
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep the weights there, for the next run"
    )


def run(args: argparse.Namespace, report: Report) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        home = (args.keep or Path(temporary)).resolve()
        os.environ["XDG_CACHE_HOME"] = str(home)  # The quantised weights go when the weights do.
        config = home / args.model / "english.yaml"
        if not config.exists():
            tiny_pocket_tts.write(config.parent, args.model, ["alba"], 10, ends=False)
        report_speed(config, not args.no_peer, report)
        if not args.no_quality:
            report_quality(config, report)
