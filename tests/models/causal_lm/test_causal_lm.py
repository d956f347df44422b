import json
import threading
import time

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from omni_serve.engines import Job
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.models.causal_lm.engine import CausalLM
from omni_serve.types.query import Query
from omni_serve.types.request import Request
from tests.models.driving import build, drive

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}assistant:{{ opening }}"
)
SIZES = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 200,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 256,
}
PROMPTS = [[(7 * i + n) % 256 for i in range(n)] for n in (1, 30, 4, 17, 9, 2, 41, 12)]
GREEDY = {"temperature": 0.0, "max_tokens": 12}


def save(folder, family, **config):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **{**SIZES, **config})
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def generate(model, prompt, count=12, **options):
    ids = torch.tensor([prompt])
    reply = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return reply[0, len(prompt) :].tolist()


def tokens(prompts):
    return [[{"prompt_token_ids": prompt}] for prompt in prompts]


def say(text, **more):
    return [[{"messages": [{"role": "user", "content": text}], **more}]]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save(folder, "llama")


@pytest.fixture
def engine(llama):
    return build(CausalLM, llama[0], sampling={"max_tokens": 24})


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("family", "config", "batched"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("qwen3_moe", EXPERTS, True),
        ("mistral", {"sliding_window": 5}, True),
        ("hunyuan_v1_dense", {"head_dim": 8}, True),
        ("hunyuan_v1_moe", {"head_dim": 8, "num_experts": 4, "moe_topk": 2}, True),
        ("gemma2", {"head_dim": 8, "attn_implementation": "eager"}, False),
        ("llama", {"rope_parameters": DYNAMIC}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
        ("mamba", {}, False),
    ],
)
def test_greedy_replies_equal_generate_at_every_batch_size(tmp_path, family, config, batched):
    model = save(tmp_path, family, **config)
    expected = [generate(model, prompt) for prompt in PROMPTS]
    no_cache = {"prefix_cache_gib": 0}  # so that each batch size reads the prompts itself
    engine = build(CausalLM, tmp_path, sampling=GREEDY, max_batch_tokens=16, engine_args=no_cache)
    for size in (1, 3, 8):
        batches = []
        runs = drive(engine, tokens(PROMPTS), batch=size, every=1, batches=batches)
        assert [run.joined("token_ids") for run in runs] == expected
        assert max(map(len, batches)) == (size if batched else 1)
    runner = engine.backend.runner
    assert not (runner.pool.slots if batched else runner.caches) and not engine.output_processors
    twice = drive(build(CausalLM, tmp_path, sampling=GREEDY), tokens(PROMPTS[6:] * 2), batch=1)
    assert [run.joined("token_ids") for run in twice] == expected[6:] * 2


@pytest.mark.parametrize("config", [{}, {"sliding_window": 5}])
def test_in_a_small_pool_every_prompt_waits_its_turn_and_fits(tmp_path, config, monkeypatch):
    """The longest prompts are larger than the whole pool."""
    monkeypatch.setattr("omni_serve.generation.torch.runner.pool_size", lambda *_, **__: 28)
    monkeypatch.setattr("omni_serve.generation.torch.kv_cache.MAX_RESERVED_AHEAD", 2)
    model, batches = save(tmp_path, "mistral", **{"sliding_window": None, **config}), []
    engine = build(CausalLM, tmp_path, sampling=GREEDY, max_batch_tokens=16)
    runs = drive(engine, tokens(PROMPTS), batches=batches)
    assert [run.joined("token_ids") for run in runs] == [generate(model, p) for p in PROMPTS]
    assert 1 < len(batches[1]) < 8 and not engine.backend.runner.pool.slots


def test_a_device_samples_what_the_host_does(llama):
    engine = build(CausalLM, llama[0], sampling={"max_tokens": 10})
    inputs = [*tokens(PROMPTS[:3]), *say("Well?", json_schema={"type": "boolean"})]
    settings = [{}, {"temperature": 0.0}, {"top_p": 0.7, "repetition_penalty": 1.5}, {"top_k": 9}]
    settings[1] |= {"frequency_penalty": -2.0}
    settings[2] |= {"presence_penalty": -2.0}
    on_host = drive(engine, inputs, sampling=settings, seed=[1, 2, 3, 4])
    engine.backend.runner.samples_on_device = True
    assert drive(engine, inputs, sampling=settings, seed=[1, 2, 3, 4], every=1) == on_host


