"""The keys and values of all of a stage's sequences, in memory that is reserved at the start.

A sequence's slot is one extent of positions, as long as its prompt and a little more. When the slot
is full, it moves to a longer extent. A sequence that finds no extent waits. One sequence at a time
may spill out of the pool: a prompt larger than all of it, or a reply that must grow while the pool
is full. So some sequence can always go on, and no slot has to be as long as a reply might become.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import embedding, scaled_dot_product_attention

from omni_serve.engines.base import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.torch.attention import (
    MAX_RESERVED_AHEAD,
    GrowingKVCache,
    PackedBatch,
    SequenceKVCache,
    packed,
)
from omni_serve.loading.cgroups import usable_memory

log = logging.getLogger("omni_serve")

Layers = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values, `[1, heads, positions, size]`."""

_PADDING_POSITIONS = 1
"""Position 0 belongs to no sequence. The rows that pad a batch write there."""
_DEFAULT_CPU_SHARE = 0.25
_DEFAULT_MPS_SHARE = 0.05
_HEADROOM_SHARE = 0.1
_MIN_HEADROOM_BYTES = 2 << 30
"""So much of a GPU stays free for graphs, long prompts and the encoders of media."""
_MIN_SHARE_OF_FREE = 0.25
"""On a GPU that has little more than the headroom left, the pools take this much of it."""
_USUAL_LENGTH = 4096
"""A GPU's pool has at most this many positions for each request that may be in flight."""
_NEWCOMERS_SHARE = 7 / 8
"""New sequences fill only this much of the pool, and leave the rest for others to grow into."""
CPU_GATHER_BYTES = 128 << 10
GPU_GATHER_BYTES = 16 << 20
"""Up to this much a layer, copying a slot into a batch costs less than an attention call."""


def position_bytes(layer: Sequence[torch.Tensor]) -> int:
    """The memory that one position takes in one layer's keys and values."""
    return sum(states.shape[1] * states.shape[3] * states.itemsize for states in layer)


@torch.inference_mode()
def probe_layers(forward: Callable[[], object]) -> Layers:
    """Find the shapes, types and devices of a model's KV cache. `forward` feeds it one position."""
    probe = GrowingKVCache(1)
    with packed([probe], [1]):
        forward()
    return probe.layers()


def pool_size(layers: Layers, share: float | None, setup: Setup) -> int:
    """How many positions of such layers the pool is to hold.

    `share` is of all of each device's memory. Without it, the pool takes what the stages on a GPU
    leave free. A CPU commits only what is written, so there the pool can be large.
    """
    costs: Counter[torch.device] = Counter()
    for layer in layers:
        costs[layer[0].device] += position_bytes(layer)
    if share is None and all(device.type == "cuda" for device in costs):
        return _positions_left_free(costs, setup)

    sizes = []
    for device, cost in costs.items():
        free, total = _memory(device)
        default_share = _DEFAULT_CPU_SHARE if device.type == "cpu" else _DEFAULT_MPS_SHARE
        room = (share or default_share) * total
        if room > free:
            raise ConfigError(
                f"engine_args.cache_share asks for {room / 2**30:.1f} GiB of {device}, and "
                f"{free / 2**30:.1f} are free beside the weights. Lower it"
            )
        sizes.append(int(room / cost))
    return min(sizes)


def _positions_left_free(costs: Mapping[torch.device, int], setup: Setup) -> int:
    """Wait for the other stages to load, and divide what is then free among the GPUs' pools."""
    torch.cuda.empty_cache()  # The others must not count what this process no longer needs.
    uuids = {device: str(torch.cuda.get_device_properties(device).uuid) for device in costs}
    shared_costs = setup.share_gpus({uuids[device]: cost for device, cost in costs.items()})
    size = setup.limits.max_requests * _USUAL_LENGTH
    for device, uuid in uuids.items():
        free, total = _memory(device)
        headroom = max(_MIN_HEADROOM_BYTES, _HEADROOM_SHARE * total)
        room = max(free - headroom, _MIN_SHARE_OF_FREE * free)
        size = min(size, int(room / shared_costs[uuid]))
    gib = size * sum(costs.values()) / 2**30
    log.info("%s: the KV cache holds %d positions, in %.1f GiB", setup.name, size, gib)
    return size


