"""Whisper in 8 bits on a CPU. Each row has its own scale, so no request touches another's.

A window's keys and values are whole blocks of its own rows, then blocks of the remembered padding.
Its bias hides what either has to spare.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from omni_serve.kernels.code import LANES
from omni_serve.kernels.int8 import layout, thread_pool
from omni_serve.kernels.int8.cache import Cache, blocks
from omni_serve.kernels.int8.target import Target
from omni_serve.kernels.processor import aligned
from omni_serve.models.whisper import kernels
from omni_serve.models.whisper.network import STRIDE, Network, Reading, Window, memory_makers


def fits(config: Any) -> bool:
    """As every released Whisper does."""
    heads, inner = config.encoder_attention_heads, config.encoder_ffn_dim
    alike = (heads, inner) == (config.decoder_attention_heads, config.decoder_ffn_dim)
    whole = config.d_model % layout.BLOCK == inner % layout.BLOCK == 0
    return alike and whole and config.d_model % (heads * LANES) == 0


class Int8Network(Network):
    def __init__(self, model: Any, mel_filters: np.ndarray) -> None:
        super().__init__(model, mel_filters)
        config, cpu = model.config, Target.here()
        self._sizes = sizes = kernels.Sizes(
            *(config.d_model, config.encoder_ffn_dim, config.encoder_attention_heads),
            *(config.encoder_layers, self._depth, config.vocab_size),
        )
        forward = thread_pool.compiled(
            str(sizes), Path(__file__).parent, cpu, lambda: kernels.Forward(sizes, cpu).source()
        )
        self._thinned = np.arange(STRIDE // 2, self.rows, STRIDE)
        """The rows of silence that are remembered."""
        # A short window's blocks to spare are two at most, and its padding is thinner than speech.
        most = torch.get_num_threads(), self._size, max(self.rows + 3 * LANES, self.context)
        weights = _packed(model, sizes, cpu.zero)
        self._team = thread_pool.ThreadPool(forward, kernels.ARGUMENTS, cpu, weights, *most)
        slabs = [2 * sizes.heads] * sizes.encoder + [2 * sizes.heads * self._depth]
        self._padding = [np.zeros((n, 0, LANES * self._size), cpu.cached) for n in slabs]
        """Of silence: for each encoder layer, then for the decoder."""
        self.window_bytes = 2 * self._depth * self.rows * sizes.width * self._padding[0].itemsize

    def remember_padding(self) -> None:
        silence = self.window(np.zeros(0, np.float32), self.rows)
        # Attention does not mind the order of keys, so those to be kept go first.
        others = np.setdiff1d(np.arange(self.rows), self._thinned)
        order = np.argsort(np.concatenate([self._thinned, others]))
        made = [self._encode([silence], order)[0] for _ in self._padding]
        self._padding = [cache[:, : blocks(len(self._thinned))].copy() for cache in made]

    def encode(self, windows: Sequence[Window]) -> None:
        order = np.arange(self.rows)
        self._encode(windows, order)
        if windows[0].layer == self._sizes.encoder:
            for window, cache in zip(windows, self._encode(windows, order), strict=True):
                window.memories = [cache]

    def _encode(self, windows: Sequence[Window], order: np.ndarray) -> list[np.ndarray]:
        """`order` has the position of each row's keys. Returns each window's keys and values."""
        layer, counts = windows[0].layer, [window.rows for window in windows]
        caches = [self._cache(window, self._padding[layer]) for window in windows]
        seen = np.repeat([*map(_seen, windows, caches)], counts, axis=0)
        places = seen.copy()
        places[:, 0] = np.concatenate([order[:count] for count in counts])
        states = torch.cat([window.x for window in windows])
        states += self._run(states, counts, layer=layer, places=places, seen=seen)
        for window, rows in zip(windows, states.split(counts), strict=True):
            window.x, window.layer = rows, layer + 1
        return caches

    def decode(self, readings: Sequence[Reading], feeds: Sequence[list[int]]) -> np.ndarray:
        # This also refuses a position past the model's context, which the kernels would not.
        states, counts = self._embedded(readings, feeds), [len(feed) for feed in feeds]
        places = []
        for reading, count in zip(readings, counts, strict=True):
            cache = reading.past = reading.past or Cache(self._padding[-1][:, :0], ())
            cache.reserve(end := reading.length + count)
            places += [(at, cache.address, cache.blocks, 0) for at in range(reading.length, end)]
            reading.length = end
        seen = [_seen(reading.window, *reading.window.memories) for reading in readings]
        logits = np.empty((len(feeds), layout.padded(self._sizes.vocabulary)), np.float32)
        # A tile with room to spare reads on.
        shape = self._depth + LANES, self._sizes.heads, len(states), self._size
        asked = torch.from_numpy(np.zeros(shape, np.float32))
        ends = np.cumsum(counts, dtype=np.int64)
        given = {"places": np.array(places, np.int64), "seen": np.repeat(seen, counts, axis=0)}
        given |= {"asked": asked.numpy(), "last": ends - 1, "logits": logits}
        numbers = {"layer": self._sizes.encoder + 1, "apart": asked.stride(0), "sampled": len(ends)}
        self._run(states, counts, **given, **numbers)
        for reading, queries in zip(readings, asked.split(counts, 2), strict=True):
            if reading.looks is not None:
                reading.looks += [self._look(reading.window, queries, *at) for at in self._aligning]
        return logits[:, : self._sizes.vocabulary]

    def _run(self, states: torch.Tensor, counts: list[int], **given: Any) -> torch.Tensor:
        """Returns what is still to be added to `states`."""
        sizes, tokens, change = self._sizes, len(states), torch.zeros_like(states)
        wide = max(sizes.inner, max(3, 2 * sizes.decoder) * sizes.width)
        inputs = max(sizes.inner, sizes.width)
        self._team.room(max(kernels.ROWS, len(counts)), inputs, wide=wide)
        room = self._team.room(tokens, 0, queries=sizes.width, attended=sizes.width)
        own = {"tokens": tokens, "states": states.numpy(), "change": change.numpy()}
        given = dict.fromkeys(kernels.ARGUMENTS, 0) | given | room | own | self._team.tiles(counts)
        self._team.run(given, torch.get_num_threads())
        return change

    def _look(self, window: Window, queries: torch.Tensor, layer: int, head: int) -> torch.Tensor:
        slab = window.memories[0][2 * (layer * self._sizes.heads + head)]
        keys = torch.from_numpy(slab).view(-1, self._size, LANES).transpose(0, 1).flatten(1)
        return queries[layer, head] @ keys[:, : window.rows].float() * math.log(2)

    def _bias(self, rows: int) -> torch.Tensor:
        own, rest = blocks(rows) * LANES, self._rest(rows, self._padding[0]).shape[1] * LANES
        bias = torch.full((1, own + rest), -math.inf)
        bias[:, :rows] = 0
        skipped = rows // STRIDE // LANES * LANES
        first, end = (own + row - skipped for row in (rows // STRIDE, len(self._thinned)))
        bias[:, first:end] = math.log(STRIDE)
        return bias

    def _rest(self, rows: int, padding: np.ndarray) -> np.ndarray:
        """The blocks of padding that follow so many rows."""
        return padding[:, rows // STRIDE // LANES :] if rows < self.rows else padding[:, :0]

    def _cache(self, window: Window, padding: np.ndarray) -> np.ndarray:
        own, rest = blocks(window.rows), self._rest(window.rows, padding)
        shape = len(rest), own + rest.shape[1], rest.shape[2]
        cache = aligned(math.prod(shape) * rest.itemsize).view(rest.dtype).reshape(shape)
        cache[:, own:] = rest
        return cache


def _seen(window: Window, cache: np.ndarray) -> np.ndarray:
    """A row of places: all of the cache, under the window's bias."""
    assert window.bias is not None and window.bias.shape[1] == cache.shape[1] * LANES
    place = cache.shape[1] * LANES - 1, cache.ctypes.data, cache.shape[1], window.bias.data_ptr()
    return np.array(place, np.int64)


