"""How many planted faults `--verify` catches, and how much sound speech it would remake.

    python scripts/bench verify [default] [kokoro] [--texts report] [--set KEY=VALUE]...

Each paragraph is read once as it is, and again with a fault of three to six words, or a silence of
three to six seconds. The voice itself reads the faulty text, so that no splice gives it away.

The texts are model-written. Tune on the half named `tune`, and quote the other half with a fresh
--seed. With --book, it times a book with and without `--verify` instead.
"""

import argparse
import asyncio
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from omni_serve import AsyncOmni
from omni_serve.cli.pipeline_flags import parse_overrides
from omni_serve.text import spoken_form
from omni_serve.types.results import Result
from scripts.bench.book import write_texts
from scripts.bench.support.report import Report

SUPPORT = Path(__file__).parent / "support"
FAULTS = ("missing", "repeated", "invented", "replaced", "ending", "silence")
MIN_WORDS_TO_PLANT_IN = 10


@dataclass(frozen=True)
class Case:
    kind: str
    """One of `FAULTS`, or "sound"."""
    text: str
    """What should be said."""
    read: str
    """What the voice is given."""
    seed: int


def paragraphs(half: str) -> list[str]:
    """Passages with names, numbers and dialogue, and then sentences in twos."""
    first = ("tune", "report").index(half)
    passages = (SUPPORT / "paragraphs.txt").read_text("utf-8").splitlines()[first::2]
    sentences = (SUPPORT / "sentences.txt").read_text("utf-8").splitlines()[first::2]
    pairs = zip(sentences[:50], sentences[50:], strict=True)
    return passages + [f"{one}\n{other}" for one, other in pairs]


def with_fault(kind: str, words: list[str], other_words: list[str], draw: random.Random) -> str:
    length = draw.randint(3, 6)
    start = draw.randrange(len(words) - length)
    end = start + length
    other_start = draw.randrange(len(other_words) - length)
    foreign = other_words[other_start : other_start + length]
    faulty = {
        "missing": words[:start] + words[end:],
        "repeated": words[:end] + words[start:],
        "invented": words[:start] + foreign + words[start:],
        "replaced": words[:start] + foreign + words[end:],
        "ending": words[:-length],
        "silence": words,
    }
    return " ".join(faulty[kind])


def cases(half: str, faults_each: int, seed: int) -> list[Case]:
    draw = random.Random(seed)
    texts = paragraphs(half)
    found = [Case("sound", text, text, draw.randrange(2**31)) for text in texts]
    words_of = {text: spoken_form(text).split() for text in texts}
    long_texts = [text for text in texts if len(words_of[text]) >= MIN_WORDS_TO_PLANT_IN]
    for number, text in enumerate(long_texts * faults_each):
        kind = FAULTS[(number + number // len(long_texts)) % len(FAULTS)]
        other = draw.choice([other for other in long_texts if other != text])
        read = with_fault(kind, words_of[text], words_of[other], draw)
        found.append(Case(kind, text, read, draw.randrange(2**31)))
    return found


async def speak(omni: AsyncOmni, case: Case) -> Result:
    """The case's speech, as a result that claims to say the right text."""
    result = await omni.stream(case.read, verbatim=True, seed=case.seed, priority="batch").result()
    assert result.audio is not None
    if case.kind == "sound":
        return result
    audio = result.audio
    if case.kind == "silence":
        draw = random.Random(case.seed)
        at = round(draw.choice(result.words).end * result.sample_rate)
        silence = np.zeros(round(draw.uniform(3, 6) * result.sample_rate), np.float32)
        audio = np.concatenate([audio[:at], silence, audio[at:]])
    return replace(result, audio=audio, text=case.text, spoken_text=spoken_form(case.text))


async def count_flagged(config: str, args: argparse.Namespace) -> tuple[Counter[str], Counter[str]]:
    """For each kind of case, how many were found at fault, and how many there were."""
    flagged: Counter[str] = Counter()
    total: Counter[str] = Counter()
    queue = iter(cases(args.texts, args.faults, args.seed))
    omni = AsyncOmni(config, overrides=parse_overrides(args.set), verify=True)

    async def work() -> None:
        for case in queue:
            verdict = await omni.verify(await speak(omni, case))
            total[case.kind] += 1
            flagged[case.kind] += bool(verdict.faults)
            if args.show and bool(verdict.faults) == (case.kind == "sound"):
                print(f"  {case}\n  {verdict}")

    thinker = omni.pipeline.tasks.chat
    await omni.start([name for name in omni.pipeline.stages if name != thinker], warm_up=False)
    try:
        await asyncio.gather(*(work() for _ in range(16)))
    finally:
        await omni.close()
    return flagged, total


def time_book(config: str, args: argparse.Namespace, *flags: str) -> tuple[float, float]:
    """The seconds that a whole `omni-serve run` takes, and the CPU seconds of its processes."""
    with tempfile.TemporaryDirectory() as name:
        write_texts(Path(name), args.book)
        command = [sys.executable, "-m", "omni_serve", "run", f"--config={config}", "--seed=0"]
        command += [f"--document={name}/book.md", f"--join={name}/book.m4b"]
        command += [f"--output-wav={name}/work", *flags, *(f"--set={item}" for item in args.set)]
        cpu_before = _children_cpu_seconds()
        began = time.perf_counter()
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        sys.exit(finished.stderr)
    return time.perf_counter() - began, _children_cpu_seconds() - cpu_before


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("configs", nargs="*", default=["default", "kokoro"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--texts", choices=["tune", "report"], default="report")
    parser.add_argument("--faults", type=int, default=2, help="faulty readings of each paragraph")
    parser.add_argument(
        "--seed", type=int, default=0, help="which draw of the faults and the noise"
    )
    parser.add_argument("--show", action="store_true", help="print each wrong verdict")
    parser.add_argument("--book", type=int, metavar="WORDS", help="time a book of so many words")


def run(args: argparse.Namespace, report: Report) -> None:
    if args.book:
        report.table("Pipeline", "Clock", "Plain (s)", "With --verify (s)", "More")
        for config in args.configs:
            times = zip(time_book(config, args), time_book(config, args, "--verify"), strict=True)
            for clock, (plain, verified) in zip(("wall", "CPU"), times, strict=True):
                more = f"{verified / plain - 1:.0%}"
                report.row(config, clock, f"{plain:.1f}", f"{verified:.1f}", more)
        return

    report.table("Pipeline", "Speech", "Found at fault", "Share")
    for config in args.configs:
        flagged, total = asyncio.run(count_flagged(config, args))
        flagged["all faults"] = flagged.total() - flagged["sound"]
        total["all faults"] = total.total() - total["sound"]
        for kind in ("sound", *FAULTS, "all faults"):
            if total[kind]:
                share = f"{flagged[kind] / total[kind]:.1%}"
                report.row(config, kind, f"{flagged[kind]} of {total[kind]}", share)
