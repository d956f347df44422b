import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from omni_serve.generation.torch.graphs import Graphs, bucket, buckets
from tests.models.capture import FakeCuda


class Counters:
    """A step that changes state in slots."""

    def __init__(self):
        self.totals, self.calls = torch.zeros(4), 0

    def step(self, slots, amounts, scale):
        self.calls += 1
        self.totals[slots] += amounts * scale
        return self.totals[slots]

    def capture(self, graphs, rows, scale=1):
        return graphs.capture(self.step, torch.arange(rows), torch.zeros(rows).long(), scale)

    def add(self, graphs, amounts, scale=1):
        slots, values = torch.tensor(list(amounts)), torch.tensor(list(amounts.values()))
        return graphs.run(self.step, slots, values, scale).tolist()


def test_each_step_takes_effect_once_and_only_a_shape_without_a_graph_runs_python(monkeypatch):
    cuda, counters = FakeCuda(monkeypatch), Counters()
    graphs = Graphs(cuda.device, "auto")
    assert counters.capture(graphs, 2) and counters.capture(graphs, 1)
    assert counters.add(graphs, {0: 1, 1: 2}) == [1, 2]
    assert counters.add(graphs, {1: 5, 2: 7}) == [7, 7]
    assert counters.add(graphs, {0: 1}) == [2]
    assert counters.calls == 4
    assert counters.add(graphs, {0: 1}, scale=10) == [12]
    assert counters.add(graphs, {3: 1}) == [1]
    assert counters.totals.tolist() == [12, 7, 7, 1]
    assert (counters.calls, len(cuda.graphs)) == (5, 2)
    assert len({graph.pool for graph in cuda.graphs}) == 1


def test_the_callers_tensors_do_not_become_a_graphs_buffers(monkeypatch):
    graphs, first = Graphs(FakeCuda(monkeypatch).device, True), torch.ones(1)
    assert graphs.capture(torch.neg, first)
    assert graphs.run(torch.neg, torch.full((1,), 5.0)) == -5
    assert first == 1


def test_a_failed_capture_is_explained_once_and_steps_go_on_eagerly(monkeypatch, caplog):
    class Reading(Counters):
        def step(self, slots, amounts, scale):
            return super().step(slots, amounts, int(amounts.max()))

    cuda, counters = FakeCuda(monkeypatch), Reading()
    graphs = Graphs(cuda.device, True)
    assert not counters.capture(graphs, 2) and not counters.capture(graphs, 1)
    assert [counters.add(graphs, {0: 2}), counters.add(graphs, {0: 3})] == [[4], [13]]
    assert len(caplog.records) == 1
    assert "not permitted when stream is capturing" in caplog.text
    assert cuda.current is cuda.main


@pytest.mark.parametrize(
    "step",
    [
        lambda values: values[[0, 1]],
        lambda values: values[values > 0],
        lambda values: values.nonzero(),
        lambda values: {}["a kernel that the model lacks"],
    ],
)
def test_after_any_failed_capture_no_earlier_graph_is_replayed(monkeypatch, step):
    cuda, counters = FakeCuda(monkeypatch), Counters()
    graphs = Graphs(cuda.device, True)
    assert counters.capture(graphs, 1)
    assert not graphs.capture(step, torch.ones(3))
    calls = counters.calls
    assert counters.add(graphs, {0: 2}) == [2]
    assert counters.calls == calls + 1 and not graphs.enabled


@pytest.mark.parametrize(
    ("kind", "setting", "fixed"),
    [("cpu", "auto", False), ("cpu", True, True), ("cpu", False, False), ("cuda", False, False)],
)
def test_without_cuda_or_when_turned_off_the_step_is_only_called(monkeypatch, kind, setting, fixed):
    cuda, counters = FakeCuda(monkeypatch), Counters()
    graphs = Graphs(cuda.device if kind == "cuda" else torch.device("cpu"), setting)
    assert not counters.capture(graphs, 1)
    assert [counters.add(graphs, {0: 1}) for _ in range(3)] == [[1], [2], [3]]
    assert (graphs.enabled, counters.calls, cuda.graphs) == (fixed, 3, [])


@given(st.integers(1, 5000), st.integers(1, 300), st.data())
def test_a_bucket_holds_its_size_and_wastes_less_than_half(most, least, data):
    size = data.draw(st.integers(1, most))
    room = bucket(size, most, least)
    assert size <= room <= most
    assert room <= least or room < 2 * size
    assert buckets(most, least) == sorted(set(buckets(most, least)))
