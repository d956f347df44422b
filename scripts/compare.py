#!/usr/bin/env python3
"""Measure the default pipeline and llama.cpp with Piper, on the same weights, in one run.

    pip install -e '.[compare]'
    python scripts/compare.py --llama-bin DIR --work-dir DIR [--groups speech chat ...]

Runs are interleaved, every side gets the same requests, and a figure is the median of its runs.
The peer runs in two thread layouts, and each row shows the better. docs/cli.md has the method.
"""

import argparse
import asyncio
import json
import math
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import contenders
import httpx
import soundfile
from contenders import Contender

from omni_serve.bench import workload
from omni_serve.bench.listeners import Listener, connect, drive
from omni_serve.bench.summary import summarise
from omni_serve.bench.workload import Ask

GROUPS = ("speech", "chat", "speech-rate", "chat-rate", "batch", "thinker", "own")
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
        peers = [name for name in self.runs if name != "ours"]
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
        return f"| {' | '.join(cells)} |"


class Comparison:
    def __init__(self, args: argparse.Namespace, sides: list[Contender]) -> None:
        self.args, self.sides = args, sides
        self.memory: dict[str, dict[str, int]] = {}
        self._seed = args.seed * 1000

    def rows(self, group: str) -> Iterator[Row]:
        route, _, rate = group.partition("-")
        if group == "batch":
            runs = self._interleave(self._batch)
            title = f"Verbatim batch of {self.args.prompts}"
            yield Row(f"{title}: seconds of audio a second", runs, "audio_per_second", 1.2)
            yield Row(f"{title}: prompts a second", runs, "prompts_per_second")
        elif group == "thinker":
            yield self._thinker(1, 0.8)
            yield self._thinker(16, 1.5)
        elif rate:
            runs = self._interleave(lambda side, seed: self._highest_rate(side, Ask(route), seed))
            title = f"{route.title()}: highest arrivals a second held for {self.args.seconds:g} s"
            yield Row(title, runs, "rate", 1.5)
        else:
            for size in self.args.listeners:
                yield self._first_audio(Ask(route), size)

    def _interleave(self, measure: Callable[[Contender, int], Figures], times: int = 1) -> Runs:
        runs: Runs = {side.name: [] for side in self.sides}
        for run in range(self.args.runs * times):
            self._seed += 1
            turn = run % len(self.sides)  # nobody always goes first
            for side in self.sides[turn:] + self.sides[:turn]:
                runs[side.name].append(measure(side, self._seed))
                if side.roots:
                    sizes = [side.memory(), self.memory.get(side.name, {"pss": 0})]
                    self.memory[side.name] = max(sizes, key=lambda size: size["pss"])
        return runs

    def hear(
        self, side: Contender, ask: Ask, arrivals: list[float], seed: int, **options: Any
    ) -> Figures:
        async def go() -> list[Listener]:
            async with connect(side.text_url if ask.route == "text" else side.url) as client:
                texts = workload.texts(ask.route, len(arrivals), seed)
                return await drive(client, ask, arrivals, texts, seed, **options)

        contenders.settle(self.sides)
        figures = summarise(asyncio.run(go()))
        for error in figures["errors"]:
            print(f"{side.name}: {error}", file=sys.stderr)
        return figures

    def _first_audio(self, ask: Ask, size: int) -> Row:
        runs = self._interleave(
            lambda side, seed: self.hear(side, ask, workload.crowd(size, 4, seed), seed),
            times=3 if size == 1 else 1,  # one listener is one sample, and cheap
        )
        target = {"speech": {1: 3, 8: 4}, "chat": {1: 2, 8: 3}}[ask.route].get(size)
        what = "first audio, 1 listener" if size == 1 else f"p90 first audio, {size} listeners"
        return Row(f"{ask.route.title()}: {what} (s)", runs, "first_audio_p90", target, True)

    def _thinker(self, streams: int, target: float) -> Row:
        ask = Ask("text", system_prompt="Answer at length.", max_tokens=96)
        runs = self._interleave(lambda side, seed: self.hear(side, ask, [0.0] * streams, seed))
        return Row(
            f"Thinker alone: tokens a second, {streams} at once", runs, "tokens_per_second", target
        )

    def _highest_rate(self, side: Contender, ask: Ask, seed: int) -> Figures:
        """Double or halve the rate until it is bracketed, then bisect to within 12%."""

        def spoilt(listener: Listener) -> bool:
            return bool(listener.refused or listener.error or listener.player.stalls)

        held, lost, rate, trials = 0.0, math.inf, self.args.first_rate, []
        while lost > 1.12 * held and rate * self.args.seconds >= 2:
            arrivals = workload.poisson(rate, self.args.seconds, seed)
            trial = self.hear(side, ask, arrivals, seed, give_up=spoilt)
            whole = trial["served"] == len(arrivals) and not trial["stalls"]
            good = whole and trial["first_audio_p90"] < 1.5
            trials.append(trial | {"rate": rate, "held": good})
            print(f"  {side.name} {'held' if good else 'lost'} {rate:.2f}/s", file=sys.stderr)
            held, lost = (rate, lost) if good else (held, rate)
            rate = 2 * held if lost == math.inf else math.sqrt(held * lost) or lost / 2
        return {"rate": held, "trials": trials}

    def _batch(self, side: Contender, seed: int) -> Figures:
        """Both sides are timed from ready to the last wav on disk."""
        texts = [
            t.partition(". ")[0] + "." for t in workload.texts("speech", self.args.prompts, seed)
        ]
        contenders.settle(self.sides)
        with tempfile.TemporaryDirectory(dir=self.args.work_dir) as name:
            folder = Path(name)
            if side.name == "ours":
                wall = _our_batch(texts, folder, our_flags(self.args))
            else:
                wall = asyncio.run(_peer_batch(texts, folder, side.url))
            audio = sum(soundfile.info(wav).duration for wav in folder.glob("*.wav"))
        return {"audio_per_second": audio / wall, "prompts_per_second": len(texts) / wall}


