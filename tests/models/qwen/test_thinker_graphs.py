"""What a CUDA graph needs of the thinkers' steps."""

import numpy as np
import pytest
import torch

from omni_serve.generation.runner import Feed
from omni_serve.generation.torch import decode_graphs
from omni_serve.generation.torch.graphs import Graphs
from omni_serve.models.qwen.checkpoint import OmniCheckpoint
from omni_serve.models.qwen.media import MultimodalPrompt
from omni_serve.models.qwen.thinker_runner import ThinkerRunner
from tests.models.capture import FakeCuda, Operations
from tests.models.driving import drive
from tests.models.qwen.test_engines import PROMPTS, VOICES, engine_of
from tests.models.qwen.test_talker import reserved

GRAPHS = {"thinker.engine_args.graphs": True}


def test_replayed_graphs_give_generates_tokens_and_the_eager_states(reference, monkeypatch):
    eager = drive(engine_of(reference, "thinker"), PROMPTS, voice=VOICES)
    cuda = FakeCuda(monkeypatch)
    monkeypatch.setattr(decode_graphs, "Graphs", lambda _, setting: Graphs(cuda.device, setting))
    monkeypatch.setattr(decode_graphs, "_MAX_LENGTH", 512)
    monkeypatch.setattr("omni_serve.generation.torch.runner.pool_size", lambda *_, **__: 1500)
    thinker = engine_of(reference, "thinker", **{"thinker.max_batch_size": 2})
    captured, passes = len(cuda.graphs), []
    thinker.backend.runner.model.register_forward_hook(lambda *_: passes.append(1))

    drive(thinker, PROMPTS[:1], voice=VOICES)
    assert not passes, "a prompt of text and its reply ran outside the graphs"
    runs = drive(thinker, PROMPTS, batch=2, every=1, voice=VOICES)
    assert len(cuda.graphs) == captured
    for index, (run, expected) in enumerate(zip(runs, eager, strict=True)):
        assert run.joined("token_ids") == reference.case(index).tokens
        for field in ("prompt_hidden", "reply_hidden"):
            np.testing.assert_allclose(run.joined(field), expected.joined(field), atol=1e-4)


def begun(runner, count):
    ids = reserved(runner.pool, count, 8)
    runner.prompts.update(dict.fromkeys(ids, MultimodalPrompt.of_text([1, 2, 3])))
    return ids


def test_a_token_takes_as_many_operations_for_1_request_as_for_16(reference):
    runner, seen = engine_of(reference, "thinker", **GRAPHS).backend.runner, []
    ids = begun(runner, 17)
    for batch in (ids[:1], ids[1:]):
        with Operations() as operations:
            runner.forward([Feed(id, 0, [5], sample=True) for id in batch])
        # Taking every row of a tensor is one view or another, which launches nothing.
        seen.append([name for name in operations.names if name != "aten.alias.default"])
    assert len(seen[0]) == len(seen[1])


@pytest.mark.parametrize("kernel", ["batched_mm", "grouped_mm"])
def test_neither_step_reads_a_value_on_the_host(reference, kernel, monkeypatch):
    """Meta tensors have no values, and mix with no tensor of the host's."""
    setup = engine_of(reference, "thinker", **{"thinker.dtype": "bfloat16"}).setup
    model = OmniCheckpoint(setup, reference.model.config.model_type).load("thinker").to("meta")
    monkeypatch.setattr(decode_graphs, "_experts_kernel", lambda *_: kernel)
    runner = ThinkerRunner(model, lambda _: 100, layer=1, whole_reply=True)
    runner.use_graphs(setup.stage, True)
    feeds = [Feed(id, 0, [1, 2, 3], sample=True) for id in begun(runner, 3)]
    assert runner.graphs.fit(feeds)
    with torch.inference_mode():
        logits = runner.forward(feeds).logits
    assert logits.is_meta and len(logits) == 3
