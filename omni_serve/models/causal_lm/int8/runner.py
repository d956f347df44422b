"""The decoding loop's Runner, on the int8 graph."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.backends.decoding.runner import Feed, Forward
from omni_serve.backends.onnx import graph_store
from omni_serve.backends.onnx.session import MAX_USEFUL_THREADS, Sessions
from omni_serve.backends.onnx.weights import Weights
from omni_serve.models.causal_lm.int8 import passes
from omni_serve.models.causal_lm.int8.cache import Prefixes, Rows
from omni_serve.models.causal_lm.int8.checkpoint import Architecture


class Int8Runner:
    batches = True
    budget = 96
    """On a CPU, more would hold up the replies under way."""

    def __init__(self, model: Architecture, folder: str, max_batch_size: int, threads: int) -> None:
        weights = Weights(folder)

        def build() -> bytes:
            from omni_serve.models.causal_lm.int8 import graph

            return graph.build(model, weights)

        key = graph_store.key(repr(model), weights.paths, Path(__file__).parent)
        graph = graph_store.remembered(key, build)
        self._sessions = Sessions(graph, threads, optimize=False)
        self._embeddings = weights.stored("model.embed_tokens.weight")
        self.vocab_size, self.context_length = model.vocab_size, model.positions
        self._rows = Rows(
            2 * model.layers, max_batch_size, model.kv_heads, model.positions, model.head_size
        )
        self._prefixes = Prefixes()
        self._prompts: dict[str, Sequence[int]] = {}
        self._bindings: dict[tuple[Any, int, int], Any] = {}
        self._threads = 1
        self._most_threads = min(threads, MAX_USEFUL_THREADS)
        self._pool = ThreadPoolExecutor(self._most_threads, "int8")

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        self._rows.open(id, self._prefixes.find(prompt[:-1]))
        self._prompts[id] = list(prompt)
        return self._rows.lengths[id]

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        """The feeds of a single token share passes, and each longer feed has its own."""
        feeds = [self._as_prompt(feed) for feed in feeds]
        single = {feed.id: feed for feed in feeds if len(feed.tokens) == 1}
        longer = [feed for feed in feeds if feed.id not in single]
        placed = [single[id] for id in self._rows.place(list(single))]
        by_first_row = {
            rows.start: placed[rows.start : rows.stop]
            for rows in passes.groups(len(placed), self._threads)
        }
        for row, feed in enumerate(longer, len(single)):
            self._rows.place([feed.id], row)
            by_first_row[row] = [feed]
        rows = (row for result in self._run(by_first_row) for row in result)
        logits = dict(zip((feed.id for feed in [*placed, *longer]), rows, strict=True))
        self._rows.lengths.update((feed.id, feed.end) for feed in feeds)
        for feed in feeds:
            if feed.sample and feed.id in self._prompts:
                self._prefixes.keep(self._prompts.pop(feed.id), self._rows.read(feed.id))
        return Forward([logits[feed.id] for feed in feeds if feed.sample])

    def drop(self, id: str) -> None:
        self._prompts.pop(id, None)
        self._rows.drop(id)

    def use_threads(self, threads: int) -> None:
        self._threads = self._most_threads if threads >= self._most_threads else 1

    def _as_prompt(self, feed: Feed) -> Feed:
        """A prompt's lone token is read with the one before it.

        Attention has another kernel for a single token. It rounds differently, 8 bits magnify
        that, and the reply would depend on where other requests caused the prompt to be cut.
        """
        prompt = self._prompts.get(feed.id, ())
        if len(feed.tokens) > 1 or not 0 < feed.start < len(prompt):
            return feed
        return Feed(feed.id, feed.start - 1, [prompt[feed.start - 1], *feed.tokens], feed.sample)

    def _run(self, by_first_row: dict[int, list[Feed]]) -> list[np.ndarray]:
        sizes = [len(feeds) * len(feeds[0].tokens) for feeds in by_first_row.values()]
        if not passes.side_by_side(sizes, self._threads):
            return [self._pass(*each, self._threads) for each in by_first_row.items()]
        running = [self._pool.submit(self._pass, *each, 1) for each in by_first_row.items()]
        wait(running)  # even if one fails: the others are writing to rows
        return [one.result() for one in running]

    def _pass(self, first_row: int, feeds: Sequence[Feed], threads: int) -> np.ndarray:
        session, each = self._sessions.using(threads), len(feeds[0].tokens)
        binding = self._binding(session, first_row, len(feeds))
        ends = np.array([feed.end for feed in feeds], np.int32)
        inputs = {
            "embeddings": self._embeddings[[t for f in feeds for t in f.tokens]].astype(np.float32),
            "shape": np.array([len(feeds), each, -1], np.int64),
            "last": np.arange(1, len(feeds) + 1, dtype=np.int64) * each - 1,
            "lengths": ends - 1,
            "longest": ends.max(keepdims=True),
        }
        for name, array in inputs.items():
            binding.bind_cpu_input(name, array)
        logits = np.empty((len(feeds), self.vocab_size), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        session.run_with_iobinding(binding)
        return logits

    def _binding(self, session: Any, first_row: int, count: int) -> Any:
        """Past and present are the same memory, so attention appends in place."""
        key = session, first_row, count
        if key not in self._bindings:
            binding = self._bindings[key] = session.io_binding()
            for n, rows in enumerate(self._rows.buffer[:, first_row : first_row + count]):
                memory = "cpu", 0, np.float32, rows.shape, rows.ctypes.data
                binding.bind_input(f"past_{n}", *memory)
                binding.bind_output(f"present_{n}", *memory)
        return self._bindings[key]
