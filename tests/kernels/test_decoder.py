import gc
import os
import random
import threading
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file

from omni_serve.kernels.int8 import launcher
from omni_serve.kernels.int8.kv_cache import BlockKVCache
from omni_serve.kernels.llama import decoder as decoder_module
from omni_serve.kernels.llama import kernel
from omni_serve.kernels.llama.causal_lm import CausalLMCheckpoint
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.decoder import DecoderInput, Int8Decoder
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.loading.weights import Weights
from tests.kernels.tiny_models import load, logits_alone, random_model, relative_error, tiny


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    random_model().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen2", {"intermediate_size": 127}),
        ("qwen3", {"head_dim": 128, "num_attention_heads": 4, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 48, "num_attention_heads": 7, "num_key_value_heads": 1}),
    ],
)
def test_logits_follow_transformers(model_type, changes, tmp_path):
    model, decoder = tiny(model_type, tmp_path, **changes)
    tokens = random.Random(0).choices(range(200), k=20)
    expected = model(torch.tensor([tokens])).logits[0]
    assert relative_error(logits_alone(decoder, tokens), expected) < 0.05


@pytest.mark.parametrize(("num_heads", "input_size"), [(0, 96), (3, 200)])
def test_part_of_a_checkpoint_takes_embeddings_and_gives_states_and_each_heads_logits(
    num_heads, input_size, tmp_path
):
    model = random_model("qwen3", head_dim=32).model
    del model.embed_tokens
    heads = torch.nn.ModuleList(torch.nn.Linear(96, 70) for _ in range(num_heads))
    projected = input_size != 96
    projection = torch.nn.Linear(input_size, 96) if projected else torch.nn.Identity()
    parts = torch.nn.ModuleDict({"model": model, "heads": heads, "projection": projection})
    parts.requires_grad_(False)
    save_file(parts.state_dict(prefix="talker."), tmp_path / "model.safetensors")
    decoder = Int8Decoder(
        DecoderConfig.from_dict(model.config.to_dict()),
        Weights(str(tmp_path)),
        max_threads=2,
        prefix="talker.model.",
        heads=[f"talker.heads.{index}" for index in range(num_heads)],
        input_projection="talker.projection" if projected else None,
    )
    inputs = torch.randn(2, 20, input_size)
    expected = model(inputs_embeds=projection(inputs)).last_hidden_state[:, 5:].flatten(0, 1)
    caches = [decoder.new_cache(), decoder.new_cache()]
    for head in [None, *range(num_heads)]:
        batch = [
            DecoderInput(cache, rows.numpy(), 15)
            for cache, rows in zip(caches, inputs, strict=True)
        ]
        output = decoder.forward(batch, head=head, threads=2)
        assert relative_error(output.hidden_states, expected) < 0.05
        if head is None:
            assert output.logits is None
        else:
            assert relative_error(output.logits, heads[head](expected)) < 0.05
        for cache in caches:
            cache.truncate(0)


def test_a_sequence_is_untouched_by_batches_chunks_threads_and_cached_prefixes(folder):
    decoder = load(folder)
    rng = random.Random(1)
    start = rng.choices(range(200), k=19)
    first = decoder.new_cache()
    decoder.forward([DecoderInput(first, [*start, 10])])
    prefix = [first.copy_block(0), first.copy_block(1)]
    texts = {
        decoder.new_cache(24): [*start, *rng.choices(range(200), k=20 * n + 9)] for n in range(11)
    }
    for cache in texts:
        cache.append_blocks(prefix, len(start))
    expected = {cache: logits_alone(decoder, tokens) for cache, tokens in texts.items()}
    while texts:
        batch = []
        for cache in rng.sample(list(texts), rng.randint(1, len(texts))):
            tokens = texts[cache][cache.length :][: rng.choice([1, 1, 2, 5, 35])]
            batch.append(DecoderInput(cache, tokens, rng.choice([0, 1, 1, len(tokens)])))
        logits = decoder.forward(batch, threads=rng.randint(1, 2)).logits
        wanted = [expected[i.cache][i.cache.length - i.num_outputs : i.cache.length] for i in batch]
        np.testing.assert_array_equal(logits, np.concatenate(wanted))
        texts = {cache: tokens for cache, tokens in texts.items() if cache.length < len(tokens)}


def test_each_sequence_of_a_pass_may_have_a_head_of_chosen_rows(folder):
    rows = [[*range(start, start + 70), 3] for start in (10, 80, 129)]
    decoder = CausalLMCheckpoint.read(str(folder)).load(2, rows)
    prompts = [[5, 6], [7], [8, 9, 1], [2], [4, 4]]
    heads = [2, 0, 0, 1, 2]
    counts = [2, 1, 1, 0, 1]
    batch = [
        DecoderInput(decoder.new_cache(), prompt, count)
        for prompt, count in zip(prompts, counts, strict=True)
    ]
    whole = load(folder)
    expected = [
        logits_alone(whole, prompt)[len(prompt) - count :, rows[head]]
        for prompt, head, count in zip(prompts, heads, counts, strict=True)
    ]
    logits = decoder.forward(batch, head=heads, threads=2).logits
    np.testing.assert_allclose(logits, np.concatenate(expected), atol=1e-5)


