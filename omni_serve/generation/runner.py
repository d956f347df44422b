"""The model as the decoding loop sees it: token ids in, last-position logits out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from omni_serve.payload.tensors import to_numpy

DEFAULT_BUDGET = 512


@dataclass(frozen=True)
class Feed:
    """One request's share of a forward pass."""

    id: str
    start: int
    """How many of its positions the runner has seen."""
    tokens: list[int]
    sample: bool
    """False for a chunk in the middle of a prompt, whose logits nobody needs."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Forward:
    logits: np.ndarray | Sequence[np.ndarray]
    """Float32 and writable, a row for each feed that samples. For `TorchLoop`, any tensor."""
    states: Sequence[Any] | None = None
    """For each feed, its hidden states with a row per token, if the runner exports any."""


class Runner(Protocol):
    vocab_size: int
    context_length: int
    batches: bool
    """False: each pass takes one feed, and a prompt whole."""
    budget: int
    """The most tokens in one pass, unless the stage sets `max_batch_tokens`."""

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        """Begin a request that may grow to `capacity` positions.

        Returns how many of the prompt's first tokens a prefix cache holds, which are then not fed.
        That is less than the whole prompt, and 0 if the request reads `states`.
        """

    def forward(self, feeds: Sequence[Feed]) -> Forward: ...

    def drop(self, id: str) -> None:
        """Forget a request, even one that was never opened."""

    def use_threads(self, threads: int) -> None: ...


class FunctionRunner:
    """`function(tokens, states)` gets each feed's new tokens and a dict that lasts for its request,
    and returns a row of logits for each."""

    vocab_size = context_length = 2**31
    batches = True
    budget = DEFAULT_BUDGET

    def __init__(self, function: Callable[[list[list[int]], list[dict[str, Any]]], Any]) -> None:
        self._function = function
        self.states: dict[str, dict[str, Any]] = {}

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        self.states[id] = {}
        return 0

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        logits = self._function([f.tokens for f in feeds], [self.states[f.id] for f in feeds])
        rows = (row for feed, row in zip(feeds, logits, strict=True) if feed.sample)
        return Forward([np.array(to_numpy(row), np.float32) for row in rows])

    def drop(self, id: str) -> None:
        self.states.pop(id, None)

    def use_threads(self, threads: int) -> None:
        """The function's threads are its own affair."""
