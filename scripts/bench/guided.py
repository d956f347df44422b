"""Text throughput of a full batch with no, half and only guided requests."""

import argparse
import statistics
import time
from typing import Any

from omni_serve import Omni
from scripts.bench.support.report import Report

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "story": {"type": "string"},
    },
    "required": ["name", "age", "story"],
}
# Neither kind of reply ends before the token limit, so every batch stays full.
SCHEMA = {"type": "array", "items": PERSON, "minItems": 100}
MESSAGES = [
    {"role": "system", "content": "You write long, detailed answers."},
    {"role": "user", "content": "Write a long story about each of a hundred villagers."},
]


def measure(omni: Omni, batch: int, guided: int, tokens: int) -> float:
    prompts: list[dict[str, Any]] = [{"messages": MESSAGES, "seed": seed} for seed in range(batch)]
    for prompt in prompts[:guided]:
        prompt["json_schema"] = SCHEMA
    began = time.perf_counter()
    results = list(omni.generate(prompts, modalities=["text"], sampling={"max_tokens": tokens}))
    seconds = time.perf_counter() - began
    if short := sum(len(result.token_ids) < tokens for result in results):
        print(f"note: {short} replies ended early with {guided} guided; lower --tokens")
    return sum(len(result.token_ids) for result in results) / seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="default")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)


def run(args: argparse.Namespace, report: Report) -> None:
    rates: dict[int, list[float]] = {0: [], args.batch // 2: [], args.batch: []}
    with Omni(args.config, overrides={"thinker.max_batch_size": args.batch}) as omni:
        measure(omni, args.batch, args.batch, 4)  # Warms up, and builds the guide's tokenizer.
        for _ in range(args.rounds):
            for guided, found in rates.items():
                found.append(measure(omni, args.batch, guided, args.tokens))
    report.table("Guided", "Tokens/s (median)", "Range", "Of plain")
    for guided, found in rates.items():
        rate, spread = statistics.median(found), f"{min(found):.1f} to {max(found):.1f}"
        share = rate / statistics.median(rates[0])
        report.row(f"{guided} of {args.batch}", f"{rate:.1f}", spread, f"{share:.0%}", runs=found)
