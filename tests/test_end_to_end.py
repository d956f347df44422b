"""The default pipeline with its real weights, as a user runs it."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile

from omni_serve import AsyncOmni
from tests.listening import transcribe, word_error_rate

pytestmark = pytest.mark.models

ROOT = Path(__file__).parents[1]
QUESTIONS = [
    "Why do cats purr?",
    "Hi",
    "Name a fruit that is good for baking, and say why you would choose that one over the rest.",
    "What is the capital of France?",
    "How do I boil an egg?",
    "Tell me about the moon.",
    "What colour is grass?",
    "Is it wise to run before breakfast?",
]


def test_each_wav_speaks_its_own_reply_and_the_thinker_batches(tmp_path):
    prompts, out = ROOT / "examples/prompts.txt", tmp_path / "out"
    command = [sys.executable, ROOT / "scripts/end2end.py", "--output-wav", out, "-v", "--seed=1"]
    command += ["--query-type", "text", "--txt-prompts", prompts]
    command += ["--set=thinker.max_batch_size=3", "--set=thinker.sampling.max_tokens=40"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "thinker: batch of 3" in done.stderr
    rows = [json.loads(line) for line in (out / "manifest.jsonl").read_text().splitlines()]
    replies = [row["text"] for row in sorted(rows, key=lambda row: row["index"])]
    for n, reply in enumerate(replies):
        assert reply.strip() in (out / f"{n:05}.txt").read_text()
        heard = transcribe(*soundfile.read(out / f"output_{n}.wav"))
        errors = [word_error_rate(other, heard) for other in replies]
        assert errors.pop(n) < 0.25 and min(errors) > 0.6, (reply, heard)


@pytest.fixture(scope="module")
def exact():
    """A float32 pipeline, and a way to run coroutines on its loop."""
    overrides = {"thinker.dtype": "float32", "thinker.sampling.max_tokens": 20}
    with asyncio.Runner() as runner:
        omni = AsyncOmni("default", overrides=overrides)
        runner.run(omni.start())
        try:
            yield omni, runner.run
        finally:
            runner.run(omni.close())


async def together(omni, numbers, **options):
    streams = [omni.stream(QUESTIONS[n], seed=n, priority="batch", **options) for n in numbers]
    return await asyncio.gather(*(stream.result() for stream in streams))


def test_a_seeded_request_is_the_same_at_batch_sizes_1_3_and_8(exact):
    omni, run = exact
    alone = [run(together(omni, [n]))[0] for n in range(3)]
    for size in (3, 8):
        for solo, batched in zip(alone, run(together(omni, range(size))), strict=False):
            assert batched.token_ids == solo.token_ids
            assert np.abs(solo.audio).max() > 0.1
            np.testing.assert_array_equal(batched.audio, solo.audio)
    counts = dict(line.rsplit(" ", 1) for line in omni.metrics().decode().splitlines())
    up_to = 'omni_stage_batch_size_bucket{{le="{}",stage="thinker"}}'.format
    assert float(counts[up_to(8.0)]) > float(counts[up_to(6.0)])


def test_the_pipeline_holds_under_two_and_a_half_gigabytes(exact):
    pids = [
        replica["pid"] for stage in exact[0].health()["stages"] for replica in stage["replicas"]
    ]
    assert sum(psutil.Process(pid).memory_info().rss for pid in pids) < 2.2e9


def test_every_stage_can_die_in_mid_reply_without_changing_a_sample(exact):
    omni, run = exact
    prompt = "Tell me a story in short sentences."
    options = {"seed": 3, "sampling": {"max_tokens": 60}}

    async def disturbed():
        victims, audio, tokens = omni.health()["stages"], [], []
        async for delta in omni.stream(prompt, **options):
            tokens += delta.token_ids
            if delta.audio is not None:
                audio.append(delta.audio)
                if victims:
                    os.kill(victims.pop()["replicas"][0]["pid"], signal.SIGKILL)
        assert not victims
        return tokens, np.concatenate(audio)

    async def calm():
        return await omni.stream(prompt, **options).result()

    expected, (tokens, audio) = run(calm()), run(disturbed())
    assert tokens == expected.token_ids
    np.testing.assert_array_equal(audio, expected.audio)
    assert all(stage["replicas"][0]["restarts"] == 1 for stage in omni.health()["stages"])


def test_text_in_pieces_is_spoken_from_its_first_clause_and_sounds_as_the_whole(exact):
    omni, run = exact
    first, rest = "As you may know, ", "it costs $5. Dr. Kim paid 2.5 times that.\n\nThe end"

    async def read(draw):
        heard, audio = asyncio.Event(), []

        async def pieces():
            for text in (first, rest):
                while text:
                    size = draw.integers(9)
                    yield text[:size]
                    text = text[size:]
                    await asyncio.sleep(draw.choice([0, 0.02]))
                await heard.wait()

        async for delta in omni.stream(pieces(), verbatim=True, modalities=["audio"], seed=1):
            heard.set()
            audio.append(delta.audio)
        return np.concatenate([part for part in audio if part is not None])

    async def one_piece():
        yield first + rest

    async def whole():
        return await omni.stream(one_piece(), verbatim=True, seed=1).result()

    expected = run(whole()).audio
    for seed in range(3):
        np.testing.assert_allclose(run(read(np.random.default_rng(seed))), expected, atol=1e-4)
