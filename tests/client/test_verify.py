"""`Omni.verify` with the real Piper and Whisper, on speech that was spoilt in each way."""

from dataclasses import replace

import numpy as np
import pytest

from omni_serve import AsyncOmni, Omni
from omni_serve.audio import encode
from omni_serve.batch.settings import RunSettings, stages_for
from omni_serve.errors import InvalidRequest
from omni_serve.pipeline.routes import Routes
from omni_serve.voices.request import VoiceRequest

TEXT = "Siobhan paid $12.50 in 1906, and carried the heavy trunk down to the harbour alone."
RATE = 24_000
WITHOUT_THINKER = {"thinker": None, "talker.input.from": None}


@pytest.fixture(scope="module")
def omni():
    with Omni("default", overrides=WITHOUT_THINKER, verify=True) as omni:
        yield omni


@pytest.fixture(scope="module")
def sound(omni):
    return next(omni.generate(TEXT, verbatim=True, seed=1))


@pytest.mark.models
@pytest.mark.parametrize("kind", ["missing", "repeated", "ending", "silence", "invented"])
def test_each_kind_of_fault_is_found_at_its_place(omni, sound, kind):
    starts = {word.text: round(word.start * RATE) for word in sound.words}
    start = starts["carried"]
    end = starts["down"]
    audio = sound.audio
    noise = np.random.default_rng(0).normal(0, 0.03, 3 * RATE).astype(np.float32)
    parts = {
        "missing": [audio[:start], audio[end:]],
        "repeated": [audio[:end], audio[start:]],
        "ending": [audio[:start]],
        "silence": [audio[:start], noise / 100, audio[start:]],
        "invented": [audio[:start], noise, audio[start:]],
    }
    (fault,) = omni.verify(replace(sound, audio=np.concatenate(parts[kind]))).faults
    assert fault.kind == kind
    assert abs(fault.start - start / RATE) < 2


@pytest.mark.models
def test_sound_speech_has_no_fault_at_any_speed_or_with_a_pause(omni, sound):
    assert omni.verify(sound).faults == []
    text = "The sea was calm. [pause:3s] Nobody spoke for an hour."
    for speed in (0.5, 2):
        result = next(omni.generate(text, verbatim=True, seed=1, speed=speed))
        assert omni.verify(result, speed=speed).faults == []
    untagged = omni.verify(result, text.replace("[pause:3s]", ""), speed=2)
    assert [fault.kind for fault in untagged.faults] == ["silence"]


@pytest.mark.models
def test_a_file_is_checked_against_the_text_that_is_given(omni, sound):
    wav = encode.wav((sound.audio * 32767).astype("<i2").tobytes(), RATE)
    assert omni.verify(wav, TEXT).faults == []
    assert omni.verify(wav, TEXT, language="British English").faults == []
    (fault,) = omni.verify(encode.wav(bytes(RATE), RATE), "Oh.").faults
    assert (fault.kind, fault.expected) == ("missing", "Oh.")
    with pytest.raises(InvalidRequest, match="needs the text"):
        omni.verify(wav)


def test_the_added_stage_does_not_change_how_a_voice_is_cloned():
    omni = AsyncOmni("qwen3-tts", verify=True)
    voice = omni.voice_registry.resolve(VoiceRequest(name="./me.wav"))
    stages = stages_for(voice, RunSettings(("audio",), verbatim=True), Routes(omni.pipeline))
    assert voice.untranscribed and "transcript" in omni.outputs
    assert stages == {"talker", "vocoder"}


@pytest.mark.models
def test_a_transcript_in_another_script_is_no_verdict(omni, sound):
    with pytest.raises(InvalidRequest, match="Devanagari text in Latin letters"):
        omni.verify(sound, "आज मौसम बहुत अच्छा है")
