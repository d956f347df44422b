"""The shipped Qwen pipelines through real processes, against transformers' generate()."""

import asyncio

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from omni_serve import AsyncOmni
from omni_serve.errors import PayloadError, StageError
from tests.models.qwen.reference import CASES


@pytest.fixture(scope="module")
def served(reference):
    thinker = "tests.models.qwen.faulty:" + ("Qwen3" if reference.is_qwen3 else "Qwen25")
    omni = AsyncOmni(reference.pipeline(**{"thinker.engine": thinker}))
    with asyncio.Runner() as runner:
        runner.run(omni.start())
        yield omni, runner.run
        runner.run(omni.close())


async def ask(omni, index, **options):
    messages, voice = CASES[index]
    async with omni.stream({"messages": messages}, voice=voice, seed=0, **options) as stream:
        return await stream.result()


def check(result, expected):
    assert result.token_ids == expected.tokens
    assert expected.audio.std() > 0.01
    np.testing.assert_allclose(result.audio, expected.audio, atol=1e-4)


def batches(omni, stage):
    """How many steps the stage has made, and the sum of their sizes."""
    values = {
        sample.name: sample.value
        for family in text_string_to_metric_families(omni.metrics().decode())
        for sample in family.samples
        if sample.labels.get("stage") == stage
    }
    return np.array([values.get(f"omni_stage_batch_size_{end}", 0) for end in ("count", "sum")])


@pytest.mark.parametrize("at_once", [1, 3, 8])
def test_staggered_requests_equal_generate(reference, served, at_once):
    omni, run = served
    before = batches(omni, "talker")
    # On a busy machine, listeners would be let in one at a time.
    priority = "live" if at_once == 1 else "batch"

    async def crowd():
        room = asyncio.Semaphore(at_once)

        async def one(index):
            await asyncio.sleep(0.005 * index)
            async with room:
                return await ask(omni, index, priority=priority)

        return await asyncio.gather(*map(one, range(len(CASES))))

    for index, result in enumerate(run(crowd())):
        check(result, reference.case(index))
    steps, requests = batches(omni, "talker") - before
    assert (requests > steps) == (at_once > 1)


@pytest.mark.parametrize(
    ("id", "error", "message"),
    [
        (
            "forgotten",
            PayloadError,
            "'thinker', request forgotten: field 'tts_bos_embed' is missing",
        ),
        ("too-large", StageError, "thinker.*out of memory"),
    ],
)
def test_a_fault_costs_only_its_own_request(reference, served, id, error, message):
    omni, run = served

    async def three():
        names = {0: None, 7: id, 3: None}
        asks = (ask(omni, case, request_id=name, priority="batch") for case, name in names.items())
        return await asyncio.gather(*asks, return_exceptions=True)

    first, failure, third = run(three())
    with pytest.raises(error, match=message):
        raise failure
    check(first, reference.case(0))
    check(third, reference.case(3))


def test_text_alone_does_no_audio_work_and_a_cut_reply_says_so(reference, served):
    omni, run = served
    before = batches(omni, "talker")
    result = run(ask(omni, 0, modalities=["text"], sampling={"max_tokens": 3}))
    assert (result.token_ids, result.audio) == (reference.case(0).tokens[:3], None)
    assert result.finish_reason == "length"
    assert (batches(omni, "talker") == before).all()


def test_verbatim_text_is_spoken_in_the_voice_asked_for(served):
    omni, run = served

    async def read(voice):
        async with omni.stream("Red door.", verbatim=True, voice=voice, seed=0) as stream:
            return await stream.result()

    onyx, ethan, nova = (run(read(voice)) for voice in ("onyx", "Ethan", "nova"))
    assert onyx.text == "Red door." and onyx.audio.std() > 0.01
    np.testing.assert_allclose(onyx.audio, ethan.audio, atol=1e-4)
    assert onyx.audio.shape != nova.audio.shape or np.abs(onyx.audio - nova.audio).max() > 0.01


def test_pauses_in_verbatim_text_are_silence_between_its_parts(served):
    omni, run = served

    async def read(text):
        return await omni.stream(text, verbatim=True, seed=0).result()

    first = run(read("Red door.")).audio
    result = run(read("[pause:0.5s]Red door. [pause:2s] Red door.[pause:250ms]"))
    before, spoken, between, rest = np.split(result.audio, np.cumsum([12_000, len(first), 48_000]))
    np.testing.assert_allclose(spoken, first, atol=1e-4)
    assert not (before.any() or between.any() or rest[-6_000:].any() or result.warnings)
    assert rest[:500].any() and rest[-6_500:-6_000].any()


def test_text_in_pieces_is_read_as_the_whole_is(served):
    omni, run = served

    async def pieces():
        for piece in ("Re", "d do", "or."):
            yield piece

    async def read(text):
        return await omni.stream(text, verbatim=True, seed=0).result()

    np.testing.assert_allclose(run(read(pieces())).audio, run(read("Red door.")).audio, atol=1e-4)
