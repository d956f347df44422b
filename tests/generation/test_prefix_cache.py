"""The prefix cache, by itself and under engines on both runners."""

import logging
import random
from types import SimpleNamespace

import numpy as np
import pytest

from omni_serve.config.schema import Sampling
from omni_serve.errors import ConfigError
from omni_serve.generation import loader, loop
from omni_serve.generation.backend import GenerationRequest
from omni_serve.generation.prefix_cache import PrefixCache
from omni_serve.models.causal_lm.engine import CausalLM
from omni_serve.payload.tensors import to_numpy
from tests.generation.test_loader import CodecLM, on_cpu, save_llama
from tests.models.causal_lm.test_causal_lm import generate, save, tokens
from tests.models.driving import drive

POSITION_BYTES = 8
NO_CACHE = {"prefix_cache_gib": 0}


def states_of(tokens):
    """Stands for keys and values: each position's number depends on all the tokens up to it."""
    states = [0]
    for token in tokens:
        states.append(hash((states[-1], token)))
    return states[1:]


class Store:
    block_positions = 4

    def __init__(self):
        self.states = {}
        self.unreadable = set()

    def copy_block(self, id, start, end):
        assert start % 4 == 0 and start < end <= min(start + 4, len(self.states[id]))
        if id in self.unreadable:
            return None
        return np.array(self.states[id][start:end], np.int64)

    def append_blocks(self, id, blocks, count):
        self.states[id] += np.concatenate(blocks)[:count].tolist()


class Callers:
    def __init__(self, positions):
        self.store = Store()
        self.cache = PrefixCache(self.store, positions * POSITION_BYTES)

    def turn(self, prompt):
        """Run a whole sequence, and return how many of its positions were cached."""
        self.store.states["a"] = []
        self.cache.open("a", prompt)
        count = self.cache.restore("a", 1 << 30)
        assert self.store.states["a"] == states_of(prompt)[:count]
        self.store.states["a"] = states_of(prompt)
        self.cache.close("a", len(prompt))
        return count


def common_length(first, second):
    return next((n for n, token in enumerate(first) if second[n : n + 1] != [token]), len(first))


@pytest.mark.parametrize("seed", range(20))
def test_interleaved_sequences_get_only_their_own_states_within_the_budget(seed):
    rng = random.Random(seed)
    store = Store()
    cache = PrefixCache(store, rng.choice([3, 12, 40, 150]) * POSITION_BYTES)
    earlier, running, restored = [[]], {}, 0
    for step in range(600):
        if len(running) < 4:
            prompt = rng.choice(earlier)[: rng.randint(0, 60)]
            prompt += rng.choices(range(3), k=rng.randint(1, 9))
            running[str(step)], store.states[str(step)] = prompt, []
            earlier.append(prompt)
            cache.open(str(step), prompt)
        id, sequence = rng.choice(list(running.items()))
        held = store.states[id]
        if rng.random() < 0.15:
            cache.close(id, len(held))
            del running[id], store.states[id]
        elif rng.random() < 0.02:
            store.unreadable.add(id)
        elif cache.is_restoring(id):
            before, max_bytes = len(held), rng.randint(1, 100)
            count = cache.restore(id, max_bytes)
            assert len(held) == before + count < len(sequence)
            assert count * POSITION_BYTES < max_bytes + 4 * POSITION_BYTES
            assert held == states_of(sequence)[: len(held)]
            restored += count
        else:
            held[:] = states_of(sequence)[: len(held) + rng.randint(1, 12)]
            if len(held) == len(sequence):
                sequence.append(rng.randrange(3))
            cache.save(id, len(held))
        nodes = list(cache._root.children)
        for node in nodes:
            nodes += node.children
        assert cache.num_bytes == sum(node.block.nbytes for node in nodes) <= cache.max_bytes
    assert restored or cache.max_bytes < 4 * POSITION_BYTES


@pytest.mark.parametrize("seed", range(5))
def test_with_room_the_longest_earlier_start_is_found_to_the_token(seed):
    rng = random.Random(seed)
    callers, earlier = Callers(10_000), [[]]
    for _ in range(100):
        prompt = rng.choice(earlier)[: rng.randint(0, 40)]
        prompt += rng.choices(range(3), k=rng.randint(1, 9))
        assert callers.turn(prompt) == max(common_length(prompt[:-1], old) for old in earlier)
        earlier.append(prompt)


def test_a_common_start_is_held_once():
    callers = Callers(1000)
    for caller in range(10):
        callers.turn([99] * 40 + [caller] * 4)
    assert callers.cache.num_bytes == (40 + 10 * 4) * POSITION_BYTES


def test_a_prompt_larger_than_the_cache_keeps_its_start():
    callers = Callers(40)
    assert [callers.turn([1] * 50) for _ in range(3)] == [0, 40, 40]


def test_a_new_prompt_evicts_the_end_of_the_least_recently_used():
    callers = Callers(40)
    for prompt in ([1] * 20, [2] * 20, [1] * 20, [3] * 8):
        callers.turn(prompt)
    assert [callers.turn([caller] * 20) for caller in (1, 2)] == [19, 12]


@pytest.mark.parametrize("count", [5, 6, 8, 16, 40])
def test_when_more_take_turns_than_fit_nearly_all_that_is_held_is_hit(count):
    callers = Callers(1000)
    for round in range(6):
        hits = sum(callers.turn([caller] * (200 + 7 * round)) for caller in range(count))
        assert hits >= 800 or round == 0


