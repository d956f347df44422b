"""The decoding loop's Runner, on the int8 kernels."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import numpy as np

from omni_serve.backends import jit
from omni_serve.backends.decoding.runner import Feed, Forward
from omni_serve.backends.jit.code import LANES
from omni_serve.backends.jit.processor import aligned
from omni_serve.backends.onnx import graph_store
from omni_serve.backends.onnx.weights import Weights
from omni_serve.models.causal_lm.int8 import layout
from omni_serve.models.causal_lm.int8.cache import Cache, Prefixes, blocks
from omni_serve.models.causal_lm.int8.checkpoint import Architecture
from omni_serve.models.causal_lm.int8.layout import padded
from omni_serve.models.causal_lm.int8.target import Target

log = logging.getLogger("omni_serve")

_WEIGHTS_A_THREAD = 32 << 20
"""With fewer, threads would wait more than they work."""


class Int8Runner:
    batches = True
    budget = 96
    """On a CPU, more would hold up the replies under way."""

    def __init__(self, model: Architecture, folder: str, threads: int) -> None:
        self._model, self._cpu, weights = model, Target.here(), Weights(folder)
        self.vocab_size, self.context_length = model.vocab_size, model.positions
        log.info("int8 kernels for %s: %s products", self._cpu.name, self._cpu.products)
        self._forward = self._cpu.load(_compiled(model, self._cpu), "forward", 3)
        self._weights = _packed(model, weights, self._cpu.zero)
        self._embeddings = weights.stored("model.embed_tokens.weight")
        self._frequencies = model.rope_theta ** -np.arange(0, 1, 2 / model.head_size)
        shape = 2 * model.layers * model.kv_heads, 0, LANES * model.head_size
        self._nothing = np.zeros(shape, self._cpu.cached)
        self._caches: dict[str, Cache] = {}
        self._prefixes = Prefixes()
        self._work: dict[str, np.ndarray] = {}
        self._room, self._threads = 0, 1
        useful = min(threads, max(4, len(self._weights) // _WEIGHTS_A_THREAD))
        scores = 4 * self._cpu.rows * (model.head_size + LANES * (1 + blocks(model.positions)))
        self._scores = [aligned(scores) for _ in range(useful)]
        self._pool = ThreadPoolExecutor(max(1, useful - 1), "int8")

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        length, known = self._prefixes.find(prompt[:-1]) or (0, self._nothing)
        self._caches[id] = Cache(known, prompt)
        return length

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        arrays = self._inputs(feeds)
        tokens, sampled = len(arrays["places"]), len(arrays["last"])
        logits = np.empty((sampled, padded(self.vocab_size)), np.float32)
        arrays |= {**self._scratch(tokens), "weights": self._weights, "logits": logits}
        given = {name: array.ctypes.data for name, array in arrays.items()}
        given |= {"tokens": tokens, "sampled": sampled, "tiles": len(arrays["tile_rows"])}
        given["threads"] = self._threads
        table = np.array([given[name] for name in layout.ARGUMENTS], np.int64)
        counters = np.zeros(32, np.int64)
        for scores in self._scores[1 : self._threads]:
            self._pool.submit(self._join, table, counters, scores)
        self._join(table, counters, self._scores[0])
        for feed in feeds:
            if (cache := self._caches[feed.id]).prompt and feed.end >= len(cache.prompt):
                self._prefixes.keep(cache.prompt, cache.array)
                cache.prompt = []
        return Forward(logits[:, : self.vocab_size])

    def drop(self, id: str) -> None:
        self._caches.pop(id, None)

    def use_threads(self, threads: int) -> None:
        self._threads = min(threads, len(self._scores))

    def _join(self, *arrays: np.ndarray) -> None:
        """Work on a pass until it is over. A late thread finds that it is."""
        self._forward(*(array.ctypes.data for array in arrays))

    def _inputs(self, feeds: Sequence[Feed]) -> dict[str, np.ndarray]:
        model, tall = self._model, self._cpu.rows
        group = model.heads // model.kv_heads
        places: list[tuple[int, int, int]] = []
        tiles, last = [], []
        for feed in feeds:
            if feed.end > self.context_length:  # The kernels check no index.
                raise ValueError(f"position {feed.end} is past the model's context")
            cache, first = self._caches[feed.id], group * len(places)
            cache.reserve(feed.end)
            places += [(at, cache.address, cache.blocks) for at in range(feed.start, feed.end)]
            end = group * len(places)
            tiles += [(row, min(tall, end - row)) for row in range(first, end, tall)]
            last += [len(places) - 1] * feed.sample
        states = np.zeros((len(places), padded(model.width)), np.float32)
        states[:, : model.width] = self._embeddings[[t for feed in feeds for t in feed.tokens]]
        angles = np.outer([place[0] for place in places], self._frequencies)
        return {
            "states": states,
            "change": np.zeros_like(states),
            "angles": np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32),
            "places": np.array(places, np.int64),
            "tile_rows": np.array(tiles, np.int64),
            "last": np.array(last, np.int64),
        }

    def _scratch(self, tokens: int) -> dict[str, np.ndarray]:
        """Arrays that a pass writes before it reads them, but for their padding."""
        if tokens > self._room:
            model, self._room = self._model, tokens
            queries, inner = padded(model.heads * model.head_size), padded(model.inner)
            longest = max(queries, inner, padded(model.width))
            floats = {"wide": max(3 * queries, 2 * inner), "queries": queries, "attended": queries}
            sizes = {name: 4 * count for name, count in floats.items()}
            sizes |= {"codes": longest, "excess": longest // 4, "scales": 8}
            rows = tokens + self._cpu.rows  # A tile with room to spare reads on.
            self._work = {name: aligned(rows * size) for name, size in sizes.items()}
        return self._work


def _compiled(model: Architecture, cpu: Target) -> bytes:
    def build() -> bytes:
        from omni_serve.models.causal_lm.int8 import forward

        return cpu.compile(forward.source(model, cpu))

    code = Path(__file__).parent, Path(jit.__file__).parent
    key = graph_store.key(f"{model} {cpu} {llvmlite.__version__}", [], *code)
    return graph_store.remembered(key, build, however_small=True)


def _packed(model: Architecture, weights: Weights, zero: int) -> np.ndarray:
    def fill() -> None:
        from omni_serve.models.causal_lm.int8 import packing

        packing.pack(model, weights, zero, memory)

    memory = aligned(model.layers * layout.layer(model).itemsize + layout.ending(model).itemsize)
    key = graph_store.key(f"{model} {zero}", weights.paths, Path(__file__).parent)
    graph_store.recall(key, memory.data, fill)
    return memory
