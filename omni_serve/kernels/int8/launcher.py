"""Compiles a model's forward kernel, and runs it on a thread pool in memory that is kept for it."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from omni_serve.kernels.code import LANES
from omni_serve.kernels.int8.kv_cache import SlotMapping, count_blocks
from omni_serve.kernels.int8.target import Int8Target
from omni_serve.kernels.processor import aligned_zeros

log = logging.getLogger("omni_serve")

COMMON_ARGUMENTS = (
    # The model gives these for each pass.
    "num_tokens",
    "residual",  # [tokens, hidden size]: the residual stream
    "block_output",  # [tokens, hidden size]: a block's output, not yet added to the residual
    "slots",  # a SlotMapping: where each token's keys and values go
    # The launcher adds these.
    "threads",
    "weights",
    "num_tiles",
    "tiles",  # [tiles, 2]: the first query row of an attention tile, and how many it has
    "linear_output",  # the output of a linear layer that is wider than the hidden size
    "queries",
    "attention_output",
    "integers",  # this and the next two are matmul.QuantizedRows
    "group_corrections",
    "scales",
)
"""The numbers and arrays that every forward kernel is given."""

_WEIGHT_BYTES_PER_THREAD = 32 << 20
"""Beyond four threads, one with fewer weights than this would wait more than it works."""
_FLOAT_BYTES = 4

KernelArgument = int | np.ndarray | SlotMapping
CompiledKernel = Callable[[int, int, int], None]


def compile_kernel(
    description: str, source_folder: Path, cpu: Int8Target, write_source: Callable[[], str]
) -> CompiledKernel:
    """Compiles a forward kernel, or finds it in the disk cache.

    `description` and the code in `source_folder` must determine what `write_source` returns.
    """
    log.info("int8 kernels for %s: %s products", cpu.name, cpu.dot_product)
    object_code = cpu.compile_cached(description, write_source, source_folder)
    return cpu.load(object_code, "forward", 3)


class _Launch:
    """One pass of a kernel. It owns every array whose address the kernel is given.

    A thread that holds the launch can therefore never reach freed memory, however late it runs.
    """

    def __init__(self, kernel: CompiledKernel, arguments: list[KernelArgument]) -> None:
        self._kernel = kernel
        self._owned = list(arguments)
        words = []
        for argument in arguments:
            if isinstance(argument, SlotMapping):
                argument = argument.table()
                self._owned.append(argument)
            if isinstance(argument, np.ndarray):
                if not argument.flags.c_contiguous:
                    raise ValueError("a kernel takes only contiguous arrays")
                argument = argument.ctypes.data
            words.append(argument)
        self._argument_table = np.array(words, np.int64)
        self._counters = np.zeros(32, np.int64)

    def work(self, scratch: np.ndarray) -> None:
        """Works on the pass until it is finished. If it already is, this writes nothing."""
        self._kernel(
            self._argument_table.ctypes.data, self._counters.ctypes.data, scratch.ctypes.data
        )


class KernelLauncher:
    """Holds a compiled kernel with its weights, its workspace and its thread pool."""

    def __init__(
        self,
        kernel: CompiledKernel,
        argument_names: Sequence[str],
        cpu: Int8Target,
        weights: np.ndarray,
        *,
        max_threads: int,
        head_dim: int,
        max_positions: int,
        min_scratch_bytes: int = 0,
    ) -> None:
        self._kernel = kernel
        self._argument_names = argument_names
        self._tile_rows = cpu.attention_tile_rows
        self._weights = weights
        self._workspace: dict[str, np.ndarray] = {}

        useful_threads = max(4, weights.nbytes // _WEIGHT_BYTES_PER_THREAD)
        num_threads = max(1, min(max_threads, useful_threads))
        # For each row of a tile, attention keeps a result, a total and the scores of all keys.
        floats_per_row = head_dim + LANES + LANES * count_blocks(max_positions)
        scratch_bytes = max(min_scratch_bytes, _FLOAT_BYTES * self._tile_rows * floats_per_row)
        self._thread_scratch = [aligned_zeros(scratch_bytes) for _ in range(num_threads)]
        self._thread_pool = ThreadPoolExecutor(max(1, num_threads - 1), "int8")
        self._lock = threading.Lock()
        self._unfinished: _Launch | None = None

    def reserve_linear(self, num_tokens: int, in_features: int, out_features: int) -> None:
        """Makes room for so many tokens to go through a linear layer of at most these sizes."""
        self._reserve("integers", num_tokens, in_features)
        self._reserve("group_corrections", num_tokens, _FLOAT_BYTES * in_features // LANES)
        self._reserve("scales", num_tokens, 2 * _FLOAT_BYTES)
        self._reserve("linear_output", num_tokens, _FLOAT_BYTES * out_features)

    def reserve_attention(self, num_tokens: int, query_size: int) -> None:
        """Makes room for so many tokens' queries and attention outputs."""
        self._reserve("queries", num_tokens, _FLOAT_BYTES * query_size)
        self._reserve("attention_output", num_tokens, _FLOAT_BYTES * query_size)

    def _reserve(self, name: str, num_tokens: int, bytes_per_token: int) -> None:
        # An attention tile that is not full reads rows beyond the last token's.
        size = (num_tokens + self._tile_rows) * bytes_per_token
        if len(self._workspace.get(name, ())) < size:
            self._workspace[name] = aligned_zeros(size)

    def run(
        self, arguments: Mapping[str, KernelArgument], query_rows: Sequence[int], threads: int
    ) -> None:
        """Runs one pass to its end. `query_rows` has each sequence's query rows per KV head."""
        with self._lock:
            if self._unfinished is not None:
                # An exception, such as KeyboardInterrupt, left a pass that the pool's threads may
                # still be running. It must end before another pass uses the workspace.
                self._unfinished.work(self._thread_scratch[0])

            threads = max(1, min(threads, len(self._thread_scratch)))
            tiles = self._attention_tiles(query_rows)
            values: dict[str, KernelArgument] = {
                **arguments,
                **self._workspace,
                "threads": threads,
                "weights": self._weights,
                "num_tiles": len(tiles),
                "tiles": tiles,
            }
            launch = _Launch(self._kernel, [values[name] for name in self._argument_names])
            self._unfinished = launch
            self._start_helpers(launch, threads)
            launch.work(self._thread_scratch[0])
            self._unfinished = None

    def _start_helpers(self, launch: _Launch, threads: int) -> None:
        for index in range(1, threads):
            try:
                self._thread_pool.submit(launch.work, self._thread_scratch[index])
            except RuntimeError as error:
                # Any number of threads can finish a pass, with the same result.
                log.warning("the int8 kernels go on with %d thread(s): %s", index, error)
                del self._thread_scratch[index:]
                return

    def _attention_tiles(self, query_rows: Sequence[int]) -> np.ndarray:
        """Cuts each sequence's query rows into tiles, whose rows share a reading of the keys."""
        tiles = []
        start = 0
        for count in query_rows:
            end = start + count
            for row in range(start, end, self._tile_rows):
                tiles.append((row, min(self._tile_rows, end - row)))
            start = end
        return np.array(tiles, np.int64)
