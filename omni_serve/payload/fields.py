"""The declarations by which an engine says how each output divides among a batch's requests."""

from dataclasses import dataclass
from typing import Literal

When = Literal["always", "first", "sometimes"]
"""Which of a request's chunks must hold the field: each, its first, or none in particular."""


@dataclass(frozen=True)
class Field:
    """Declares one output of an engine. Make one with `per_token`, `per_request` or `shared`."""

    owner: Literal["token", "request", "all"]
    when: When = "always"


def per_token(when: When = "always") -> Field:
    """Declares a tensor or list with one row for each token of the batch.

    The requests' rows follow each other, and the step's `rows` says how many each request has.
    """
    return Field("token", when)


def per_request(when: When = "always") -> Field:
    """Declares a list with one item per request. An item may nest lists, dicts and tensors."""
    return Field("request", when)


def shared(when: When = "always") -> Field:
    """Declares one value that every request of the step receives whole."""
    return Field("all", when)
