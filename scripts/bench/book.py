"""A text as a book with `--join`, against the same paragraphs as a verbatim batch.

Each side is a whole `omni-serve run`, with captions, timed from its start to its exit.

The memory is the front process's peak. With --idle, engines that do nothing give half a second of
audio a word, which shows the memory for `--words 6000 60000` in a few minutes.
"""

import argparse
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from scripts.bench.support.report import Report

SUPPORT = Path(__file__).parent / "support"
CHAPTER_PARAGRAPHS = 40


def write_texts(folder: Path, words: int) -> None:
    sentences, draw = (SUPPORT / "sentences.txt").read_text().splitlines(), random.Random(0)
    lines: list[str] = []
    while words > 0:
        if len(lines) % CHAPTER_PARAGRAPHS == 0:
            lines.append(f"# Chapter {len(lines) // CHAPTER_PARAGRAPHS + 1}.")
        lines.append(" ".join(draw.choices(sentences, k=draw.randint(1, 9))))
        words -= len(lines[-1].split())
    (folder / "book.md").write_text("\n\n".join(lines))
    (folder / "lines.txt").write_text("\n".join(line.removeprefix("# ") for line in lines))


def idle_pipeline(folder: Path) -> Path:
    file = (SUPPORT / "idle_engines.py").resolve()
    stages = {
        "thinker": {"engine": f"{file}:Relay", "output": "text"},
        "vocoder": {"engine": f"{file}:Hum", "input": {"from": "thinker"}, "output": "audio"},
    }
    (folder / "idle.yaml").write_text(yaml.safe_dump({"stages": stages}, sort_keys=False))
    return folder / "idle.yaml"


def measure(flags: list[str], log: Path) -> tuple[float, float]:
    """Seconds, and the front process's peak memory in MB."""
    began, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "omni_serve", "run", "--seed=0", "--overwrite", *flags]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as front:
        while front.poll() is None:
            if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{front.pid}/status").read_text()):
                peak = int(found[1])
            time.sleep(0.05)
    if front.returncode:
        sys.exit(log.read_text())
    return time.perf_counter() - began, peak * 1024 / 1e6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--words", type=int, nargs="+", default=[6_000], metavar="N", help="of each text")
    add("--runs", type=int, default=2, help="of each side, by turns")
    add("--join", default="m4b", metavar="FORMAT")
    add("--idle", action="store_true", help="use engines that do nothing: only memory counts")


def run(args: argparse.Namespace, report: Report) -> None:
    report.table("Words", "Batch (s)", "Book (s)", "Book's speed", "Batch (MB)", "Book (MB)")
    for words in args.words:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_texts(folder, words)
            sides = {
                "batch": [f"--txt-prompts={folder}/lines.txt", "--verbatim"],
                "book": [f"--document={folder}/book.md", f"--join={folder}/book.{args.join}"],
            }
            shared = f"--config={idle_pipeline(folder)}" if args.idle else "--captions=srt"
            runs: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
            for number in range(args.runs):
                for side in sorted(sides, reverse=number % 2 == 1):
                    flags = [*sides[side], shared, f"--output-wav={folder / side}"]
                    runs[side].append(measure(flags, folder / "log"))
        (batch, batch_mb), (book, book_mb) = (
            map(statistics.median, zip(*runs[side], strict=True)) for side in sides
        )
        cells = f"{batch:.1f} {book:.1f} {batch / book:.0%} {batch_mb:.0f} {book_mb:.0f}"
        report.row(words, *cells.split(), **runs)
