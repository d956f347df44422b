"""What models make of a text's tags, and what its pauses count for."""

import asyncio
from unittest.mock import Mock

import numpy as np
import pytest

from omni_serve.client.stream import Stream
from omni_serve.engines import Abilities, Context
from omni_serve.engines.reading import strip_tags_and_respell
from omni_serve.payload import Chunk, codec
from omni_serve.text.frontend import NO_IPA
from omni_serve.text.spans import Pause
from omni_serve.types.request import Request
from omni_serve.types.voice import AllowedVoices
from stage_processors import cascade, qwen3_tts
from tests.engines_for_tests import split_words, write_pipeline
from tests.runtime.simulation import Simulation, assert_whole

ALLOWED = AllowedVoices(voices={"sky": "af_sky"}, blends=True, open=True)
TAGGED = 'Hi [pause:1s][voice:sky]<sub alias="Leigh">L.</sub> and [Jo](/dʒoʊ/).'


def processed(processor, abilities):
    context = Context(Request(id="a", allowed_voices=ALLOWED), abilities=abilities)
    return list(processor(Chunk({"text": TAGGED}, last=True), context)), context


def test_a_talker_that_declares_nothing_gets_plain_words_and_pauses():
    payloads, context = processed(cascade.thinker2talker, Abilities())
    assert [payload["text"] for payload in payloads] == ["Hi", "", "Leigh and Jo."]
    assert all(set(payload) == {"text", "pause", "words"} for payload in payloads)
    assert (payloads[1]["pause"], context.silence, len(context.warnings)) == (1, 1, 2)


def test_qwens_models_say_what_they_cannot_do():
    payloads, context = processed(qwen3_tts.thinker2talker, Abilities())
    assert payloads == [
        {"text": "Hi", "begins": True},
        {"text": "", "pause": 1},
        {"text": "Leigh and Jo.", "begins": True},
    ]
    warnings, request = [], Request(id="a", pronunciations={"hi": "Hello"})
    before, pause, after = strip_tags_and_respell(TAGGED, request, warnings.append)
    assert (before.strip(), after.strip()) == ("Hello", "Leigh and Jo.")
    assert pause == Pause("[pause:1s]", 1)
    assert set(warnings) == set(context.warnings) > {NO_IPA}


def pausing(chunk, context):
    context.silence = 0.5
    context.warn("it paused")
    return split_words(chunk, context)


def test_pauses_are_not_taken_for_speech_and_a_replay_counts_them_once(tmp_path):
    def learnt(overrides):
        simulation = Simulation(write_pipeline(tmp_path), overrides)
        client = simulation.submit("one two three four five six seven eight")
        for _ in range(6):
            simulation.turn()
        simulation.replicas[1].kill()
        simulation.settle()
        assert_whole(client)
        (branch,) = simulation.router.admission.branches.values()
        return branch.reply_seconds.value, client.warnings

    plain, _ = learnt({})
    paused, warnings = learnt({"talker.input.processor": f"{__name__}:pausing"})
    assert plain - paused == pytest.approx(0.5, abs=0.02)
    assert warnings == {"it paused"}


def test_audio_whose_rate_changes_with_the_voice_keeps_its_pitch_and_length():
    async def heard():
        stream = Stream(Mock(**{"submit.return_value.spoken": {}}), Request(id="a"), [], [])
        for rate in (22_050, 16_000, 24_000):
            tone = np.sin(2 * np.pi * 440 * np.arange(rate) / rate).astype(np.float32)
            stream.deliver("audio", codec.encode({"audio": tone, "sample_rate": rate}))
        stream.end("stop", None)
        return (await stream.result()).audio

    seconds = asyncio.run(heard()).reshape(3, 24_000)
    assert np.abs(np.fft.rfft(seconds)).argmax(axis=1).tolist() == [440] * 3
