import json
import os
import random
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from onnx import TensorProto, helper

from omni_serve.generation.int8.prefix_cache import PrefixCache
from omni_serve.generation.int8.runner import Int8Runner
from omni_serve.generation.runner import Feed
from omni_serve.kernels.code import I8, I32, Code
from omni_serve.kernels.int8 import layout
from omni_serve.kernels.int8.target import Target
from omni_serve.kernels.llama import checkpoint, forward, packing
from omni_serve.kernels.llama.checkpoint import Architecture, Unsupported, read_tokenizer
from omni_serve.kernels.quantize import LARGEST_ACTIVATION, codes
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.loading.onnx.builder import Builder
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.causal_lm.engine import CausalLM
from tests.models.driving import build, drive

TINY = {
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


pytestmark = pytest.mark.usefixtures("graphs")


def load(folder, threads=2):
    return Int8Runner(Architecture.read(str(folder)), str(folder), threads)


def tiny(kind, folder, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **{**TINY, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data = torch.randn_like(weight) * 0.1 + ("norm" in name)
    model.save_pretrained(folder)
    return model, load(folder)


def logits_alone(runner, tokens):
    runner.open("solo", tokens[:1], 0, False)
    rows = [runner.forward([Feed("solo", n, [t], True)]).logits[0] for n, t in enumerate(tokens)]
    runner.drop("solo")
    return np.array(rows)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {"intermediate_size": 127}),
        ("qwen3", {"head_dim": 128, "num_attention_heads": 4, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 48, "num_attention_heads": 7, "num_key_value_heads": 1}),
    ],
)
def test_logits_follow_transformers(kind, changes, tmp_path):
    model, runner = tiny(kind, tmp_path, **changes)
    tokens = random.Random(0).choices(range(200), k=20)
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert np.linalg.norm(logits_alone(runner, tokens) - expected) < 0.05 * np.linalg.norm(expected)


def test_a_request_is_untouched_by_batches_chunks_threads_and_cached_prefixes(tmp_path):
    _, runner = tiny("llama", tmp_path)
    rng = random.Random(1)
    start = rng.choices(range(200), k=19)
    texts = {str(n): [*start, *rng.choices(range(200), k=20 * n + 9)] for n in range(11)}
    expected = {id: logits_alone(runner, tokens) for id, tokens in texts.items()}
    runner.open("first", [*start, 10], 0, False)
    runner.forward([Feed("first", 0, [*start, 10], True)])
    at = {id: runner.open(id, tokens[:24], 0, False) for id, tokens in texts.items()}
    assert min(at.values()) >= len(start)
    while at:
        ids = rng.sample(sorted(at), rng.randint(1, len(at)))
        feeds = [
            Feed(
                id, at[id], texts[id][at[id] :][: rng.choice([1, 1, 2, 5, 35])], rng.random() < 0.8
            )
            for id in ids
        ]
        runner.use_threads(rng.randint(1, 2))
        sampled = [feed for feed in feeds if feed.sample]
        for feed, row in zip(sampled, runner.forward(feeds).logits, strict=True):
            np.testing.assert_array_equal(row, expected[feed.id][feed.end - 1])
        for feed in feeds:
            at[feed.id] = feed.end
            if feed.end == len(texts[feed.id]):
                runner.drop(feed.id)
                del at[feed.id]


def test_a_position_past_the_context_is_refused(tmp_path):
    _, runner = tiny("llama", tmp_path)
    runner.open("a", [1], 0, False)
    with pytest.raises(ValueError, match="past the model's context"):
        runner.forward([Feed("a", 256, [1], True)])


@pytest.mark.parametrize("products", ["portable", "avx512vnni", "dotprod"])
def test_every_kind_of_product_gives_the_same_logits_at_the_bounds(products, tmp_path, monkeypatch):
    """Rows of the head that equal a state make every group's sum as large as it can be."""
    model, _ = tiny("llama", tmp_path, tie_word_embeddings=True)
    for name, weight in model.named_parameters():
        if "norm" in name or "o_proj" in name or "down_proj" in name:
            weight.data.fill_(float("norm" in name))
    embeddings = model.model.embed_tokens.weight.data
    embeddings[:96], embeddings[96:192] = torch.eye(96), -torch.eye(96) - torch.eye(96).roll(1, 1)
    model.save_pretrained(tmp_path)

    def logits():
        runner, ids = load(tmp_path), [str(n) for n in range(199)]
        for id in ids:
            runner.open(id, [int(id)], 0, False)
        return runner.forward([Feed(id, 0, [int(id)], True) for id in ids]).logits

    own, here, external = logits(), Target.here(), Code.external

    def emulated(code, name, result, *operands):
        """As the manuals define these instructions."""
        if not (how := "zext" if "vpdpbusd" in name else "sext" if "sdot" in name else ""):
            return external(code, name, result, *operands)
        total, a, b = operands
        a, b = (one.bits(I8, 4 * total.lanes) for one in (a, b))
        each = a.to(I32, how) * b.to(I32, "sext")
        return sum((each.pick(range(n, each.lanes, 4)) for n in range(4)), total)

    monkeypatch.setattr(Code, "external", emulated)
    monkeypatch.setattr(Target, "products", products)
    monkeypatch.setattr(Target, "rows", 12)
    other = replace(here, features=here.features[::-1])  # for a key of its own
    monkeypatch.setattr(Target, "here", lambda: other)
    np.testing.assert_array_equal(own, logits())


