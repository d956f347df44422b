"""How an engine says which requests own each of its outputs."""

from dataclasses import dataclass
from typing import Literal

When = Literal["always", "first", "sometimes"]
"""Which of a request's chunks must hold the field: each, its first, or none in particular."""


@dataclass(frozen=True)
class Field:
    owner: Literal["token", "request", "all"]
    when: When = "always"


def per_token(when: When = "always") -> Field:
    """One tensor or list with a row per token, request after request, cut by the step's `rows`."""
    return Field("token", when)


def per_request(when: When = "always") -> Field:
    """A list with one item per request. An item is any nesting of lists, dicts and tensors."""
    return Field("request", when)


def shared(when: When = "always") -> Field:
    """One value that every request of the step receives whole."""
    return Field("all", when)