def test_the_repetition_penalty_equals_generates(llama, engine):
    (run,) = drive(engine, tokens(PROMPTS[1:2]), sampling={**GREEDY, "repetition_penalty": 3.0})
    assert run.joined("token_ids") == generate(llama[1], PROMPTS[1], repetition_penalty=3.0)
    assert run.joined("token_ids") != generate(llama[1], PROMPTS[1])


@pytest.mark.parametrize(("frequency", "presence"), [(2.0, 0.0), (0.0, -2.0), (-0.5, 2.0)])
def test_frequency_and_presence_count_the_reply_and_not_the_prompt(
    llama, engine, frequency, presence
):
    sampling = {**GREEDY, "frequency_penalty": frequency, "presence_penalty": presence}
    (run,) = drive(engine, tokens(PROMPTS[1:2]), sampling=sampling)
    with torch.no_grad():
        logits = llama[1](torch.tensor([PROMPTS[1] + run.marks])).logits[0, len(PROMPTS[1]) - 1 :]
    counts = torch.zeros(logits.shape[1])
    for row, token in zip(logits, run.marks, strict=False):
        assert token == (row - frequency * counts - presence * counts.sign()).argmax()
        counts[token] += 1
    assert run.marks != generate(llama[1], PROMPTS[1])


def test_a_seeded_reply_is_the_same_alone_and_in_a_batch(engine):
    prompts = tokens([PROMPTS[2]] * 4)
    alone = [run.marks for run in drive(engine, prompts, batch=1, seed=[0, 1, 2, 3])]
    assert [run.marks for run in drive(engine, prompts, every=2, seed=[0, 1, 2, 3])] == alone
    assert len(set(map(tuple, alone))) == 4


@pytest.mark.parametrize("cut", [1, 7, 24])
def test_a_resumed_reply_sends_exactly_what_was_missing(llama, cut):
    engine = build(CausalLM, llama[0], engine_args={"hidden_states": [1]})
    sampling = {"max_tokens": 24, "repetition_penalty": 1.5, "frequency_penalty": -2.0}
    (whole,) = drive(engine, say("Hi"), seed=5, sampling=sampling)
    (rest,) = drive(engine, say("Hi"), seed=5, sampling=sampling, sent=whole.marks[:cut])
    assert rest.finish_reason == whole.finish_reason == "length"
    for ours, theirs in zip(rest.chunks, whole.chunks[cut:], strict=True):
        np.testing.assert_allclose(
            ours.pop("hidden_states"), theirs.pop("hidden_states"), atol=1e-3
        )
        assert ours == theirs


def test_exported_states_are_the_models_own_however_the_prompt_is_cut(llama):
    args = {"hidden_states": [0, 1, -1]}
    engine = build(CausalLM, llama[0], sampling=GREEDY, max_batch_tokens=7, engine_args=args)
    for prompt, run in zip(PROMPTS, drive(engine, tokens(PROMPTS)), strict=True):
        with torch.no_grad():
            whole = torch.tensor([prompt + run.marks[:-1]])
            states = llama[1](whole, output_hidden_states=True).hidden_states
        expected = torch.stack([states[layer][0] for layer in (0, 1, -1)], 1)
        assert len(run.chunks[0]["hidden_states"]) == len(prompt)
        np.testing.assert_allclose(run.joined("hidden_states"), expected, atol=1e-3)


