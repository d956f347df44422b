"""`omni-serve bench`: what listeners would hear from any OpenAI-compatible server."""

import argparse
import asyncio
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import httpx

from omni_serve.batch.atomic import write_file
from omni_serve.batch.prompts import read_prompts
from omni_serve.bench import workload
from omni_serve.bench.listeners import connect, drive
from omni_serve.bench.summary import summarise
from omni_serve.bench.workload import Ask
from omni_serve.errors import ConfigError, OmniError

_COLUMNS = {
    "listeners": "listeners",
    "429": "refused",
    "failed": "failed",
    "first audio p50": "first_audio_p50",
    "first audio p90": "first_audio_p90",
    "stalls": "stalls",
    "audio s/s": "audio_per_second",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, summary: str, default: Any = None, **options: Any) -> None:
        shown = summary if default is None else f"{summary} (default: %(default)s)"
        parser.add_argument(flag, default=default, help=shown, **options)

    count, seconds = _at_least(1, int), _at_least(0.001, float)
    add("--url", "the server, with or without /v1", "http://127.0.0.1:8000")
    add("--api-key", "sent as a bearer token")
    routes = ("speech", "chat", "text")
    add("--route", "text is chat without audio, for tokens a second", Ask.route, choices=routes)
    add("--listeners", "the sizes of the crowds (default: 1 8)", type=count, nargs="+", metavar="N")
    add("--within", "the seconds in which a crowd arrives", 4.0, type=_at_least(0, float))
    add("--rate", "Poisson arrivals a second", type=seconds, nargs="+", metavar="R")
    add("--seconds", "how long Poisson arrivals go on", 60.0, type=seconds)
    add("--runs", "how often to run each load", 3, type=count)
    add("--seed", "decides arrivals and texts", 0, type=_at_least(0, int))
    add("--txt-prompts", "your own inputs or questions", type=Path, metavar="FILE")
    add("--model", "the model's name (default: OpenAI's for the route)")
    add("--voice", "the voice", Ask.voice)
    add("--system-prompt", 'for chat; "" sends none', Ask.system_prompt)
    add("--max-tokens", "for chat", Ask.max_tokens, type=count)
    add("--temperature", "for chat", Ask.temperature, type=float)
    add("--top-p", "for chat", Ask.top_p, type=float)
    add("--timeout", "the seconds without a byte that fail a request", 120.0, type=seconds)
    add("--json", "save every figure here", type=Path, metavar="FILE")


def _at_least(least: float, kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"must be {least} or more")
        return kind(text)

    return number


def main(args: argparse.Namespace) -> int:
    try:
        valid = httpx.URL(args.url).scheme in ("http", "https")
    except httpx.InvalidURL:
        valid = False
    if not valid:
        raise ConfigError(f"--url {args.url!r} should look like http://127.0.0.1:8000")
    if args.json and not args.json.absolute().parent.is_dir():
        raise ConfigError(f"--json: there is no folder {args.json.parent}")
    ask = Ask(**{field.name: getattr(args, field.name) for field in fields(Ask)})
    runs = asyncio.run(_measure(args, ask))
    if args.json:
        report = {"url": args.url, "request": asdict(ask), "runs": runs}
        write_file(args.json, [json.dumps(report, indent=2).encode(), b"\n"])
    return 1 if any(run["errors"] for run in runs) else 0


async def _measure(args: argparse.Namespace, ask: Ask) -> list[dict[str, Any]]:
    own = [prompt.content for prompt in read_prompts(args.txt_prompts)] if args.txt_prompts else []
    if not all(isinstance(text, str) for text in own):
        raise ConfigError(f"{args.txt_prompts}: bench takes only prompts that are text")
    crowds = args.listeners or ([] if args.rate else [1, 8])
    loads = [("crowd", size) for size in crowds] + [("rate", rate) for rate in args.rate or []]
    columns = _COLUMNS
    if ask.route == "text":
        columns = dict(list(_COLUMNS.items())[:3]) | {"tokens/s": "tokens_per_second"}
    runs: list[dict[str, Any]] = []
    asked = 0
    async with connect(args.url, args.api_key, args.timeout) as client:
        (first,) = await drive(client, ask, [0], ["Say hello to warm up."], 0)
        if first.error is not None:
            raise OmniError(f"the warm-up request to {args.url} failed: {first.error}")
        print(f"{'load':<12}" + "".join(f"  {title:>6}" for title in columns))
        for kind, size in loads:
            for _ in range(args.runs):
                seed = args.seed * 1000 + len(runs)
                if kind == "crowd":
                    arrivals = workload.crowd(size, args.within, seed)
                else:
                    arrivals = workload.poisson(size, args.seconds, seed)
                texts = workload.texts(ask.route, len(arrivals), seed)
                if own:
                    texts = [own[(asked + index) % len(own)] for index in range(len(arrivals))]
                asked += len(arrivals)
                cpu = time.process_time()
                run = summarise(await drive(client, ask, arrivals, texts, seed))
                run |= {kind: size, "seed": seed, "client_cpu_seconds": time.process_time() - cpu}
                runs.append(run)
                _print_row(f"{kind} {size:g}", run, columns)
    return runs


def _print_row(load: str, run: dict[str, Any], columns: dict[str, str]) -> None:
    row = f"{load:<12}"
    for title, key in columns.items():
        value = sum(run["errors"].values()) if key == "failed" else run[key]
        if isinstance(value, float):
            value = f"{value:.3f} s" if key.startswith("first") else f"{value:.1f}"
        row += f"  {'-' if value is None else value:>{max(len(title), 6)}}"
    print(row, flush=True)
    for error, count in run["errors"].items():
        print(f"  {count} failed: {error}", file=sys.stderr)
