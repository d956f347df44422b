"""The frame runner under both talkers, and what a CUDA graph needs of its step."""

import logging
from functools import cache

import numpy as np
import pytest
import torch
import transformers

from omni_serve.engines import Job
from omni_serve.generation.frames import torch_runner
from omni_serve.generation.frames.engine import frame_runner
from omni_serve.generation.torch import decode_graphs
from omni_serve.generation.torch.args import TalkerArgs
from omni_serve.generation.torch.graphs import Graphs
from omni_serve.generation.torch.sampling import gumbel
from omni_serve.models.qwen.talker_model import Qwen25TalkerModel
from omni_serve.types.request import Request
from tests.models.capture import FakeCuda, Operations
from tests.models.driving import drive
from tests.models.qwen.test_engines import PROMPTS, VOICES, engine_of, passed

SAMPLED = {"talker.sampling.temperature": 0.9}
GRAPHS = {"talker.engine_args.graphs": True}


@cache
def talker_inputs(reference):
    talker = engine_of(reference, "talker")
    texts = drive(engine_of(reference, "thinker"), PROMPTS, voice=VOICES)
    return [passed(run, talker) for run in texts]


@pytest.fixture
def inputs(reference):
    return talker_inputs(reference)


@pytest.fixture(autouse=True)
def short_buckets(monkeypatch):
    """So that the utterances pass from one to the next, and the longest outgrow the last."""
    monkeypatch.setattr(decode_graphs, "_MIN_LENGTH", 32)
    monkeypatch.setattr(decode_graphs, "_MAX_LENGTH", 64)


def hold(monkeypatch, positions):
    monkeypatch.setattr(torch_runner, "pool_size", lambda *_: positions)


def codes(runs):
    return [np.array(run.joined("codes")).tolist() for run in runs]


def expected(reference):
    return [reference.case(index).codes.tolist() for index in range(len(PROMPTS))]


@pytest.mark.parametrize("size", [1, 3, 8])
def test_the_fixed_step_equals_generate_through_joins_and_leaves(reference, inputs, size):
    talker = engine_of(reference, "talker", **GRAPHS)
    for layer in talker.runner.pool.layers:
        for states in layer:
            with torch.inference_mode():
                states[:, :, :2000] = torch.nan  # What an earlier request may have left.
    assert codes(drive(talker, inputs, batch=size, every=2, voice=VOICES)) == expected(reference)
    assert not talker.runner.pool.slots


@pytest.mark.parametrize("graphs", [False, True])
def test_in_a_full_pool_requests_wait_and_then_equal_generate(
    reference, inputs, graphs, monkeypatch
):
    hold(monkeypatch, 90)
    monkeypatch.setattr("omni_serve.generation.torch.kv_cache.MAX_RESERVED_AHEAD", 3)
    talker = engine_of(reference, "talker", **{"talker.engine_args.graphs": graphs})
    batches = []
    assert codes(drive(talker, inputs, voice=VOICES, batches=batches)) == expected(reference)
    assert len(batches[0]) == 8 and len(batches[1]) < 5


def test_replayed_graphs_give_the_eager_codes(reference, inputs, monkeypatch):
    hold(monkeypatch, 600)
    settings = {**SAMPLED, "talker.max_batch_size": 2}
    options = {"batch": 2, "every": 3, "seed": [1, 2, 3]}
    few = [inputs[index] for index in (0, 3, 7)]
    eager = codes(drive(engine_of(reference, "talker", **settings), few, **options))
    cuda = FakeCuda(monkeypatch)
    monkeypatch.setattr(decode_graphs, "Graphs", lambda _, setting: Graphs(cuda.device, setting))
    talker = engine_of(reference, "talker", **settings)
    assert len(cuda.graphs) == 8  # Two lengths each of 1 and 2 rows, and of 16 and 23 positions.
    assert codes(drive(talker, few, **options)) == eager
    assert len(cuda.graphs) == 8


