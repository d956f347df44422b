"""How much of the waiting prompts one step reads on a CPU, where a step cannot be interrupted."""

import math

from omni_serve.generation.sequence import Sequence, SequenceChunk

LONG_PROMPT_STEP_SECONDS = 0.05
SHORT_PROMPT_STEP_SECONDS = 0.15
"""A short prompt gets longer steps, because finer ones would only delay its first token."""
_SHORT_PROMPT_SECONDS = 1.0
"""A prompt is short if what is left of it takes less than this to read."""
_MIN_PASSES = 3
"""A step may always take this many times the quickest step, which only reads the weights."""
_MIN_TOKENS = 8
"""Far into a prompt, a pass reads so many keys and values that fewer tokens hardly shorten it."""
_COST_DOUBLES_AT = 2048
"""About the position at which attention has doubled the cost of a token."""


class PrefillBudget:
    """Learns what a token costs from the steps themselves, and limits chunks by that cost."""

    def __init__(self) -> None:
        self._quickest_step = math.inf
        self._token_seconds = 0.0
        """The cost of one token at position 0. It is 0 until a prompt has been timed."""

    def record(self, chunks: list[SequenceChunk[Sequence]], seconds: float) -> None:
        """Take note of how long a step took."""
        self._quickest_step = min(self._quickest_step, seconds)
        if any(chunk.count > 1 for chunk in chunks):
            work = sum(chunk.count * _relative_cost(chunk.start) for chunk in chunks)
            self._token_seconds = max(seconds - self._quickest_step, seconds / 2) / work

    def chunk_limits(self, sequences: list[Sequence]) -> list[int]:
        """The most tokens for each sequence. The first prompt is the most urgent, and advances."""
        limits = []
        spent = 0.0
        for sequence in sequences:
            count = sequence.num_uncomputed
            token_seconds = self._token_seconds * _relative_cost(sequence.num_computed)
            if count > 1 and token_seconds:
                allowed = self._step_seconds(count * token_seconds) - spent
                least = 1 if spent else _MIN_TOKENS
                count = min(count, max(int(allowed / token_seconds), least))
                spent += count * token_seconds
            limits.append(count)
        return limits

    def _step_seconds(self, prompt_seconds: float) -> float:
        seconds = LONG_PROMPT_STEP_SECONDS
        if prompt_seconds < _SHORT_PROMPT_SECONDS:
            seconds = SHORT_PROMPT_STEP_SECONDS
        return max(seconds, _MIN_PASSES * self._quickest_step)


def _relative_cost(position: int) -> float:
    return 1 + position / _COST_DOUBLES_AT
