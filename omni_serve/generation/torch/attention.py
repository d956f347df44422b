"""Batching without padding, for any transformers decoder.

All requests' new tokens are packed into one row, so every matrix product serves the whole batch.
Only attention must tell requests apart, and transformers lets us supply that function.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED = "omni_packed"
MOST_AHEAD = 512
"""Room is made for at most this many positions ahead, since most replies end before their limit."""


class Unpackable(Exception):
    """The model's attention needs something that the packed function does not do."""


class Cache(Protocol):
    def extend(
        self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Store `[batch, heads, new, size]` and return all that the new positions can see."""


class Together(Protocol):
    """The end of a packed row: one new position of each of `count` requests."""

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


class KeyValues:
    """A cache with memory of its own, which grows. A sliding window bounds it."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[torch.Tensor, torch.Tensor, int]] = {}

    def extend(
        self, layer: int, key: torch.Tensor, value: torch.Tensor, window: int | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values, used = self._layers.get(layer) or (key[:, :, :0], value[:, :, :0], 0)
        new = key.shape[2]
        seen = used if window is None else min(used, window - 1)
        if used + new > keys.shape[2]:
            needed = seen + new
            size = max(needed, min(needed + MOST_AHEAD, self._capacity))
            keys, values = (
                _moved(old.narrow(2, used - seen, seen), size) for old in (keys, values)
            )
            used = seen
        keys.narrow(2, used, new).copy_(key)
        values.narrow(2, used, new).copy_(value)
        self._layers[layer] = keys, values, used + new
        return keys.narrow(2, used - seen, seen + new), values.narrow(2, used - seen, seen + new)

    def examples(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Keys and values of each layer's shape, type and device."""
        return [(keys, values) for keys, values, _ in self._layers.values()]


def _moved(kept: torch.Tensor, size: int) -> torch.Tensor:
    room = kept.new_empty(*kept.shape[:2], size, kept.shape[3])
    room[:, :, : kept.shape[2]] = kept
    return room


@dataclass
class Pack:
    caches: Sequence[Cache]
    counts: list[int]
    together: Together | None
    layers: int = 0
    """How many attention calls the pass has made."""
    windowed: bool = False


_pack: ContextVar[Pack] = ContextVar("pack")


@contextmanager
def packed(
    caches: Sequence[Cache], counts: list[int], together: Together | None = None
) -> Iterator[Pack]:
    """Around one forward pass, whose row holds `counts[i]` new positions of `caches[i]`."""
    pack = Pack(caches, counts, together)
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
    **options: Any,
) -> tuple[torch.Tensor, None]:
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise Unpackable(f"its attention uses {name}")
    if attention_mask is not None:
        raise Unpackable("it makes its own attention mask")
    pack = _pack.get()
    counts = [*pack.counts, pack.together.count] if pack.together else pack.counts
    parts = [(query, key, value)]
    if len(counts) > 1:
        parts = list(zip(*(states.split_with_sizes(counts, 2) for states in parts[0]), strict=True))
    outputs = []
    for cache, (own_query, own_key, own_value) in zip(pack.caches, parts, strict=False):
        keys, values = cache.extend(pack.layers, own_key, own_value, sliding_window)
        outputs.append(attend(own_query, keys, values, scaling, sliding_window).transpose(1, 2))
    if pack.together:
        outputs.append(pack.together.attend(pack.layers, *parts[-1], scaling, sliding_window))
    pack.layers += 1
    pack.windowed |= sliding_window is not None
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)).contiguous(), None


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
    # With `enable_gqa` and a mask or float32, CUDA has only the kernel that holds every score. So
    # each head of keys becomes an item of the batch, and a view repeats it for its queries.
    query = query.contiguous().view(batch * keys.shape[1], -1, new, size)
    keys, values = (
        states.flatten(0, 1)[:, None].expand(-1, query.shape[1], -1, -1)
        for states in (keys, values)
    )
    output = scaled_dot_product_attention(
        query, keys, values, mask, is_causal=mask is None, scale=scaling
    )
    return output.reshape(batch, heads, new, -1)


def use_attention(model: torch.nn.Module, name: str = PACKED) -> None:
    """Switch one part of a composite model, and leave its encoders as they are."""
    for module in model.modules():
        if hasattr(module, "config"):
            module.config._attn_implementation = name


AttentionInterface.register(PACKED, _attention)
