"""The source that samples on the host: prompts in chunks and replies, in the same passes."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.generation.backend import Backend, GenerationRequest, Results, Sampled
from omni_serve.generation.prefill_budget import PrefillBudget
from omni_serve.generation.runner import Feed, Runner
from omni_serve.generation.sampling import Sampler


@dataclass
class Slot:
    """One request in the loop."""

    tokens: list[int]
    """The prompt, then what has been sampled."""
    sampler: Sampler
    mask: Callable[[np.ndarray], None] | None = None
    """Rules tokens out, in place, before each choice."""
    keep_states: bool = False
    live: bool = True
    fed: int = 0
    states: list[Any] = field(default_factory=list)

    @property
    def unfed(self) -> int:
        return len(self.tokens) - self.fed


def share(waiting: Sequence[int], budget: int) -> list[int]:
    """How many tokens each request feeds: one each, then what is left to the most urgent."""
    spare = budget - len(waiting)
    shares = []
    for count in waiting:
        extra = max(0, min(count - 1, spare))
        spare -= extra
        shares.append(1 + extra)
    return shares


class Loop(Backend):
    def __init__(self, runner: Runner, budget: int | None) -> None:
        self.runner = runner
        self.vocab_size, self.context_length = runner.vocab_size, runner.context_length
        self._budget = budget or runner.budget
        self.pace = PrefillBudget() if str(getattr(runner, "device", "cpu")) == "cpu" else None
        self.repeatable = False
        """Whether a lone prompt is cut by position: where cuts change a reply, time must not."""
        self.slots: dict[str, Slot] = {}

    def open(self, id: str, order: GenerationRequest) -> None:
        tokens = [*order.prompt, *order.sent]
        sampler = Sampler(order.sampling, (order.seed,), tokens, order.sent)
        mask = order.guide.mask if order.guide else None
        slot = Slot(tokens, sampler, mask, order.states, order.live)
        slot.fed = self.runner.open(id, tokens, len(order.prompt) + order.limit, order.states)
        self.slots[id] = slot

    def __contains__(self, id: str) -> bool:
        return id in self.slots

    def ready(self, id: str) -> bool:
        return id in self.slots

    def select(self, ids: list[str], threads: int) -> list[str]:
        self.runner.use_threads(threads)
        return ids[: self._budget if self.runner.batches else 1]

    def step(self, ids: Sequence[str]) -> Results:
        """One forward pass. Requests that are still in their prompts are left out of the result."""
        if not (ids := [id for id in ids if id in self.slots]):
            return {}
        slots = [self.slots[id] for id in ids]
        waiting = [slot.unfed for slot in slots]
        shared = self.runner.batches and max(waiting) > 1
        counts = share(self._paced(slots), self._budget) if shared else waiting
        feeds = [
            Feed(id, slot.fed, slot.tokens[slot.fed : slot.fed + count], count == left)
            for id, slot, count, left in zip(ids, slots, counts, waiting, strict=True)
        ]
        if max(counts) > 1:
            # A prompt that is next in line gains nothing from one token, which can cost a pass.
            feeds = [feed for feed in feeds if feed.sample or len(feed.tokens) > 1]
        started = time.perf_counter()
        forward = self.runner.forward(feeds)
        if self.pace is not None:
            self.pace.saw(feeds, time.perf_counter() - started)
        for index, feed in enumerate(feeds):
            slot = self.slots[feed.id]
            slot.fed = feed.end
            if slot.keep_states and forward.states is not None:
                slot.states.append(forward.states[index])
        due = {feed.id: self.slots[feed.id] for feed in feeds if feed.sample}
        chosen = self.choose(list(due.values()), forward.logits) if due else []
        return {
            id: token if isinstance(token, Exception) else _take(slot, token)
            for (id, slot), token in zip(due.items(), chosen, strict=True)
        }

    def choose(self, slots: Sequence[Slot], logits: Any) -> list[int | Exception]:
        tokens: list[int | Exception] = []
        for slot, row in zip(slots, logits, strict=True):
            try:
                if slot.mask is not None:
                    slot.mask(row)
                tokens.append(slot.sampler.choose(row, len(slot.tokens)))
            except Exception as error:
                tokens.append(error)
        return tokens

    def _paced(self, slots: Sequence[Slot]) -> list[int]:
        """The most tokens that each may feed in this step."""
        if self.pace is None or not any(slot.live for slot in self.slots.values()):
            return [slot.unfed for slot in slots]
        if self.repeatable and len(self.slots) == 1:
            return [min(slot.unfed, self._budget // (1 + slot.fed // 512) or 1) for slot in slots]
        return self.pace.shares([(slot.fed, slot.unfed) for slot in slots])

    def drop(self, id: str) -> None:
        self.slots.pop(id, None)
        self.runner.drop(id)


def _take(slot: Slot, token: int) -> Sampled:
    slot.sampler.saw(token)
    slot.tokens.append(token)
    states, slot.states = slot.states, []
    return Sampled(token, states)
