"""Decode steps over a KV cache pool, padded to buckets of batch size and length for CUDA graphs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import product
from typing import Generic

import torch
from transformers import PreTrainedModel

from omni_serve.config.schema import Stage
from omni_serve.generation.torch.args import GraphsSetting
from omni_serve.generation.torch.attention import SharedAttention, packed
from omni_serve.generation.torch.graphs import Graphs, ResultT, StepInput, bucket, buckets
from omni_serve.generation.torch.kv_cache import GPU_GATHER_BYTES, GatheredAttention, KVCachePool

log = logging.getLogger("omni_serve")

_MIN_LENGTH = 256
_MAX_LENGTH = 8192
"""The range of the buckets of length. A longer sequence goes on eagerly."""


class DecodeGraphs(Generic[ResultT]):
    """Runs a step that feeds one position of each sequence through `decoder`.

    The step keeps nothing on the device but keys and values, and takes all else as inputs. So one
    graph serves any sequences, and a row of padding changes nobody's state.
    """

    def __init__(
        self,
        step: Callable[..., ResultT],
        decoder: PreTrainedModel,
        pool: KVCachePool,
        stage: Stage,
        setting: GraphsSetting,
    ) -> None:
        if setting and "," in stage.devices:
            log.warning("a CUDA graph cannot span the stage's devices, so its steps run eagerly")
            setting = False
        self.graphs = Graphs(decoder.device, setting)
        self.pool = pool
        self._step = step
        self._max_rows = stage.max_batch_size
        self._config = decoder.config.get_text_config()
        self._experts_kernel = _experts_kernel(decoder.device, decoder.dtype)
        has_experts = any(name.endswith(".experts") for name, _ in decoder.named_modules())
        self.copies_experts = has_experts and self._experts_kernel == "batched_mm"
        """Whether a graph's memory grows steeply with its positions."""
        context_length = getattr(self._config, "max_position_embeddings", None) or _MAX_LENGTH
        gathered = GPU_GATHER_BYTES // pool.layer_bytes
        self.max_length = max(_MIN_LENGTH, min(_MAX_LENGTH, gathered, context_length))
        self.lengths = buckets(self.max_length, _MIN_LENGTH)

    @property
    def enabled(self) -> bool:
        return self.graphs.enabled

    def capture(self, padding: Callable[[int], list[StepInput]]) -> None:
        """Capture every bucket now, so that no listener waits for it.

        `padding(rows)` gives the step's inputs for a batch that holds no sequence.
        """
        if not self.graphs.capturing:
            return
        for rows, length in reversed(list(product(buckets(self._max_rows), self.lengths))):
            extents = torch.from_numpy(self.pool.advance_together([], rows))
            if not self.graphs.capture(self._attending_step, extents, length, *padding(rows)):
                return

    def fits(self, id: str, count: int) -> bool:
        """Whether a graph can compute the last of a sequence's next `count` positions."""
        slot = self.pool.slots[id]
        return self.enabled and slot.spilled is None and slot.used + count <= self.max_length

    def padded_rows(self, count: int) -> int:
        """How many rows the inputs of `run` must have for this many sequences."""
        return bucket(count, max(count, self._max_rows))

    def padded_length(self, length: int) -> int:
        return bucket(length, self.max_length, _MIN_LENGTH)

    def run(self, ids: list[str], inputs: list[StepInput]) -> ResultT:
        """Run the step, whose result has the padding's rows too and lasts until the next run."""
        extents = self.pool.advance_together(ids, self.padded_rows(len(ids)))
        length = self.padded_length(int(extents[:, 1].max()))
        return self.graphs.run(self._attending_step, torch.from_numpy(extents), length, *inputs)

    @contextmanager
    def attending(self, attention: SharedAttention) -> Iterator[None]:
        """The context of a pass in a graph, where no experts may ask the host which were chosen."""
        original = self._config._experts_implementation
        self._config._experts_implementation = self._experts_kernel
        try:
            with packed([], [], attention):
                yield
        finally:
            self._config._experts_implementation = original

    def _attending_step(self, extents: torch.Tensor, length: int, *inputs: StepInput) -> ResultT:
        with self.attending(GatheredAttention(self.pool.layers, extents, length)):
            return self._step(*inputs)


def _experts_kernel(device: torch.device, dtype: torch.dtype) -> str:
    """torch's grouped product is one kernel only on Hopper and Blackwell, in bfloat16."""
    nvidia_bfloat16 = device.type == "cuda" and dtype == torch.bfloat16 and torch.version.cuda
    if nvidia_bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10):
        return "grouped_mm"
    return "batched_mm"
