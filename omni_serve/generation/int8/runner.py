"""The token runner that computes a Llama-like model on the int8 kernels."""

from collections.abc import Sequence

import numpy as np

from omni_serve.generation.runner import Feed, Forward, TokenRunner
from omni_serve.generation.slots import SlotLayout
from omni_serve.kernels.int8.kv_cache import BLOCK_POSITIONS, BlockKVCache
from omni_serve.kernels.llama.causal_lm import CausalLMCheckpoint
from omni_serve.kernels.llama.decoder import DecoderInput, Int8Decoder


class Int8Runner(TokenRunner):
    """Each sequence has a KV cache of its own, so the runner is its own `BlockStore`."""

    device = "cpu"
    dtype = "int8"
    budget = 96
    """The default `max_batch_tokens`. On a CPU, more would hold up the replies under way."""
    block_positions = BLOCK_POSITIONS

    def __init__(self, decoder: Int8Decoder) -> None:
        self.vocab_size = decoder.vocab_size
        self.context_length = decoder.config.max_positions
        self.block_store = self
        self._decoder = decoder
        self._caches: dict[str, BlockKVCache] = {}
        self._threads = 1

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        # The room for a reply spares a long prompt's cache from being copied as it grows.
        self._caches[id] = self._decoder.new_cache(min(len(prompt) * 5 // 4, capacity))
        return 0

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        return Forward(self._logits(feeds, head=0))

    def copy_block(self, id: str, start: int, end: int) -> np.ndarray:
        return self._caches[id].copy_block(start // BLOCK_POSITIONS)

    def append_blocks(self, id: str, blocks: Sequence[np.ndarray], count: int) -> None:
        self._caches[id].append_blocks(blocks, count)

    def drop(self, id: str) -> None:
        self._caches.pop(id, None)

    def use_threads(self, threads: int) -> None:
        self._threads = threads

    def _logits(self, feeds: Sequence[Feed], head: int | Sequence[int]) -> np.ndarray:
        batch = [
            DecoderInput(self._caches[feed.id], feed.tokens, num_outputs=int(feed.sample))
            for feed in feeds
        ]
        logits = self._decoder.forward(batch, head=head, threads=self._threads).logits
        assert logits is not None
        return logits


class Int8SlotRunner(Int8Runner):
    """Has an output head for each slot, and so computes only the logits that a slot allows."""

    def __init__(self, checkpoint: CausalLMCheckpoint, layout: SlotLayout, threads: int) -> None:
        slots = range(layout.num_slots)
        head_rows = [[*layout.ids_of_slot(slot), *layout.end_ids] for slot in slots]
        super().__init__(checkpoint.load(threads, head_rows))
        self.vocab_size = checkpoint.vocab_size
        self._ids_of_slot = np.array(head_rows)

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        by_slot = sorted(feeds, key=self._slot)  # Neighbours share the reading of their head.
        slot_logits = self._logits(by_slot, [self._slot(feed) for feed in by_slot])
        sampling_feeds = [feed for feed in by_slot if feed.sample]
        rows = {}
        for feed, logits in zip(sampling_feeds, slot_logits, strict=True):
            rows[feed.id] = np.full(self.vocab_size, -np.inf, np.float32)
            rows[feed.id][self._ids_of_slot[self._slot(feed)]] = logits
        return Forward([rows[feed.id] for feed in feeds if feed.sample])

    def _slot(self, feed: Feed) -> int:
        return feed.num_generated % len(self._ids_of_slot)
