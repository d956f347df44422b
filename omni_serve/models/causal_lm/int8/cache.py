"""Keys and values for the int8 runner: per request [2 x layers, heads, positions, head size]."""

import mmap
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

PREFIX_BYTES = 96 << 20
KEPT_POSITIONS = 512
"""Once a row has grown past this, its memory is given back when the last request leaves."""
_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # mmap names it only from Python 3.13
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage")


class Rows:
    """The attention kernel wants a step's requests in adjacent rows of one buffer.

    The buffer is reserved for the longest context, but only what is written takes memory. Requests
    move only when the batch changes; one that loses its row is parked in an array of its own.
    """

    def __init__(self, tensors: int, rows: int, heads: int, capacity: int, size: int) -> None:
        shape = (tensors, rows, heads, capacity, size)
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NORESERVE
        self._memory = mmap.mmap(-1, 4 * int(np.prod(shape)), flags=flags)
        if hasattr(mmap, "MADV_NOHUGEPAGE") and _HUGE_PAGES.exists():
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)  # each head's slab would take 2 MB
        self.buffer = np.frombuffer(self._memory, np.float32).reshape(shape)
        self._owners: list[str | None] = [None] * rows
        self._parked: dict[str, np.ndarray] = {}
        self._longest = 0
        self.lengths: dict[str, int] = {}

    def open(self, id: str, known: np.ndarray | None) -> None:
        self._parked[id] = self.buffer[:, 0, :, :0] if known is None else known
        self.lengths[id] = self._parked[id].shape[2]

    def read(self, id: str) -> np.ndarray:
        if id in self._parked:
            return self._parked[id]
        return self.buffer[:, self._owners.index(id), :, : self.lengths[id]]

    def place(self, ids: Sequence[str], first: int = 0) -> list[str]:
        """Bring the requests into the rows from `first` on, and return them in the rows' order."""
        rows = range(first, first + len(ids))
        incoming = [id for id in ids if id not in self._owners[rows.start : rows.stop]]
        for row in rows:
            if (owner := self._owners[row]) in ids:
                continue
            if owner is not None:
                self._parked[owner] = self.read(owner).copy()
            id = incoming.pop()
            self.buffer[:, row, :, : self.lengths[id]] = self.read(id)
            self._vacate(id)
            self._owners[row] = id
        return [str(self._owners[row]) for row in rows]

    def drop(self, id: str) -> None:
        self._vacate(id)
        self._longest = max(self._longest, self.lengths.pop(id, 0))
        if not self.lengths and self._longest > KEPT_POSITIONS:
            self._memory.madvise(mmap.MADV_DONTNEED)
            self._longest = 0

    def _vacate(self, id: str) -> None:
        self._parked.pop(id, None)
        if id in self._owners:
            self._owners[self._owners.index(id)] = None


class Prefixes:
    """Recent prompts' keys and values, so that a system prompt or earlier turns are read once."""

    def __init__(self, max_bytes: int = PREFIX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: list[tuple[np.ndarray, np.ndarray]] = []

    def find(self, tokens: Sequence[int]) -> np.ndarray | None:
        """The keys and values of the longest known start of `tokens`."""
        wanted = np.asarray(tokens)
        matches = [(_common(wanted, known), n) for n, (known, _) in enumerate(self._entries)]
        length, index = max(matches, default=(0, 0))
        if not length:
            return None
        self._entries.append(self._entries.pop(index))
        return self._entries[-1][1][:, :, :length]

    def keep(self, tokens: Sequence[int], states: np.ndarray) -> None:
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