def _our_batch(texts: list[str], folder: Path, flags: list[str]) -> float:
    (folder / "prompts").write_text("\n".join(texts))
    command = [sys.executable, "-m", "omni_serve", "run", "--verbatim", *flags]
    command += ["--txt-prompts", str(folder / "prompts"), "--output-wav", str(folder)]
    ready, said = math.nan, ""
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as run:
        for line in run.stderr or ():
            said += line
            if line.startswith("Ready"):
                ready = time.time()
    if run.returncode:
        sys.exit(said)
    return max(wav.stat().st_mtime for wav in folder.glob("*.wav")) - ready


async def _peer_batch(texts: list[str], folder: Path, url: str) -> float:
    waiting = enumerate(texts)

    async def work(client: httpx.AsyncClient) -> None:
        for index, text in waiting:
            reply = await client.post(Ask().path, json=Ask().body(text, 0))
            with soundfile.SoundFile(folder / f"{index}.wav", "w", 24_000, 1, "PCM_16") as wav:
                wav.buffer_write(reply.raise_for_status().content, "int16")

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        start = time.perf_counter()
        await asyncio.gather(*(work(client) for _ in range(2 * contenders.cores())))
        return time.perf_counter() - start


def our_flags(args: argparse.Namespace) -> list[str]:
    return [f"--set={item}" for item in (f"thinker.sampling.top_k={contenders.TOP_K}", *args.set)]


def compare(args: argparse.Namespace, groups: list[str], report: Figures) -> None:
    routes = {
        "text" if g == "thinker" else "speech" if g == "batch" else g.split("-")[0] for g in groups
    }
    with ExitStack() as stack:
        sides = [Contender("ours")]
        if groups != ["batch"]:
            sides = [stack.enter_context(contenders.ours(our_flags(args), args.work_dir))]
        for threads in sorted(set(args.peer_threads)):
            started = contenders.peer(threads, args.llama_bin, args.work_dir, routes != {"speech"})
            sides.append(stack.enter_context(started))
        comparison = Comparison(args, sides)
        for side in sides:
            for route in routes if side.url else ():
                if comparison.hear(side, Ask(route), [0.0, 0.0], 999)["errors"]:
                    sys.exit(f"{side.name} failed its warm-up")

        print(
            "| Figure | Ours | Peer | Times better | Target | Stalls, ours / peer |\n"
            + "|---" * 6
            + "|"
        )
        for group in groups:
            for row in comparison.rows(group):
                print(row.line(), flush=True)
                medians = {"ours": row.median("ours"), "peer": row.median(row.best_peer())}
                finite = {name: v if math.isfinite(v) else None for name, v in medians.items()}
                report["rows"].append({"group": group, **finite, **asdict(row)})
                report["memory_bytes"] = comparison.memory
                save(args, report)
        print()
        for name, size in comparison.memory.items():
            pss, rss = size["pss"] / 1e9, size["rss"] / 1e9
            print(f"Memory of {name}, all processes: {pss:.2f} GB pss, {rss:.2f} GB rss")


def save(args: argparse.Namespace, report: Figures) -> None:
    (args.json or args.work_dir / "compare.json").write_text(json.dumps(report, indent=1) + "\n")


def plot(report: Figures, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3), layout="constrained")
    for axes, group in zip(figure.subplots(1, 2), ("speech", "chat"), strict=True):
        rows = [row for row in report["rows"] if row["group"] == group]
        sizes = [row["runs"]["ours"][0]["listeners"] for row in rows]
        for key, label in (("ours", "omni-serve"), ("peer", "llama.cpp and Piper")):
            axes.plot(sizes, [row[key] for row in rows], marker="o", label=label)
        axes.set(title=group.title(), xlabel="listeners within 4 s", ylabel="p90 first audio (s)")
        axes.set(xticks=sizes, ylim=(0, None))
        axes.legend()
    figure.savefig(path)


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    add = parser.add_argument
    add("--llama-bin", type=Path, help="the folder with llama-server and llama-quantize")
    add("--work-dir", type=Path, required=True, help="for the GGUF, logs and results")
    add("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="the rows to measure")
    add("--runs", type=int, default=3)
    add("--listeners", type=int, nargs="+", default=[1, 8], help="the crowds' sizes")
    add("--seconds", type=float, default=60, help="the length of one trial of an arrival rate")
    add("--first-rate", type=float, default=1, help="where the search for the highest rate begins")
    add("--prompts", type=int, default=200, help="the size of the batch")
    add("--peer-threads", type=int, nargs="+", default=[1, contenders.cores()], help="its layouts")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to omni-serve")
    add("--seed", type=int, default=0)
    add("--json", type=Path, help="every run's figures (default: compare.json in the work folder)")
    add("--plot", type=Path, help="draw first audio against listeners, as .svg or .png")
    args = parser.parse_args()
    if args.llama_bin is None and {"chat", "chat-rate", "thinker"} & set(args.groups):
        parser.error("the chat and thinker groups need --llama-bin")
    args.work_dir.mkdir(parents=True, exist_ok=True)

    machine = {"platform": platform.platform(), "cores": contenders.cores()}
    report: Figures = {"command": sys.argv[1:], "machine": machine, "rows": []}
    if against_peer := [group for group in args.groups if group != "own"]:
        compare(args, against_peer, report)
    if "own" in args.groups:
        import own_cost

        report["own"] = own_cost.measure(args.runs, args.set)
    save(args, report)
    if args.plot:
        plot(report, args.plot)


if __name__ == "__main__":
    main()
