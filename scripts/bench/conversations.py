"""What a turn of a long conversation costs, while many conversations take turns.

Each conversation opens with a long text of its own, so its first turn shows what reading its
history costs. The conversations then take turns in a fixed order, which is the hardest order for a
cache. The target: a turn, with its reply, costs under a tenth of the first. Exit status 1 means
that it was missed. To see how it degrades, give --cache-gib less than the conversations need.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

from omni_serve import Omni
from scripts.bench.support.report import Report

MAX_SHARE = 0.1
REPLY_TOKENS = 12
SENTENCES = (Path(__file__).parent / "support/sentences.txt").read_text().splitlines()

Messages = list[dict[str, str]]


def take_turn(omni: Omni, messages: Messages, text: str) -> tuple[float, int]:
    """Add a question and its reply to a conversation. Returns the seconds and the prompt's size."""
    messages.append({"role": "user", "content": text})
    began = time.perf_counter()
    (result,) = omni.generate(
        {"messages": messages},
        modalities=["text"],
        sampling={"max_tokens": REPLY_TOKENS},
        seed=len(messages),
    )
    seconds = time.perf_counter() - began
    messages.append({"role": "assistant", "content": result.text})
    return seconds, result.prompt_tokens


def sentences_for(omni: Omni, tokens: int) -> int:
    """How many sentences make a prompt of about so many tokens. This also warms the stage up."""
    sample = SENTENCES[::5]
    _, empty = take_turn(omni, [], ".")
    _, filled = take_turn(omni, [], " ".join(sample))
    chars_per_token = len(" ".join(sample)) / (filled - empty)
    chars_per_sentence = len(" ".join(SENTENCES)) / len(SENTENCES)
    return max(1, round((tokens - empty) * chars_per_token / chars_per_sentence))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", default="default")
    parser.add_argument("--conversations", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=4000, help="in each conversation's history")
    parser.add_argument("--rounds", type=int, default=2, help="after the first")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--cache-gib", type=float, help="the thinker's prefix_cache_gib")


def run(args: argparse.Namespace, report: Report) -> int:
    overrides = {
        "thinker.dtype": args.dtype,
        "thinker.engine_args.prefix_cache_gib": args.cache_gib,
    }
    rng = random.Random(0)
    conversations: list[Messages] = [[] for _ in range(args.conversations)]
    means: list[float] = []
    with Omni(args.config, overrides=overrides) as omni:
        opening_sentences = sentences_for(omni, args.tokens)
        report.table("Round", "Prompt tokens", "A turn, s (mean)", "Slowest, s", "Of the first")
        for number, num_sentences in enumerate([opening_sentences] + [1] * args.rounds, start=1):
            turns = [
                take_turn(omni, messages, " ".join(rng.choices(SENTENCES, k=num_sentences)))
                for messages in conversations
            ]
            seconds, sizes = zip(*turns, strict=True)
            means.append(statistics.mean(seconds))
            cells = [f"{statistics.mean(sizes):.0f}", f"{means[-1]:.3f}", f"{max(seconds):.3f}"]
            report.row(number, *cells, f"{means[-1] / means[0]:.1%}", seconds=seconds)
    share = max(means[1:], default=means[0]) / means[0]
    report.note(f"A later turn costs {share:.1%}. The target is {MAX_SHARE:.0%}", share=share)
    return int(share >= MAX_SHARE)
