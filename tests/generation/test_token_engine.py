"""An outside talker on the shared loop."""

import asyncio
import os
import runpy
import signal
from pathlib import Path

import numpy as np
import pytest
import transformers

from omni_serve import AsyncOmni, TokenEngine
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.payload import per_request
from omni_serve.runtime.stage.worker import WINDOW_BYTES
from tests.models.causal_lm.test_causal_lm import generate, save
from tests.models.driving import build, drive

HERE = Path(__file__).parent
END = 0


def test_an_outside_talker_equals_generate_alone_in_a_batch_and_after_a_crash(tmp_path):
    model = save(tmp_path, "llama")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    decode = runpy.run_path(str(HERE / "tone_talker.py"))["decode"]
    texts = [["Hello there."], ["Is it far?", "It is near."], ["No."], ["A longer one than those."]]

    replies = {one: generate(model, tokenizer.encode(one), 24) for text in texts for one in text}

    def expected(sentences):
        return np.concatenate([decode(t) for one in sentences for t in replies[one] if t != 256])

    overrides = {
        "thinker": None,
        "talker.input.from": None,
        "talker.model": str(tmp_path),
        "talker.threads": 1,
        "talker.dtype": "float32",
        "talker.sampling": {"temperature": 0.0, "max_tokens": 24},
    }

    async def scenario():
        async with AsyncOmni(HERE / "tone_talker.yaml", overrides=overrides) as omni:

            def talker():
                return omni.health()["stages"][0]["replicas"][0]

            async def check(sentences, crash=False):
                audio = []
                async for delta in omni.stream(" ".join(sentences), verbatim=True):
                    if delta.audio is not None:
                        audio.append(delta.audio)
                        if crash and len(audio) == 1:
                            os.kill(talker()["pid"], signal.SIGKILL)
                np.testing.assert_array_equal(np.concatenate(audio), expected(sentences))

            for sentences in texts:
                await check(sentences)
            await asyncio.gather(*map(check, texts))
            paused = await omni.stream("No. [pause:2s] Hello there.", verbatim=True).result()
            parts = [expected(["No."]), np.zeros(48_000), expected(["Hello there."])]
            np.testing.assert_array_equal(paused.audio, np.concatenate(parts))
            # More audio than a stage may send ahead, so the crash comes in mid-stream.
            assert expected(texts[1] * 4).nbytes > 1.2 * WINDOW_BYTES
            await check(texts[1] * 4, crash=True)
            assert talker()["restarts"] == 1

    asyncio.run(scenario())


class Summing(TokenEngine):
    """Its scores depend on all that it has read, which only its state remembers."""

    outputs = {"codes": per_request(), "last": per_request()}
    end_tokens = (END,)
    context_length = 30

    def load(self):
        return self.forward

    def forward(self, tokens, states):
        for new, state in zip(tokens, states, strict=True):
            state["sum"] = state.get("sum", 0) + sum(new)
        return [np.random.default_rng(state["sum"]).normal(size=8) for state in states]

    def prompt(self, payload, request):
        return payload["prompt"]

    def chunk(self, payload, tokens, last):
        return {"codes": tokens[-1:], "last": [last]}


def summing(**sampling):
    return build(Summing, None, max_batch_tokens=4, sampling={"max_tokens": 6, **sampling})


INPUTS = [{"prompt": prompt} for prompt in ([3, 1, 4, 1, 5, 2, 6], [], [2], [2], [7, 7])]


def test_a_function_reads_each_token_once_and_an_input_ends_at_its_end_token_or_limit():
    expected, lasts = [], []
    for prompt in filter(None, (payload["prompt"] for payload in INPUTS)):
        reply = []
        while len(reply) < 6 and END not in reply:
            reply.append(np.random.default_rng(sum(prompt + reply)).normal(size=8).argmax())
        expected += reply
        lasts += [*[False] * (len(reply) - 1), True]
    (run,) = drive(summing(temperature=0.0), [INPUTS])
    assert (run.joined("codes"), run.joined("last")) == (expected, lasts)


def test_a_seed_decides_the_tokens_in_any_batch_and_each_input_draws_its_own():
    engine, batches = summing(), []
    alone = [run.marks for run in drive(engine, [INPUTS] * 3, batch=1, seed=[0, 1, 2])]
    together = drive(engine, [INPUTS] * 3, every=1, seed=[0, 1, 2], batches=batches)
    assert [run.marks for run in together] == alone and max(map(len, batches)) == 3
    assert len(set(map(tuple, alone))) == 3
    once, twice = drive(engine, [INPUTS[2:3], INPUTS[2:4]])
    assert twice.marks[: len(once.marks)] == once.marks != twice.marks[len(once.marks) :]
    assert not engine.backend.runner.states


def test_a_request_resumed_at_any_token_sends_exactly_what_was_missing():
    engine = summing(repetition_penalty=1.5)
    (whole,) = drive(engine, [INPUTS])
    assert END in whole.marks and whole.finish_reason == "length"
    for cut in range(1, len(whole.marks) + 1):
        (rest,) = drive(engine, [INPUTS], sent=whole.marks[:cut])
        assert (rest.chunks, rest.finish_reason) == (whole.chunks[cut:], "length")


def test_a_requests_sampling_is_for_the_stage_that_gives_text():
    short = {"sampling": {"max_tokens": 1}}
    assert len(drive(summing(), [INPUTS], **short)[0].marks) > 4
    assert len(drive(build(Summing, None, output="text"), [INPUTS], **short)[0].marks) == 4
    assert len(drive(summing(), [INPUTS], talker_sampling={"max_tokens": 1})[0].marks) == 4


@pytest.mark.parametrize(
    ("prompt", "message"), [([1] * 30, "context length is 30"), (["a"], "not a token id")]
)
def test_a_bad_prompt_is_refused_with_its_cause(prompt, message):
    with pytest.raises(InvalidRequest, match=message):
        drive(summing(), [[{"prompt": prompt}]])


def test_what_cannot_work_is_refused_at_the_start():
    with pytest.raises(ConfigError, match=r"sampling\.stop"):
        summing(stop="x")
    with pytest.raises(ConfigError, match="load must return a model or a function, not NoneType"):
        build(type("Forgetful", (Summing,), {"load": lambda self: None}), None)