def test_weights_keep_their_bounds():
    matrix = np.random.default_rng(0).normal(size=(48, 128)).astype(np.float32)
    matrix[0], matrix[1], matrix[2] = 1, 0, np.arange(128) == 3
    signed = layout.codes(matrix)[0].astype(int)
    assert np.abs(signed).max() == layout.LARGEST_WEIGHT
    assert np.square(signed.reshape(-1, 4, 2, 2)).sum(axis=(1, 3)).max() <= layout.WEIGHTS_NORM**2


@pytest.mark.parametrize(
    ("triple", "name", "features", "instruction"),
    [
        ("x86_64-linux-gnu", "znver4", "+avx2 +avx512f +avx512vnni +f16c", "62 .. .. 4. 50"),
        ("x86_64-linux-gnu", "alderlake", "+avx2 +avxvnni +f16c", "c4 .. .[5d] 50"),
        ("aarch64-linux-gnu", "neoverse-n1", "+dotprod", ".. 9[4-7] [89]. 4e"),
    ],
)
def test_other_processors_get_their_dot_product(triple, name, features, instruction, tmp_path):
    cpu = Target(triple, name, tuple(features.split()))
    compiled = cpu.compile(forward.Forward(Architecture.read(write_config(tmp_path)), cpu).source())
    assert len(re.findall(instruction, compiled.hex(" "))) >= 16


@pytest.mark.parametrize("tokens", [1, 7])
def test_the_largest_activations_saturate_no_sum(tokens):
    matrix = np.random.default_rng(0).normal(size=(48, 128)).astype(np.float32)
    matrix[0], matrix[1] = 1, -1
    weights, _ = codes(matrix)
    pairs = weights[0::2].astype(int) + weights[1::2]
    top = 2 * LARGEST_ACTIVATION
    assert top * np.abs(pairs).max() < 2**15  # what follows cannot fail on a CPU with VNNI
    probe, value = Builder(), helper.make_tensor_value_info
    total = probe.op("MatMulInteger", "x", probe.weight(weights))
    model = probe.assemble(
        [value("x", TensorProto.UINT8, None)], [value(total, TensorProto.INT32, None)]
    )
    x = np.full((tokens, 128), top, np.uint8)
    (sums,) = open_session(model).run(None, {"x": x})
    np.testing.assert_array_equal(sums, x.astype(int) @ weights)


def write_config(folder, kind="llama", without=(), **changes):
    """In the layout of transformers 4, which most released checkpoints have."""
    config = {**TINY, "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 5e5, **changes}
    config = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **config}))
    return str(folder)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("without", [(), ("rope_theta",), ("rms_norm_eps",)])
def test_a_config_means_what_it_means_to_transformers(kind, without, tmp_path):
    folder = write_config(tmp_path, kind, without)
    ours, theirs = Architecture.read(folder), transformers.AutoConfig.from_pretrained(folder)
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]
    assert (ours.epsilon, ours.tied) == (theirs.rms_norm_eps, theirs.tie_word_embeddings)
    assert ours.head_size == getattr(theirs, "head_dim", 16)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": "gpt2"}, "gpt2 model"),
        ({"hidden_act": "gelu"}, "not silu"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "scales its positions"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "scales its positions"),
        ({"kind": "qwen2", "sliding_window": 8, "use_sliding_window": True}, "sliding window"),
        ({"quantization_config": {"bits": 4}}, "quantised already"),
        ({"head_dim": 8}, "multiple of 16"),
    ],
)
def test_a_model_that_would_run_wrongly_is_declined(changes, cause, tmp_path):
    with pytest.raises(Unsupported, match=cause):
        Architecture.read(write_config(tmp_path, **changes))


