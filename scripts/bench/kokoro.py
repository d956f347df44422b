"""Times `--config kokoro` against kokoro-onnx, on the same graph, voice and cores.

python -m venv .venv-peer && .venv-peer/bin/pip install kokoro-onnx
python scripts/bench kokoro --peer-python .venv-peer/bin/python [--voices FOLDER]
"""

import argparse
import asyncio
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import numpy as np

from scripts.bench.support.report import Report

MODEL, VOICE, ROUNDS = "onnx-community/Kokoro-82M-v1.0-ONNX", "af_heart", 3
TEXTS = {
    "short sentence": "Good morning, and welcome aboard.",
    "long sentence": "The road that runs along the northern shore of the lake has been closed to "
    "all traffic ever since the storm brought down the old stone bridge.",
    "paragraph": "The kettle had just begun to whistle when the doorbell rang. Nobody was "
    "expected. She dried her hands, turned off the stove and went to see who it was. On the step "
    "stood a boy with a very large parcel.",
}
Figures = dict[str, list[float]]


async def measure(speak: Callable[[str], AsyncIterator[np.ndarray]]) -> Figures:
    """For each text, the median seconds to the first audio, to the last, and of audio."""

    async def once(text: str) -> tuple[float, float, float]:
        began = time.perf_counter()
        chunks = [(time.perf_counter() - began, len(audio)) async for audio in speak(text)]
        return chunks[0][0], chunks[-1][0], sum(samples for _, samples in chunks) / 24_000

    await once("Warming up.")
    figures = {}
    for name, text in TEXTS.items():
        runs = [await once(text) for _ in range(ROUNDS)]
        figures[name] = [statistics.median(column) for column in zip(*runs, strict=True)]
    return figures


async def ours(voices: str | None) -> Figures:
    from omni_serve import AsyncOmni

    async with AsyncOmni("kokoro", overrides={"talker.engine_args.voices": voices}) as omni:

        async def speak(text: str) -> AsyncIterator[np.ndarray]:
            async with omni.stream(text, verbatim=True, voice=VOICE, priority="live") as stream:
                async for delta in stream:
                    if delta.audio is not None and len(delta.audio):
                        yield delta.audio

        return await measure(speak)


async def theirs(graph: str, voices: str) -> Figures:
    """Runs in the peer's environment."""
    import onnxruntime
    from kokoro_onnx import Kokoro

    # By default ONNX Runtime counts the machine's cores, not those that a container allows.
    options = onnxruntime.SessionOptions()
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    options.intra_op_num_threads = len(allowed)
    kokoro = Kokoro.from_session(onnxruntime.InferenceSession(graph, options), voices)

    async def speak(text: str) -> AsyncIterator[np.ndarray]:
        async for audio, _ in kokoro.create_stream(text, VOICE):
            yield audio

    return await measure(speak)


def run_peer(python: str, voices: str | None) -> Figures:
    from omni_serve.backends import hub
    from omni_serve.models.kokoro.voices import Voices

    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "voices.npz")
        np.savez(archive, af_heart=Voices(MODEL, voices).styles(VOICE)[:, None])
        command = [os.path.abspath(shutil.which(python) or python), "-m", __name__]
        command += [str(hub.fetch(MODEL, "onnx/model.onnx")), str(archive)]
        return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[2]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peer-python", required=True, help="a Python that has kokoro-onnx")
    parser.add_argument("--voices", help="a folder of .bin files, in place of the model's own")


def run(args: argparse.Namespace, report: Report) -> None:
    results = {
        "kokoro-onnx": run_peer(args.peer_python, args.voices),
        "omni-serve": asyncio.run(ours(args.voices)),
    }
    report.table("Text", "System", "First audio (s)", "All audio (s)", "Length (s)")
    for name in TEXTS:
        for system, figures in results.items():
            report.row(name, system, *(f"{x:.2f}" for x in figures[name]), seconds=figures[name])


if __name__ == "__main__":  # as the peer
    print(json.dumps(asyncio.run(theirs(*sys.argv[1:]))))