def test_no_prompt_and_no_sampling_leaves_the_graphs_of_the_start(qwen3, monkeypatch):
    hold(monkeypatch, 600)
    monkeypatch.setattr(decode_graphs, "_MIN_LENGTH", 256)
    settings = {**SAMPLED, "talker.max_batch_size": 1, "talker.sampling.max_tokens": 4}
    samplings = [{"top_k": 100}, {"temperature": 0.0}, {"top_k": 0, "top_p": 0.5}]
    options = {"batch": 1, "talker_sampling": samplings}
    few = talker_inputs(qwen3)[:3]
    eager = codes(drive(engine_of(qwen3, "talker", **settings), few, **options))
    cuda = FakeCuda(monkeypatch)
    monkeypatch.setattr(decode_graphs, "Graphs", lambda _, setting: Graphs(cuda.device, setting))
    talker = engine_of(qwen3, "talker", **settings)
    captured, passes = len(cuda.graphs), []
    talker.model.backbone.decoder.register_forward_hook(lambda *_: passes.append(1))
    assert codes(drive(talker, few, **options)) == eager
    assert not passes and len(cuda.graphs) == captured


def test_a_step_that_cannot_be_captured_runs_eagerly(qwen25, monkeypatch, caplog):
    hold(monkeypatch, 600)
    inputs, cuda = talker_inputs(qwen25)[:1], FakeCuda(monkeypatch)
    monkeypatch.setattr(decode_graphs, "Graphs", lambda _, setting: Graphs(cuda.device, setting))
    monkeypatch.setattr(
        Qwen25TalkerModel,
        "embed",
        lambda self, codes, text, embed=Qwen25TalkerModel.embed: (
            embed(self, codes, text) + 0 * int(codes[0, 0])
        ),
    )
    with caplog.at_level(logging.WARNING):
        talker = engine_of(qwen25, "talker")
    assert "not permitted when stream is capturing" in caplog.text and not cuda.graphs
    assert codes(drive(talker, inputs, voice=VOICES)) == expected(qwen25)[:1]


def reserved(pool, count, positions):
    """So many sequences that have their room in the pool."""
    ids = [str(index) for index in range(count)]
    for id in ids:
        pool.open(id, positions, live=True)
        assert pool.reserve(id, positions)
    return ids


def begun(talker, payloads, count):
    """So many requests that are past their prompts."""
    ids = [str(index) for index in range(count)]
    for id in ids:
        talker.open(Job(Request(id=id), frozenset({"codes"})))
        for payload in payloads:
            talker.add(id, payload)
        while not talker.step([id]).ids:
            pass
    return ids


def test_a_frame_takes_as_many_operations_for_1_request_as_for_16(reference, inputs):
    talker = engine_of(reference, "talker", **GRAPHS, **SAMPLED)
    ids, seen = begun(talker, inputs[7], 17), []
    for batch in (ids[:1], ids[1:]):
        with Operations() as operations:
            assert talker.step(batch).ids == batch
        seen.append(operations.names)
    assert len(seen[0]) == len(seen[1])
    calls = sum("scaled_dot_product" in name for name in seen[1])
    assert calls == 2 + (2 * 3 if reference.is_qwen3 else 0)


def test_a_prefill_takes_as_many_operations_for_1_prompt_as_for_5(reference):
    frames, seen = engine_of(reference, "talker", **GRAPHS).runner, []
    ids = reserved(frames.pool, 6, 16)
    inputs = [torch.zeros(16, frames.model.backbone.width), torch.zeros(16, 3)]
    for batch, counts in [(ids[:1], [9]), (ids[1:], [1, 2, 3, 4, 5])]:
        with Operations() as operations:
            frames.prefill_graphs.run(batch, counts, inputs)
        seen.append(operations.names)
    assert seen[0] == seen[1]
    assert sum("scaled_dot_product" in name for name in seen[1]) == 2


@pytest.mark.parametrize("kernel", ["batched_mm", "grouped_mm"])
def test_the_step_reads_no_value_on_the_host(reference, kernel, monkeypatch):
    """Meta tensors have no values, and mix with no tensor of the host's."""
    hold(monkeypatch, 100)
    talker = engine_of(reference, "talker", **SAMPLED, **{"talker.dtype": "bfloat16"})
    model = type(talker.model)(talker.model._talker.to("meta"), reference.model.config)
    monkeypatch.setattr(decode_graphs, "_experts_kernel", lambda *_: kernel)
    frames = frame_runner(model, talker.setup, TalkerArgs(graphs=True))
    ids = reserved(frames.pool, 5, 8)
    made = frames.graphs.run(ids, frames.padding_inputs(8))[:5]
    assert made.is_meta
    assert made.shape == (5, 4 if reference.is_qwen3 else 1)
    prompts = [torch.zeros(16, model.backbone.width, dtype=model.dtype), torch.zeros(16, 3)]
    assert frames.prefill_graphs.run(ids, [3] * 5, prompts).is_meta


