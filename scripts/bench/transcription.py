"""Our Whisper against faster-whisper and OpenVINO GenAI: time and word errors on recordings.

    python -m venv .venv-faster-whisper
    .venv-faster-whisper/bin/pip install faster-whisper 'av<19'  # It fails with PyAV 19.
    python -m venv .venv-openvino
    .venv-openvino/bin/pip install openvino-genai optimum-intel nncf
    python scripts/bench transcription FOLDER

FOLDER has audio files, each with its words in a .txt of the same name. Those of up to 15 s are the
turns; all of them joined are the long file. All sides run the same weights in int8, decode greedily
and are told the language. Each peer runs in several layouts, and the fastest counts in each case.

The cases are the turns one at a time, the long file, eight turns at once, and eight files of 20 s
or more at once. Ours is timed through `AsyncOmni.transcribe`. Word errors are counted after
Whisper's normaliser.
"""

import argparse
import asyncio
import io
import itertools
import os
import pickle
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from omni_serve import AsyncOmni
from omni_serve.audio.decode import decode_audio
from omni_serve.config.schema import Pipeline
from scripts.bench.intelligibility import RATE, Judge, edit_distance
from scripts.bench.support import openvino
from scripts.bench.support.contenders import PEER
from scripts.bench.support.report import Report, cores

TURNS = "Short turns, one at a time"
LONG = "A long file"
CROWD = "Eight turns at once"
FILES = "Eight files of 20 s or more at once"

Clip = tuple[str, np.ndarray]
Files = dict[str, list[list[bytes]]]
"""For each case its rounds, and for each round the files that are sent at once."""
Rounds = list[tuple[float, list[str]]]
"""Each round's seconds and texts."""
Layouts = dict[str, tuple[tuple[int, int, bool | str], list[str]]]
"""By label, a peer's threads, its workers and a setting of its own, and the cases to run so."""


