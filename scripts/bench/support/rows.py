"""`compare`'s runs, as rows of a table and as a plot."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIFO, CHECKOUT = "ours-fifo", "checkout"
OURS = ("ours", FIFO, CHECKOUT)
Figures = dict[str, Any]
Runs = dict[str, list[Figures]]
"""Each contender's runs."""


@dataclass
class Row:
    title: str
    runs: Runs
    key: str
    target: float | None = None
    lower_is_better: bool = False

    def median(self, name: str) -> float:
        """A run that refused or failed a listener counts as the worst there can be."""
        worst = math.inf if self.lower_is_better else 0.0
        return statistics.median(
            worst if run.get("refused") or run.get("errors") else run[self.key]
            for run in self.runs[name]
        )

    def best_peer(self) -> str | None:
        peers = [name for name in self.runs if name not in OURS]
        return (min if self.lower_is_better else max)(peers, key=self.median, default=None)

    def times_better(self, other: str) -> float:
        ours, theirs = self.median("ours"), self.median(other)
        more, less = (theirs, ours) if self.lower_is_better else (ours, theirs)
        return more / less if less else math.inf if more else math.nan

    def stalls(self, name: str) -> int:
        return sum(run.get("stalls", 0) for run in self.runs[name])

    def cells(self) -> list[str]:
        peer = self.best_peer()
        cells = [self.title, *(self._against(peer) if peer else [self._shown("ours")])]
        if FIFO in self.runs:
            cells.append(self._shown(FIFO))
        if CHECKOUT in self.runs:
            cells += [self._shown(CHECKOUT), f"{self.times_better(CHECKOUT):.2f}"]
        return cells

    def _against(self, peer: str) -> list[str]:
        ratio, verdict = self.times_better(peer), ""
        if self.target is not None:
            met = ratio >= self.target and not self.stalls("ours")
            verdict = f"{self.target:g}: {'met' if met else 'missed'}"
        stalls = f"{self.stalls('ours')} / {self.stalls(peer)}" if self.lower_is_better else ""
        ours, theirs = self.median("ours"), self.median(peer)
        return [f"{ours:.3f}", f"{theirs:.3f} ({peer})", f"{ratio:.2f}", verdict, stalls]

    def _shown(self, name: str) -> str:
        return f"{self.median(name):.3f}" + f", {self.stalls(name)} stalls" * bool(
            self.stalls(name)
        )

    def medians(self) -> dict[str, float | None]:
        names = {"ours": "ours", "peer": self.best_peer(), "fifo": FIFO, "checkout": CHECKOUT}
        found = {key: self.median(name) for key, name in names.items() if name in self.runs}
        return {key: value if math.isfinite(value) else None for key, value in found.items()}


def columns(sides: list[str]) -> list[str]:
    against_peer = ["Peer", "Times better", "Target", "Stalls, ours / peer"]
    return [
        "Figure",
        "Ours",
        *against_peer * any(name not in OURS for name in sides),
        *["Ours with scheduler: fifo"] * (FIFO in sides),
        *["Other checkout", "Times better than it"] * (CHECKOUT in sides),
    ]


def plot(measured: list[Figures], path: Path) -> None:
    from matplotlib.figure import Figure

    labels = {
        "ours": "omni-serve",
        "peer": "llama.cpp and Piper",
        "fifo": "omni-serve, fifo",
        "checkout": "other checkout",
    }
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, group in zip(figure.subplots(1, 2), ("speech", "chat"), strict=True):
        rows = [row for row in measured if row["group"] == group]
        sizes = [row["runs"]["ours"][0]["listeners"] for row in rows]
        for key, label in labels.items():
            if key in rows[0]:
                axes.plot(sizes, [row[key] for row in rows], marker="o", label=label)
        axes.set(title=group.title(), xlabel="streams within 4 s", ylabel="p90 first audio (s)")
        axes.set(xticks=sizes, ylim=(0, None))
        axes.legend()
    figure.savefig(path)
