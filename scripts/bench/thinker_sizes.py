"""The int8 runner on random weights of Qwen3's sizes: preparation, memory and tokens a second.

A size takes three bytes a weight of temporary files. --layers checks a shape at less cost.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from unittest.mock import patch

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from omni_serve.generation.int8.runner import Int8Runner
from omni_serve.generation.runner import Feed
from omni_serve.kernels.llama.checkpoint import Architecture
from scripts.bench.support.report import Report, cores

SIZES = {"0.6B": (1024, 28, 16, 3072), "1.7B": (2048, 28, 16, 6144), "4B": (2560, 36, 32, 9728)}
"""Width, layers, heads and inner width."""
CONTEXT = 96


def write(model: Architecture, folder: Path) -> None:
    """A file a layer, so that writing takes less memory than what is measured."""
    noise = (np.random.default_rng(0).normal(size=1_000_003) / 50).astype(bfloat16)

    def save(prefix: str, shapes: Mapping[str, tuple[int, ...]]) -> None:
        arrays = {
            f"{prefix}.{name}.weight": np.resize(noise, shape) + bfloat16("norm" in name)
            for name, shape in shapes.items()
        }
        save_file(arrays, folder / f"{prefix}.safetensors")

    width, size, inner = model.width, model.head_size, model.inner
    queries, keys = model.heads * size, model.kv_heads * size
    save("model", {"embed_tokens": (model.vocab_size, width), "norm": (width,)})
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (width,)),
        **dict.fromkeys(["self_attn.q_norm", "self_attn.k_norm"], (size,)),
        **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (keys, width)),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], (inner, width)),
        "self_attn.q_proj": (queries, width),
        "self_attn.o_proj": (width, queries),
        "mlp.down_proj": (width, inner),
    }
    for index in range(model.layers):
        save(f"model.layers.{index}", layer)


def tokens_a_second(runner: Int8Runner, feeds: list[Feed], times: int) -> float:
    seconds = []
    for _ in range(times):
        start = time.perf_counter()
        logits = runner.forward(feeds).logits
        seconds.append(time.perf_counter() - start)
    if not np.isfinite(logits).all():
        raise FloatingPointError("the logits are not finite")
    return sum(len(feed.tokens) for feed in feeds) / float(np.median(seconds))


def measure(name: str, model: Architecture, folder: Path, report: Report) -> None:
    write(model, folder)
    start = time.perf_counter()
    runner = Int8Runner(model, str(folder), cores())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    runner.use_threads(cores())
    prompt, ids = list(range(CONTEXT)), [str(n) for n in range(16)]
    runner.open("first", prompt, CONTEXT, False)
    reading = tokens_a_second(runner, [Feed("first", 0, prompt, True)], 3)
    steps = [Feed(id, runner.open(id, [*prompt, 7], CONTEXT + 1, False), [7], True) for id in ids]
    rates = tokens_a_second(runner, steps[:1], 9), tokens_a_second(runner, steps, 5), reading
    cells = f"{model.weights / 1e9:.2f}", f"{seconds:.0f} s", f"{peak / 1e9:.1f} GB"
    shown = (f"{rate:.1f}" for rate in rates)
    report.row(name, *cells, *shown, seconds=seconds, peak=peak, rates=rates)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--layers", type=int, help="in place of each size's own number")


def run(args: argparse.Namespace, report: Report) -> None:
    rates = "Tokens/s, 1 stream", "16 streams", f"A prompt of {CONTEXT}"
    report.table("Qwen3", "Billions of weights", "First start", "Peak memory", *rates)
    for name in sorted(args.sizes):  # smallest first, since the peak never falls
        width, layers, heads, inner = SIZES[name]
        shape = width, args.layers or layers, heads, 8, 128, 40960, 1e6, 1e-6
        model = Architecture(*shape, "qwen3", 151936, True, inner)
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, XDG_CACHE_HOME=folder),
        ):
            measure(name, model, Path(folder), report)
