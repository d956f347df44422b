"""The pool of slots, attention over it, and sampling on the device."""

from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_serve.config.schema import Sampling, Stage
from omni_serve.engines import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.sampling import Sampler
from omni_serve.generation.torch import attention, kv_cache
from omni_serve.generation.torch.kv_cache import KVCachePool, pool_size
from omni_serve.generation.torch.placement import Placement
from omni_serve.generation.torch.sampling import SamplingBatch, sample_batch
from omni_serve.loading.cgroups import usable_memory

EXAMPLES = [tuple(torch.zeros(2, 1, 2, 1, 8))]
SETUP = Setup("talker", Stage(engine="x"))
requests = st.tuples(st.integers(1, 30), st.integers(0, 15), st.booleans())


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(requests, min_size=1, max_size=6),
    st.integers(0, 70),
    st.none() | st.integers(1, 6),
    st.randoms(use_true_random=True),
)
@torch.inference_mode()
def test_in_any_pool_and_order_all_finish_with_their_own_attention(wanted, size, window, random):
    torch.manual_seed(0)
    slots, left, expected, made = KVCachePool(EXAMPLES, size), {}, {}, {}
    for states in slots.layers[0]:
        states.fill_(torch.nan)
    for id, (prompt, reply, live) in enumerate(wanted):
        query, (key, value) = (
            torch.randn(1, 4, prompt + reply, 8),
            torch.randn(2, 1, 2, prompt + reply, 8),
        )
        expected[id], made[id] = attention.attend(query, key, value, None, window), []
        pieces = (states.split([prompt, *[1] * reply], 2) for states in (query, key, value))
        left[id] = list(zip(*pieces, strict=True))
        slots.open(id, prompt + reply, live)
    with mock.patch.object(kv_cache, "MAX_RESERVED_AHEAD", 2):
        while left:
            ready = [id for id in left if not slots.waits(id)]
            assert ready, "everyone waits"
            ids = random.sample(ready, random.randint(1, len(ready)))
            new = {id: left[id][0][0].shape[2] for id in ids}
            if not (ids := [id for id in ids if slots.reserve(id, slots.slots[id].used + new[id])]):
                continue
            assert sum(slot.spilled is not None for slot in slots.slots.values()) <= 1
            row = [
                torch.cat(part, 2) for part in zip(*(left[id].pop(0) for id in ids), strict=True)
            ]
            counts = [new[id] for id in ids]
            with slots.pack(ids, counts):
                output, _ = attention._attention(None, *row, None, sliding_window=window)
            for id, own in zip(ids, output.split(counts, 1), strict=True):
                made[id].append(own.transpose(1, 2))
                if not left[id]:
                    del left[id]
                    slots.drop(id)
    for id, pieces in made.items():
        torch.testing.assert_close(torch.cat(pieces, 2), expected[id])


def test_room_goes_to_the_live_first_and_the_small_pass_no_one():
    slots = KVCachePool(EXAMPLES, 100)
    for id, length, live in ("a", 70, True), ("batch", 50, False), ("b", 50, True), ("c", 5, False):
        slots.open(id, length, live)
        assert slots.reserve(id, length) == (id == "a")
    slots.drop("a")
    assert [id for id in slots.slots if slots.waits(id)] == ["batch", "c"]
    slots.drop("batch")
    assert not slots.waits("c")


def test_a_cpu_commits_only_what_is_used():
    size, before = pool_size(EXAMPLES, 0.2, SETUP), psutil.Process().memory_info().rss
    assert size == int(0.2 * usable_memory() / 128)
    slots = KVCachePool(EXAMPLES, size)
    slots.open("a", size, True)
    assert slots.reserve("a", 1000)
    slots.advance("a", 1000).extend(0, *torch.ones(2, 1, 2, 1000, 8), None)
    assert psutil.Process().memory_info().rss - before < 50 << 20


def gpu_layers(monkeypatch, free_gib, total_gib):
    """Layers in which a position takes 16 KiB, on a GPU whose UUID is "card"."""
    states = SimpleNamespace(shape=(1, 2, 1, 128), itemsize=2, device=torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gib << 30, total_gib << 30))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="card"))
    return [(states, states)] * 16


