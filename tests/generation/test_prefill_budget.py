"""The loop over a model whose passes only move a clock."""

from types import SimpleNamespace

import numpy as np
import pytest

from omni_serve.config.schema import Sampling
from omni_serve.generation import loop
from omni_serve.generation.backend import GenerationRequest
from omni_serve.generation.runner import FunctionRunner


class Model(FunctionRunner):
    budget = 96

    def __init__(self, weights, device):
        super().__init__(lambda tokens, _: np.zeros((len(tokens), 2)))
        self.weights, self.device, self.passes = weights, device, []

    def forward(self, feeds):
        work = sum(len(feed.tokens) * (1 + feed.start / 3000) for feed in feeds)
        self.passes.append(self.weights * (1 + work / 6))
        return super().forward(feeds)


@pytest.fixture
def passes(monkeypatch):
    def read(length, live=True, weights=0.008, device="cpu", repeatable=False):
        """The seconds of each pass over a prompt, after a short request."""
        model = Model(weights, device)
        monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: sum(model.passes)))
        model.chunking_changes_results = repeatable
        backend = loop.Loop(model, None)
        backend.open("short", GenerationRequest([0] * 30, Sampling(), 0, 9))
        for _ in range(3):
            backend.step(["short"])
        backend.drop("short")
        backend.open("long", GenerationRequest([0] * length, Sampling(), 0, 9, live=live))
        while not backend.step(["long"]):
            pass
        return model.passes[3:]

    return read


def test_a_long_prompt_is_read_in_short_steps_however_far_in(passes):
    steps = passes(7700)
    assert max(steps[1:-8]) < 0.07 and max(steps) < 0.2


def test_an_ordinary_prompt_is_not_cut(passes):
    assert len(passes(90)) == 1


def test_where_cuts_change_a_reply_a_lone_prompt_is_cut_alike_at_any_speed(passes):
    fast, slow = (passes(2000, weights=weights, repeatable=True) for weights in (0.001, 0.008))
    np.testing.assert_allclose(np.multiply(fast, 8), slow)


def test_a_gpu_keeps_its_budget(passes):
    assert len(passes(96 * 50, device="cuda:0")) == 50


def test_batch_work_and_large_models_lose_little(passes):
    assert passes(7700, live=False) == passes(7700, device="cuda")
    assert sum(passes(999, weights=0.2)) < 1.25 * sum(passes(999, weights=0.2, device="cuda"))
