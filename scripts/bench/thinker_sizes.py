"""The int8 decoder on random weights of Qwen3's sizes: preparation, memory and tokens a second.

A size takes three bytes a weight of temporary files. --layers checks a shape at less cost.

The decoder runs by itself on all cores, with 96 positions behind each stream. The peak memory
counts the checkpoint's mapped pages.
"""

import argparse
import json
import os
import resource
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from ml_dtypes import bfloat16
from safetensors.numpy import save_file

from omni_serve.kernels.int8.kv_cache import count_blocks
from omni_serve.kernels.llama.causal_lm import CausalLMCheckpoint
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.decoder import DecoderInput, Int8Decoder
from scripts.bench.support.report import Report, cores

SIZES = {"0.6B": (1024, 28, 16, 3072), "1.7B": (2048, 28, 16, 6144), "4B": (2560, 36, 32, 9728)}
"""Width, layers, heads and inner width."""
CONTEXT = 96
VOCAB_SIZE = 151936


def write_checkpoint(size: str, layers: int | None, folder: Path) -> None:
    """Each tensor is a shard, so that writing takes less memory than what is measured."""
    width, own_layers, heads, inner = SIZES[size]
    config = {
        "model_type": "qwen3",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers or own_layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "hidden_act": "silu",
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": True,
    }
    shapes = DecoderConfig.from_dict(config).tensor_shapes("model.")
    shapes["model.embed_tokens.weight"] = (VOCAB_SIZE, width)
    noise = (np.random.default_rng(0).normal(size=1_000_003) / 50).astype(bfloat16)
    shards = {name: f"{name}.safetensors" for name in shapes}
    for name, shape in shapes.items():
        tensor = np.resize(noise, shape) + bfloat16("norm" in name)
        save_file({name: tensor}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(config))


def tokens_a_second(decoder: Int8Decoder, batch: list[DecoderInput], times: int) -> float:
    """Repeat one pass from the same position, and return the median rate."""
    start_position = batch[0].cache.length
    seconds = []
    for _ in range(times):
        for item in batch:
            item.cache.truncate(start_position)
        start = time.perf_counter()
        logits = decoder.forward(batch, threads=cores()).logits
        seconds.append(time.perf_counter() - start)
    if logits is None or not np.isfinite(logits).all():
        raise FloatingPointError("the logits are not finite")
    return sum(len(item.inputs) for item in batch) / float(np.median(seconds))


def measure(name: str, folder: Path, report: Report) -> None:
    start = time.perf_counter()
    checkpoint = CausalLMCheckpoint.read(str(folder))
    decoder = checkpoint.load(cores())
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    prompt = DecoderInput(decoder.new_cache(), list(range(CONTEXT)))
    reading = tokens_a_second(decoder, [prompt], 3)
    prefix = [prompt.cache.copy_block(index) for index in range(count_blocks(CONTEXT))]
    steps = [DecoderInput(decoder.new_cache(), [7]) for _ in range(17)]
    for step in steps:
        step.cache.append_blocks(prefix, CONTEXT)
    rates = tokens_a_second(decoder, steps[:1], 9), tokens_a_second(decoder, steps[1:], 5), reading
    cells = f"{checkpoint.num_weights / 1e9:.2f}", f"{seconds:.0f} s", f"{peak / 1e9:.1f} GB"
    shown = (f"{rate:.1f}" for rate in rates)
    report.row(name, *cells, *shown, seconds=seconds, peak=peak, rates=rates)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--layers", type=int, help="in place of each size's own number")


def run(args: argparse.Namespace, report: Report) -> None:
    rates = "Tokens/s, 1 stream", "16 streams", f"A prompt of {CONTEXT}"
    report.table("Qwen3", "Billions of weights", "First start", "Peak memory", *rates)
    for name in sorted(args.sizes):  # smallest first, since the peak never falls
        with (
            tempfile.TemporaryDirectory() as folder,
            patch.dict(os.environ, XDG_CACHE_HOME=folder),
        ):
            write_checkpoint(name, args.layers, Path(folder))
            measure(name, Path(folder), report)