def test_a_gpu_gives_a_share_of_all_its_memory_if_that_is_free(monkeypatch):
    layers = gpu_layers(monkeypatch, 6, 80)
    assert pool_size(layers, 0.05, SETUP) << 14 == 4 << 30
    with pytest.raises(ConfigError, match=r"cache_share asks for 8\.0 GiB of cuda:0, and 6\.0"):
        pool_size(layers, 0.1, SETUP)


@pytest.mark.parametrize(
    ("free", "total", "taken"), [(18, 20, 16), (6, 8, 4), (30, 80, 22), (4, 80, 1), (70, 80, 32)]
)
def test_by_default_the_pool_takes_what_is_free_less_some_headroom(monkeypatch, free, total, taken):
    assert pool_size(gpu_layers(monkeypatch, free, total), None, SETUP) << 14 == taken << 30


def test_the_pool_is_sized_after_the_others_have_loaded_and_leaves_them_their_part(monkeypatch):
    def share_gpus(costs):
        assert costs == {"card": 1 << 14}
        gpu_layers(monkeypatch, 10, 20)
        return {"card": 4 << 14}

    setup = replace(SETUP, share_gpus=share_gpus)
    assert pool_size(gpu_layers(monkeypatch, 18, 20), None, setup) << 14 == 2 << 30


def test_a_piece_of_a_prompt_gives_cuda_what_its_efficient_kernel_takes(monkeypatch):
    """That kernel takes a mask, but only with as many heads of keys as of queries."""
    spy = mock.Mock(wraps=attention.scaled_dot_product_attention)
    monkeypatch.setattr(attention, "scaled_dot_product_attention", spy)
    attention.attend(torch.randn(1, 4, 3, 8), *torch.randn(2, 1, 2, 9, 8), None)
    (query, keys, _, mask), options = spy.call_args
    assert mask is not None and query.shape[:2] == keys.shape[:2] and "enable_gqa" not in options


def test_loading_on_a_gpu_makes_it_current_and_rules_out_cudnns_attention(monkeypatch):
    monkeypatch.setattr(torch.cuda, "set_device", current := mock.Mock())
    monkeypatch.setattr(torch.backends.cuda, "enable_cudnn_sdp", cudnn := mock.Mock())
    model = mock.Mock(**{"from_pretrained.return_value": (mock.Mock(), {"missing_keys": []})})
    Placement((torch.device("cuda", 2),), torch.bfloat16).load(model, "folder")
    current.assert_called_once_with(torch.device("cuda", 2))
    cudnn.assert_called_once_with(False)


def test_mps_is_used_only_when_it_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    for named, used in ("auto", "cpu"), ("mps", "mps"):
        assert Placement.of(Stage(engine="x", devices=named)).devices == (torch.device(used),)


samplings = st.builds(
    Sampling,
    temperature=st.sampled_from([0.0, 1e-6, 0.3, 1.0, 4.0, 1e35]),
    top_p=st.sampled_from([1e-60, 0.31, 0.83, 1.0]),
    top_k=st.sampled_from([0, 1, 2, 50, 100, 10**12]),
    repetition_penalty=st.sampled_from([0.5, 1.0, 1.3]),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(samplings, min_size=1, max_size=5), st.integers(0, 99))
def test_each_row_of_a_batch_gets_the_host_samplers_token(settings, seed):
    random, rows = np.random.default_rng(seed), len(settings)
    logits = random.normal(0, 2, (rows + 2, 300)).astype(np.float32)
    seen, banned = random.random((2, rows + 2, 300)) < 0.3
    samplers = [Sampler(s, (seed,), np.flatnonzero(seen[row])) for row, s in enumerate(settings)]
    batch = SamplingBatch.of(samplers, list(range(rows)), banned)
    tokens = sample_batch(torch.from_numpy(logits), batch)
    for row, sampler in enumerate(samplers):
        assert tokens[row] == sampler.choose(np.where(banned[row], -np.inf, logits[row]), row)
