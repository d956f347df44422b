"""Runs a compiled pass on some threads, and holds the memory that it works in."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import numpy as np

from omni_serve.kernels.code import LANES
from omni_serve.kernels.int8.cache import blocks
from omni_serve.kernels.int8.target import Target
from omni_serve.kernels.processor import aligned
from omni_serve.loading import disk_cache

log = logging.getLogger("omni_serve")

ARGUMENTS = (
    *("tokens", "tiles", "threads", "weights", "states", "places", "tile_rows"),
    *("change", "wide", "queries", "attended", "codes", "excess", "scales"),
)
"""The numbers and addresses that every pass is given."""
_WEIGHTS_A_THREAD = 32 << 20
"""With fewer, threads would wait more than they work."""


def compiled(name: str, code: Path, cpu: Target, source: Callable[[], str]) -> Callable[..., None]:
    """`name` and the files in the folder `code` determine the source."""
    log.info("int8 kernels for %s: %s products", cpu.name, cpu.products)
    here = Path(__file__).parent
    key = disk_cache.key(f"{name} {cpu} {llvmlite.__version__}", [], code, here, here.parent)
    machine_code = disk_cache.remembered(key, lambda: cpu.compile(source()), however_small=True)
    return cpu.load(machine_code, "forward", 3)


class ThreadPool:
    def __init__(
        self,
        forward: Callable[..., None],
        arguments: Sequence[str],
        cpu: Target,
        weights: np.ndarray,
        threads: int,
        head_size: int,
        positions: int,
    ) -> None:
        """`threads` and `positions` are the most that a pass will have."""
        self._forward, self._arguments, self._tall = forward, arguments, cpu.rows
        self._weights, self._work = weights, dict[str, np.ndarray]()
        useful = min(threads, max(4, len(weights) // _WEIGHTS_A_THREAD))
        scores = 4 * cpu.rows * (head_size + LANES * (1 + blocks(positions)))
        self._scores = [aligned(scores) for _ in range(useful)]
        self._pool = ThreadPoolExecutor(max(1, useful - 1), "int8")

    def tiles(self, counts: Sequence[int]) -> dict[str, np.ndarray | int]:
        """For requests with so many rows of queries: the rows that attend together."""
        tiles, first = [], 0
        for count in counts:
            end = first + count
            tiles += [(row, min(self._tall, end - row)) for row in range(first, end, self._tall)]
            first = end
        return {"tiles": len(tiles), "tile_rows": np.array(tiles, np.int64)}

    def room(self, tokens: int, inputs: int, **floats: int) -> dict[str, np.ndarray]:
        """Arrays that a pass writes before it reads them, but for their padding.

        `inputs` are the most of any product, and `floats` what other arrays hold for a token.
        """
        sizes = {name: 4 * count for name, count in floats.items()}
        sizes |= {"codes": inputs, "excess": inputs // 4, "scales": 8}
        rows = tokens + self._tall  # A tile with room to spare reads on.
        for name, size in sizes.items():
            if len(self._work.get(name, ())) < rows * size:
                self._work[name] = aligned(rows * size)
        return self._work

    def run(self, given: Mapping[str, np.ndarray | int], threads: int) -> None:
        threads = min(threads, len(self._scores))
        given = {**given, "weights": self._weights, "threads": threads}
        values = (given[name] for name in self._arguments)
        table = np.array([v.ctypes.data if isinstance(v, np.ndarray) else v for v in values], "i8")
        counters = np.zeros(32, np.int64)
        for scores in self._scores[1:threads]:
            self._pool.submit(self._join, table, counters, scores)
        self._join(table, counters, self._scores[0])

    def _join(self, *arrays: np.ndarray) -> None:
        """Work on a pass until it is over. A late thread finds that it is."""
        self._forward(*(array.ctypes.data for array in arrays))