def _packed(model: Any, sizes: kernels.Sizes, zero: int) -> np.ndarray:
    def plain(panels: np.ndarray, *modules: Any) -> None:
        weight, bias = _joined(*modules)
        layout.fill(panels, weight.numpy(), bias.numpy(), zero)

    def normed(record: Any, norm: Any, *modules: Any) -> None:
        record["norm"] = torch.cat([norm.weight, norm.bias]).numpy()
        plain(record["matrix"], *modules)

    memory = aligned(sizes.weights().itemsize)
    (weights,) = memory.view(sizes.weights())
    encoder, decoder = model.model.encoder, model.model.decoder
    records = [*weights["encoder"], *weights["decoder"]]
    for record, layer in zip(records, [*encoder.layers, *decoder.layers], strict=True):
        own = layer.self_attn
        normed(record["qkv"], layer.self_attn_layer_norm, own.q_proj, own.k_proj, own.v_proj)
        plain(record["out"], own.out_proj)
        normed(record["up"], layer.final_layer_norm, layer.fc1)
        plain(record["down"], layer.fc2)
        if cross := getattr(layer, "encoder_attn", None):
            normed(record["ask"], layer.encoder_attn_layer_norm, cross.q_proj)
            plain(record["cross"], cross.out_proj)
    normed(weights["memories"], encoder.layer_norm, *memory_makers(decoder))
    normed(weights["head"], decoder.layer_norm, model.proj_out)
    return memory


def _joined(*modules: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """One weight and bias for all of `modules`, which read the same input."""
    weight = torch.cat([m.weight for m in modules]) if modules[1:] else modules[0].weight
    biases = [weight.new_zeros(len(m.weight)) if m.bias is None else m.bias for m in modules]
    return weight, torch.cat(biases)
