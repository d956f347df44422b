"""How a step's passes use several cores.

The threads of one pass meet after each of its thousand operations, and all wait when one is held
up. Passes side by side, a core each, never meet; but each reads all the weights.
"""

from collections.abc import Sequence

_READING = 6
"""Reading the weights takes as long as multiplying this many tokens by them."""
_EFFICIENCY = 0.75
"""The part of their time that the threads of one pass spend at work."""


def groups(requests: int, threads: int) -> list[range]:
    """The rows of a step's single tokens, cut into passes."""
    count = threads if requests >= _READING * threads else min(requests, 1)
    return [range(n * requests // count, (n + 1) * requests // count) for n in range(count)]


def side_by_side(tokens: Sequence[int], threads: int) -> bool:
    """Whether passes of these sizes end sooner on a core each than in turn on all cores."""
    costs = [_READING + count for count in tokens]
    return threads > 1 and len(costs) > 1 and max(costs) * threads * _EFFICIENCY <= sum(costs)
