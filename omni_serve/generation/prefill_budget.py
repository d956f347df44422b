"""How much of the waiting prompts one step reads on a CPU, where a step cannot be interrupted."""

import math
from collections.abc import Sequence

from omni_serve.generation.runner import Feed

SLICE_SECONDS = 0.05
"""For a long prompt."""
SHORT_SLICE_SECONDS = 0.15
"""For a prompt with less than `_SHORT_SECONDS` to go. Finer slices would delay its first token."""
_SHORT_SECONDS = 1.0
_LEAST_PASSES = 3
"""A slice is worth at least so many of the quickest step, which is all reading of weights."""
_LEAST_TOKENS = 8
"""Far into a prompt, a pass reads so many keys and values that fewer would hardly shorten it."""
_DOUBLING = 2048
"""About the position at which attention has made a token twice as dear."""


class PrefillBudget:
    """Learns what a token costs from the steps themselves."""

    def __init__(self) -> None:
        self._quickest = math.inf
        self._token = 0.0
        """The seconds for one at position 0."""

    def saw(self, feeds: Sequence[Feed], seconds: float) -> None:
        self._quickest = min(self._quickest, seconds)
        if any(len(feed.tokens) > 1 for feed in feeds):
            work = sum(len(feed.tokens) * _weight(feed.start) for feed in feeds)
            self._token = max(seconds - self._quickest, seconds / 2) / work

    def shares(self, prompts: Sequence[tuple[int, int]]) -> list[int]:
        """The most tokens for each prompt, given where it stands and how many it has left.

        The most urgent comes first, and always advances.
        """
        shares, spent = [], 0.0
        for start, left in prompts:
            each = self._token * _weight(start)
            if left > 1 and each:
                seconds = SHORT_SLICE_SECONDS if left * each < _SHORT_SECONDS else SLICE_SECONDS
                fits = int((max(seconds, _LEAST_PASSES * self._quickest) - spent) / each)
                left = min(left, max(fits, 1 if spent else _LEAST_TOKENS))
                spent += left * each
            shares.append(left)
        return shares


def _weight(position: int) -> float:
    return 1 + position / _DOUBLING
