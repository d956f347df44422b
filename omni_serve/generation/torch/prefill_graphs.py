"""Passes over pieces of prompts, padded to buckets of positions and of keys for CUDA graphs."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import Generic

import numpy as np
import torch

from omni_serve.generation.torch.attention import attend_with_mask
from omni_serve.generation.torch.decode_graphs import DecodeGraphs
from omni_serve.generation.torch.graphs import ResultT, StepInput, bucket, buckets
from omni_serve.generation.torch.kv_cache import Layers

_MIN_TOKENS = 16
_MAX_TOKENS = 512
"""The range of the buckets of new positions. A longer pass is not held up by the host."""
_MAX_TOKENS_WITH_COPIED_EXPERTS = 32
"""The kernel `batched_mm` copies the chosen experts' weights for every position."""


class PrefillGraphs(Generic[ResultT]):
    """Runs a step that writes some positions of each sequence, packed in one row, to the pool.

    It shares its memory with `decode`, so a run of either may overwrite the other's result.
    """

    def __init__(self, step: Callable[..., ResultT], decode: DecodeGraphs, max_tokens: int) -> None:
        self._step = step
        self._decode = decode
        self._pool = decode.pool
        self._max_tokens = min(max_tokens, _MAX_TOKENS, decode.max_length)
        if decode.copies_experts:
            self._max_tokens = min(self._max_tokens, _MAX_TOKENS_WITH_COPIED_EXPERTS)

    def capture(self, padding: Callable[[int], list[StepInput]]) -> None:
        """Capture every bucket. `padding(tokens)` gives the step's inputs for a row of padding."""
        if not self._decode.graphs.capturing:
            return
        sizes = product(buckets(self._max_tokens, _MIN_TOKENS), self._decode.lengths)
        for tokens, num_keys in reversed(list(sizes)):
            if num_keys < tokens:
                continue
            inputs = [*self._advance([], [], tokens, num_keys), *padding(tokens)]
            if not self._decode.graphs.capture(self._attending_step, *inputs):
                return

    def fits(self, ids: Sequence[str], counts: Sequence[int]) -> bool:
        """Whether a graph can compute so many more positions of each of these sequences."""
        if not self._decode.enabled or sum(counts) > self._max_tokens:
            return False
        if not all(map(self._decode.fits, ids, counts)):
            return False
        return self._num_keys(ids, counts) <= self._decode.max_length

    def padded_tokens(self, count: int) -> int:
        """How many positions the inputs of `run` must have, for this many that are real."""
        return bucket(count, self._max_tokens, _MIN_TOKENS)

    def run(self, ids: Sequence[str], counts: Sequence[int], inputs: list[StepInput]) -> ResultT:
        """Run the step. Its result has the padding's positions too."""
        tokens = self.padded_tokens(sum(counts))
        num_keys = self._decode.padded_length(max(tokens, self._num_keys(ids, counts)))
        layout = self._advance(ids, counts, tokens, num_keys)
        return self._decode.graphs.run(self._attending_step, *layout, *inputs)

    def _num_keys(self, ids: Sequence[str], counts: Sequence[int]) -> int:
        return sum(self._pool.slots[id].used for id in ids) + sum(counts)

    def _advance(
        self, ids: Sequence[str], counts: Sequence[int], tokens: int, num_keys: int
    ) -> list[StepInput]:
        """Take the new positions in the pool, and return `_RowAttention`'s `read` and `spans`."""
        read = np.zeros(num_keys, np.int64)
        spans = np.zeros((tokens, 3), np.int64)
        row = 0
        first_key = 0
        for id, count in zip(ids, counts, strict=True):
            self._pool.advance(id, count)
            slot = self._pool.slots[id]
            new = np.arange(slot.used - count, slot.used)
            read[first_key : first_key + slot.used] = slot.start + np.arange(slot.used)
            spans[row : row + count, 0] = slot.start + new
            spans[row : row + count, 1] = first_key
            spans[row : row + count, 2] = first_key + new
            row += count
            first_key += slot.used
        # The padding repeats a real key, since memory that was never written may hold anything.
        read[first_key:] = read[0]
        return [torch.from_numpy(read), torch.from_numpy(spans)]

    def _attending_step(
        self, read: torch.Tensor, spans: torch.Tensor, *inputs: StepInput
    ) -> ResultT:
        with self._decode.attending(_RowAttention(self._pool.layers, read, spans)):
            return self._step(*inputs)


class _RowAttention:
    """One attention call a layer for a packed row, over all its sequences' keys laid end to end.

    `read` has the position in the pool of each of those keys. `spans` has three numbers for each
    position of the row: where in the pool it is stored, and the first and last key that it sees.
    """

    def __init__(self, layers: Layers, read: torch.Tensor, spans: torch.Tensor) -> None:
        self.count = len(spans)
        self._layers = layers
        self._read = read
        self._write, self._first, self._last = spans.T.contiguous()
        self._masks: dict[int | None, torch.Tensor] = {}

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None,
        window: int | None,
    ) -> torch.Tensor:
        keys, values = self._layers[layer]
        keys.index_copy_(2, self._write, key)
        values.index_copy_(2, self._write, value)
        if window not in self._masks:
            self._masks[window] = self._make_mask(keys, window)
        mask = self._masks[window]
        output = attend_with_mask(query, self._gather(keys), self._gather(values), mask, scaling)
        return output.transpose(1, 2)

    def _gather(self, states: torch.Tensor) -> torch.Tensor:
        """No mask hides a NaN from the other sequences. Its own meets it when it next samples."""
        return states.index_select(2, self._read).nan_to_num(0, 0, 0)

    def _make_mask(self, keys: torch.Tensor, window: int | None) -> torch.Tensor:
        first = self._first
        if window is not None:
            first = torch.maximum(first, self._last + 1 - window)
        columns = torch.arange(len(self._read), device=keys.device)
        hidden = (columns < first[:, None]) | (columns > self._last[:, None])
        return keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
