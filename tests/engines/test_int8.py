import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.engines.decoding.checkpoint import checkpoint_folder
from omni_serve.engines.decoding.runner import Feed
from omni_serve.engines.int8.cache import Prefixes, Rows
from omni_serve.engines.int8.graph import unsupported
from omni_serve.engines.int8.runner import Int8Runner

TINY = {
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}


def tiny(kind, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        weight.data = torch.randn_like(weight) * 0.1 + ("norm" in name)
    model.save_pretrained(folder)
    assert unsupported(config) is None
    return model, Int8Runner(config, str(folder), 3, 2)


def logits_alone(runner, tokens):
    runner.open("solo", tokens[:1], 0, False)
    rows = [runner.forward([Feed("solo", n, [t], True)]).logits[0] for n, t in enumerate(tokens)]
    runner.drop("solo")
    return np.array(rows)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_logits_follow_transformers(kind, tmp_path):
    model, runner = tiny(kind, tmp_path)
    tokens = random.Random(0).choices(range(200), k=20)
    expected = model(torch.tensor([tokens])).logits[0].detach().numpy()
    assert np.linalg.norm(logits_alone(runner, tokens) - expected) < 0.05 * np.linalg.norm(expected)


def test_a_request_is_untouched_by_batches_chunks_and_cached_prefixes(tmp_path):
    _, runner = tiny("llama", tmp_path)
    rng = random.Random(1)
    texts = {str(n): [7, 8, 9, *rng.choices(range(200), k=20)] for n in range(6)}
    expected = {id: logits_alone(runner, tokens) for id, tokens in texts.items()}
    runner.open("first", [7, 8, 9, 10], 0, False)
    runner.forward([Feed("first", 0, [7, 8, 9, 10], True)])
    at = {id: runner.open(id, tokens[:8], 0, False) for id, tokens in texts.items()}
    assert min(at.values()) >= 3
    while at:
        ids = rng.sample(sorted(at), min(len(at), rng.randint(1, 3)))
        feeds = [Feed(i, at[i], texts[i][at[i] :][: rng.choice([1, 1, 4])], True) for i in ids]
        runner.use_threads(rng.randint(1, 2))
        for feed, row in zip(feeds, runner.forward(feeds).logits, strict=True):
            # Rounding can tip one 8-bit code; another request's keys would change everything.
            np.testing.assert_allclose(row, expected[feed.id][feed.end - 1], atol=0.08)
            at[feed.id] = feed.end
            if feed.end == len(texts[feed.id]):
                runner.drop(feed.id)
                del at[feed.id]


@given(st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=3, unique=True)))
def test_rows_keep_each_requests_own_values_through_any_moves(steps):
    rows = Rows(1, 3, 1, 4, 1)
    for id in "abcde":
        rows.open(id, np.full((1, 1, 2, 1), ord(id), np.float32))
    for ids in steps:
        placed = rows.place(ids)
        assert sorted(placed) == sorted(ids)
        assert rows.buffer[0, : len(ids), 0, 1, 0].tolist() == [ord(id) for id in placed]
    assert all((rows.read(id) == ord(id)).all() for id in "abcde")


def test_the_prefix_cache_forgets_the_least_recently_used():
    prefixes, states = Prefixes(max_bytes=16), np.zeros((1, 1, 2, 1), np.float32)
    prefixes.keep([1, 2], states)
    prefixes.keep([3, 4], states)
    assert prefixes.find([1, 9]).shape[2] == 1
    prefixes.keep([5, 6], states)
    assert prefixes.find([3, 4]) is None
    assert prefixes.find([1, 2, 3]).shape[2] == 2


@pytest.mark.models
def test_perplexity_is_within_two_percent_of_float32():
    folder = checkpoint_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    runner = Int8Runner(model.config, folder, 1, 1)
    text = " ".join((Path(__file__).parents[2] / "scripts/sentences.txt").read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids[:1000]
    with torch.no_grad():
        exact = model(torch.tensor([tokens[:-1]])).logits[0]
    quantised = torch.tensor(logits_alone(runner, tokens[:-1]))
    perplexity = [
        torch.nn.functional.cross_entropy(logits, torch.tensor(tokens[1:])).exp().item()
        for logits in (exact, quantised)
    ]
    print("perplexity in float32 and int8:", perplexity)
    assert perplexity[1] < 1.02 * perplexity[0]
