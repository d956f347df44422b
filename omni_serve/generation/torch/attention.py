"""Batching without padding, for any transformers decoder.

All requests' new tokens are packed into one row, so every matrix product serves the whole batch.
Only attention must tell requests apart, and transformers lets us supply that function.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED = "omni_packed"
MAX_RESERVED_AHEAD = 256
"""Room is made for at most this many positions ahead, since most replies end before their limit."""


class Unpackable(Exception):
    """The model's attention needs something that the packed function does not do."""


class SequenceKVCache(Protocol):
    """Where one sequence's keys and values are kept."""

    def extend(
        self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store `[batch, heads, new, size]` and return all that the new positions can see."""


class SharedAttention(Protocol):
    """Attends in one call for the last `count` positions of a packed row."""

    count: int

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        scaling: float | None,
        window: int | None,
    ) -> torch.Tensor:
        """Store the new positions, and return their attention as `[1, count, heads, size]`."""


class GrowingKVCache:
    """A cache with memory of its own, which grows. A sliding window bounds it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}

    def extend(
        self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values, used = self._layers.get(layer) or (key[:, :, :0], value[:, :, :0], 0)
        new = key.shape[2]
        seen = used
        if window is not None:
            seen = min(used, window - 1)
        if used + new > keys.shape[2]:
            needed = seen + new
            size = max(needed, min(needed + MAX_RESERVED_AHEAD, self._capacity))
            keys = _resized(keys.narrow(2, used - seen, seen), size)
            values = _resized(values.narrow(2, used - seen, seen), size)
            used = seen
        keys.narrow(2, used, new).copy_(key)
        values.narrow(2, used, new).copy_(value)
        self._layers[layer] = (keys, values, used + new)
        return keys.narrow(2, used - seen, seen + new), values.narrow(2, used - seen, seen + new)

    def layers(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer's buffers of keys and values."""
        return [(keys, values) for keys, values, _ in self._layers.values()]


def _resized(kept: torch.Tensor, size: int) -> torch.Tensor:
    room = kept.new_empty(*kept.shape[:2], size, kept.shape[3])
    room[:, :, : kept.shape[2]] = kept
    return room


@dataclass
class PackedBatch:
    """How the row of one forward pass divides among sequences."""

    caches: Sequence[SequenceKVCache]
    counts: list[int]
    shared: SharedAttention | None
    layers: int = 0
    """How many attention calls the pass has made, which is the index of the next layer."""
    windowed: bool = False
    """Whether any layer has asked for a sliding window."""


_pack: ContextVar[PackedBatch] = ContextVar("pack")


@contextmanager
def packed(
    caches: Sequence[SequenceKVCache], counts: list[int], shared: SharedAttention | None = None
) -> Iterator[PackedBatch]:
    """The context of a forward pass whose row holds `counts[i]` new positions of `caches[i]`."""
    pack = PackedBatch(caches, counts, shared)
    token = _pack.set(pack)
    try:
        yield pack
    finally:
        _pack.reset(token)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise Unpackable(f"its attention uses {name}")
    if attention_mask is not None:
        raise Unpackable("it makes its own attention mask")
    pack = _pack.get()
    counts = pack.counts
    if pack.shared:
        counts = [*counts, pack.shared.count]
    parts = [(query, key, value)]
    if len(counts) > 1:
        splits = [states.split_with_sizes(counts, 2) for states in (query, key, value)]
        parts = list(zip(*splits, strict=True))
    outputs = []
    for cache, (own_query, own_key, own_value) in zip(pack.caches, parts, strict=False):
        keys, values = cache.extend(pack.layers, own_key, own_value, sliding_window)
        outputs.append(attend(own_query, keys, values, scaling, sliding_window).transpose(1, 2))
    if pack.shared:
        outputs.append(pack.shared.attend(pack.layers, *parts[-1], scaling, sliding_window))
    pack.layers += 1
    pack.windowed |= sliding_window is not None
    if len(outputs) == 1:
        return outputs[0].contiguous(), None
    return torch.cat(outputs, 1).contiguous(), None


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scaling: float | None,
    window: int | None = None,
) -> torch.Tensor:
    """Causal attention of the last positions of `keys`, in `[batch, heads, positions, size]`."""
    batch, heads, new, size = query.shape
    total = keys.shape[2]
    if new == 1:
        # Heads that share keys become rows of one product, so the cache is read once.
        grouped = query.reshape(batch, keys.shape[1], -1, size)
        output = scaled_dot_product_attention(grouped, keys, values, scale=scaling)
        return output.reshape(batch, heads, 1, -1)
    mask = None
    if new < total or (window is not None and window < total):
        mask = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new)
        if window is not None:
            mask = mask.triu(total - new - window + 1)
    return attend_with_mask(query, keys, values, mask, scaling)


def attend_with_mask(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float | None,
) -> torch.Tensor:
    """Attention under a mask of `[positions, keys]`. Without a mask, it is causal."""
    batch, heads, new, size = query.shape
    # With `enable_gqa` and a mask or float32, CUDA has only the kernel that holds every score. So
    # each head of keys becomes an item of the batch, and a view repeats it for its queries.
    query = query.contiguous().view(batch * keys.shape[1], -1, new, size)
    keys = keys.flatten(0, 1)[:, None].expand(-1, query.shape[1], -1, -1)
    values = values.flatten(0, 1)[:, None].expand(-1, query.shape[1], -1, -1)
    output = scaled_dot_product_attention(
        query, keys, values, mask, is_causal=mask is None, scale=scaling
    )
    return output.reshape(batch, heads, new, -1)


def use_attention(model: torch.nn.Module, name: str = PACKED) -> None:
    """Set the attention function of one part of a composite model, and of no other part."""
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = name


AttentionInterface.register(PACKED, _attention)