def _memory(device: torch.device) -> tuple[int, int]:
    """The free and the total bytes of a device. The host's memory all counts as free."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)
    total = usable_memory()
    return total, total


@dataclass(eq=False)
class KVSlot:
    """The part of the pool that one sequence holds."""

    capacity: int
    """The most positions that the sequence can ever need."""
    live: bool
    start: int = 0
    size: int = 0
    used: int = 0
    needed: int = 0
    """While the sequence waits: the size that it waits for."""
    spilled: GrowingKVCache | None = None
    """The sequence's keys and values, once they are outside the pool."""


class KVCachePool:
    """Holds `size` positions of layers like `examples`, and gives out slots of them."""

    block_positions = 32
    """A prefix cache's blocks are `[positions, width]`, with every layer's states side by side."""

    def __init__(self, examples: Layers, size: int) -> None:
        self.size = size
        self.layers = [(_empty(keys, size), _empty(values, size)) for keys, values in examples]
        self.layer_bytes = max(map(position_bytes, examples))
        on_cpu = all(keys.is_cpu for keys, _ in examples)
        gather_bytes = CPU_GATHER_BYTES if on_cpu else GPU_GATHER_BYTES
        self._max_gathered_length = gather_bytes // self.layer_bytes
        self.slots: dict[str, KVSlot] = {}
        self._waiting: dict[KVSlot, None] = {}
        """An ordered set."""
        self._spilled: KVSlot | None = None

    def open(self, id: str, capacity: int, live: bool) -> None:
        """Begin a sequence that may grow to `capacity` positions. It holds none yet."""
        self.slots[id] = KVSlot(capacity, live)

    @torch.inference_mode()
    def reserve(self, id: str, positions: int) -> bool:
        """Make room for so many positions in all. If False, ask again once `waits` is False.

        Any slot may move, so call this before a pass and never between `advance` and its end.
        """
        slot = self.slots[id]
        if positions > slot.size and slot is not self._spilled:
            slot.needed = positions
            self._waiting[slot] = None
            self._serve_waiting()
        if slot is self._spilled and slot.spilled is None:
            self._spill(slot)
        return slot not in self._waiting

    def waits(self, id: str) -> bool:
        return self.slots.get(id) in self._waiting

    @torch.inference_mode()
    def drop(self, id: str) -> None:
        slot = self.slots.pop(id, None)
        if slot is None:
            return
        self._waiting.pop(slot, None)
        if slot is self._spilled:
            self._spilled = None
        self._serve_waiting()

    def _serve_waiting(self) -> None:
        """Give room to sequences in mid-reply first, then to live ones, and to none out of turn."""
        for slot in sorted(self._waiting, key=lambda slot: (not slot.size, not slot.live)):
            if not self._allocate(slot):
                may_spill = slot.size > 0 or slot.needed > self.size
                if self._spilled or not may_spill:
                    return
                self._spilled = slot
            del self._waiting[slot]

    def _allocate(self, slot: KVSlot) -> bool:
        """Grow the slot to what it needs and some more, moving it if need be. False: no room."""
        size = max(slot.needed, min(slot.needed + MAX_RESERVED_AHEAD, slot.capacity))
        size = min(size, self.size)
        if size < slot.needed:
            return False
        others = [other for other in self.slots.values() if other.size and other is not slot]
        is_newcomer = slot.size == 0
        taken = sum(other.size for other in others)
        if is_newcomer and others and taken + size > self.size * _NEWCOMERS_SHARE:
            return False
        gaps = [(start, end) for start, end in self._gaps(others) if end - start >= size]
        grows_in_place = any(start <= slot.start <= end - size for start, end in gaps)
        if not grows_in_place:
            # A move between extents that overlap would need memory of its own.
            starts = [start for start, _ in gaps if abs(start - slot.start) >= slot.used]
            if not starts:
                return False
            self._move(slot, starts[0])
        slot.size = size
        return True

    def _gaps(self, slots: list[KVSlot]) -> list[tuple[int, int]]:
        """The start and end of each extent that lies between these slots."""
        gaps = []
        start = _PADDING_POSITIONS
        for slot in sorted(slots, key=lambda slot: slot.start):
            gaps.append((start, slot.start))
            start = slot.start + slot.size
        gaps.append((start, _PADDING_POSITIONS + self.size))
        return gaps

    def _move(self, slot: KVSlot, start: int) -> None:
        if slot.used:
            for layer in self.layers:
                for states in layer:
                    held = states.narrow(2, slot.start, slot.used)
                    states.narrow(2, start, slot.used).copy_(held)
        slot.start = start

    def _spill(self, slot: KVSlot) -> None:
        """Move a slot out of the pool. If the device is too full, only that sequence fails."""
        slot.spilled = GrowingKVCache(slot.capacity)
        for index, (keys, values) in enumerate(self.layers):
            held_keys = keys.narrow(2, slot.start, slot.used)
            held_values = values.narrow(2, slot.start, slot.used)
            slot.spilled.extend(index, held_keys, held_values, None)
        slot.size = 0
        self._serve_waiting()

    def is_within(self, id: str) -> bool:
        """Whether the sequence is in the pool, and short enough to share an attention call."""
        slot = self.slots[id]
        return slot.spilled is None and slot.used < self._max_gathered_length

    def advance(self, id: str, count: int) -> SequenceKVCache:
        """Return the cache that takes the sequence's next `count` positions, for one pass."""
        slot = self.slots[id]
        slot.used += count
        return slot.spilled or _SlotCache(self.layers, slot.start, slot.used)

    @torch.inference_mode()
    def copy_block(self, id: str, start: int, end: int) -> torch.Tensor | None:
        """Copy a sequence's positions to the host. One that has spilled may no longer have them."""
        slot = self.slots[id]
        if slot.spilled is not None:
            return None
        device = self.layers[0][0].device
        columns = []
        for layer in self.layers:
            for states in layer:
                held = states[0, :, slot.start + start : slot.start + end]
                columns.append(held.transpose(0, 1).flatten(1).to(device))
        return torch.cat(columns, 1).cpu()

    @torch.inference_mode()
    def append_blocks(self, id: str, blocks: Sequence[torch.Tensor], count: int) -> None:
        """Add the first `count` positions of such copies to a sequence that has room for them."""
        rows = torch.cat(list(blocks))[:count].to(self.layers[0][0].device)
        widths = [states.shape[1] * states.shape[3] for layer in self.layers for states in layer]
        columns = iter(rows.split(widths, 1))
        cache = self.advance(id, count)
        for index, (keys, values) in enumerate(self.layers):
            new_keys = _as_states(next(columns), keys)
            new_values = _as_states(next(columns), values)
            cache.extend(index, new_keys, new_values, None)

    def advance_together(self, ids: Sequence[str], rows: int) -> np.ndarray:
        """Add one position to each sequence, and return each row's start and length.

        The rows beyond `ids` are padding.
        """
        extents = np.tile(np.array([0, _PADDING_POSITIONS], np.int64), (rows, 1))
        for row, id in enumerate(ids):
            slot = self.slots[id]
            slot.used += 1
            extents[row] = (slot.start, slot.used)
        return extents

    def pack(self, ids: Sequence[str], counts: list[int]) -> AbstractContextManager[PackedBatch]:
        """The context for one pass over `counts` new positions of these sequences.

        Sequences at the end that add one position and are `is_within` share one attention call.
        """
        separate = len(ids)
        while separate and counts[separate - 1] == 1 and self.is_within(ids[separate - 1]):
            separate -= 1
        if len(ids) - separate == 1:
            separate = len(ids)
        caches = list(map(self.advance, ids[:separate], counts))
        gathered = None
        if separate < len(ids):
            extents = self.advance_together(ids[separate:], len(ids) - separate)
            longest = int(extents[:, 1].max())
            gathered = GatheredAttention(self.layers, torch.from_numpy(extents), longest)
        return packed(caches, counts[:separate], gathered)