@pytest.mark.parametrize("graphs", [False, True])
def test_a_resumed_talker_sends_what_was_missing(reference, inputs, graphs):
    settings = {"talker.sampling.max_tokens": 6, "talker.engine_args.graphs": graphs}
    talker = engine_of(reference, "talker", **SAMPLED, **settings)
    parts = [[*inputs[1], *inputs[7][:3]]]
    (whole,) = drive(talker, parts)
    assert {number for number, _, _ in whole.marks} == {1, 2}
    for cut in range(1, len(whole.marks) + 1):
        (rest,) = drive(talker, parts, sent=whole.marks[:cut])
        assert (rest.marks, rest.finish_reason) == (whole.marks[cut:], "length")


def test_a_resumed_talker_follows_the_frames_that_were_heard(qwen3):
    """In half precision, a new process would not have chosen the same."""
    talker, inputs = engine_of(qwen3, "talker", **SAMPLED), talker_inputs(qwen3)
    ours, other = drive(talker, inputs[:1] * 2, seed=[1, 2])
    (rest,) = drive(talker, inputs[:1], seed=1, sent=other.marks[:4])
    assert rest.error is None and rest.marks and rest.marks != ours.marks[4:]


def test_scores_that_are_not_finite_fail_only_their_request(reference, inputs):
    broken = [{**payload, "reply": payload["reply"] * np.nan} for payload in inputs[3]]
    talker = engine_of(reference, "talker", **GRAPHS)
    bad, good = drive(talker, [broken, inputs[0]], voice="ethan")
    assert isinstance(bad.error, FloatingPointError)
    assert codes([good]) == expected(reference)[:1]


@pytest.mark.parametrize("spike", [torch.inf, torch.nan])
@pytest.mark.parametrize("settings", [{}, GRAPHS | SAMPLED])
def test_an_overflow_in_a_frames_last_code_fails_its_request(qwen3, spike, settings):
    talker = engine_of(qwen3, "talker", **settings)
    talker.model.predictor._heads[-1].register_forward_hook(
        lambda _, __, logits: logits.index_put((torch.tensor(0),) * 2, torch.tensor(spike))
    )
    (run,) = drive(talker, talker_inputs(qwen3)[:1])
    assert isinstance(run.error, FloatingPointError) and not run.chunks


@pytest.mark.parametrize("spike", [torch.inf, torch.nan])
def test_a_sample_that_is_not_finite_fails_only_its_request(qwen3, spike):
    vocoder = engine_of(qwen3, "vocoder")
    vocoder.decoder.to_samples.layers[-2].register_forward_hook(
        lambda _, __, samples: samples.index_put(
            (torch.tensor(0), torch.tensor(-1)), torch.tensor(spike)
        )
    )
    bad, good = drive(vocoder, [[{"codes": np.ones((2, 4), np.int64)}]] * 2)
    assert isinstance(bad.error, FloatingPointError) and not bad.chunks
    assert good.finish_reason == "stop" and np.isfinite(good.joined("audio")).all()


def test_there_is_no_end_before_the_familys_least_frames(qwen25):
    talker = engine_of(qwen25, "talker")
    talker.model.head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(1, torch.tensor(talker.model.eos_ids), 1e4)
    )
    for least in (0, 2):
        talker.model.min_frames = least
        (run,) = drive(talker, talker_inputs(qwen25)[:1])
        assert (len(run.chunks), run.finish_reason) == (least, "stop")


def test_the_code_predictor_draws_as_transformers_does(qwen3):
    draw = engine_of(qwen3, "talker").model.predictor.draw
    torch.manual_seed(0)
    logits = torch.randn(1, 200)
    kept = transformers.TopKLogitsWarper(50)(None, logits)
    expected = transformers.TopPLogitsWarper(0.8)(None, kept).softmax(-1)[0]
    drawn = draw(logits.expand(20_000, -1), gumbel(torch.rand(20_000, 200)))
    shares = drawn[:, 0].bincount(minlength=200) / 2e4
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.01, rtol=0)
