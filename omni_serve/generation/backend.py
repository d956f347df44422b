"""A source of tokens: whatever runs the model and chooses each next token, on any device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from omni_serve.config.schema import Sampling
from omni_serve.errors import InvalidRequest
from omni_serve.generation.grammar.grammar import Grammar
from omni_serve.types.query import Query


@dataclass(frozen=True)
class GenerationRequest:
    """One reply to write."""

    prompt: list[int]
    sampling: Sampling
    seed: int
    limit: int
    """The most tokens in the reply, `sent` included."""
    sent: Sequence[int] = ()
    """The reply so far, if it is resumed. Only what follows is wanted."""
    guide: Grammar | None = None
    """What may come next. Whoever takes a token advances it before the next step."""
    states: bool = False
    live: bool = True


@dataclass(frozen=True)
class Sampled:
    token: int
    states: Sequence[Any] = ()
    """If ordered: the hidden states of all positions read since the last token, in pieces."""


@dataclass(frozen=True)
class Prepared:
    """A prompt with all that takes long to make of it."""

    query: Query
    tokens: list[int]
    media: Any = None
    """What the engine made of its files."""
    guide: Grammar | None = None


Results = dict[str, Sampled | Prepared | Exception]


class Backend(ABC):
    """It never ends a reply: whoever reads the tokens does, with `drop`."""

    vocab_size: int
    context_length: int
    device: str | None = None

    @abstractmethod
    def open(self, id: str, order: GenerationRequest) -> None: ...

    @abstractmethod
    def __contains__(self, id: str) -> bool: ...

    @abstractmethod
    def ready(self, id: str) -> bool:
        """Whether it holds this request, and a step would advance it."""

    @abstractmethod
    def step(self, ids: Sequence[str]) -> Results:
        """At most one result for each request. Those that it does not hold are passed over."""

    @abstractmethod
    def drop(self, id: str) -> None:
        """Forget a request, even one that was never opened."""

    def prepares(self, id: str, prompt: Prepared) -> bool:
        """Whether it has begun to read the prompt's media. A step will then give the prompt back,
        with positions for each file."""
        return False

    def waits_for_room(self, id: str) -> bool:
        return False

    def select(self, ids: list[str], threads: int) -> list[str]:
        return ids

    def check_tokens(self, tokens: Sequence[Any], param: str) -> None:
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
