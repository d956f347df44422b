"""The thinker alone against llama-server: 1 and 16 streams, and a long prompt.

    python scripts/bench thinker --llama-bin DIR --work-dir DIR

Every request begins with a number of its own, so neither side's prefix cache holds more than the
template's first tokens. Runs are interleaved. The first tries each of the peer's thread layouts,
and the rest use the best.

The peer runs in Q8_0, and `python scripts/bench compare --help` says how to build it. A request is
timed from its first byte sent to its last byte received.
"""

import argparse
import asyncio
import json
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from omni_serve.bench import workload
from omni_serve.bench.workload import RequestTemplate
from omni_serve.loading.checkpoint import checkpoint_folder
from scripts.bench.support import contenders
from scripts.bench.support.contenders import Contender
from scripts.bench.support.report import Report, cores
from scripts.bench.support.rows import Figures, Row, Runs, columns

MODELS = [contenders.MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
_numbers = count(100)


def bodies(texts: list[str], max_tokens: int) -> list[dict]:
    numbered = zip(texts, _numbers, strict=False)
    return [
        RequestTemplate("text", None, "", f"{str(n)[::-1]}. Answer at length.", max_tokens).body(
            text, n
        )
        for text, n in numbered
    ]


async def rate(url: str, requests: list[dict], counted: str) -> Figures:
    """Streamed at once: the tokens that `usage` has `counted`, a second."""

    async def usage(client: httpx.AsyncClient, body: dict) -> int:
        reply = await client.post(RequestTemplate("text").path, json=body)
        *_, last, _done = reply.raise_for_status().text.strip().split("\n\n")
        return json.loads(last.removeprefix("data: "))["usage"][counted]

    async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
        start = time.perf_counter()
        tokens = sum(await asyncio.gather(*(usage(client, body) for body in requests)))
        return {"tokens": tokens, "rate": tokens / (time.perf_counter() - start)}


def interleave(sides: list[Contender], asked: list[list[dict]], counted: str) -> Runs:
    runs: Runs = {side.name: [] for side in sides}
    for requests in asked:
        for side in sides:
            contenders.settle(sides)
            runs[side.name].append(asyncio.run(rate(side.text_url, requests, counted)))
        best = Row("", {s.name: runs[s.name] for s in sides}, "rate").best_peer()
        sides = [side for side in reversed(sides) if side.name in ("ours", best)]
    return {side.name: runs[side.name] for side in sides}


def long_text(model: str, tokens: int) -> str:
    """With the template, about so many."""
    tokenizer = Tokenizer.from_file(str(Path(checkpoint_folder(model), "tokenizer.json")))
    text = " ".join(workload.texts("speech", tokens // 20, 0))
    return tokenizer.decode(tokenizer.encode(text).ids[: tokens - 24])


def measure(model: str, args: argparse.Namespace, report: Report) -> None:
    def peer(stack: ExitStack, threads: int, slots: int) -> Contender:
        started = contenders.llama(model, threads, slots, args.llama_bin, args.work_dir)
        return warm(stack.enter_context(started))

    def warm(side: Contender) -> Contender:
        asyncio.run(rate(side.text_url, bodies(["Hello."], 8), "completion_tokens"))
        return side

    def show(title: str, runs: Runs, target: float) -> None:
        row = Row(f"{model.partition('/')[2]}: {title}", runs, "rate", target)
        report.row(*row.cells()[:-1], runs=runs, **row.medians())

    flags = [f"--set=thinker.model={model}", f"--set=thinker.sampling.top_k={contenders.TOP_K}"]
    with contenders.ours("ours", flags, args.work_dir) as ours:
        warm(ours)
        with ExitStack() as stack:
            sides = [ours, *(peer(stack, n, 16) for n in sorted(set(args.peer_threads)))]
            for streams, target in (1, 1.1), (16, 1.9):
                questions = (workload.texts("text", streams, seed) for seed in range(args.runs))
                asked = [bodies(texts, args.tokens) for texts in questions]
                show(f"{streams} at once", interleave(sides, asked, "completion_tokens"), target)
        with ExitStack() as stack:
            sides = [ours, peer(stack, max(args.peer_threads), 1)]
            asked = [bodies([long_text(model, args.prompt)], 1) for _ in range(args.prompt_runs)]
            show(f"a prompt of {args.prompt:,}", interleave(sides, asked, "prompt_tokens"), 1.2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-bin", type=Path, required=True, help="has llama-server and llama-quantize")
    add("--work-dir", type=Path, required=True, help="for the GGUFs and logs")
    add("--models", nargs="+", default=MODELS, help="hub ids of the SmolLM2 family")
    add("--runs", type=int, default=3)
    add("--tokens", type=int, default=96, help="the most in a reply")
    add("--prompt", type=int, default=4000, help="the tokens in the long prompt")
    add("--prompt-runs", type=int, default=1)
    add("--peer-threads", type=int, nargs="+", default=[1, cores()], help="its layouts")


def run(args: argparse.Namespace, report: Report) -> None:
    args.work_dir.mkdir(parents=True, exist_ok=True)
    report.table("Tokens a second", *columns(["ours", "peer"])[1:-1])
    for model in args.models:
        measure(model, args, report)
