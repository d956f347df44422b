"""The source of tokens for torch models: requests wait for a slot, and a GPU samples for itself."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from omni_serve.generation.backend import GenerationRequest, Results
from omni_serve.generation.loop import Loop, Slot
from omni_serve.generation.torch.kv_cache import KVCachePool
from omni_serve.generation.torch.placement import on_device
from omni_serve.generation.torch.sampling import NOT_FINITE, Choice, Choices, choose, not_finite


class TorchLoop(Loop):
    """The runner has a `device` and a `pool`, which is None if it cannot pack requests."""

    def __init__(self, runner: Any, budget: int | None) -> None:
        super().__init__(runner, budget)
        self.pool: KVCachePool | None = runner.pool
        self.repeatable = self.pool is not None and self.pool.layers[0][0].itemsize < 4
        self.samples_on_device: bool = runner.device.type == "cuda"
        """On a CPU the host's sampler is the faster, since it seldom ranks many tokens."""
        self._orders: dict[str, GenerationRequest] = {}
        """Those that have no slot yet. One is taken at a request's first step, and not before."""

    def open(self, id: str, order: GenerationRequest) -> None:
        if self.pool is None:
            return super().open(id, order)
        self.pool.open(id, len(order.prompt) + order.limit, order.live)
        self._orders[id] = order

    def __contains__(self, id: str) -> bool:
        return id in self._orders or id in self.slots

    def ready(self, id: str) -> bool:
        return id in self and not self.waits_for_room(id)

    def waits_for_room(self, id: str) -> bool:
        return self.pool is not None and self.pool.waits(id)

    def step(self, ids: Sequence[str]) -> Results:
        if (pool := self.pool) is None:
            return super().step(ids)
        failed: Results = {}
        admitted = []
        for id in filter(self.__contains__, ids):
            try:
                if self._reserve(pool, id):
                    admitted.append(id)
            except Exception as error:  # Nothing shared has changed, so the others go on.
                failed[id] = error
        # Those that can share one attention call go last. Prompts keep their order of urgency.
        admitted.sort(key=lambda id: self.slots[id].unfed == 1 and pool.is_within(id))
        return failed | super().step(admitted)

    def _reserve(self, pool: KVCachePool, id: str) -> bool:
        if (order := self._orders.get(id)) is None:
            return pool.reserve(id, len(self.slots[id].tokens))
        if room := pool.reserve(id, len(order.prompt) + len(order.sent)):
            super().open(id, self._orders.pop(id))
        return room

    @torch.inference_mode()
    def choose(self, slots: Sequence[Slot], logits: Any) -> list[int | Exception]:
        if not self.samples_on_device:
            return super().choose(slots, logits.float().cpu().numpy())
        results: dict[int, int | Exception] = {}
        choices, nothing = [], np.zeros(logits.shape[1], bool)
        counting = any(slot.sampler.sampling.counts_tokens for slot in slots)
        penalties = torch.zeros(logits.shape, dtype=torch.float32) if counting else None
        for row, slot in enumerate(slots):
            sampler, seen, banned = slot.sampler, nothing, nothing
            if sampler.sampling.repetition_penalty != 1:
                seen = nothing.copy()
                seen[list(sampler.seen)] = True
            if penalties is not None:
                written, amounts = sampler.penalties()
                penalties.numpy()[row, written] = amounts
            if slot.mask is not None:
                try:
                    slot.mask(scores := np.zeros(len(nothing), np.float32))
                    banned = scores < 0
                except Exception as error:
                    results[row] = error
            choices.append(Choice(sampler.sampling, (*sampler.key, len(slot.tokens)), seen, banned))
        arguments = on_device([*Choices.of(choices, len(slots)), penalties], logits.device)
        tokens = choose(logits, *arguments).tolist()
        return [
            results.get(row, not_finite() if token == NOT_FINITE else token)
            for row, token in enumerate(tokens)
        ]

    def drop(self, id: str) -> None:
        self._orders.pop(id, None)
        super().drop(id)