def test_a_stop_string_ends_the_reply_and_is_not_shown(engine):
    (whole,) = drive(engine, say("Hi"))
    assert whole.text == engine.tokenizer.decode(whole.marks)
    stop = whole.text[8:11]
    (run,) = drive(engine, say("Hi"), sampling={"stop": [stop]})
    assert (run.text, run.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")


def test_the_system_prompt_yields_to_the_requests_own(llama):
    chat = build(CausalLM, llama[0], system_prompt="Be brief").chat
    user = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    assert chat.render(Query.of({"messages": [user]})) == "system:Be brief\nuser:Hi\nassistant:"
    own = {"messages": [{"role": "system", "content": "Rhyme"}, user]}
    assert chat.render(Query.of(own)) == "system:Rhyme\nuser:Hi\nassistant:"


def test_a_stages_template_variables_yield_to_the_requests_own(llama):
    chat = build(CausalLM, llama[0], chat_template_kwargs={"opening": "Well"}).chat
    for own, end in ({}, "Well"), ({"other": 1}, "Well"), ({"opening": "So"}, "So"):
        assert chat.render(Query.of(say("Hi", chat_template_kwargs=own)[0][0])).endswith(end)
    with pytest.raises(ConfigError, match="cannot set tokenize"):
        build(CausalLM, llama[0], chat_template_kwargs={"tokenize": True})


def test_reasoning_that_the_template_opened_is_not_text(engine):
    (run,) = drive(engine, say("Hi", chat_template_kwargs={"opening": "<think>"}))
    assert run.text == "" and run.joined("reasoning")


def test_a_schema_binds_even_a_random_model(engine):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    (run,) = drive(engine, say("Hi", json_schema=schema))
    assert type(json.loads(run.text)["ok"]) is bool and run.finish_reason == "stop"


def test_a_long_prompt_is_prepared_while_others_step(engine, monkeypatch):
    free, encode = threading.Event(), engine.encode

    def slow(query):
        assert query.prompt_token_ids or free.wait(30)
        return encode(query)

    monkeypatch.setattr(engine, "encode", slow)
    engine.open(Job(Request(id="long"), frozenset({"text"})))
    engine.add("long", say("la " * 5000)[0][0])
    engine.end("long")
    (run,) = drive(engine, tokens(PROMPTS[:1]), sampling=GREEDY)
    assert run.finish_reason and not engine.ready("long")
    free.set()
    while not engine.ready("long"):
        time.sleep(0.001)
    assert "maximum context length" in str(engine.step(["long"]).failed["long"])
    engine.drop("long")


def test_a_required_tool_is_called(tmp_path):
    save(tmp_path, "llama", max_position_embeddings=1000)
    tools = [{"type": "function", "function": {"name": "ring"}}]
    (run,) = drive(build(CausalLM, tmp_path), say("Hi", tools=tools, tool_choice={"name": "ring"}))
    assert run.joined("tool_calls") == [{"name": "ring", "arguments": "{}"}]
    assert (run.text, run.finish_reason) == ("", "tool_calls")


def test_a_reply_ends_at_the_context_length(engine):
    (run,) = drive(engine, tokens([[1] * 197]))
    assert (len(run.marks), run.finish_reason) == (3, "length")


@pytest.mark.parametrize(
    ("inputs", "sampling", "message"),
    [
        (tokens([[1] * 200]), {}, "200 tokens.*context length is 200"),
        (tokens([[]]), {}, "no tokens"),
        (tokens([[257]]), {}, "257 is not a token id"),
        (tokens([[-1]]), {}, "-1 is not a token id"),
        (say("Hi"), {"top_p": 2.0}, "sampling.top_p"),
        (say("Hi", chat_template_kwargs={"chat_template": "x"}), {}, "cannot set chat_template"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(engine, inputs, sampling, message):
    with pytest.raises(InvalidRequest, match=message):
        drive(engine, inputs, sampling=sampling)
    engine.drop("0")
    assert drive(engine, say("Hi"))[0].finish_reason


def test_an_unusable_model_is_a_config_error(tmp_path):
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        build(CausalLM, tmp_path)
    save(tmp_path, "llama")
    with pytest.raises(ConfigError, match="names GPU 63"):
        build(CausalLM, tmp_path, devices="63")
    with pytest.raises(ConfigError, match="only 2 layers"):
        build(CausalLM, tmp_path, engine_args={"hidden_states": [3]})
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({**config, "num_hidden_layers": 3}))
    with pytest.raises(ConfigError, match="lacks 9 weights"):
        build(CausalLM, tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ConfigError, match="damaged"):
        build(CausalLM, tmp_path)


@pytest.mark.models
def test_the_default_model_equals_generate_in_a_batch():
    engine = build(CausalLM, CausalLM.default_model, sampling=GREEDY)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        CausalLM.default_model, dtype=torch.float32
    )
    inputs = [say(text)[0] for text in ("Hi", "What is the capital of France?", "Count to ten.")]
    runs = drive(engine, inputs, every=2)
    for (payload,), run in zip(inputs, runs, strict=True):
        prompt = engine.tokenizer.apply_chat_template(
            payload["messages"], add_generation_prompt=True, return_dict=False
        )
        assert run.joined("token_ids") == generate(model, prompt)
    assert "Paris" in runs[1].text and engine.backend.runner.batches
