"""The keys and values of all of a stage's requests, in memory that is reserved at the start.

A request's slot is one run of positions, as long as its prompt and a little more, and it moves to a
longer run when it is full. A request that finds no run waits. One at a time may live outside the
pool: a prompt larger than all of it, or a reply that must grow while it is full. So someone can
always go on, and no slot has to be as long as a reply might become.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import psutil
import torch
from torch.nn.functional import embedding, scaled_dot_product_attention

from omni_serve.errors import ConfigError
from omni_serve.generation.torch.attention import MOST_AHEAD, Cache, KeyValues, Pack, packed

Layers = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, `[1, heads, positions, size]`."""

_SPARE = 1
"""Position 0 is no one's. The rows that pad a batch write there."""
_CPU_SHARE, _GPU_SHARE, _USUAL_LENGTH = 0.25, 0.05, 4096
CPU_GATHER_BYTES, GPU_GATHER_BYTES = 128 << 10, 16 << 20
"""Up to this much a layer, copying a slot into a batch costs less than a call of its own."""


def position_bytes(layer: Sequence[torch.Tensor]) -> int:
    return sum(states.shape[1] * states.shape[3] * states.itemsize for states in layer)


@torch.inference_mode()
def examples_of(forward: Callable[[], object]) -> Layers:
    """The kind of keys and values that a model keeps. `forward` feeds it one position."""
    probe = KeyValues(1)
    with packed([probe], [1]):
        forward()
    return probe.examples()


def pool_size(examples: Layers, share: float | None, batch: int) -> int:
    """How many positions fit in `share` of each device's memory.

    Stages load at the same time, so it is a share of all the memory and not of what is free. By
    default a GPU gives little, since others may need it. A CPU commits only what is written.
    """
    costs: Counter[torch.device] = Counter()
    for layer in examples:
        costs[layer[0].device] += position_bytes(layer)
    sizes = []
    for device, cost in costs.items():
        free = total = psutil.virtual_memory().total
        if device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(device)
        if share is None and device.type == "cpu":
            room = _CPU_SHARE * total
        elif share is None:
            room = min(_GPU_SHARE * total, free / 2, batch * _USUAL_LENGTH * cost)
        elif (room := share * total) > free:
            raise ConfigError(
                f"engine_args.cache_share asks for {room / 2**30:.1f} GiB of {device}, and "
                f"{free / 2**30:.1f} are free beside the weights. Lower it"
            )
        sizes.append(int(room / cost))
    return min(sizes)


@dataclass(eq=False)
class _Slot:
    capacity: int
    live: bool
    start: int = 0
    size: int = 0
    used: int = 0
    needed: int = 0
    outside: KeyValues | None = None


