"""The keys and values of prompts that were read before."""

from collections.abc import Sequence

import numpy as np

from omni_serve.kernels.int8.cache import blocks

PREFIX_BYTES = 96 << 20


class PrefixCache:
    """Recent prompts' keys and values, so that a system prompt or earlier turns are read once."""

    def __init__(self, max_bytes: int = PREFIX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: list[tuple[np.ndarray, np.ndarray]] = []

    def find(self, tokens: Sequence[int]) -> tuple[int, np.ndarray] | None:
        """The length of the longest known start of `tokens`, and the blocks that hold it."""
        wanted = np.asarray(tokens)
        matches = [(_common(wanted, known), n) for n, (known, _) in enumerate(self._entries)]
        length, index = max(matches, default=(0, 0))
        if not length:
            return None
        self._entries.append(self._entries.pop(index))
        return length, self._entries[-1][1][:, : blocks(length)]

    def keep(self, tokens: Sequence[int], states: np.ndarray) -> None:
        states = states[:, : blocks(len(tokens))]
        if states.nbytes > self._max_bytes:
            return
        new = np.asarray(tokens)
        self._entries = [e for e in self._entries if _common(new, e[0]) < len(e[0])]
        self._entries.append((new, states.copy()))
        while sum(states.nbytes for _, states in self._entries) > self._max_bytes:
            del self._entries[0]


def _common(a: np.ndarray, b: np.ndarray) -> int:
    size = min(len(a), len(b))
    differences = np.flatnonzero(a[:size] != b[:size])
    return int(differences[0]) if len(differences) else size
