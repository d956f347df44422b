import argparse
import importlib
from pathlib import Path

import pytest

from omni_serve.bench.workload import Ask


@pytest.fixture
def compare(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module("compare")


def runs(*values, **rest):
    return [{"p90": value, **rest} for value in values]


def test_a_row_takes_medians_and_the_peers_better_layout(compare):
    sides = {"ours": runs(0.1, 0.2, 9), "t1": runs(1, 1, 1), "t2": runs(0.7, 0.8, 5)}
    line = compare.Row("x", sides, "p90", target=3, lower_is_better=True).line()
    assert line == "| x | 0.200 | 0.800 (t2) | 4.00 | 3: met | 0 / 0 |"


@pytest.mark.parametrize("flaw", [{"stalls": 1}, {"refused": 1}, {"errors": {"HTTP 500": 1}}])
def test_speed_bought_with_a_stall_or_a_refusal_misses_the_target(compare, flaw):
    sides = {"ours": runs(0.1, **flaw), "t1": runs(1)}
    assert "3: missed" in compare.Row("x", sides, "p90", 3, True).line()


@pytest.mark.parametrize("capacity", [0.036, 0.3, 1.7, 9])
def test_the_search_finds_the_highest_rate_held(compare, monkeypatch, capacity):
    monkeypatch.setattr(compare.workload, "poisson", lambda rate, *rest: [rate])
    comparison = compare.Comparison(argparse.Namespace(seed=0, first_rate=1, seconds=60), [])

    def hear(side, ask, arrivals, seed, give_up):
        return {"served": 1, "stalls": 0, "first_audio_p90": 1 if arrivals[0] <= capacity else 2}

    monkeypatch.setattr(comparison, "hear", hear)
    for _ in range(2):  # the second search begins where the first ended
        search = comparison._highest_rate(compare.Contender("ours"), Ask(), 0)
        assert capacity / 1.1 <= search["rate"] <= capacity
    assert len(search["trials"]) == 2


def test_our_own_fifo_run_is_shown_but_never_taken_for_the_peer(compare):
    sides = {"ours": runs(0.1), compare.FIFO: runs(0.2, stalls=3), "t1": runs(1)}
    line = compare.Row("x", sides, "p90", lower_is_better=True).line()
    assert line == "| x | 0.100 | 1.000 (t1) | 10.00 |  | 0 / 0 | 0.200, 3 stalls |"
