"""Whisper's CPU time and word errors, with and without short windows and int8.

    python scripts/bench listener [--every 2] [--systems reference default ...]

The speech is the default pipeline's, in three voices by turns. Whisper has one thread.
"""

import argparse
import io
import time
from collections.abc import Callable

import numpy as np
import soundfile
import soxr
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor, logging

from omni_serve import Omni
from omni_serve.config.schema import Stage
from omni_serve.engines import Job, Setup
from omni_serve.models.whisper.engine import Whisper
from omni_serve.types.request import Request
from scripts.bench.intelligibility import RATE, SENTENCES, Judge, edit_distance
from scripts.bench.support.report import Report

VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
BRIEF = (
    *("Yes.", "No.", "Stop.", "Hello.", "Thank you.", "Sorry.", "What?", "Go on.", "Why not?"),
    *("Wait a moment.", "Good morning.", "Tell me more.", "Louder, please.", "Never mind."),
)
SYSTEMS = {"float32-whole": ("float32", False), "int8-whole": ("int8", False)}
SYSTEMS |= {"float32-short": ("float32", True), "default": ("int8", True)}

Transcribe = Callable[[np.ndarray], str]


def samples(every: int) -> dict[str, list[tuple[str, np.ndarray]]]:
    lines = SENTENCES.read_text(encoding="utf-8").splitlines()
    asked = {
        "sentences": [(text, VOICES[n % 3]) for n, text in enumerate(lines[::every])],
        "brief": [(text, voice) for text in BRIEF for voice in VOICES],
    }
    made: dict[str, list[tuple[str, np.ndarray]]] = {}
    with Omni("default") as omni:
        for name, pairs in asked.items():
            prompts = [{"prompt": t, "voice": v, "seed": n} for n, (t, v) in enumerate(pairs)]
            results = omni.generate(prompts, verbatim=True)
            clips = (
                np.pad(soxr.resample(r.audio, r.sample_rate, RATE), RATE // 5) for r in results
            )
            made[name] = [(text, clip) for (text, _), clip in zip(pairs, clips, strict=True)]
    draw = np.random.default_rng(0).standard_normal
    made["at 10 dB"] = [
        (text, clip + draw(len(clip), np.float32) * clip.std() / 10**0.5)
        for text, clip in made["sentences"][::2]
    ]
    return made


def reference(name: str) -> Transcribe:
    """transformers' own `generate`, in float32."""
    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name)

    def transcribe(clip: np.ndarray) -> str:
        inputs = processor(
            clip, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True
        )
        ids = model.generate(**inputs, max_new_tokens=100)
        return processor.batch_decode(ids, skip_special_tokens=True)[0]

    return transcribe


def ours(name: str, dtype: str, short: bool) -> Transcribe:
    settings = {"model": name, "devices": "cpu", "dtype": dtype}
    stage = {"engine": "whisper", "engine_args": {"short_windows": short}, **settings}
    engine = Whisper(Setup("listener", Stage.model_validate(stage)))

    def transcribe(clip: np.ndarray) -> str:
        file = io.BytesIO()
        segments = []
        finished = False
        soundfile.write(file, clip, RATE, "FLOAT", format="WAV")
        engine.open(Job(Request(id="clip"), frozenset()))
        engine.add("clip", {"file": file.getvalue()})
        while not finished:
            output = engine.step(["clip"])
            segments += [one for chunk in output.fields.get("segments", []) for one in chunk]
            finished = bool(output.finished)
        engine.drop("clip")
        return "".join(segment["text"] for segment in segments)

    return transcribe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ["reference", *SYSTEMS]
    parser.add_argument("--systems", nargs="+", choices=names, default=names)
    parser.add_argument("--whisper", default="openai/whisper-base")
    parser.add_argument("--every", type=int, default=2, help="take only every Nth sentence")
    parser.add_argument("--show", action="store_true", help="print what was misheard")


def run(args: argparse.Namespace, report: Report) -> None:
    sets = samples(args.every)
    words = Judge(args.whisper).words
    torch.set_num_threads(1)
    logging.set_verbosity_error()
    report.table("System", "Speech", "Clips", "Words wrong", "CPU ms, median", "CPU ms, most")
    for system in args.systems:
        if system in SYSTEMS:
            transcribe = ours(args.whisper, *SYSTEMS[system])
        else:
            transcribe = reference(args.whisper)
        for name, clips in sets.items():
            errors = 0
            total = 0
            seconds = []
            for text, clip in clips:
                began = time.process_time()
                heard = transcribe(clip)
                seconds.append(time.process_time() - began)
                wrong = edit_distance(words(text), words(heard))
                errors += wrong
                total += len(words(text))
                if wrong and args.show:
                    print(f"  said:  {text}\n  heard: {heard.strip()}")
            length = np.mean([len(clip) for _, clip in clips]) / RATE
            report.row(
                system,
                name,
                f"{len(clips)} of {length:.1f} s",
                f"{errors} of {total} ({errors / total:.1%})",
                f"{1000 * np.median(seconds):.0f}",
                f"{1000 * max(seconds):.0f}",
                wrong=errors,
                words=total,
                cpu_seconds=seconds,
            )
