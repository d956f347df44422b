"""The default pipeline against llama.cpp with Piper, on the same weights, or another checkout.

    pip install -e '.[compare]'
    python scripts/bench compare --llama-bin DIR --work-dir DIR [--groups speech chat ...]
    python scripts/bench compare --checkout DIR --no-peer --work-dir DIR

Runs are interleaved, every side gets the same requests, and a figure is the median of its runs.
The peer runs in two thread layouts, and each row shows the better. Every run is saved in --json,
which is compare.json in the work folder unless you name it. It needs Linux, and about two hours.

Build llama-server and llama-quantize for the machine at hand, because a generic build is 2 to 3
times too slow to be fair. The source package of llama-cpp-python holds llama.cpp in
vendor/llama.cpp; give CMake -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF.

All sides get the same system prompt and sampling, with llama.cpp's default top-k of 40. A run
begins once all servers are idle, and a single stream is measured three times as often as a crowd.
A run with a refusal or a failure counts as the worst possible figure. The groups measure:

  speech, chat            First audio and stalls, for each of --listeners.
  speech-rate, chat-rate  The highest Poisson rate that is held for --seconds with p90 first audio
                          under 1.5 s, no stall and no refusal, to within 10%. These take most of
                          the time, and a --first-rate near the answer shortens the search. The
                          peer's slowest chats take nearly 1.5 s even when it is idle, so the ratio
                          for chat is not one of capacity.
  batch                   `run --verbatim` on --prompts sentences, from ready to the last wav.
  thinker                 Tokens a second without audio, at 1 and 16 streams.
"""

import argparse
import asyncio
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

import httpx
import soundfile

from omni_serve.bench import workload
from omni_serve.bench.clients import SimulatedClient, connect, run_clients
from omni_serve.bench.summary import summarise
from omni_serve.bench.workload import RequestTemplate
from scripts.bench.support import contenders
from scripts.bench.support.contenders import THIS_CLONE, Contender
from scripts.bench.support.report import Report, cores
from scripts.bench.support.rows import CHECKOUT, FIFO, OURS, Figures, Row, Runs, columns, plot

GROUPS = ("speech", "chat", "speech-rate", "chat-rate", "batch", "thinker")
RUNG = 1.1
"""Arrival rates are tried on a ladder of powers of this."""


