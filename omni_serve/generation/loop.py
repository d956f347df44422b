"""Continuous batching: the life of every sequence that is generated in this process.

A sequence waits for room in the KV cache, has its prompt read in chunks, and then gains one output
a step until its engine drops it. Prompts' chunks and decoding share the same steps. What a prefix
cache holds of a prompt is copied and not read, also in chunks.
"""

import time
from typing import Any

from omni_serve.generation.backend import Backend, GenerationRequest, Results
from omni_serve.generation.prefill_budget import PrefillBudget
from omni_serve.generation.prefix_cache import PrefixCache
from omni_serve.generation.runner import Runner
from omni_serve.generation.sequence import Sequence, SequenceChunk, TokenSequence

_CHUNK_SHRINKS_EVERY = 512
"""Where chunks are cut by position, they shrink after each run of this many positions."""
_RESTORE_BYTES_PER_STEP = 32 << 20
"""A step copies about this much from the prefix cache, which takes some ten milliseconds."""


def share_budget(wanted: list[int], budget: int) -> list[int]:
    """Give each sequence one position, and the rest of a step's tokens to the earliest."""
    spare = budget - len(wanted)
    shares = []
    for count in wanted:
        extra = max(0, min(count - 1, spare))
        spare -= extra
        shares.append(1 + extra)
    return shares


class Loop(Backend):
    """The backend that schedules sequences on a runner, whatever their outputs are."""

    def __init__(
        self, runner: Runner[Any], max_batch_tokens: int | None, prefix_cache_bytes: int = 0
    ) -> None:
        self.runner = runner
        self.prefix_cache: PrefixCache[Any] | None = None
        if prefix_cache_bytes and runner.block_store is not None:
            self.prefix_cache = PrefixCache(runner.block_store, prefix_cache_bytes)
        self.vocab_size = runner.vocab_size
        self.context_length = runner.context_length
        if runner.device is not None:
            self.device = str(runner.device)
        if runner.dtype is not None:
            self.dtype = str(runner.dtype).removeprefix("torch.")
        self.sequences: dict[str, Sequence] = {}
        self._max_batch_tokens = max_batch_tokens or runner.budget
        self._prefill_budget: PrefillBudget | None = None
        if runner.paces_prefill and self.device in (None, "cpu"):
            self._prefill_budget = PrefillBudget()

    def open(self, id: str, request: GenerationRequest) -> None:
        self.add(TokenSequence(id, request))

    def add(self, sequence: Sequence) -> None:
        """Take a sequence of the kind that the runner computes."""
        pool = self.runner.pool
        if pool is None:
            self._admit(sequence)
        else:
            # Room is taken at the first step, so that a sequence in a queue holds none.
            pool.open(sequence.id, sequence.max_length, sequence.live)
        self.sequences[sequence.id] = sequence

    def __contains__(self, id: str) -> bool:
        return id in self.sequences

    def ready(self, id: str) -> bool:
        return id in self.sequences and not self.waits_for_room(id)

    def waits_for_room(self, id: str) -> bool:
        pool = self.runner.pool
        return pool is not None and pool.waits(id)

    def select(self, ids: list[str], threads: int) -> list[str]:
        self.runner.use_threads(threads)
        if not self.runner.batches:
            return ids[:1]
        return ids[: self._max_batch_tokens]

    def step(self, ids: list[str]) -> Results:
        """Run one pass. A sequence that is still in its prompt, or waits, has no result."""
        results: Results = {}
        running = []
        sequences = [self.sequences[id] for id in ids if id in self.sequences]
        num_prompts = sum(sequence.num_uncomputed > 1 for sequence in sequences)
        restore_bytes = _RESTORE_BYTES_PER_STEP // max(num_prompts, 1)
        for sequence in sequences:
            try:
                if self._reserve(sequence) and self._restore(sequence, restore_bytes):
                    running.append(sequence)
            except Exception as error:  # Nothing shared has changed, so the others go on.
                results[sequence.id] = error
        if not running:
            return results

        chunks = self._schedule(running)
        started = time.perf_counter()
        results.update(self.runner.step(chunks))
        if self._prefill_budget is not None:
            self._prefill_budget.record(chunks, time.perf_counter() - started)
        for chunk in chunks:
            chunk.sequence.num_computed = chunk.end
            if self.prefix_cache is not None:
                self.prefix_cache.save(chunk.sequence.id, chunk.end)
        return results

    def drop(self, id: str) -> None:
        sequence = self.sequences.pop(id, None)
        if sequence is not None and self.prefix_cache is not None:
            self.prefix_cache.close(id, sequence.num_computed)
        if self.runner.pool is not None:
            self.runner.pool.drop(id)
        self.runner.drop(id)

    def _admit(self, sequence: Sequence) -> None:
        sequence.num_computed = self.runner.admit(sequence)
        sequence.admitted = True
        if self.prefix_cache and isinstance(sequence, TokenSequence) and sequence.cacheable:
            self.prefix_cache.open(sequence.id, sequence.tokens)

    def _reserve(self, sequence: Sequence) -> bool:
        """Make room in the KV cache for all of the sequence's positions. False: it must wait."""
        pool = self.runner.pool
        if pool is not None and not pool.reserve(sequence.id, sequence.length):
            sequence.offload()
            return False
        if not sequence.admitted:
            self._admit(sequence)
        return True

    def _restore(self, sequence: Sequence, max_bytes: int) -> bool:
        """Copy cached positions of the sequence's prompt. False: more follow in the next step."""
        cache = self.prefix_cache
        if cache is None or not cache.is_restoring(sequence.id):
            return True
        sequence.num_computed += cache.restore(sequence.id, max_bytes)
        return not cache.is_restoring(sequence.id)

    def _schedule(self, running: list[Sequence]) -> list[SequenceChunk[Sequence]]:
        """Decide how many positions of each sequence the step computes."""
        pool = self.runner.pool
        if pool is not None:
            # Those that can share one attention call go last. Prompts keep their order of urgency.
            def shares_attention_call(sequence: Sequence) -> bool:
                return sequence.num_uncomputed == 1 and pool.is_within(sequence.id)

            running.sort(key=shares_attention_call)
        counts = [sequence.num_uncomputed for sequence in running]
        if self.runner.batches and max(counts) > 1:
            counts = share_budget(self._chunk_limits(running), self._max_batch_tokens)

        chunks = []
        for sequence, count in zip(running, counts, strict=True):
            sample = count == sequence.num_uncomputed
            chunks.append(SequenceChunk(sequence, sequence.num_computed, count, sample))
        if max(counts) > 1:
            # A prompt that is next in line gains nothing from one position, which can cost a pass.
            return [chunk for chunk in chunks if chunk.sample or chunk.count > 1]
        return chunks

    def _chunk_limits(self, running: list[Sequence]) -> list[int]:
        """The most positions that each sequence may compute without delaying a live stream."""
        admitted = [sequence for sequence in self.sequences.values() if sequence.admitted]
        if self._prefill_budget is None or not any(sequence.live for sequence in admitted):
            return [sequence.num_uncomputed for sequence in running]
        if self.runner.chunking_changes_results and len(admitted) == 1:
            # A lone request must give the same reply each time, so the clock cannot cut its prompt.
            (sequence,) = running
            limit = self._max_batch_tokens // (1 + sequence.num_computed // _CHUNK_SHRINKS_EVERY)
            return [min(sequence.num_uncomputed, max(limit, 1))]
        return self._prefill_budget.chunk_limits(running)
