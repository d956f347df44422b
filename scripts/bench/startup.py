"""One sentence from the shell, start to exit: `omni-serve run --verbatim` against `piper`.

    python scripts/bench startup [--runs 9]

Both read the same sentence in the default voice, and write a wav file. Runs are interleaved, and a
figure is their median. A first run of each is not counted, since it fills the caches of bytecode
and of prepared models. CPU time includes all of a command's processes.
"""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from omni_serve.models.piper import voice as voices
from omni_serve.models.piper.talker import PiperTalker
from scripts.bench.support import contenders
from scripts.bench.support.report import Report

SENTENCE = "The morning train leaves the old station at a quarter past nine."
TARGET = 1.5


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(arguments: list[str]) -> dict[str, float]:
    """Run Python with `arguments` in a new folder that has the sentence in `input.txt`."""
    env = contenders.environment(contenders.THIS_CLONE)
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "input.txt").write_text(SENTENCE + "\n")
        cpu_before = cpu_seconds()
        began = time.perf_counter()
        command = [sys.executable, *arguments]
        ended = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        figures = {"wall": time.perf_counter() - began, "cpu": cpu_seconds() - cpu_before}
        if ended.returncode or not any(Path(folder).rglob("*.wav")):
            sys.exit(f"{' '.join(command)} failed:\n{ended.stderr}")
    return figures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--runs", type=int, default=9)


def run(args: argparse.Namespace, report: Report) -> None:
    graph = voices.find(PiperTalker.default_model, voices.DEFAULT).graph
    commands = {
        "omni-serve": ["-m", "omni_serve", "run", "--verbatim", "--txt-prompts=input.txt"],
        "piper": ["-m", "piper", f"--model={graph}", "--input-file=input.txt", "-f", "output.wav"],
    }
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in commands}
    for _ in range(1 + args.runs):
        for name, arguments in commands.items():
            runs[name].append(timed(arguments))

    report.table("Seconds", *commands, "Times as long", "Target")
    for key, title in ("wall", "Start to exit"), ("cpu", "CPU time"):
        ours, theirs = (statistics.median(one[key] for one in runs[name][1:]) for name in commands)
        ratio = ours / theirs
        verdict = ""
        if key == "wall":
            verdict = f"{TARGET}: {'met' if ratio <= TARGET else 'missed'}"
        report.row(title, f"{ours:.3f}", f"{theirs:.3f}", f"{ratio:.2f}", verdict, runs=runs)