def _empty(example: torch.Tensor, size: int) -> torch.Tensor:
    return example.new_empty(1, example.shape[1], _PADDING_POSITIONS + size, example.shape[3])


def _as_states(rows: torch.Tensor, example: torch.Tensor) -> torch.Tensor:
    """Turn `[positions, heads * size]` into the shape, type and device of a layer's states."""
    return rows.unflatten(1, (example.shape[1], -1)).transpose(0, 1)[None].to(example)


@dataclass(frozen=True)
class _SlotCache:
    """One slot, read where it lies in the pool. `length` includes the new positions."""

    layers: Layers
    start: int
    length: int

    def extend(
        self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.layers[layer]
        new = key.shape[2]
        end = self.start + self.length
        keys.narrow(2, end - new, new).copy_(key)
        values.narrow(2, end - new, new).copy_(value)
        visible = self.length
        if window is not None:
            visible = min(visible, new + window - 1)
        return keys.narrow(2, end - visible, visible), values.narrow(2, end - visible, visible)


class _GatherIndices(NamedTuple):
    write: torch.Tensor
    """The position in the pool at which each row stores its new key and value."""
    read: torch.Tensor
    """For each row and head, the rows of the flattened pool that it attends to."""
    mask: torch.Tensor


class GatheredAttention:
    """One attention call a layer for many slots, which are gathered into a padded batch.

    Its shapes depend only on the number of rows and on `longest`. `extents` is what
    `KVCachePool.advance_together` returned.
    """

    def __init__(self, layers: Layers, extents: torch.Tensor, longest: int) -> None:
        self.count = len(extents)
        self._layers = layers
        self._extents = extents
        self._longest = longest
        self._indices: dict[tuple[torch.device, int, int | None], _GatherIndices] = {}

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
        kv_heads = keys.shape[1]
        layer_kind = (keys.device, kv_heads, window)
        if layer_kind not in self._indices:
            self._indices[layer_kind] = self._make_indices(keys, window)
        indices = self._indices[layer_kind]
        keys.index_copy_(2, indices.write, key)
        values.index_copy_(2, indices.write, value)
        # Heads that share keys become rows of one product, so the cache is read once.
        grouped = query[0].transpose(0, 1).unflatten(1, (kv_heads, -1))
        keys = embedding(indices.read, keys.flatten(0, 2))
        values = embedding(indices.read, values.flatten(0, 2))
        output = scaled_dot_product_attention(grouped, keys, values, indices.mask, scale=scaling)
        return output.flatten(1, 2)[None]

    def _make_indices(self, keys: torch.Tensor, window: int | None) -> _GatherIndices:
        _, heads, size, _ = keys.shape
        start, length = self._extents.to(keys.device).split(1, 1)
        newest = start + length - 1
        if window is not None:
            start = torch.maximum(start, newest + 1 - window)
        positions = start + torch.arange(min(self._longest, window or size), device=keys.device)
        mask = keys.new_zeros(positions.shape).masked_fill_(positions > newest, -torch.inf)
        # What lies beyond is another slot's or was never written, and no mask hides a NaN.
        positions = torch.minimum(positions, newest)
        read = positions[:, None] + size * torch.arange(heads, device=keys.device)[:, None]
        return _GatherIndices(newest[:, 0], read, mask[:, None, None])
