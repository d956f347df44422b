"""A frame talker's backbone: a decoder that takes embeddings and gives hidden states.

Either kind also makes a `KVPrefix`, on any thread: from embeddings with `read_prefix`, or with
`prefix_of` from keys and values, which are `[layers, positions, KV heads, head size]` each.
"""

import threading
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from omni_serve.generation.torch.placement import use_threads
from omni_serve.kernels.int8.kv_cache import BlockKVCache, count_blocks
from omni_serve.kernels.llama.decoder import DecoderInput, Int8Decoder

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_PREFIX_CHUNK = 32
"""An int8 prefix is read so many positions at a time, since the talker's steps wait meanwhile."""


@dataclass(frozen=True)
class KVPrefix:
    """The keys and values of the positions with which many prompts begin, such as a voice's."""

    blocks: list[Any]
    """They are on the host, in the form that the runner's `BlockStore` appends."""
    length: int


class TorchBackbone:
    """A transformers decoder. With `position_axes`, its position ids have that many axes."""

    def __init__(self, decoder: "PreTrainedModel", position_axes: int = 0) -> None:
        from omni_serve.generation.torch.attention import use_attention

        use_attention(decoder)
        self.decoder = decoder
        self.device: torch.device = decoder.device
        self.dtype: torch.dtype = decoder.dtype
        self.width: int = decoder.config.hidden_size
        self.context_length: int = decoder.config.max_position_embeddings
        self.position_columns = position_axes or 1
        self._has_axes = position_axes > 0

    def hidden_states(self, embeddings: torch.Tensor, position_ids: torch.Tensor) -> torch.Tensor:
        """Run one packed row, inside `packed`. `position_ids` is `[row, position_columns]`."""
        position_ids = position_ids.T
        if self._has_axes:
            position_ids = position_ids[:, None]
        output = self.decoder(
            inputs_embeds=embeddings[None], position_ids=position_ids, use_cache=False
        )
        return output.last_hidden_state[0].to(self.device)

    @torch.inference_mode()
    def read_prefix(self, embeddings: torch.Tensor) -> KVPrefix:
        from omni_serve.generation.torch.attention import GrowingKVCache, packed

        length = len(embeddings)
        cache = GrowingKVCache(length)
        positions = torch.arange(length, dtype=torch.float32, device=self.device)
        position_ids = positions[:, None].expand(-1, self.position_columns)
        with packed([cache], [length]):
            self.hidden_states(embeddings.to(self.dtype), position_ids)
        keys, values = zip(*cache.layers(), strict=True)
        return self._prefix(torch.cat(keys).transpose(1, 2), torch.cat(values).transpose(1, 2))

    def prefix_of(self, keys: np.ndarray, values: np.ndarray) -> KVPrefix:
        return self._prefix(torch.from_numpy(keys), torch.from_numpy(values))

    def use_threads(self, threads: int) -> None:
        use_threads(threads)

    def _prefix(self, keys: torch.Tensor, values: torch.Tensor) -> KVPrefix:
        rows = torch.stack([keys, values], 2).transpose(0, 1).flatten(1)
        return KVPrefix([rows.to("cpu", self.dtype)], len(rows))


class Int8Backbone:
    """A decoder on the int8 kernels. The rest of its model runs on the CPU in float32."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, decoder: Int8Decoder) -> None:
        self.decoder = decoder
        self.context_length = decoder.config.max_positions
        self.threads = 1
        """How many cores the current step may use."""
        self._lock = threading.Lock()

    def hidden_states(self, batch: list[DecoderInput]) -> torch.Tensor:
        with self._lock:
            output = self.decoder.forward(batch, head=None, threads=self.threads)
        return torch.from_numpy(output.hidden_states)

    def read_prefix(self, embeddings: torch.Tensor) -> KVPrefix:
        cache = self.decoder.new_cache(len(embeddings))
        for chunk in embeddings.split(_PREFIX_CHUNK):
            self.hidden_states([DecoderInput(cache, chunk.numpy(), num_outputs=0)])
        return self._prefix(cache)

    def prefix_of(self, keys: np.ndarray, values: np.ndarray) -> KVPrefix:
        return self._prefix(self.decoder.cache_of(keys, values))

    def use_threads(self, threads: int) -> None:
        self.threads = threads
        # torch's idle threads would spin on the cores that the kernels need.
        use_threads(1)

    def _prefix(self, cache: BlockKVCache) -> KVPrefix:
        blocks = [cache.copy_block(index) for index in range(count_blocks(cache.length))]
        return KVPrefix(blocks, cache.length)
