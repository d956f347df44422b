"""The decoding loop's Runner, on the int8 kernels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from omni_serve.generation.int8.prefix_cache import PrefixCache
from omni_serve.generation.runner import Feed, Forward
from omni_serve.kernels import llama
from omni_serve.kernels.code import LANES
from omni_serve.kernels.int8 import thread_pool
from omni_serve.kernels.int8.cache import Cache
from omni_serve.kernels.int8.layout import padded
from omni_serve.kernels.int8.target import Target
from omni_serve.kernels.llama import layout
from omni_serve.kernels.llama.checkpoint import Architecture
from omni_serve.kernels.processor import aligned
from omni_serve.loading import disk_cache
from omni_serve.loading.weights import Weights

_CODE = Path(llama.__file__).parent, Path(thread_pool.__file__).parent


class Int8Runner:
    batches = True
    budget = 96
    """On a CPU, more would hold up the replies under way."""

    def __init__(self, model: Architecture, folder: str, threads: int) -> None:
        self._model, cpu, weights = model, Target.here(), Weights(folder)
        self.vocab_size, self.context_length = model.vocab_size, model.positions
        forward = thread_pool.compiled(str(model), _CODE[0], cpu, lambda: _source(model, cpu))
        packed, sizes = _packed(model, weights, cpu.zero), (model.head_size, model.positions)
        self._team = thread_pool.ThreadPool(forward, layout.ARGUMENTS, cpu, packed, threads, *sizes)
        self._embeddings = weights.stored("model.embed_tokens.weight")
        self._frequencies = model.rope_theta ** -np.arange(0, 1, 2 / model.head_size)
        shape = 2 * model.layers * model.kv_heads, 0, LANES * model.head_size
        self._nothing = np.zeros(shape, cpu.cached)
        self._caches: dict[str, Cache] = {}
        self._prefixes = PrefixCache()
        self._threads = 1

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        length, known = self._prefixes.find(prompt[:-1]) or (0, self._nothing)
        self._caches[id] = Cache(known, prompt)
        return length

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        model, arrays = self._model, self._inputs(feeds)
        tokens, sampled = len(arrays["places"]), len(arrays["last"])
        logits = np.empty((sampled, padded(self.vocab_size)), np.float32)
        queries, inner = padded(model.heads * model.head_size), padded(model.inner)
        floats = {"wide": max(3 * queries, 2 * inner), "queries": queries, "attended": queries}
        arrays |= self._team.room(tokens, max(queries, inner, padded(model.width)), **floats)
        tiles = self._team.tiles([model.heads // model.kv_heads * len(f.tokens) for f in feeds])
        given = {**arrays, **tiles, "logits": logits, "tokens": tokens, "sampled": sampled}
        self._team.run(given, self._threads)
        for feed in feeds:
            if (cache := self._caches[feed.id]).prompt and feed.end >= len(cache.prompt):
                self._prefixes.keep(cache.prompt, cache.array)
                cache.prompt = []
        return Forward(logits[:, : self.vocab_size])

    def drop(self, id: str) -> None:
        self._caches.pop(id, None)

    def use_threads(self, threads: int) -> None:
        self._threads = threads

    def _inputs(self, feeds: Sequence[Feed]) -> dict[str, np.ndarray]:
        places: list[tuple[int, int, int, int]] = []
        model, last = self._model, []
        for feed in feeds:
            if feed.end > self.context_length:  # The kernels check no index.
                raise ValueError(f"position {feed.end} is past the model's context")
            cache = self._caches[feed.id]
            cache.reserve(feed.end)
            places += [(at, cache.address, cache.blocks, 0) for at in range(feed.start, feed.end)]
            last += [len(places) - 1] * feed.sample
        states = np.zeros((len(places), padded(model.width)), np.float32)
        states[:, : model.width] = self._embeddings[[t for feed in feeds for t in feed.tokens]]
        angles = np.outer([place[0] for place in places], self._frequencies)
        return {
            "states": states,
            "change": np.zeros_like(states),
            "angles": np.hstack([np.cos(angles), np.sin(angles)], dtype=np.float32),
            "places": np.array(places, np.int64),
            "last": np.array(last, np.int64),
        }


def _source(model: Architecture, cpu: Target) -> str:
    from omni_serve.kernels.llama import forward

    return forward.Forward(model, cpu).source()


def _packed(model: Architecture, weights: Weights, zero: int) -> np.ndarray:
    def fill() -> None:
        from omni_serve.kernels.llama import packing

        packing.pack(model, weights, zero, memory)

    memory = aligned(model.layers * layout.layer(model).itemsize + layout.ending(model).itemsize)
    key = disk_cache.key(f"{model} {zero}", weights.paths, *_CODE)
    disk_cache.recall(key, memory.data, fill)
    return memory
