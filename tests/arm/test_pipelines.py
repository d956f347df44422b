"""The default pipeline, Kokoro and Whisper on ARM, with real weights and through the command.

The texts are short, because emulation is slow.
"""

import json
from functools import cache

import pytest
import soundfile

from scripts.bench.support.kokoro_quality import log_mel_distance, through_opus
from tests.arm.machines import ARM_CPUS, ROOT, needs_arm, relative_error, run_python
from tests.models.kokoro.voice_files import fetch_voices

PATIENCE_SECONDS = 3_600

pytestmark = [
    needs_arm,
    pytest.mark.models,
    pytest.mark.timeout(PATIENCE_SECONDS),
    pytest.mark.parametrize("cpu", ARM_CPUS),
]


def omni_serve(cpu, *arguments):
    patience = f"--set=supervision.step_seconds={PATIENCE_SECONDS}"
    return run_python(cpu, "-m", "omni_serve", *arguments, patience, "--verbose")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pipelines")


@pytest.fixture(scope="module")
def kokoro_voices(folder):
    return fetch_voices(folder)


@cache
def answer(cpu, folder):
    prompts = folder / "question.txt"
    prompts.write_text("What is the capital of France?")
    output = folder / f"answer-{cpu}"
    flags = [f"--txt-prompts={prompts}", f"--output-wav={output}", "--seed=1"]
    flags += ["--set=thinker.sampling.temperature=0", "--set=thinker.sampling.max_tokens=7"]
    omni_serve(cpu, "run", *flags)
    return (output / "00000.txt").read_text(), soundfile.read(output / "output_0.wav")[0]


@cache
def read_with_kokoro(cpu, folder, voices):
    output = folder / f"kokoro-{cpu}.wav"
    flags = ["--config=kokoro", f"--set=talker.engine_args.voices={voices}", "--seed=1"]
    omni_serve(cpu, "say", "Hello.", f"--output={output}", *flags)
    return soundfile.read(output, dtype="float32")[0]


@cache
def transcribe(cpu):
    # `auto` also gives int8, but it asks torch a question that the release on ARM cannot answer.
    flags = ["--model=openai/whisper-tiny", "--set=listener.dtype=int8", "--format=json"]
    return json.loads(omni_serve(cpu, "transcribe", ROOT / "tests/french.ogg", *flags))


def test_the_default_pipeline_gives_the_same_answer_and_sound(cpu, folder):
    expected_text, expected_audio = answer("x86", folder)
    text, audio = answer(cpu, folder)
    assert "Paris" in text
    assert text == expected_text
    assert relative_error(audio, expected_audio) < 0.01


def test_kokoro_sounds_nearer_to_x86_than_opus_does(cpu, folder, kokoro_voices):
    """The model reads the phase of rounding errors in its source signal, which ONNX Runtime makes.

    Even on x86, changing that signal's last bit moves the samples by 2%, so spectra are compared.
    """
    expected = read_with_kokoro("x86", folder, kokoro_voices)
    audio = read_with_kokoro(cpu, folder, kokoro_voices)
    assert len(audio) == len(expected)
    assert log_mel_distance(audio, expected) < log_mel_distance(through_opus(expected), expected)


def test_whisper_hears_the_same_words(cpu):
    expected = transcribe("x86")
    heard = transcribe(cpu)
    assert "grande maison" in heard["text"]
    assert heard["text"] == expected["text"]
    assert heard["language"] == expected["language"]