def joined(clips: list[Clip]) -> Clip:
    audio = np.concatenate([np.pad(samples, (0, RATE // 2)) for _, samples in clips])
    return " ".join(text for text, _ in clips), audio


def cases_in(folder: Path, every: int) -> dict[str, list[list[Clip]]]:
    paths = [p for p in sorted(folder.iterdir()) if p.suffix != ".txt"][::every]
    clips = [
        (path.with_suffix(".txt").read_text("utf-8"), decode_audio(path.read_bytes(), RATE, 1800))
        for path in paths
    ]
    turns = [clip for clip in clips if len(clip[1]) <= 15 * RATE]
    if not turns:
        raise SystemExit(f"{folder} has no recording of up to 15 s")
    endless = itertools.cycle(turns)
    files: list[list[Clip]] = [[] for _ in range(8)]
    for file in files:
        while sum(len(samples) for _, samples in file) < 20 * RATE:
            file.append(next(endless))
    return {
        "warm-up": [turns[:1] * cores()],
        TURNS: [[turn] for turn in turns],
        LONG: [[joined(clips)]],
        CROWD: [[next(endless) for _ in range(8)] for _ in range(2)],
        FILES: [[*map(joined, files)]],
    }


def wav(samples: np.ndarray) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, samples, RATE, format="WAV")
    return file.getvalue()


async def ours(args: argparse.Namespace, files: Files) -> dict[str, Rounds]:
    stage = {"engine": "whisper", "model": args.whisper, "devices": "cpu", "output": "transcript"}
    results: dict[str, Rounds] = {name: [] for name in files}
    async with AsyncOmni(Pipeline.model_validate({"stages": {"listener": stage}})) as omni:
        for name, rounds in files.items():
            for together in rounds:
                began = time.perf_counter()
                asked = (omni.transcribe(file, language=args.language) for file in together)
                texts = [heard.text for heard in await asyncio.gather(*asked)]
                results[name].append((time.perf_counter() - began, texts))
    return results


def run_layouts(
    command: list[Path], model: Path, layouts: Layouts, args: argparse.Namespace, files: Files
) -> Iterator[tuple[str, str, Rounds]]:
    """Run a peer's script once for each layout, and yield each case, layout and its rounds."""
    for label, (layout, names) in layouts.items():
        wanted = {name: files[name] for name in ["warm-up", *names]}
        request = pickle.dumps((str(model), args.language, layout, wanted))
        reply = subprocess.check_output(command, input=request, env=openvino.environment())
        for name, rounds in pickle.loads(reply).items():
            yield name, label, rounds


def faster_whisper(args: argparse.Namespace, files: Files) -> Iterator[tuple[str, str, Rounds]]:
    layouts: Layouts = {
        f"faster-whisper, {cores()} threads": ((cores(), 1, False), [TURNS, LONG]),
        f"faster-whisper, {cores()} threads, batched": ((cores(), 1, True), [LONG]),
        f"faster-whisper, {cores()} workers": ((1, cores(), False), [CROWD, FILES]),
        f"faster-whisper, {cores()} workers, batched": ((1, cores(), True), [FILES]),
    }
    with tempfile.TemporaryDirectory() as folder:
        # The converter needs torch and transformers, which it borrows from this environment.
        borrowed = os.environ | {"PYTHONPATH": sysconfig.get_path("purelib")}
        convert = [args.peer / "bin" / "ct2-transformers-converter", "--model", args.whisper]
        convert += ["--output_dir", folder, "--force", "--copy_files", "tokenizer.json"]
        subprocess.run(convert, env=borrowed, check=True)
        command = [args.peer / "bin" / "python", PEER / "run_faster_whisper.py"]
        yield from run_layouts(command, Path(folder), layouts, args, files)


def openvino_genai(args: argparse.Namespace, files: Files) -> Iterator[tuple[str, str, Rounds]]:
    layouts: Layouts = {}
    for precision in openvino.PRECISIONS:
        label = f"OpenVINO, {precision}, {cores()}"
        layouts[f"{label} threads"] = (cores(), 1, precision), [TURNS, LONG]
        layouts[f"{label} workers"] = (1, cores(), precision), [CROWD, FILES]
    command = [args.openvino / "bin" / "python", PEER / "run_openvino_whisper.py"]
    model = openvino.export(args.openvino, args.whisper)
    return run_layouts(command, model, layouts, args, files)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--peer", type=Path, default=".venv-faster-whisper", help="faster-whisper's environment"
    )
    parser.add_argument(
        "--openvino", type=Path, default=".venv-openvino", help="OpenVINO's environment"
    )
    parser.add_argument("--whisper", default="openai/whisper-base")
    parser.add_argument("--language", default="en")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth recording")


def run(args: argparse.Namespace, report: Report) -> None:
    cases = cases_in(args.folder, args.every)
    words = Judge(args.whisper).words
    files = {
        name: [[wav(samples) for _, samples in clips] for clips in rounds]
        for name, rounds in cases.items()
    }
    peer: dict[str, dict[str, Rounds]] = {name: {} for name in files}
    for measure in (faster_whisper, openvino_genai):
        for name, layout, rounds in measure(args, files):
            peer[name][layout] = rounds
    own = asyncio.run(ours(args, files))

    def seconds(rounds: Rounds) -> float:
        return float(np.mean([took for took, _ in rounds]))

    def errors(said: list[Clip], rounds: Rounds) -> str:
        heard = (words(text) for _, texts in rounds for text in texts)
        wanted = [words(text) for text, _ in said]
        wrong = sum(map(edit_distance, wanted, heard))
        total = sum(map(len, wanted))
        return f"{wrong} of {total} ({wrong / total:.1%})"

    columns = "omni-serve", "Best peer", "Its layout", "Times better"
    report.table("Case", "Audio a file", *columns, "Words wrong", "Its words wrong")
    for name in (TURNS, LONG, CROWD, FILES):
        said = [clip for clips in cases[name] for clip in clips]
        layout, rounds = min(peer[name].items(), key=lambda item: seconds(item[1]))
        report.row(
            name,
            f"{np.mean([len(samples) for _, samples in said]) / RATE:.1f} s",
            f"{seconds(own[name]):.2f} s",
            f"{seconds(rounds):.2f} s",
            layout,
            f"{seconds(rounds) / seconds(own[name]):.2f}",
            errors(said, own[name]),
            errors(said, rounds),
            ours=own[name],
            peer=peer[name],
        )
