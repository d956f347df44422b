"""The `vllm` engine on a real model, through real processes."""

import asyncio
import json
import sys

import psutil
import pytest
import torch
import transformers

from omni_serve import AsyncOmni
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading.checkpoint import checkpoint_folder
from tests.backends.vllm_stages import on_cpu, serving, text_only

pytestmark = pytest.mark.models

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "Tell a long story about a fox."
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
WORDS = {
    "type": "object",
    "properties": {"numbers": {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 12}},
    "required": ["numbers"],
}


@pytest.fixture(scope="module")
def folder():
    return checkpoint_folder(MODEL)


@pytest.fixture(scope="module")
def served(folder):
    overrides = {"thinker.max_batch_size": 3, "thinker.sampling.max_tokens": 12}
    with serving(*text_only(folder, **on_cpu(max_model_len=2048), **overrides)) as served:
        yield served


def test_greedy_replies_equal_transformers(served, folder):
    prompts = ["What is the capital of France?", STORY, "Say hi.", "Count to ten in German."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for prompt, result in zip(prompts, served.ask_all(prompts), strict=True):
        messages = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, do_sample=False, max_new_tokens=12)[0, length:].tolist()
        assert (result.token_ids, result.prompt_tokens) == (tokens, length)
        assert result.text == tokenizer.decode(tokens, skip_special_tokens=True)
        assert result.finish_reason == ("stop" if tokens[-1] == 2 else "length")


def test_a_seed_decides_the_reply(served):
    prompts = [{"prompt": STORY, "seed": seed} for seed in (1, 1, 2**63 - 1)]
    first, same, other = served.ask_all(prompts, sampling={"temperature": 1.5})
    assert first.token_ids == same.token_ids != other.token_ids


def test_a_stop_string_ends_the_reply(served):
    whole = served.ask(STORY).text
    stop = whole.split()[3]
    result = served.ask(STORY, sampling={"stop": [stop]})
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")


def test_a_reply_follows_its_schema(served):
    result = served.ask({"prompt": "Name a city.", "json_schema": CITY})
    assert json.loads(result.text)["city"] in ("Oslo", "Lima")
    assert result.finish_reason == "stop"


def test_json_is_closed_before_the_tokens_run_out(served):
    schema = {"type": "object", "properties": {"story": {"type": "string"}}, "required": ["story"]}
    result = served.ask({"prompt": STORY, "json_schema": schema}, sampling={"max_tokens": 10})
    assert json.loads(result.text)["story"] and result.finish_reason == "length"


def test_a_required_tool_is_called(served):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    prompt = {
        "prompt": "Is it raining in Oslo?",
        "tools": tools,
        "tool_choice": {"name": "weather"},
    }
    result = served.ask(prompt, sampling={"max_tokens": 80})
    (call,) = result.tool_calls
    assert call["name"] == "weather" and json.loads(call["arguments"])["city"] in ("Oslo", "Lima")
    assert (result.text, result.finish_reason) == ("", "tool_calls")


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_token_ids": [5] * 2048}, "maximum context length is 2048"),
        ({"prompt_token_ids": [10**6]}, "not a token id"),
        ({"prompt": "Hi", "json_schema": {"type": "colour"}}, "cannot follow the schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "data": b"x"}]}]}, "image"),
    ],
)
def test_bad_input_is_refused_with_its_cause(served, prompt, message):
    with pytest.raises(InvalidRequest, match=message):
        served.ask(prompt)


def test_cancelled_requests_give_up_their_places_in_vllm(served):
    """vLLM runs three at once, so a fourth would wait for a thousand steps of the others."""
    schema = {"type": "array", "items": {"const": 1}, "minItems": 600}

    async def begin():
        prompt = {"prompt": "Ones.", "json_schema": schema}
        async with served.omni.stream(prompt, sampling={"max_tokens": 1900}) as stream:
            async for _ in stream:
                return

    def cpu_seconds():
        return sum(sum(child.cpu_times()[:2]) for child in served.children())

    async def begin_three():
        await asyncio.gather(begin(), begin(), begin())

    served.run(begin_three())
    before = cpu_seconds()
    assert served.ask("Say hi.").text
    # The work done, not the time taken: 1,800 more steps would cost a minute or more.
    assert cpu_seconds() - before < 15


def test_replies_go_on_after_vllm_dies(served):
    prompts = [STORY, {"prompt": "Some numbers.", "json_schema": WORDS}]
    plain = {"max_tokens": 40}
    penalised = plain | {"frequency_penalty": -2.0, "presence_penalty": -2.0}
    expected = [*served.ask_all(prompts, sampling=plain), served.ask(STORY, sampling=penalised)]
    assert expected[0].token_ids != expected[2].token_ids
    begun = asyncio.Barrier(len(expected) + 1)

    async def read(prompt, sampling=plain):
        tokens = []
        async with served.omni.stream(prompt, sampling=sampling) as stream:
            async for delta in stream:
                if not tokens:
                    await begun.wait()
                tokens += delta.token_ids
        return tokens

    async def crash():
        (core,) = [child for child in served.children() if "EngineCor" in child.name()]
        await begun.wait()
        psutil.Process(core.pid).kill()

    async def both():
        return await asyncio.gather(crash(), *map(read, prompts), read(STORY, penalised))

    assert served.run(both())[1:] == [result.token_ids for result in expected]
    assert served.thinker["restarts"] == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"thinker.python": sys.executable}, r"pip install '\.\[vllm\]'"),
        ({"thinker.engine_args.max_model_length": 9}, "Did you mean max_model_len"),
    ],
)
def test_a_start_that_cannot_work_says_how_to_mend_it(folder, overrides, message):
    with pytest.raises(ConfigError, match=message):
        asyncio.run(AsyncOmni(*text_only(folder, **on_cpu() | overrides)).start())
