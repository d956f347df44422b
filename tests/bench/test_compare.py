import argparse
import json
import subprocess
import sys
from pathlib import Path

import pytest

from omni_serve.bench.workload import RequestTemplate
from scripts.bench import compare
from scripts.bench.support import contenders, rows
from scripts.bench.support.report import Report

BENCH = Path(__file__).parents[2] / "scripts/bench"


def runs(*values, **rest):
    return [{"p90": value, **rest} for value in values]


def test_a_row_takes_medians_and_the_peers_better_layout():
    sides = {"ours": runs(0.1, 0.2, 9), "t1": runs(1, 1, 1), "t2": runs(0.7, 0.8, 5)}
    cells = compare.Row("x", sides, "p90", target=3, lower_is_better=True).cells()
    assert cells == ["x", "0.200", "0.800 (t2)", "4.00", "3: met", "0 / 0"]


@pytest.mark.parametrize("flaw", [{"stalls": 1}, {"refused": 1}, {"errors": {"HTTP 500": 1}}])
def test_speed_bought_with_a_stall_or_a_refusal_misses_the_target(flaw):
    sides = {"ours": runs(0.1, **flaw), "t1": runs(1)}
    assert "3: missed" in compare.Row("x", sides, "p90", 3, True).cells()


@pytest.mark.parametrize("capacity", [0.036, 0.3, 1.7, 9])
def test_the_search_finds_the_highest_rate_held(monkeypatch, capacity):
    monkeypatch.setattr(compare.workload, "poisson", lambda rate, *rest: [rate])
    comparison = compare.Comparison(argparse.Namespace(seed=0, first_rate=1, seconds=60), [])

    def hear(side, ask, arrivals, seed, give_up):
        return {"served": 1, "stalls": 0, "first_audio_p90": 1 if arrivals[0] <= capacity else 2}

    monkeypatch.setattr(comparison, "hear", hear)
    for _ in range(2):  # the second search begins where the first ended
        search = comparison._highest_rate(compare.Contender("ours"), RequestTemplate(), 0)
        assert capacity / 1.1 <= search["rate"] <= capacity
    assert len(search["trials"]) == 2


def test_our_own_fifo_run_is_shown_but_never_taken_for_the_peer():
    sides = {"ours": runs(0.1), compare.FIFO: runs(0.2, stalls=3), "t1": runs(1)}
    cells = compare.Row("x", sides, "p90", lower_is_better=True).cells()
    assert cells == ["x", "0.100", "1.000 (t1)", "10.00", "", "0 / 0", "0.200, 3 stalls"]


def test_another_checkout_is_shown_but_never_taken_for_the_peer():
    sides = {"ours": runs(0.1), rows.CHECKOUT: runs(0.2)}
    assert rows.Row("x", sides, "p90", 3, True).cells() == ["x", "0.100", "0.200", "2.00"]
    sides["t1"] = runs(1)
    shown = dict(
        zip(rows.columns([*sides]), rows.Row("x", sides, "p90", 3, True).cells(), strict=True)
    )
    assert (shown["Peer"], shown["Other checkout"]) == ("1.000 (t1)", "0.200")


def test_another_checkout_runs_its_own_code_even_from_this_clones_folder(tmp_path):
    (tmp_path / "omni_serve").mkdir()
    (tmp_path / "omni_serve/__init__.py").touch()
    (tmp_path / "omni_serve/__main__.py").write_text("print('the other')")
    command, env = [sys.executable, "-m", "omni_serve"], contenders.environment(tmp_path)
    assert subprocess.check_output(command, env=env, cwd=contenders.THIS_CLONE) == b"the other\n"


def test_a_report_saves_each_row_as_it_comes(tmp_path, capsys):
    report = Report(["name"], tmp_path / "saved.json")
    report.table("Work", "Takes")
    report.row("a step", "1.2 s", seconds=1.23)
    assert capsys.readouterr().out.endswith("| Work | Takes |\n|---|---|\n| a step | 1.2 s |\n")
    saved = json.loads(report.path.read_text())
    assert saved["tables"][0]["rows"] == [{"cells": ["a step", "1.2 s"], "seconds": 1.23}]
    assert saved["machine"]["cores"] >= 1


def test_the_entry_point_lists_the_benchmarks_and_hands_each_its_flags(tmp_path):
    def bench(*arguments):
        command = [sys.executable, BENCH, *arguments]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    listed = [line.split()[0] for line in bench().stdout.splitlines()[2:]]
    assert listed == sorted(path.stem.replace("_", "-") for path in BENCH.glob("[!_]*.py"))
    assert "no benchmark named 'sock'" in bench("sock").stderr
    refused = bench("compare", "--work-dir=work", "--no-peer", "--checkout=nowhere")
    assert refused.returncode == 1 and "nowhere is not a clone" in refused.stderr
