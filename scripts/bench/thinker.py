"""The thinker alone against llama.cpp and OpenVINO GenAI: 1 and 16 streams, and a long prompt.

    python -m venv .venv-openvino
    .venv-openvino/bin/pip install openvino-genai optimum-intel nncf
    python scripts/bench thinker --llama-bin DIR --work-dir DIR

Every request begins with a number of its own, so no prefix cache holds more than the template's
first tokens. Runs are interleaved. The first tries each layout of each peer, and the rest use the
best, which is the one that counts.

llama-server runs in Q8_0, and `python scripts/bench compare --help` says how to build it. It and
omni-serve are timed from a request's first byte sent to its last byte received. OpenVINO runs with
int8 weights, and is spared HTTP and streaming. Its layouts are continuous batching and, for one
stream, the stateful pipeline, each in float32 and in the precision that it chooses itself.
"""

import argparse
import asyncio
import json
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import count, product
from pathlib import Path

import httpx
import psutil
from tokenizers import Tokenizer

from omni_serve.bench import workload
from omni_serve.bench.workload import RequestTemplate
from omni_serve.loading.checkpoint import checkpoint_folder
from scripts.bench.support import contenders, openvino
from scripts.bench.support.contenders import Contender
from scripts.bench.support.report import Report, cores
from scripts.bench.support.rows import Row, Runs, columns