class KVCachePool:
    def __init__(self, examples: Layers, size: int) -> None:
        self.size = size
        self.layers = [(_room(keys, size), _room(values, size)) for keys, values in examples]
        self.layer_bytes = max(map(position_bytes, examples))
        on_cpu = all(keys.is_cpu for keys, _ in examples)
        self._gathers = (CPU_GATHER_BYTES if on_cpu else GPU_GATHER_BYTES) // self.layer_bytes
        self.slots: dict[str, _Slot] = {}
        self._waiting: dict[_Slot, None] = {}
        self._outsider: _Slot | None = None

    def open(self, id: str, capacity: int, live: bool) -> None:
        """Begin a request that may grow to `capacity` positions. It holds none yet."""
        self.slots[id] = _Slot(capacity, live)

    @torch.inference_mode()
    def reserve(self, id: str, positions: int) -> bool:
        """Whether there is room for so many in all. If not, ask again once it no longer `waits`.

        Any slot may move, so call this before a pass and never between `advance` and its end.
        """
        slot = self.slots[id]
        if positions > slot.size and slot is not self._outsider:
            slot.needed, self._waiting[slot] = positions, None
            self._grant()
        if slot is self._outsider and slot.outside is None:
            self._move_out(slot)
        return slot not in self._waiting

    def waits(self, id: str) -> bool:
        return self.slots.get(id) in self._waiting

    @torch.inference_mode()
    def drop(self, id: str) -> None:
        if (slot := self.slots.pop(id, None)) is None:
            return
        self._waiting.pop(slot, None)
        if slot is self._outsider:
            self._outsider = None
        self._grant()

    def _grant(self) -> None:
        """Those in mid-reply first, then the live, and no one ahead of their turn."""
        for slot in sorted(self._waiting, key=lambda slot: (not slot.size, not slot.live)):
            if not self._place(slot):
                if self._outsider or not (slot.size or slot.needed > self.size):
                    return
                self._outsider = slot
            del self._waiting[slot]

    def _place(self, slot: _Slot) -> bool:
        size = min(max(slot.needed, min(slot.needed + MOST_AHEAD, slot.capacity)), self.size)
        taken = sorted((s.start, s.size) for s in self.slots.values() if s.size and s is not slot)
        # Newcomers leave an eighth for the others to grow into.
        crowded = taken and not slot.size and sum(n for _, n in taken) + size > self.size * 7 / 8
        if crowded or size < slot.needed:
            return False
        starts = [_SPARE, *(start + length for start, length in taken)]
        ends = [*(start for start, _ in taken), _SPARE + self.size]
        gaps = [
            (start, end) for start, end in zip(starts, ends, strict=True) if end - start >= size
        ]
        if not any(start <= slot.start <= end - size for start, end in gaps):
            # A move between runs that overlap would need memory of its own.
            clear = [start for start, _ in gaps if abs(start - slot.start) >= slot.used]
            if not clear:
                return False
            for layer in self.layers if slot.used else ():
                for states in layer:
                    held = states.narrow(2, slot.start, slot.used)
                    states.narrow(2, clear[0], slot.used).copy_(held)
            slot.start = clear[0]
        slot.size = size
        return True

    def _move_out(self, slot: _Slot) -> None:
        """In the request's own step, since the device may be too full for it."""
        slot.outside = KeyValues(slot.capacity)
        for index, layer in enumerate(self.layers):
            keys, values = (states.narrow(2, slot.start, slot.used) for states in layer)
            slot.outside.extend(index, keys, values, None)
        slot.size = 0
        self._grant()

    def is_within(self, id: str, length: int | None = None) -> bool:
        """Whether it is in the pool, and with one more position at most `length` long.

        By default, that is whether it shares its attention call with others.
        """
        slot = self.slots[id]
        return slot.outside is None and slot.used < (length or self._gathers)

    def advance(self, id: str, count: int) -> Cache:
        """Where its next `count` positions go, for one pass."""
        slot = self.slots[id]
        slot.used += count
        return slot.outside or _Run(self.layers, slot.start, slot.used)

    def pack(self, ids: Sequence[str], counts: list[int]) -> AbstractContextManager[Pack]:
        """Around a pass over these. Put single positions that are `is_within` at the end."""
        apart = len(ids)
        while apart and counts[apart - 1] == 1 and self.is_within(ids[apart - 1]):
            apart -= 1
        if len(ids) - apart == 1:
            apart = len(ids)
        caches = list(map(self.advance, ids[:apart], counts))
        together = None
        if ids[apart:]:
            runs = self.advance_together(ids[apart:], len(ids) - apart)
            together = Gathered(self.layers, torch.from_numpy(runs), int(runs[:, 1].max()))
        return packed(caches, counts[:apart], together)

    def advance_together(self, ids: Sequence[str], rows: int) -> np.ndarray:
        """Each one's start, and its length with one more position. Further rows are padding."""
        runs = np.tile(np.array([0, _SPARE], np.int64), (rows, 1))
        for row, id in enumerate(ids):
            slot = self.slots[id]
            slot.used += 1
            runs[row] = slot.start, slot.used
        return runs


def _room(example: torch.Tensor, size: int) -> torch.Tensor:
    return example.new_empty(1, example.shape[1], _SPARE + size, example.shape[3])


@dataclass(frozen=True)
class _Run:
    """One slot, read where it lies. `length` includes the new positions."""

    layers: Layers
    start: int
    length: int

    def extend(
        self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        (keys, values), new, end = self.layers[layer], key.shape[2], self.start + self.length
        keys.narrow(2, end - new, new).copy_(key)
        values.narrow(2, end - new, new).copy_(value)
        seen = self.length if window is None else min(self.length, new + window - 1)
        return keys.narrow(2, end - seen, seen), values.narrow(2, end - seen, seen)


class Gathered:
    """One attention call a layer for many slots. Its shapes depend only on `longest` and the count.

    `runs` is what `Pool.advance_together` gave.
    """

    def __init__(self, layers: Layers, runs: torch.Tensor, longest: int) -> None:
        self._layers, self._runs, self._longest = layers, runs, longest
        self.count = len(runs)
        self._known: dict[tuple[object, ...], tuple[torch.Tensor, ...]] = {}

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
        kind = keys.device, keys.shape[1], window
        if kind not in self._known:
            self._known[kind] = self._places(keys, window)
        newest, seen, mask = self._known[kind]
        keys.index_copy_(2, newest, key)
        values.index_copy_(2, newest, value)
        # Heads that share keys become rows of one product, so the cache is read once.
        grouped = query[0].transpose(0, 1).unflatten(1, (keys.shape[1], -1))
        keys, values = (embedding(seen, states.flatten(0, 2)) for states in (keys, values))
        output = scaled_dot_product_attention(grouped, keys, values, mask, scale=scaling)
        return output.flatten(1, 2)[None]

    def _places(self, keys: torch.Tensor, window: int | None) -> tuple[torch.Tensor, ...]:
        """Where each row writes, where it reads for each head, and which of those places count."""
        (_, heads, size, _), device = keys.shape, keys.device
        start, length = self._runs.to(device).split(1, 1)
        newest = start + length - 1
        if window is not None:
            start = torch.maximum(start, newest + 1 - window)
        places = start + torch.arange(min(self._longest, window or size), device=device)
        mask = keys.new_zeros(places.shape).masked_fill_(places > newest, -torch.inf)
        # What lies beyond is another's or was never written, and no mask hides a NaN.
        places = torch.minimum(places, newest)
        seen = places[:, None] + size * torch.arange(heads, device=device)[:, None]
        return newest[:, 0], seen, mask[:, None, None]