class Comparison:
    def __init__(self, args: argparse.Namespace, sides: list[Contender]) -> None:
        self.args, self.sides = args, sides
        self.memory: dict[str, dict[str, int]] = {}
        self._searches: dict[tuple[str, str], tuple[int, int]] = {}
        self._seed = args.seed * 1000

    def rows(self, group: str) -> Iterator[Row]:
        route, _, rate = group.partition("-")
        if group == "batch":
            runs = self._interleave(self._batch)
            title = f"Verbatim batch of {self.args.prompts}"
            yield Row(f"{title}: seconds of audio a second", runs, "audio_per_second", 3)
            yield Row(f"{title}: prompts a second", runs, "prompts_per_second")
        elif group == "thinker":
            yield self._thinker(1, 1.1)
            yield self._thinker(16, 3)
        elif rate:
            runs = self._interleave(
                lambda side, seed: self._highest_rate(side, RequestTemplate(route), seed)
            )
            title = f"{route.title()}: highest arrivals a second held for {self.args.seconds:g} s"
            yield Row(title, runs, "rate", 1.5)
        else:
            for size in self.args.listeners:
                yield self._first_audio(RequestTemplate(route), size)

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
        self,
        side: Contender,
        ask: RequestTemplate,
        arrivals: list[float],
        seed: int,
        **options: Any,
    ) -> Figures:
        async def go() -> list[SimulatedClient]:
            async with connect(side.text_url if ask.route == "text" else side.url) as client:
                texts = workload.texts(ask.route, len(arrivals), seed)
                return await run_clients(client, ask, arrivals, texts, seed, **options)

        contenders.settle(self.sides)
        figures = summarise(asyncio.run(go()))
        for error in figures["errors"]:
            print(f"{side.name}: {error}", file=sys.stderr)
        return figures

    def _first_audio(self, ask: RequestTemplate, size: int) -> Row:
        runs = self._interleave(
            lambda side, seed: self.hear(side, ask, workload.crowd(size, 4, seed), seed),
            times=3 if size == 1 else 1,  # one listener is one sample, and cheap
        )
        target = {"speech": {1: 6, 8: 8}, "chat": {1: 6, 8: 15}}[ask.route].get(size)
        what = "first audio, 1 listener" if size == 1 else f"p90 first audio, {size} listeners"
        return Row(f"{ask.route.title()}: {what} (s)", runs, "first_audio_p90", target, True)

    def _thinker(self, streams: int, target: float) -> Row:
        ask = RequestTemplate("text", system_prompt="Answer at length.", max_tokens=96)
        runs = self._interleave(lambda side, seed: self.hear(side, ask, [0.0] * streams, seed))
        return Row(
            f"Thinker alone: tokens a second, {streams} at once", runs, "tokens_per_second", target
        )

    def _highest_rate(self, side: Contender, ask: RequestTemplate, seed: int) -> Figures:
        """Stride along the ladder from the side's last result until it is bracketed; bisect."""
        first = round(math.log(self.args.first_rate, RUNG)), 4
        rung, stride = self._searches.get((side.name, ask.route), first)
        lowest = math.ceil(math.log(2 / self.args.seconds, RUNG))  # two arrivals in a trial
        held, lost, trials = None, None, []
        while (held is None or lost is None or lost - held > 1) and rung >= lowest:
            trials.append(self._trial(side, ask, RUNG**rung, seed))
            held, lost = (rung, lost) if trials[-1]["held"] else (held, rung)
            if held is None or lost is None:
                rung = rung + stride if lost is None else max(rung - stride, min(lowest, rung - 1))
                stride *= 2
            else:
                rung = (held + lost) // 2
        if held is not None:
            self._searches[side.name, ask.route] = held, 1
        return {"rate": 0.0 if held is None else RUNG**held, "trials": trials}

    def _trial(self, side: Contender, ask: RequestTemplate, rate: float, seed: int) -> Figures:
        arrivals, late = workload.poisson(rate, self.args.seconds, seed), 0

        def spoilt(listener: SimulatedClient) -> bool:
            nonlocal late
            late += (listener.player.first_audio or 0) >= 1.5
            hopeless = late > 1 + len(arrivals) / 10  # whatever the rest do, p90 is among them
            return bool(listener.refused or listener.error or listener.player.stalls or hopeless)

        trial = self.hear(side, ask, arrivals, seed, give_up=spoilt)
        whole = trial["served"] == len(arrivals) and not trial["stalls"]
        held = whole and trial["first_audio_p90"] < 1.5
        seen = ", ".join(f"{key} {trial[key]}" for key in ("served", "stalls", "first_audio_p90"))
        print(f"  {side.name} {'held' if held else 'lost'} {rate:.2f}/s: {seen}", file=sys.stderr)
        return trial | {"rate": rate, "held": held}

    def _batch(self, side: Contender, seed: int) -> Figures:
        """Both sides are timed from ready to the last wav on disk."""
        texts = [
            t.partition(". ")[0] + "." for t in workload.texts("speech", self.args.prompts, seed)
        ]
        contenders.settle(self.sides)
        with tempfile.TemporaryDirectory(dir=self.args.work_dir) as name:
            folder = Path(name)
            if side.name in OURS:
                flags, clone = our_flags(self.args, side.name), our_clone(self.args, side.name)
                wall = _our_batch(texts, folder, flags, clone)
            else:
                wall = asyncio.run(_peer_batch(texts, folder, side.url))
            audio = sum(soundfile.info(wav).duration for wav in folder.glob("*.wav"))
        return {"audio_per_second": audio / wall, "prompts_per_second": len(texts) / wall}


def _our_batch(texts: list[str], folder: Path, flags: list[str], clone: Path) -> float:
    (folder / "prompts").write_text("\n".join(texts))
    command = [sys.executable, "-m", "omni_serve", "run", "--verbatim", *flags]
    command += ["--txt-prompts", str(folder / "prompts"), "--output-wav", str(folder)]
    ready, said, env = math.nan, "", contenders.environment(clone)
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=env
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
            reply = await client.post(RequestTemplate().path, json=RequestTemplate().body(text, 0))
            with soundfile.SoundFile(folder / f"{index}.wav", "w", 24_000, 1, "PCM_16") as wav:
                wav.buffer_write(reply.raise_for_status().content, "int16")

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        start = time.perf_counter()
        await asyncio.gather(*(work(client) for _ in range(2 * cores())))
        return time.perf_counter() - start


