"""The trial of released weights: the shipped pipeline reads sentences, and Whisper scores them."""

import asyncio
import io
from pathlib import Path

import numpy as np
import soundfile
import soxr

from omni_serve import AsyncOmni
from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import read_json
from omni_serve.voices.request import GivenVoice
from scripts.bench.intelligibility import RATE, SENTENCES, Judge
from scripts.gpu.timing import QUESTION, Load
from scripts.gpu.trial import PATIENCE_SECONDS, Trial

PIPELINES = {
    "qwen3_tts": "qwen3-tts",
    "qwen3_omni_moe": "qwen3-omni",
    "qwen2_5_omni": "qwen2.5-omni",
}
"""By the `model_type` in a checkpoint's config.json."""
MAX_WRONG_WORDS = 0.1
"""Clear speech scores a few percent, mostly Whisper's own errors, and noise scores 100%."""
MAX_CLIP_SECONDS = 29
RECORDED_TEXT = "The morning train leaves the old station at a quarter past nine, rain or shine."
DESCRIPTION = "A calm, clear adult voice."


async def run(trial: Trial) -> None:
    args = trial.args
    config = args.config or _pipeline_for(args.model)
    sentences = SENTENCES.read_text().splitlines()[: 4 if trial.tiny else 24]
    args.output.mkdir(parents=True, exist_ok=True)
    judge = Judge(args.whisper)  # If it cannot be had, say so before the large download.
    clips = []
    answer = None
    async with trial.pipeline(config, args.model, {}, start_seconds=None) as omni:
        voice = args.voice or await _choose_voice(omni)
        with trial.attempt("The sentences are spoken"):
            spoken = [
                _speak(omni, text, voice, seed, args.output / f"{seed:02}.wav", verbatim=True)
                for seed, text in enumerate(sentences)
            ]
            clips = await asyncio.gather(*spoken)
        if config.endswith("-omni"):
            with trial.attempt("A question is answered aloud"):
                path = args.output / "answer.wav"
                answer = await _speak(omni, QUESTION, voice, 0, path, verbatim=False)
        await Load(trial, omni, config, sentences, voice).time_all()
    trial.figure("The speech is in", str(args.output))

    if clips:
        _score(trial, "Whisper hears the sentences", judge, clips)
    if answer:
        _score(trial, "Whisper hears the answer that the thinker wrote", judge, [answer])


def _pipeline_for(model: str) -> str:
    folder = hub.fetch(model, "config.json").parent
    model_type = read_json(str(folder), "config.json").get("model_type")
    if model_type not in PIPELINES:
        raise ConfigError(f"{model} is a {model_type} model. Name its pipeline with --config")
    return PIPELINES[model_type]


async def _choose_voice(omni: AsyncOmni) -> GivenVoice:
    """The model's own voice, a described one, or else a clone of Piper's."""
    registry = omni.voice_registry
    if registry.can_speak(None):
        return None
    if "description" in registry.kinds:
        return {"instructions": DESCRIPTION}
    piper = AsyncOmni("default")
    await piper.start(("talker", "vocoder"), warm_up=False)
    try:
        result = await piper.stream(RECORDED_TEXT, verbatim=True, seed=0).result()
    finally:
        await piper.close()
    recording = io.BytesIO()
    soundfile.write(recording, result.audio, result.sample_rate, format="WAV")
    return {"ref_audio": recording.getvalue(), "ref_text": RECORDED_TEXT}


async def _speak(
    omni: AsyncOmni, prompt: str, voice: GivenVoice, seed: int, path: Path, *, verbatim: bool
) -> tuple[str, np.ndarray]:
    """Save one reply. Returns its text, and its samples at Whisper's rate."""
    stream = omni.stream(prompt, verbatim=verbatim, voice=voice, seed=seed, priority="batch")
    result = await asyncio.wait_for(stream.result(), PATIENCE_SECONDS)
    soundfile.write(path, result.audio, result.sample_rate)
    clip = soxr.resample(result.audio, result.sample_rate, RATE)
    text = prompt if verbatim else result.text
    return text, clip[: MAX_CLIP_SECONDS * RATE]


def _score(trial: Trial, title: str, judge: Judge, clips: list[tuple[str, np.ndarray]]) -> None:
    counts = [judge.errors([text], [clip], show=True) for text, clip in clips]
    num_wrong, num_words = np.sum(counts, axis=0)
    found = f"{num_wrong} of {num_words} words are wrong: {num_wrong / num_words:.1%}"
    trial.check(title, num_wrong <= MAX_WRONG_WORDS * num_words, found)
