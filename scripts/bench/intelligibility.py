"""How much of 200 sentences Whisper recovers from each pipeline, and from Piper alone.

    python scripts/bench intelligibility [piper-alone] [default] [kokoro] [--set KEY=VALUE]...

The reference is the sentence as written, never our own spoken form of it.

The sentences are model-written, and Whisper transcribes them four to a window. Errors are counted
after Whisper's normaliser and a list of equal spellings, such as "km" and "kilometers", so they
include Whisper's own. Piper draws noise, which moves its rate by about a point between seeds.
"""

import argparse
import asyncio
import re
from pathlib import Path

import numpy as np
import soxr
import yaml

from omni_serve import AsyncOmni
from omni_serve.models.piper import voice as piper_voices
from scripts.bench.support.report import Report

SENTENCES = Path(__file__).parent / "support/sentences.txt"
RATE = 16_000
PER_WINDOW = 4
"""Whisper's cost is per 30 s window, so sentences share one, in the same groups for all systems."""
SAME = {
    r"kilomet(?:er|re)s per hour|km/h": "kph",
    r"kilomet(?:er|re)s": "km",
    r"centimet(?:er|re)s": "cm",
    r"millilit(?:er|re)s": "ml",
    r"kilograms": "kg",
    r"milligrams": "mg",
    r"gigabytes": "gb",
    r"miles per hour": "mph",
    r"feet": "ft",
    r"lbs": "pounds",
    r"et cetera": "etc",
    r"versus": "vs",
    r"\bstreet\b": "st",
    r"\bmount\b": "mt",
    r"1/2": "one half",
    r"3/4": "three quarters",
    r"°C": " degrees Celsius",
    r"°F": " degrees Fahrenheit",
    r"(?<=\d)-(?=\d)": " to ",
    r"(?<=\d):(?=\d\d)": ".",
    r"(?<= )-(?=\d)|negative ": "minus ",
    r"(?<=[\d ])([ap])\.?m\b": r" \1m",
    r"&": "and",
    r"[()]": " ",  # the normaliser would delete what stands between them
}
"""Spellings of the same speech that Whisper's normaliser does not unify."""


def piper_alone(sentences: list[str], seed: int) -> list[np.ndarray]:
    import onnxruntime
    from piper import PiperVoice

    onnxruntime.set_seed(seed)
    voice = PiperVoice.load(piper_voices.find("rhasspy/piper-voices", piper_voices.DEFAULT).graph)
    clips = ([chunk.audio_float_array for chunk in voice.synthesize(text)] for text in sentences)
    return [soxr.resample(np.concatenate(clip), voice.config.sample_rate, RATE) for clip in clips]


async def pipeline(config: str, sentences: list[str], args: argparse.Namespace) -> list[np.ndarray]:
    overrides = {k: yaml.safe_load(v) for k, v in (item.split("=", 1) for item in args.set)}
    clips = []
    async with AsyncOmni(config, overrides=overrides) as omni:
        # One seed for all would repeat one draw of the noise 200 times.
        for seed, text in enumerate(sentences, 1000 * args.seed):
            async with omni.stream(
                text, verbatim=True, seed=seed, priority=args.priority
            ) as stream:
                result = await stream.result()
            clips.append(soxr.resample(result.audio, result.sample_rate, RATE))
    return clips


class Judge:
    def __init__(self, name: str) -> None:
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self._processor = WhisperProcessor.from_pretrained(name)
        self._model = WhisperForConditionalGeneration.from_pretrained(name)

    def errors(self, sentences: list[str], clips: list[np.ndarray], show: bool) -> tuple[int, int]:
        """The words that are wrong, and all words."""
        starts = range(0, len(sentences), PER_WINDOW)
        padded = [np.pad(clip, RATE // 4) for clip in clips]
        heard = self._transcribe([np.concatenate(padded[at : at + PER_WINDOW]) for at in starts])
        errors = total = 0
        for at, transcript in zip(starts, heard, strict=True):
            wanted, got = (
                self.words(" ".join(sentences[at : at + PER_WINDOW])),
                self.words(transcript),
            )
            errors, total = errors + edit_distance(wanted, got), total + len(wanted)
            if show and wanted != got:
                print(f"  wanted: {' '.join(wanted)}\n  heard:  {' '.join(got)}")
        return errors, total

    def _transcribe(self, windows: list[np.ndarray]) -> list[str]:
        if max(map(len, windows)) > 30 * RATE:
            raise SystemExit(
                f"{PER_WINDOW} of the sentences last over 30 s, which Whisper would cut"
            )
        texts = []
        for at in range(0, len(windows), 10):
            inputs = self._processor(
                windows[at : at + 10],
                sampling_rate=RATE,
                return_tensors="pt",
                return_attention_mask=True,
            )
            ids = self._model.generate(
                **inputs, language="en", task="transcribe", max_new_tokens=160
            )
            texts += self._processor.batch_decode(ids, skip_special_tokens=True)
        return texts

    def words(self, text: str) -> list[str]:
        for pattern, spelling in SAME.items():
            text = re.sub(pattern, spelling, text, flags=re.IGNORECASE)
        return self._processor.tokenizer.normalize(text).split()


def edit_distance(wanted: list[str], got: list[str]) -> int:
    row = list(range(len(got) + 1))
    for i, word in enumerate(wanted, 1):
        previous, row = row, [i]
        for j, other in enumerate(got, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + (word != other)))
    return row[-1]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("systems", nargs="*", default=["piper-alone", "default", "kokoro"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--priority", choices=["live", "batch"], default="live")
    parser.add_argument("--whisper", default="openai/whisper-base")
    parser.add_argument("--every", type=int, default=1, help="take only every Nth sentence")
    parser.add_argument("--seed", type=int, default=0, help="which draw of the voice's noise")
    parser.add_argument("--show", action="store_true", help="print what was misheard")


def run(args: argparse.Namespace, report: Report) -> None:
    lines = SENTENCES.read_text(encoding="utf-8").splitlines()
    # The file has plain prose first, then numbers, abbreviations and Markdown.
    kinds = {"prose": lines[: 120 : args.every], "written forms": lines[120 :: args.every]}
    sentences = [text for kind in kinds.values() for text in kind]
    judge = Judge(args.whisper)
    report.table("System", "Text", "Words wrong", "Share")
    for system in args.systems:
        if system == "piper-alone":
            clips = piper_alone(sentences, args.seed)
        else:
            clips = asyncio.run(pipeline(system, sentences, args))
        spoken = dict(zip(sentences, clips, strict=True))
        counts = {
            kind: judge.errors(texts, [spoken[text] for text in texts], args.show)
            for kind, texts in kinds.items()
        }
        counts["all"] = sum(c[0] for c in counts.values()), sum(c[1] for c in counts.values())
        for kind, (wrong, words) in counts.items():
            cells = f"{wrong} of {words}", f"{wrong / words:.1%}"
            report.row(system, kind, *cells, wrong=wrong, words=words)
