"""The state of one generation, from its prompt to its last output."""

from dataclasses import dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from omni_serve.generation.backend import GenerationRequest
from omni_serve.generation.sampling import Sampler
from omni_serve.generation.slots import SlotLayout


class Sequence:
    """A run of positions that a model reads, and that grows by one with each output.

    A subclass holds what stands at those positions: token ids, or embeddings and frames. After a
    crash, the outputs that were already sent are part of the first `length` positions. They are
    prefilled like the prompt, and generation goes on from there.
    """

    def __init__(self, id: str, sampler: Sampler, length: int, max_length: int, live: bool) -> None:
        self.id = id
        self.sampler = sampler
        self.length = length
        self.max_length = max_length
        self.live = live
        """Whether someone is listening, so that the sequence goes before batch work."""
        self.admitted = False
        """Whether the runner has begun the sequence. That waits for room in the KV cache."""
        self.num_computed = 0
        """How many positions are in the KV cache."""

    @property
    def num_uncomputed(self) -> int:
        """How many positions must be read before the next output. While decoding, that is one."""
        return self.length - self.num_computed

    def offload(self) -> None:
        """Give up device memory while waiting for room, since any number of sequences may wait."""


class TokenSequence(Sequence):
    """A sequence whose prompt and outputs are token ids."""

    def __init__(self, id: str, request: GenerationRequest) -> None:
        self.tokens = [*request.prompt, *request.sent]
        sampler = Sampler(request.sampling, (request.seed,), request.prompt, request.sent)
        if request.grammar is not None:
            sampler.mask = request.grammar.mask
        self._prompt_length = len(request.prompt)
        if request.slot_layout is not None:
            sampler.mask = partial(
                _mask_slot, request.slot_layout, self.tokens, self._prompt_length
            )
        max_length = len(request.prompt) + request.max_tokens
        super().__init__(id, sampler, len(self.tokens), max_length, request.live)
        self.keeps_states = request.states
        self.cacheable = not request.states and not request.media
        """Whether it may use a prefix cache, which holds no states and knows only token ids."""
        self.states: list[np.ndarray] = []
        """The hidden states of the chunks read since the last token, if they are kept."""

    @property
    def num_generated(self) -> int:
        return self.length - self._prompt_length

    def append(self, token: int) -> None:
        self.sampler.record(token)
        self.tokens.append(token)
        self.length += 1


def _mask_slot(
    layout: SlotLayout, tokens: list[int], prompt_length: int, logits: np.ndarray
) -> None:
    layout.mask(logits, len(tokens) - prompt_length)


SequenceT = TypeVar("SequenceT", bound=Sequence)


@dataclass(slots=True)
class SequenceChunk(Generic[SequenceT]):
    """The positions of one sequence that a step computes."""

    sequence: SequenceT
    start: int
    count: int
    sample: bool
    """Whether the chunk reaches the sequence's end, so that the step gives an output."""

    @property
    def end(self) -> int:
        return self.start + self.count