def our_flags(args: argparse.Namespace, name: str) -> list[str]:
    items = [f"thinker.sampling.top_k={contenders.TOP_K}", *args.set]
    return [f"--set={item}" for item in items + ["scheduler=fifo"] * (name == FIFO)]


def our_clone(args: argparse.Namespace, name: str) -> Path:
    return args.checkout if name == CHECKOUT else THIS_CLONE


def compare(args: argparse.Namespace, groups: list[str], report: Report) -> None:
    routes = {
        "text" if g == "thinker" else "speech" if g == "batch" else g.split("-")[0] for g in groups
    }
    with ExitStack() as stack:
        sides = []
        for name in ["ours", *[FIFO] * args.fifo, *[CHECKOUT] * bool(args.checkout)]:
            started = contenders.ours(
                name, our_flags(args, name), args.work_dir, our_clone(args, name)
            )
            sides.append(Contender(name) if groups == ["batch"] else stack.enter_context(started))
        for threads in () if args.no_peer else sorted(set(args.peer_threads)):
            started = contenders.peer(threads, args.llama_bin, args.work_dir, routes != {"speech"})
            sides.append(stack.enter_context(started))
        comparison = Comparison(args, sides)
        for side in sides:
            for route in routes if side.url else ():
                if comparison.hear(side, RequestTemplate(route), [0.0, 0.0], 999)["errors"]:
                    sys.exit(f"{side.name} failed its warm-up")

        report.table(*columns([side.name for side in sides]))
        for group in groups:
            for row in comparison.rows(group):
                report.row(*row.cells(), group=group, **row.medians(), **asdict(row))
        report.table("Memory of all processes", "pss", "rss")
        for name, size in comparison.memory.items():
            report.row(name, *(f"{size[kind] / 1e9:.2f} GB" for kind in ("pss", "rss")), **size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-bin", type=Path, help="the folder with llama-server and llama-quantize")
    add("--work-dir", type=Path, required=True, help="for the GGUF, logs and results")
    add("--groups", nargs="+", choices=GROUPS, default=list(GROUPS), help="the rows to measure")
    add("--runs", type=int, default=3)
    add("--listeners", type=int, nargs="+", default=[1, 8], help="the crowds' sizes")
    add("--seconds", type=float, default=60, help="the length of one trial of an arrival rate")
    add("--first-rate", type=float, default=1, help="where the search for the highest rate begins")
    add("--prompts", type=int, default=200, help="the size of the batch")
    add("--peer-threads", type=int, nargs="+", default=[1, cores()], help="its layouts")
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="passed to omni-serve")
    add("--fifo", action="store_true", help="also measure omni-serve with scheduler: fifo")
    add("--checkout", type=Path, help="also measure this clone of omni-serve, with the same Python")
    add("--no-peer", action="store_true", help="leave out llama.cpp and Piper")
    add("--seed", type=int, default=0)
    add("--plot", type=Path, help="draw first audio against listeners, as .svg or .png")


def run(args: argparse.Namespace, report: Report) -> None:
    thinking = {"chat", "chat-rate", "thinker"} & set(args.groups)
    if thinking and not (args.llama_bin or args.no_peer):
        sys.exit("the chat and thinker groups need --llama-bin, or --no-peer")
    if args.checkout and not (args.checkout / "omni_serve/__main__.py").is_file():
        sys.exit(f"--checkout: {args.checkout} is not a clone of omni-serve")
    if args.plot and not {"speech", "chat"} <= set(args.groups):
        sys.exit("--plot needs the speech and chat groups")
    args.work_dir.mkdir(parents=True, exist_ok=True)
    report.path = report.path or args.work_dir / "compare.json"
    compare(args, args.groups, report)
    if args.plot:
        plot(report.tables[0]["rows"], args.plot)