MODELS = [contenders.MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
OPENVINO_WORKER = contenders.PEER / "run_openvino_llm.py"
_numbers = count(100)

Usage = dict[str, int]


@dataclass
class Side:
    contender: Contender
    answer: Callable[[list[dict]], tuple[float, list[Usage]]]
    """Answers chat requests at once, and returns the seconds that took and each one's usage."""


def bodies(texts: list[str], max_tokens: int) -> list[dict]:
    numbered = zip(texts, _numbers, strict=False)
    return [
        RequestTemplate("text", None, "", f"{str(n)[::-1]}. Answer at length.", max_tokens).body(
            text, n
        )
        for text, n in numbered
    ]


def over_http(server: Contender) -> Side:
    async def usage(client: httpx.AsyncClient, body: dict) -> Usage:
        reply = await client.post(RequestTemplate("text").path, json=body)
        *_, last, _done = reply.raise_for_status().text.strip().split("\n\n")
        return json.loads(last.removeprefix("data: "))["usage"]

    async def answer(requests: list[dict]) -> tuple[float, list[Usage]]:
        url = server.text_url
        async with httpx.AsyncClient(base_url=url, timeout=600, trust_env=False) as client:
            start = time.perf_counter()
            usages = await asyncio.gather(*(usage(client, body) for body in requests))
            return time.perf_counter() - start, usages

    return Side(server, lambda requests: asyncio.run(answer(requests)))


@contextmanager
def openvino_side(venv: Path, model: str, pipeline: str, precision: str) -> Iterator[Side]:
    folder = openvino.export(venv, model)
    command: list[str | Path] = [
        venv / "bin" / "python",
        OPENVINO_WORKER,
        folder,
        pipeline,
        precision,
    ]
    pipe = subprocess.PIPE
    env = openvino.environment()
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=env) as worker:

        def answer(requests: list[dict]) -> tuple[float, list[Usage]]:
            assert worker.stdin and worker.stdout
            with_top_k = [{**body, "top_k": contenders.TOP_K} for body in requests]
            print(json.dumps(with_top_k), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        name = f"OpenVINO, {pipeline}, {precision}"
        yield Side(Contender(name, roots=[psutil.Process(worker.pid)]), answer)


def interleave(sides: list[Side], asked: list[list[dict]], counted: str) -> Runs:
    """Each side's rates of the tokens that `usage` has `counted`."""
    runs: Runs = {side.contender.name: [] for side in sides}
    for requests in asked:
        for side in sides:
            contenders.settle([other.contender for other in sides])
            seconds, usages = side.answer(requests)
            tokens = sum(usage[counted] for usage in usages)
            runs[side.contender.name].append({"tokens": tokens, "rate": tokens / seconds})
        still_in = {side.contender.name: runs[side.contender.name] for side in sides}
        best = Row("", still_in, "rate").best_peer()
        sides = [side for side in reversed(sides) if side.contender.name in ("ours", best)]
    return runs


def long_text(model: str, tokens: int) -> str:
    """With the template, about so many."""
    tokenizer = Tokenizer.from_file(str(Path(checkpoint_folder(model), "tokenizer.json")))
    text = " ".join(workload.texts("speech", tokens // 20, 0))
    return tokenizer.decode(tokenizer.encode(text).ids[: tokens - 24])


def measure(model: str, args: argparse.Namespace, report: Report) -> None:
    def warm(side: Side) -> Side:
        side.answer(bodies(["Hello."], 8))
        return side

    def llama(stack: ExitStack, threads: int, slots: int) -> Side:
        started = contenders.llama(model, threads, slots, args.llama_bin, args.work_dir)
        server = stack.enter_context(started)
        return warm(over_http(replace(server, name=f"llama.cpp, -t {threads}")))

    def show(title: str, runs: Runs, target: float) -> None:
        row = Row(f"{model.partition('/')[2]}: {title}", runs, "rate", target)
        report.row(*row.cells()[:-1], runs=runs, **row.medians())

    flags = [f"--set=thinker.model={model}", f"--set=thinker.sampling.top_k={contenders.TOP_K}"]
    with ExitStack() as whole_run:
        server = whole_run.enter_context(contenders.ours("ours", flags, args.work_dir))
        ours = warm(over_http(server))
        layouts: dict[str, list[Side]] = {"batching": [], "stateful": []}
        for pipeline, precision in product(layouts, openvino.PRECISIONS):
            started = openvino_side(args.openvino, model, pipeline, precision)
            layouts[pipeline].append(warm(whole_run.enter_context(started)))
        for_a_crowd = [ours, *layouts["batching"]]
        for_one = [*for_a_crowd, *layouts["stateful"]]

        with ExitStack() as stack:
            llamas = [llama(stack, threads, 16) for threads in sorted(set(args.peer_threads))]
            for streams, sides, target in (1, for_one, 1.1), (16, for_a_crowd, 3):
                questions = (workload.texts("text", streams, seed) for seed in range(args.runs))
                asked = [bodies(texts, args.tokens) for texts in questions]
                runs = interleave(sides + llamas, asked, "completion_tokens")
                show(f"{streams} at once", runs, target)
        with ExitStack() as stack:
            sides = [*for_one, llama(stack, max(args.peer_threads), 1)]
            asked = [bodies([long_text(model, args.prompt)], 1) for _ in range(args.prompt_runs)]
            show(f"a prompt of {args.prompt:,}", interleave(sides, asked, "prompt_tokens"), 1.2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--llama-bin", type=Path, required=True, help="has llama-server and llama-quantize")
    add("--openvino", type=Path, default=".venv-openvino", help="OpenVINO's environment")
    add("--work-dir", type=Path, required=True, help="for the GGUFs and logs")
    add("--models", nargs="+", default=MODELS, help="hub ids of the SmolLM2 family")
    add("--runs", type=int, default=3)
    add("--tokens", type=int, default=96, help="the most in a reply")
    add("--prompt", type=int, default=4000, help="the tokens in the long prompt")
    add("--prompt-runs", type=int, default=1)
    add("--peer-threads", type=int, nargs="+", default=[1, cores()], help="llama.cpp's layouts")


def run(args: argparse.Namespace, report: Report) -> None:
    args.work_dir.mkdir(parents=True, exist_ok=True)
    report.table("Tokens a second", *columns(["ours", "peer"])[1:-1])
    for model in args.models:
        measure(model, args, report)
