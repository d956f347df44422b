"""The trial of a frame talker and its vocoder, on random weights."""

import asyncio
import math
import os
import random
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from string import ascii_letters

import numpy as np
import torch

from omni_serve import AsyncOmni
from omni_serve.errors import Overloaded
from omni_serve.types.request import SAMPLE_RATE
from scripts.gpu.families import FAMILIES, Family
from scripts.gpu.timing import Load
from scripts.gpu.trial import PATIENCE_SECONDS, Trial, replicas

STAGES = ("talker", "vocoder")
LONG_FRAMES = 180
"""More than a stage may send ahead of its reader, so a kill at the first chunk is in mid-reply."""
GREEDY = {"temperature": 0.0}
"""With it random weights speak to the text's end, where sampling may stop early by chance."""
SMALL_POOL = 1300
"""Positions: room for about five of the compared replies, so that the others must wait."""


def texts(family: Family, count: int, frames: int) -> list[str]:
    """Random letters, which the family's random weights speak in about so many frames."""
    length = math.ceil(frames / family.frames_per_char)
    return ["".join(random.Random(n).choices(ascii_letters, k=length)) for n in range(count)]


def alike(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> int:
    """How many replies are within 1e-4 of each other, on a signal that is not near silence."""
    pairs = zip(ours, theirs, strict=True)
    return sum(a.shape == b.shape and b.std() > 0.01 and abs(a - b).max() < 1e-4 for a, b in pairs)


async def speak(omni: AsyncOmni, text: str) -> np.ndarray:
    stream = omni.stream(text, verbatim=True, priority="batch", talker_sampling=GREEDY)
    result = await asyncio.wait_for(stream.result(), PATIENCE_SECONDS)
    return np.zeros(0) if result.audio is None else result.audio


async def run(trial: Trial) -> None:
    family = FAMILIES[trial.name]
    if family.package and trial.lacks(family.package, "Random weights are made"):
        return
    folder = trial.folder / "tiny"
    numbers = family.write(folder, True, "cpu")
    await _compare(trial, family, folder, numbers)

    if not trial.tiny:
        folder = trial.folder / "released-size"
        family.write(folder, False, trial.device)
    frames = 8 if trial.tiny else 100
    if family.reference:
        with trial.attempt("generate() is timed"):
            _time_reference(trial, family, folder, frames)
    settings = {**family.overrides, "talker.sampling.max_tokens": LONG_FRAMES + 10}
    async with trial.pipeline(trial.name, folder, settings) as omni:
        await Load(trial, omni, trial.name, texts(family, 64, frames)).time_all()
        if trial.on_gpu:
            await _fill_device(trial, omni, texts(family, 64, LONG_FRAMES))
        await _kill_stages(trial, omni, *texts(family, 1, LONG_FRAMES))


async def _compare(trial: Trial, family: Family, folder: Path, numbers: int) -> None:
    """Greedy audio in float32. A tiny model fits any GPU, and meets few near ties."""
    compared = texts(family, 8, 4 if trial.tiny else 12)

    async def speak_all(graphs: bool) -> list[np.ndarray]:
        settings = {
            **family.overrides,
            **{f"{stage}.engine_args.graphs": graphs for stage in STAGES},
            "talker.sampling.max_tokens": LONG_FRAMES,
        }
        if graphs:
            settings["talker.engine_args.cache_share"] = trial.cache_share(SMALL_POOL * numbers * 4)
        async with trial.pipeline(trial.name, folder, settings, exact=True) as omni:
            return await asyncio.gather(*(speak(omni, text) for text in compared))

    reference = "generate()" if family.reference else "eager steps"
    title = f"Graphs equal {reference}, with the KV pool full"
    with trial.attempt(title):
        if family.reference:
            generate = family.reference(folder, trial.device, torch.float32)
            expected = [generate([text], True)[0] for text in compared]
        else:
            expected = await speak_all(graphs=False)
        num_alike = alike(await speak_all(graphs=True), expected)
        trial.check_agreement(title, num_alike, len(compared))
        if family.reference and num_alike < len(
            compared
        ):  # This tells whether graphs are to blame.
            num_alike = alike(await speak_all(graphs=False), expected)
            trial.check_agreement("Eager steps equal generate()", num_alike, len(compared))


def _time_reference(trial: Trial, family: Family, folder: Path, frames: int) -> None:
    assert family.reference is not None
    dtype = torch.bfloat16 if trial.on_gpu else torch.float32
    generate = family.reference(folder, trial.device, dtype)
    generate(texts(family, 1, 2), False)
    started = time.perf_counter()
    (audio,) = generate(texts(family, 1, frames // 4), False)
    factor = (time.perf_counter() - started) / (len(audio) / SAMPLE_RATE)
    trial.figure("generate(), 1 at once: real-time factor", f"{factor:.2f}")


async def _fill_device(trial: Trial, omni: AsyncOmni, crowd: list[str]) -> None:
    """Another program takes all the free memory, and prompts longer than any before arrive."""
    title = "A full device crashes no stage"
    with trial.attempt(title):
        taken = []
        for size in (1 << 30, 64 << 20, 2 << 20):
            with suppress(torch.OutOfMemoryError):
                while True:
                    taken.append(torch.empty(size, dtype=torch.uint8, device=trial.device))
        ends = await asyncio.gather(*(speak(omni, text) for text in crowd), return_exceptions=True)
        taken.clear()
        trial.free_memory()
        errors = [end for end in ends if isinstance(end, BaseException)]
        explained = all(isinstance(e, Overloaded) or "out of memory" in str(e) for e in errors)
        restarts = sum(replica["restarts"] for replica in replicas(omni).values())
        served = len(await speak(omni, crowd[0])) > 0
        found = f"{len(errors)} of {len(crowd)} requests failed, {restarts} restarts"
        if errors:
            found += f". {errors[0]!s:.200}"
        trial.check(title, explained and served and not restarts, found)


async def _kill_stages(trial: Trial, omni: AsyncOmni, text: str) -> None:
    title = "A reply outlives its talker and its vocoder"
    before = replicas(omni)
    num_samples = 0
    with trial.attempt(title):
        undisturbed = len(await speak(omni, text))
        async with (
            asyncio.timeout(PATIENCE_SECONDS),
            omni.stream(text, verbatim=True, talker_sampling=GREEDY) as stream,
        ):
            async for delta in stream:
                if delta.audio is None:
                    continue
                if not num_samples:
                    for stage in STAGES:
                        os.kill(before[stage]["pid"], signal.SIGKILL)
                num_samples += len(delta.audio)
        after = replicas(omni)
        restarted = all(after[s]["restarts"] == before[s]["restarts"] + 1 for s in STAGES)
        # In bfloat16 a new process goes on with other codes, but to the text's end all the same.
        complete = abs(num_samples - undisturbed) <= undisturbed / 10
        found = (
            f"{num_samples / SAMPLE_RATE:.1f} s, and {undisturbed / SAMPLE_RATE:.1f} undisturbed"
        )
        trial.check(title, restarted and complete, found)
