#!/usr/bin/env python3
"""How far the int8 thinker is from this machine's limit, on one core."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import TensorProto, helper

from omni_serve.engines.causal_lm import CausalLM
from omni_serve.engines.decoding.checkpoint import checkpoint_folder
from omni_serve.engines.decoding.runner import Feed
from omni_serve.engines.int8.checkpoint import Architecture, Weights
from omni_serve.engines.int8.graph import assemble
from omni_serve.engines.int8.runner import Int8Runner
from omni_serve.engines.onnx_builder import Builder
from omni_serve.engines.onnx_session import open_session

CONTEXT = 80
"""The positions that each stream has behind it: the mean in compare.py's thinker rows."""


def _fastest(work: Callable[[], object], times: int = 20) -> float:
    def once() -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(times))


def bytes_a_second() -> float:
    """The rate of reading an array far larger than any cache."""
    array = np.ones(1 << 27, np.int32)
    return array.nbytes / _fastest(array.max, 5)


def products_a_second(size: int = 1024) -> float:
    """The multiply-adds of one large 8-bit product with weights packed ahead of time."""
    builder, value = Builder(), helper.make_tensor_value_info
    sums = builder.op("MatMulInteger", "x", builder.weight(np.ones((size, size), np.int8)))
    ends = [value("x", TensorProto.UINT8, None)], [value(sums, TensorProto.INT32, None)]
    session = open_session(assemble(builder, *ends).SerializeToString())
    x = np.ones((size, size), np.uint8)
    return size**3 / _fastest(lambda: session.run(None, {"x": x}))


def thinker() -> None:
    """Prints each pass's time, its limit, and their ratio.

    The limit is the time to read the weights, keys and values once, or to multiply by the
    weights, whichever is longer.
    """
    folder = checkpoint_folder(CausalLM.default_model)
    model, weights = Architecture.read(folder), Weights(folder)
    runner = Int8Runner(model, folder, 16, 1)
    parts = [*(f"self_attn.{p}" for p in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    layer = sum(weights.stored(f"model.layers.0.{part}_proj.weight").size for part in parts)
    body, head = model.layers * layer, model.vocab_size * model.width
    position_bytes = 2 * model.layers * model.kv_heads * model.head_size * 4

    prompt, ids = list(range(100, 100 + CONTEXT)), [str(n) for n in range(16)]
    for id in ids:
        known = runner.open(id, prompt, CONTEXT + 1, False)
        runner.forward([Feed(id, known, prompt[known:], True)])
    steps = [Feed(id, CONTEXT, [7], True) for id in ids]
    passes = {
        "a step of 1 stream": steps[:1],
        "a step of 16 streams": steps,
        f"a prompt of {CONTEXT} tokens": [Feed(ids[0], 0, prompt, True)],
    }
    bandwidth, rate = bytes_a_second(), products_a_second()
    print(f"memory: {bandwidth / 1e9:.1f} GB/s; int8 products: {2 * rate / 1e9:.0f} GOP/s")
    for name, feeds in passes.items():
        reading = (body + head + position_bytes * sum(feed.start for feed in feeds)) / bandwidth
        multiplying = sum(body * len(feed.tokens) + head for feed in feeds) / rate
        limit, took = max(reading, multiplying), _fastest(partial(runner.forward, feeds))
        times = f"{1000 * took:.1f} ms | {1000 * limit:.1f} ms"
        print(f"| Thinker, {name} | {times} | {limit / took:.0%} |")


if __name__ == "__main__":
    thinker()
