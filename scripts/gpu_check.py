"""Check and time the models on one GPU, and let Whisper score what released weights say.

    python scripts/gpu_check.py                          # random weights, and no network
    python scripts/gpu_check.py --only qwen3-tts         # one of the trials
    python scripts/gpu_check.py --model Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice
    python scripts/gpu_check.py --device cpu --tiny      # as the tests run it

Without --model it makes random checkpoints, of which the largest takes 16 GB on disk and on the
GPU, and runs them in the stages' own processes. It needs no installed omni-serve. It checks that:

- In float32, graphs agree with transformers, or else with eager steps, also while requests wait
  for a full KV pool. On a GPU one reply of the eight may differ, for a near tie.
- With the shipped settings, each stage runs on the device in its default dtype, captures every
  graph, and gives finite results.
- While another process holds all free GPU memory, no stage restarts, and each request is served or
  told of the lack of memory.
- A reply goes on to its end when the talker and the vocoder are killed in the middle of it.

With --model it reads sentences aloud in the shipped pipeline, saves them, and has Whisper count
the wrong words. Either way it prints its timings beside their targets on one H100.

A check that fails does not stop the others, and makes the exit status 1. A missed target does not.
"""

import argparse
import asyncio
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import transformers

from omni_serve.generation.torch.gpus import why_unusable
from scripts.bench.support.report import Report
from scripts.gpu.trial import Trial

TRIALS = {
    "qwen3-tts": "talkers",
    "thinker": "thinker",
    "whisper": "whisper",
    "pocket-tts": "talkers",
    "qwen3-omni": "talkers",
}
"""Each trial's module in scripts/gpu, which is imported only if the trial runs."""


def device_name(text: str) -> str:
    """Spell `cuda` or a GPU's number in the one way that both torch and a stage take."""
    if text == "cpu":
        return text
    number = text.removeprefix("cuda").removeprefix(":") or "0"
    return f"cuda:{int(number)}"


def parse_flags(flags: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--device", type=device_name, default="cuda:0", help="a GPU such as cuda:0, or cpu"
    )
    parser.add_argument("--json", type=Path, help="save the figures and the machine's description")
    parser.add_argument("--tiny", action="store_true", help="tiny sizes and loads, to try it out")
    parser.add_argument("--only", choices=TRIALS, action="append", help="default: all the trials")
    released = parser.add_argument_group("released weights")
    released.add_argument("--model", help="a hub id or a folder, in place of the random weights")
    released.add_argument("--config", help="its pipeline. Default: the one for its config.json")
    released.add_argument(
        "--voice", help="a voice, or a recording. Default: the model's or Piper's"
    )
    released.add_argument("--whisper", default="openai/whisper-small", help="the model that scores")
    released.add_argument(
        "--output", type=Path, default=Path("output_audio/gpu_check"), help="where the speech goes"
    )
    args = parser.parse_args(flags)
    if args.only and (args.model or args.config):
        parser.error("--only chooses among the random models, so it takes no --model or --config")
    if args.voice and not (args.model or args.config):
        parser.error("--voice goes with --model or --config")
    if args.device != "cpu":
        cause = why_unusable(torch.device(args.device).index)
        if cause or not torch.cuda.is_available():
            parser.error(f"{cause or 'torch sees no GPU'}. To try it without: --device cpu --tiny")
    return args


def run_trial(name: str, module: str, args: argparse.Namespace, report: Report) -> bool:
    """Run one trial and print its tables. Returns whether every check passed."""
    started = time.perf_counter()
    report.table(f"{name}: check", "Result", "Found")
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(name, Path(folder), args, report)
        with trial.attempt("The trial runs to its end"):
            asyncio.run(importlib.import_module(f"scripts.gpu.{module}").run(trial))
    trial.figure("This trial took", f"{time.perf_counter() - started:.0f} s")
    report.table(f"{name}: figure", "Found", "Target on one H100")
    for row in trial.figures:
        report.row(*row)
    return not trial.failed


def main(flags: Sequence[str] | None = None) -> int:
    args = parse_flags(flags)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    os.environ["USE_HUB_KERNELS"] = "NO"
    # The comparisons in float32 need all its digits, and cuDNN would round to TF32's three.
    torch.backends.cudnn.allow_tf32 = False
    report = Report(["gpu_check", *(flags or sys.argv[1:])], args.json)
    device = "No GPU" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    report.note(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}")

    trials = {name: TRIALS[name] for name in args.only or TRIALS}
    if args.model or args.config:
        trials = {args.model or args.config: "released"}
    failed = [name for name, module in trials.items() if not run_trial(name, module, args, report)]
    report.note(f"FAILED: {', '.join(failed)}" if failed else "No check failed.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
