"""What the loop needs of a model: a runner computes one step for a batch of sequences."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol

import numpy as np

from omni_serve.generation.backend import SampledToken, StepResult
from omni_serve.generation.prefix_cache import BlockStore
from omni_serve.generation.sampling import Sampler, sample_on_host
from omni_serve.generation.sequence import SequenceChunk, SequenceT, TokenSequence
from omni_serve.payload.tensors import to_numpy

if TYPE_CHECKING:
    import torch

DEFAULT_BUDGET = 512
UNLIMITED = 2**31
"""Stands for a vocabulary size or a context length that a model does not state."""


class KVPool(Protocol):
    """A KV cache of fixed size, in which a sequence may have to wait for room."""

    def open(self, id: str, capacity: int, live: bool) -> None: ...

    def reserve(self, id: str, positions: int) -> bool: ...

    def waits(self, id: str) -> bool: ...

    def is_within(self, id: str) -> bool: ...

    def drop(self, id: str) -> None: ...


class Runner(ABC, Generic[SequenceT]):
    """Computes the chunks that the loop schedules, and samples an output where one is due."""

    vocab_size = UNLIMITED
    context_length = UNLIMITED
    device: "torch.device | str | None" = None
    dtype: "torch.dtype | str | None" = None
    pool: KVPool | None = None
    """None if each sequence has a cache of its own, and so never waits."""
    block_store: BlockStore[Any] | None = None
    """What a prefix cache copies from and to. None if the model's state is not so divided."""
    batches = True
    """If False, each step takes one sequence, and reads its prompt whole."""
    budget = DEFAULT_BUDGET
    """The most positions in one step, unless the stage sets `max_batch_tokens`."""
    paces_prefill = True
    """Whether on a CPU the loop also limits prompts' chunks by the time that they take."""
    chunking_changes_results = False
    """True in half precision, where the places at which a prompt is cut can change a token."""

    @abstractmethod
    def admit(self, sequence: SequenceT) -> int:
        """Begin a sequence, and return how many of its positions are in the KV cache already."""

    @abstractmethod
    def step(self, chunks: list[SequenceChunk[SequenceT]]) -> Mapping[str, StepResult]:
        """Compute the chunks. Append an output to each sequence that samples, and return those."""

    @abstractmethod
    def drop(self, id: str) -> None:
        """Forget a sequence, even one that was never admitted."""

    @abstractmethod
    def use_threads(self, threads: int) -> None:
        """Set how many cores the next steps may use."""


@dataclass(frozen=True)
class Feed:
    """The token ids that one sequence gives to a forward pass."""

    id: str
    start: int
    """The position of the first token."""
    tokens: list[int]
    sample: bool
    """False for a chunk in the middle of a prompt, whose logits nobody needs."""
    num_generated: int = 0
    """How many outputs the sequence has so far."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True)
class Forward:
    """The result of a forward pass over some feeds."""

    logits: "np.ndarray | Sequence[np.ndarray] | torch.Tensor"
    """A row for each feed that samples. NumPy rows are float32, and sampling changes them."""
    states: Sequence[np.ndarray] | None = None
    """For each feed, its hidden states with a row per token, if the runner exports any."""


class TokenRunner(Runner[TokenSequence]):
    """A runner for a language model. A subclass supplies the forward pass from ids to logits."""

    @abstractmethod
    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        """Begin a sequence that may grow to `capacity` positions.

        Returns how many of the prompt's first tokens this call has read, which are then not fed.
        That is less than the whole prompt, and 0 if the sequence needs its hidden `states`.
        """

    @abstractmethod
    def forward(self, feeds: Sequence[Feed]) -> Forward: ...

    def sample(
        self, forward: Forward, samplers: list[Sampler], positions: list[int]
    ) -> list[int | Exception]:
        """Choose a token from each row of logits."""
        return sample_on_host(forward.logits, samplers, positions)

    def admit(self, sequence: TokenSequence) -> int:
        return self.open(sequence.id, sequence.tokens, sequence.max_length, sequence.keeps_states)

    def step(
        self, chunks: list[SequenceChunk[TokenSequence]]
    ) -> dict[str, SampledToken | Exception]:
        feeds = []
        for chunk in chunks:
            sequence = chunk.sequence
            tokens = sequence.tokens[chunk.start : chunk.end]
            feeds.append(
                Feed(sequence.id, chunk.start, tokens, chunk.sample, sequence.num_generated)
            )
        forward = self.forward(feeds)
        if forward.states is not None:
            for chunk, states in zip(chunks, forward.states, strict=True):
                if chunk.sequence.keeps_states:
                    chunk.sequence.states.append(states)

        due = [chunk.sequence for chunk in chunks if chunk.sample]
        if not due:
            return {}
        samplers = [sequence.sampler for sequence in due]
        positions = [sequence.length for sequence in due]
        results: dict[str, SampledToken | Exception] = {}
        for sequence, token in zip(due, self.sample(forward, samplers, positions), strict=True):
            if isinstance(token, Exception):
                results[sequence.id] = token
                continue
            sequence.append(token)
            results[sequence.id] = SampledToken(token, sequence.states)
            sequence.states = []
        return results


ForwardFunction = Callable[[list[list[int]], list[dict[str, Any]]], "np.ndarray | torch.Tensor"]
"""Takes each sequence's new tokens and a dict that lasts for it. Returns a row of logits each."""


class FunctionRunner(TokenRunner):
    """Runs the forward function that a `TokenEngine` returns from `load`."""

    def __init__(self, function: ForwardFunction) -> None:
        self._function = function
        self.states: dict[str, dict[str, Any]] = {}

    def open(self, id: str, prompt: Sequence[int], capacity: int, states: bool) -> int:
        self.states[id] = {}
        return 0

    def forward(self, feeds: Sequence[Feed]) -> Forward:
        tokens = [feed.tokens for feed in feeds]
        states = [self.states[feed.id] for feed in feeds]
        logits = self._function(tokens, states)
        rows = [row for feed, row in zip(feeds, logits, strict=True) if feed.sample]
        return Forward([np.array(to_numpy(row), np.float32) for row in rows])

    def drop(self, id: str) -> None:
        self.states.pop(id, None)

    def use_threads(self, threads: int) -> None:
        """The function manages its own threads."""