def test_conversations_that_have_ended_make_way_for_those_that_were_turned_away():
    callers = Callers(400)
    for _ in range(3):
        hits = [callers.turn([caller] * 100) for caller in range(8)]
    assert hits == [0] * 4 + [99] * 4
    for _ in range(3):
        hits = [callers.turn([caller] * 100) for caller in range(4)]
    assert hits == [99] * 4


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    save_llama(folder)
    return folder


def watch(engine, monkeypatch):
    """Returns a list that gains each pass's feeds and a copy of its logits."""
    passes = []
    forward = engine.backend.runner.forward

    def watched(feeds):
        result = forward(feeds)
        passes.append((feeds, to_numpy(result.logits).copy()))
        return result

    monkeypatch.setattr(engine.backend.runner, "forward", watched)
    return passes


@pytest.mark.parametrize("engine_class", [CausalLM, CodecLM])
@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0), ("float32", 1e-3)])
def test_a_turn_reads_only_what_is_new_and_gives_the_same_logits(
    llama, engine_class, dtype, tolerance, monkeypatch
):
    cached = on_cpu(engine_class, llama, dtype)
    plain = on_cpu(engine_class, llama, dtype, engine_args=NO_CACHE)
    ours, theirs = watch(cached, monkeypatch), watch(plain, monkeypatch)
    rng = random.Random(0)
    history = []
    for count in (45, 1, 7, 20, 3):
        prompt = history + rng.choices(range(256), k=count)
        ours.clear()
        theirs.clear()
        (run,) = drive(cached, tokens([prompt]), live=False)
        assert [run] == drive(plain, tokens([prompt]), live=False)
        # A reply's last token has not been through the model.
        assert ours[0][0][0].start == max(len(history) - 1, 0) and theirs[0][0][0].start == 0
        logits = [np.concatenate([rows for _, rows in passes]) for passes in (ours, theirs)]
        np.testing.assert_allclose(*logits, rtol=0, atol=tolerance)
        history = prompt + run.joined("token_ids")


@pytest.mark.parametrize("pool", [1000, 90])
@pytest.mark.parametrize("window", [None, 5])
def test_batches_that_hit_evict_and_spill_equal_generate(tmp_path, pool, window, monkeypatch):
    monkeypatch.setattr("omni_serve.generation.torch.runner.pool_size", lambda *_, **__: pool)
    monkeypatch.setattr("omni_serve.generation.torch.kv_cache.MAX_RESERVED_AHEAD", 2)
    monkeypatch.setattr(loop, "_RESTORE_BYTES_PER_STEP", 100)
    model = save(tmp_path, "mistral", sliding_window=window)
    engine = on_cpu(CausalLM, tmp_path, "float32", engine_args={"prefix_cache_gib": 3e4 / 2**30})
    rng = random.Random(0)
    start = rng.choices(range(256), k=120)
    prompts = [start[:n] + rng.choices(range(256), k=5) for n in (70, 33, 64, 120, 3, 100)]
    runs = drive(engine, tokens(prompts), every=4)
    assert [run.joined("token_ids") for run in runs] == [generate(model, p) for p in prompts]
    assert engine.backend.prefix_cache.num_bytes


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_others_go_on_while_a_long_prefix_is_copied(llama, dtype, monkeypatch):
    engine = on_cpu(CausalLM, llama, dtype)
    (expected,) = drive(engine, tokens([[5] * 150]))
    monkeypatch.setattr(loop, "_RESTORE_BYTES_PER_STEP", 100)
    backend = engine.backend
    backend.open("long", GenerationRequest([5] * 150, Sampling(temperature=0), 0, 9))
    backend.open("short", GenerationRequest([7], Sampling(), 0, 20))
    steps = [backend.step(["long", "short"])]
    while "long" not in steps[-1]:
        steps.append(backend.step(["long", "short"]))
    assert len(steps) == 149 // backend.runner.block_store.block_positions + 1
    assert all("short" in results for results in steps)
    assert steps[-1]["long"].token == expected.marks[0]


def test_exported_states_cover_a_prompt_that_is_cached(llama):
    engine = on_cpu(CausalLM, llama, "float32", engine_args={"hidden_states": [1]})
    engine.backend.open("plain", GenerationRequest([5] * 70, Sampling(), 0, 9))
    engine.backend.step(["plain"])
    assert engine.backend.prefix_cache.num_bytes
    (run,) = drive(engine, tokens([[5] * 70]))
    assert len(run.chunks[0]["hidden_states"]) == 70


def test_the_size_follows_the_memory_the_replicas_and_the_setting(llama, monkeypatch):
    def size(dtype="int8", **stage):
        cache = on_cpu(CausalLM, llama, dtype, **stage).backend.prefix_cache
        return cache and cache.max_bytes / 2**30

    memory = SimpleNamespace(available=20 << 30)
    monkeypatch.setattr(loader, "psutil", SimpleNamespace(virtual_memory=lambda: memory))
    monkeypatch.setattr(loader, "usable_memory", lambda: 16 << 30)
    assert (size(), size(replicas=4), size("bfloat16")) == (2, 0.5, None)
    assert size("bfloat16", replicas=4, engine_args={"prefix_cache_gib": 3}) == 3
    memory.available = 1 << 30
    assert size() == 0.5
    with pytest.raises(ConfigError, match=r"prefix_cache_gib asks for 17 GiB.* only 16\.0"):
        size(engine_args={"prefix_cache_gib": 17})


def test_a_model_that_can_have_no_cache_says_so(tmp_path, caplog):
    save(tmp_path, "mamba")
    with caplog.at_level(logging.WARNING, "omni_serve"):
        on_cpu(CausalLM, tmp_path, "float32", engine_args={"prefix_cache_gib": 0.1})
    assert "prefix_cache_gib has no effect" in caplog.text