@pytest.mark.models
@pytest.mark.parametrize(("dtype", "quantised"), [("auto", False), ("int8", True)])
def test_a_large_model_runs_in_int8_only_if_asked(dtype, quantised, tmp_path, monkeypatch):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3", **{**TINY, "vocab_size": 49152})
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(Path(checkpoint_folder(CausalLM.default_model), name))
    monkeypatch.setattr(checkpoint, "MAX_WEIGHTS", 1000)
    engine = build(CausalLM, str(tmp_path), devices="cpu", dtype=dtype)
    assert isinstance(engine.source.runner, Int8Runner) == quantised


def test_a_checkpoint_is_quantised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    first = logits_alone(tiny("llama", tmp_path)[1], [1, 2])
    with monkeypatch.context() as patch:
        patch.delattr(packing, "pack")
        patch.delattr(forward, "Forward")
        np.testing.assert_array_equal(logits_alone(load(tmp_path), [1, 2]), first)
    weights = tmp_path / "model.safetensors"
    before = weights.stat()
    _, other = tiny("llama", tmp_path / "other", seed=1)
    weights.write_bytes((tmp_path / "other/model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(logits_alone(load(tmp_path), [1, 2]), logits_alone(other, [1, 2]))


@pytest.mark.models
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "GPT2Tokenizer"),
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "TokenizersBackend"),
        ("llama", "LlamaTokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen3", "Qwen2Tokenizer"),
    ],
)
def test_the_tokenizer_is_the_one_that_transformers_chooses(kind, name, tmp_path):
    source = Path(checkpoint_folder(CausalLM.default_model))
    (tmp_path / "tokenizer.json").symlink_to(source / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    folder = write_config(tmp_path, kind)
    expected = transformers.AutoTokenizer.from_pretrained(folder)
    assert type(read_tokenizer(folder, kind)) is type(expected)


@pytest.mark.models
def test_a_reply_is_the_same_alone_and_when_a_crowd_cuts_its_prompt():
    settings = {"dtype": "int8", "max_batch_tokens": 16, "sampling": {"max_tokens": 16}}
    engine = build(CausalLM, CausalLM.default_model, devices="cpu", **settings)
    topics = (
        "rain",
        "old ships",
        "the moon",
        "how bread is made",
        "bees",
        "why owls hunt at night",
    )
    inputs = [[{"messages": [{"role": "user", "content": f"Tell me of {t}."}]}] for t in topics]
    together = [run.text for run in drive(engine, inputs, seed=3)]
    assert all(together)
    assert [drive(engine, [one], seed=3)[0].text for one in inputs] == together


@pytest.mark.models
def test_the_default_thinker_answers_without_importing_torch():
    code = """
import sys
from omni_serve.models.causal_lm.engine import CausalLM
from tests.models.driving import build, drive
greedy = {"temperature": 0, "max_tokens": 12}
engine = build(CausalLM, CausalLM.default_model, dtype="auto", devices="cpu", sampling=greedy)
messages = [{"role": "user", "content": "What is the capital of France?"}]
print(drive(engine, [[{"messages": messages}]])[0].text, "torch" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2])
    assert b"Paris" in said and said.split()[-1] == b"False"


def test_the_prefix_cache_forgets_the_least_recently_used():
    prefixes, states = PrefixCache(max_bytes=16), np.zeros((1, 1, 2), np.float32)
    prefixes.keep([1, 2], states)
    prefixes.keep([3, 4], states)
    assert prefixes.find([1, 9])[0] == 1
    prefixes.keep([5, 6], states)
    assert prefixes.find([3, 4]) is None
    assert prefixes.find([1, 2, 3])[0] == 2


@pytest.mark.models
def test_perplexity_is_within_two_percent_of_float32():
    folder = checkpoint_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    runner = load(folder, 1)
    text = " ".join(
        (Path(__file__).parents[2] / "scripts/bench/support/sentences.txt").read_text().split()
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    passages = torch.tensor(tokens[: len(tokens) // 16 * 16]).reshape(16, -1)
    loss = partial(torch.nn.functional.cross_entropy, reduction="sum")
    with torch.no_grad():
        exact = sum(loss(model(one[None, :-1]).logits[0], one[1:]) for one in passages)
    quantised = 0
    for row, one in enumerate(passages.tolist()):
        runner.open(str(row), one[:1], 0, False)
    for at, column in enumerate(passages.T[:-1].tolist()):
        feeds = [Feed(str(row), at, [token], True) for row, token in enumerate(column)]
        quantised += loss(torch.tensor(np.array(runner.forward(feeds).logits)), passages[:, at + 1])
    perplexity = [(total / passages[:, 1:].numel()).exp().item() for total in (exact, quantised)]
    print(f"perplexity of {passages.numel()} tokens in float32 and int8:", perplexity)
    assert perplexity[1] < 1.02 * perplexity[0]