def test_what_would_take_the_kernel_out_of_bounds_is_refused(folder):
    decoder = load(folder)
    cache = decoder.new_cache()
    foreign = BlockKVCache(np.zeros((2, 0, 256), np.float16))
    cases = [
        ([DecoderInput(cache, [1] * 257)], 0, "past the model's context"),
        ([DecoderInput(cache, [1], 2)], 0, "cannot give 2 outputs"),
        ([DecoderInput(cache, [], 0)], 0, "0 inputs"),
        ([DecoderInput(cache, [1])] * 2, 0, "twice"),
        ([DecoderInput(cache, [1])], 1, "no output head 1"),
        ([DecoderInput(cache, np.zeros((1, 95)))], 0, "embeddings of 96"),
        ([DecoderInput(foreign, [1])], 0, "another decoder"),
        ([], 0, "at least one"),
    ]
    for batch, head, cause in cases:
        with pytest.raises(ValueError, match=cause):
            decoder.forward(batch, head=head)
    assert cache.length == 0


def test_a_thread_that_fails_to_start_costs_no_request_its_result(folder, monkeypatch, caplog):
    decoder = load(folder)
    expected = logits_alone(decoder, [1, 2, 3])

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    for _ in range(2):
        output = decoder.forward([DecoderInput(decoder.new_cache(), [1, 2, 3], 3)], threads=2)
        np.testing.assert_array_equal(output.logits, expected)
    assert caplog.text.count("can't start new thread") == 1

    # The job stayed in the pool's queue. A thread that finds it later must write nothing.
    monkeypatch.undo()
    workspace = decoder._launcher._workspace
    for array in workspace.values():
        array[:] = 7
    decoder._launcher._thread_pool.submit(int).result()
    assert all((array == 7).all() for array in workspace.values())


def test_an_interrupted_pass_keeps_its_arrays_and_ends_before_the_next(folder, monkeypatch):
    decoder = load(folder)
    expected = logits_alone(decoder, [1, 2, 3])
    queued = []

    def interrupt(pool, work, scratch):
        queued.append(partial(work, scratch))
        raise KeyboardInterrupt

    cache = decoder.new_cache()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(launcher.ThreadPoolExecutor, "submit", interrupt)
        decoder.forward([DecoderInput(cache, [9] * 40)], threads=2)
    assert cache.length == 0
    blocks = weakref.ref(cache.blocks)
    del cache
    gc.collect()
    assert blocks() is not None

    np.testing.assert_array_equal(logits_alone(decoder, [1, 2, 3]), expected)
    blocks()[:] = 0
    queued[0]()
    assert not blocks().any()
    queued.clear()
    assert blocks() is None


@pytest.mark.usefixtures("graphs")
def test_a_checkpoint_is_quantised_once_and_again_when_it_changes(tmp_path, monkeypatch):
    first = logits_alone(tiny("llama", tmp_path)[1], [1, 2])
    with monkeypatch.context() as patch:
        patch.delattr(decoder_module, "pack_weights")
        patch.delattr(kernel, "LlamaKernel")
        np.testing.assert_array_equal(logits_alone(load(tmp_path), [1, 2]), first)
    weights = tmp_path / "model.safetensors"
    before = weights.stat()
    _, other = tiny("llama", tmp_path / "other", seed=1)
    weights.write_bytes((tmp_path / "other/model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(logits_alone(load(tmp_path), [1, 2]), logits_alone(other, [1, 2]))


@pytest.mark.models
def test_perplexity_is_within_two_percent_of_float32():
    folder = checkpoint_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    decoder = load(folder, 1)
    sentences = Path(__file__).parents[2] / "scripts/bench/support/sentences.txt"
    text = " ".join(sentences.read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    passages = torch.tensor(tokens[: len(tokens) // 16 * 16]).reshape(16, -1)
    loss = partial(torch.nn.functional.cross_entropy, reduction="sum")
    with torch.no_grad():
        exact = sum(loss(model(one[None, :-1]).logits[0], one[1:]) for one in passages)
    quantised = 0
    caches = [decoder.new_cache() for _ in passages]
    for at, column in enumerate(passages.T[:-1].tolist()):
        batch = [DecoderInput(cache, [token]) for cache, token in zip(caches, column, strict=True)]
        quantised += loss(torch.tensor(decoder.forward(batch).logits), passages[:, at + 1])
    perplexity = [(total / passages[:, 1:].numel()).exp().item() for total in (exact, quantised)]
    print(f"perplexity of {passages.numel()} tokens in float32 and int8:", perplexity)
    assert perplexity[1] < 1.02 * perplexity[0]
