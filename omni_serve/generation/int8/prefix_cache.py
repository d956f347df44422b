"""The keys and values of recent prompts, so that a system prompt or earlier turns are read once."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from omni_serve.kernels.int8.kv_cache import BlockKVCache, count_blocks

MAX_BYTES = 96 << 20


class _CachedPrompt(NamedTuple):
    tokens: np.ndarray
    snapshot: np.ndarray


class PrefixCache:
    """Keeps snapshots of KV caches up to `max_bytes`, and evicts the least recently used."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._prompts: list[_CachedPrompt] = []
        """The most recently used is last."""

    def find(self, tokens: Sequence[int]) -> tuple[int, np.ndarray | None]:
        """The length of the longest cached start of `tokens`, and a snapshot that holds it."""
        wanted = np.asarray(tokens)
        lengths = [_common_length(wanted, prompt.tokens) for prompt in self._prompts]
        if not any(lengths):
            return 0, None
        length, index = max(zip(lengths, range(len(lengths)), strict=True))
        prompt = self._prompts.pop(index)
        self._prompts.append(prompt)
        return length, prompt.snapshot

    def add(self, tokens: Sequence[int], cache: BlockKVCache) -> None:
        """Keep the start of `cache`, which holds `tokens`. It replaces its own prefixes."""
        if cache.blocks[:, : count_blocks(len(tokens))].nbytes > self._max_bytes:
            return
        new = _CachedPrompt(np.asarray(tokens), cache.snapshot(len(tokens)))
        self._prompts = [
            old for old in self._prompts if _common_length(new.tokens, old.tokens) < len(old.tokens)
        ]
        self._prompts.append(new)
        while sum(prompt.snapshot.nbytes for prompt in self._prompts) > self._max_bytes:
            del self._prompts[0]


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    size = min(len(first), len(second))
    differences = np.flatnonzero(first[:size] != second[:size])
    if len(differences):
        return int(differences[0])
    return size
