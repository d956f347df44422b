"""The source that samples on the host: prompts in chunks and replies, in the same passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.backends.decoding.runner import Feed, Runner
from omni_serve.backends.decoding.sampling import Sampler
from omni_serve.backends.decoding.source import Order, Results, Sampled, Source


@dataclass
class Slot:
    """One request in the loop."""

    tokens: list[int]
    """The prompt, then what has been sampled."""
    sampler: Sampler
    mask: Callable[[np.ndarray], None] | None = None
    """Rules tokens out, in place, before each choice."""
    keep_states: bool = False
    fed: int = 0
    states: list[Any] = field(default_factory=list)


def share(waiting: Sequence[int], budget: int) -> list[int]:
    """How many tokens each request feeds: one each, then what is left to the most urgent."""
    spare = budget - len(waiting)
    shares = []
    for count in waiting:
        extra = max(0, min(count - 1, spare))
        spare -= extra
        shares.append(1 + extra)
    return shares


class Loop(Source):
    def __init__(self, runner: Runner, budget: int | None) -> None:
        self.runner = runner
        self.vocab_size, self.context_length = runner.vocab_size, runner.context_length
        self._budget = budget or runner.budget
        self._slots: dict[str, Slot] = {}

    def open(self, id: str, order: Order) -> None:
        tokens = [*order.prompt, *order.sent]
        sampler = Sampler(order.sampling, (order.seed,), tokens)
        slot = Slot(tokens, sampler, order.guide.mask if order.guide else None, order.states)
        self.enter(id, slot, len(order.prompt) + order.limit)

    def enter(self, id: str, slot: Slot, capacity: int) -> None:
        slot.fed = self.runner.open(id, slot.tokens, capacity, slot.keep_states)
        self._slots[id] = slot

    def __contains__(self, id: str) -> bool:
        return id in self._slots

    def ready(self, id: str) -> bool:
        return id in self._slots

    def select(self, ids: list[str], threads: int) -> list[str]:
        self.runner.use_threads(threads)
        return ids[: self._budget if self.runner.batches else 1]

    def step(self, ids: Sequence[str]) -> Results:
        """One forward pass. Requests that are still in their prompts are left out of the result."""
        if not (ids := [id for id in ids if id in self._slots]):
            return {}
        slots = [self._slots[id] for id in ids]
        waiting = [len(slot.tokens) - slot.fed for slot in slots]
        shared = self.runner.batches and max(waiting) > 1
        counts = share(waiting, self._budget) if shared else waiting
        feeds = [
            Feed(id, slot.fed, slot.tokens[slot.fed : slot.fed + count], count == left)
            for id, slot, count, left in zip(ids, slots, counts, waiting, strict=True)
        ]
        if max(counts) > 1:
            # A prompt that is next in line gains nothing from one token, which can cost a pass.
            feeds = [feed for feed in feeds if feed.sample or len(feed.tokens) > 1]
        forward = self.runner.forward(feeds)
        logits = iter(forward.logits)
        results: Results = {}
        for index, feed in enumerate(feeds):
            slot = self._slots[feed.id]
            slot.fed = feed.end
            if slot.keep_states and forward.states is not None:
                slot.states.append(forward.states[index])
            if feed.sample:
                try:
                    results[feed.id] = _sample(slot, next(logits))
                except Exception as error:
                    results[feed.id] = error
        return results

    def drop(self, id: str) -> None:
        self._slots.pop(id, None)
        self.runner.drop(id)


def _sample(slot: Slot, logits: np.ndarray) -> Sampled:
    if slot.mask is not None:
        slot.mask(logits)
    token = slot.sampler.choose(logits, len(slot.tokens))
    slot.sampler.saw(token)
    slot.tokens.append(token)
    states, slot.states = slot.states, []
    return Sampled(token, states)
