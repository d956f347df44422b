"""compare.py's runs, as rows of a table and as a plot."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

FIFO = "ours-fifo"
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

    def best_peer(self) -> str:
        peers = [name for name in self.runs if name not in ("ours", FIFO)]
        return (min if self.lower_is_better else max)(peers, key=self.median)

    def line(self) -> str:
        peer = self.best_peer()
        ours, theirs = self.median("ours"), self.median(peer)
        more, less = (theirs, ours) if self.lower_is_better else (ours, theirs)
        ratio = more / less if less else math.inf if more else math.nan
        cells = [self.title, f"{ours:.3f}", f"{theirs:.3f} ({peer})", f"{ratio:.2f}"]
        stalls = [sum(run.get("stalls", 0) for run in self.runs[name]) for name in ("ours", peer)]
        met = self.target is not None and ratio >= self.target and not stalls[0]
        cells.append(
            "" if self.target is None else f"{self.target:g}: {'met' if met else 'missed'}"
        )
        cells.append("{} / {}".format(*stalls) if self.lower_is_better else "")
        if FIFO in self.runs:
            stalled = sum(run.get("stalls", 0) for run in self.runs[FIFO])
            cells.append(f"{self.median(FIFO):.3f}" + f", {stalled} stalls" * bool(stalled))
        return f"| {' | '.join(cells)} |"

    def medians(self) -> dict[str, float | None]:
        names = {"ours": "ours", "peer": self.best_peer(), "fifo": FIFO}
        found = {key: self.median(name) for key, name in names.items() if name in self.runs}
        return {key: value if math.isfinite(value) else None for key, value in found.items()}


def heading(fifo: bool) -> str:
    cells = ["Figure", "Ours", "Peer", "Times better", "Target", "Stalls, ours / peer"]
    cells += ["Ours with scheduler: fifo"] * fifo
    return f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|"


def plot(report: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    labels = {"ours": "omni-serve", "peer": "llama.cpp and Piper", "fifo": "omni-serve, fifo"}
    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, group in zip(figure.subplots(1, 2), ("speech", "chat"), strict=True):
        rows = [row for row in report["rows"] if row["group"] == group]
        sizes = [row["runs"]["ours"][0]["listeners"] for row in rows]
        for key, label in labels.items():
            if key in rows[0]:
                axes.plot(sizes, [row[key] for row in rows], marker="o", label=label)
        axes.set(title=group.title(), xlabel="listeners within 4 s", ylabel="p90 first audio (s)")
        axes.set(xticks=sizes, ylim=(0, None))
        axes.legend()
    figure.savefig(path)
