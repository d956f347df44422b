"""The interface between an engine and whatever generates for it: our own loop, or vLLM."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest
from omni_serve.generation.grammar.grammar import Grammar
from omni_serve.generation.slots import SlotLayout
from omni_serve.types.query import Query


@dataclass(frozen=True)
class GenerationRequest:
    """A prompt of token ids to continue."""

    prompt: list[int]
    sampling: Sampling
    seed: int
    max_tokens: int
    """The most tokens to generate, `sent` included."""
    sent: Sequence[int] = ()
    """The tokens that were delivered before a crash. Only what follows them is generated."""
    grammar: Grammar | None = None
    """Limits what may come next. Whoever takes a token advances it before the next step."""
    states: bool = False
    """Whether each token comes with hidden states."""
    media: bool = False
    """Whether some of the prompt's tokens are placeholders for pictures, audio or video."""
    live: bool = True
    """Whether someone is listening, so that the request goes before batch work."""
    stop_ids: Collection[int] | None = None
    """The tokens at which the engine will drop the request, for a backend that runs ahead of it.
    None: the model's own end tokens."""
    slot_layout: SlotLayout | None = None
    """Limits each token to its slot's ids. The backend must have been started with this layout."""


@dataclass(frozen=True)
class SampledToken:
    """One generated token."""

    token: int
    states: Sequence[Any] = ()
    """If requested: the hidden states of all positions read since the last token, in pieces."""


@dataclass(frozen=True)
class PreparedPrompt:
    """A prompt after the slow work on it: tokenising, encoding its media, compiling its grammar."""

    query: Query
    tokens: list[int]
    media: Any = None
    """What the engine made of the prompt's files. Each engine has its own form."""
    grammar: Grammar | None = None


StepResult = SampledToken | PreparedPrompt | np.ndarray | Exception
"""What a step gives a request: a token, its prepared prompt, a frame, or an error that ends it."""

Results = dict[str, StepResult]


class Backend(ABC):
    """Generates for many requests at once. It ends none: the engine does that, with `drop`."""

    vocab_size: int
    context_length: int
    device: str | None = None
    dtype: str | None = None

    @abstractmethod
    def open(self, id: str, request: GenerationRequest) -> None: ...

    @abstractmethod
    def __contains__(self, id: str) -> bool: ...

    @abstractmethod
    def ready(self, id: str) -> bool:
        """Whether the backend holds this request, and a step would advance it."""

    @abstractmethod
    def step(self, ids: list[str]) -> Results:
        """Give at most one result for each request. Ids that it does not hold are skipped."""

    @abstractmethod
    def drop(self, id: str) -> None:
        """Forget a request, even one that was never opened."""

    def start_encoding_media(self, id: str, prompt: PreparedPrompt) -> bool:
        """Start on the prompt's media, if this backend encodes media, and say whether it did.

        A later step then gives the prompt back, with positions for each file.
        """
        return False

    def waits_for_room(self, id: str) -> bool:
        """Whether the request waits for others to leave the KV cache."""
        return False

    def select(self, ids: list[str], threads: int) -> list[str]:
        """Choose the next step's batch, as `Engine.select` does."""
        return ids

    def check_tokens(self, tokens: Sequence[object], param: str) -> None:
        """Refuse a prompt that holds anything but the model's token ids."""
        for token in tokens:
            if type(token) is not int or not 0 <= token < self.vocab_size:
                raise InvalidRequest(
                    f"{token!r} is not a token id: the model's are 0 to {self.vocab_size - 1}",
                    param,
                )

    def room_after(self, tokens: int, param: str = "messages") -> int:
        """How many tokens can follow a prompt of this length. With none, the prompt is refused."""
        if not tokens:
            raise InvalidRequest("the prompt has no tokens", param)
        if tokens >= self.context_length:
            raise InvalidRequest(
                f"the prompt has {tokens} tokens, and the model's maximum context length is "
                f"{self.context_length}, reply included",
                param,
            )
        return self.context_length - tokens
