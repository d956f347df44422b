"""Decode steps over a KV cache pool, padded to buckets of batch size and length for CUDA graphs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from omni_serve.config.schema import Stage
from omni_serve.generation.torch.args import GraphsSetting
from omni_serve.generation.torch.attention import packed
from omni_serve.generation.torch.graphs import Graphs, StepInput, bucket, buckets
from omni_serve.generation.torch.kv_cache import GPU_GATHER_BYTES, GatheredAttention, KVCachePool

log = logging.getLogger("omni_serve")

_MIN_LENGTH = 256
_MAX_LENGTH = 8192
"""The range of the buckets of length. A longer sequence goes on eagerly."""


class DecodeGraphs:
    """Runs a step that feeds one position of each sequence through `decoder`.

    The step keeps nothing on the device but keys and values, and takes all else as inputs. So one
    graph serves any sequences, and a row of padding changes nobody's state.
    """

    def __init__(
        self,
        step: Callable[..., torch.Tensor],
        decoder: PreTrainedModel,
        pool: KVCachePool,
        stage: Stage,
        setting: GraphsSetting,
    ) -> None:
        if setting and "," in stage.devices:
            log.warning("a CUDA graph cannot span the stage's devices, so its steps run eagerly")
            setting = False
        self._graphs = Graphs(decoder.device, setting)
        self._step = step
        self._decoder = decoder
        self._pool = pool
        self._max_rows = stage.max_batch_size
        config = decoder.config.get_text_config()
        context_length = getattr(config, "max_position_embeddings", None) or _MAX_LENGTH
        gathered = GPU_GATHER_BYTES // pool.layer_bytes
        self._max_length = max(_MIN_LENGTH, min(_MAX_LENGTH, gathered, context_length))

    def capture(self, padding: Callable[[int], list[StepInput]]) -> None:
        """Capture every bucket now, so that no listener waits for it.

        `padding(rows)` gives the step's inputs for a batch that holds no sequence.
        """
        for rows in reversed(buckets(self._max_rows)):
            for length in reversed(buckets(self._max_length, _MIN_LENGTH)):
                if self._graphs.capturing:
                    self._run([], rows, length, padding(rows))

    def fits(self, id: str, length: int) -> bool:
        """Whether a graph can compute the last position of a sequence of this length."""
        if not self._graphs.enabled or length > self._max_length:
            return False
        return self._pool.is_within(id, self._max_length)

    def padded_rows(self, count: int) -> int:
        """How many rows the inputs of `run` must have for this many sequences."""
        return bucket(count, max(count, self._max_rows))

    def run(self, ids: list[str], longest: int, inputs: list[StepInput]) -> torch.Tensor:
        """Run the step, whose result has the padding's rows too and lasts until the next run."""
        length = bucket(longest, self._max_length, _MIN_LENGTH)
        return self._run(ids, self.padded_rows(len(ids)), length, inputs)

    def _run(self, ids: list[str], rows: int, length: int, inputs: list[StepInput]) -> torch.Tensor:
        extents = torch.from_numpy(self._pool.advance_together(ids, rows))
        return self._graphs.run(self._attending_step, extents, length, *inputs)

    def _attending_step(
        self, extents: torch.Tensor, length: int, *inputs: StepInput
    ) -> torch.Tensor:
        attention = GatheredAttention(self._pool.layers, extents, length)
        with packed([], [], attention), _experts_on_device(self._decoder):
            return self._step(*inputs)


@contextmanager
def _experts_on_device(decoder: PreTrainedModel) -> Iterator[None]:
    """Make any experts use a kernel that does not ask the host which of them were chosen."""
    config = decoder.config.get_text_config()
    original = config._experts_implementation
    config._experts_implementation = _experts_kernel(decoder.device, decoder.dtype)
    try:
        yield
    finally:
        config._experts_implementation = original


def _experts_kernel(device: torch.device, dtype: torch.dtype) -> str:
    """torch's grouped product is one kernel only on Hopper and Blackwell, in bfloat16."""
    nvidia_bfloat16 = device.type == "cuda" and dtype == torch.bfloat16 and torch.version.cuda
    if nvidia_bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10):
        return "grouped_mm"
    return "batched_mm"
