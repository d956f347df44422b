"""Convolutions of float32 [time, channels] arrays, each fused with what comes before and after."""

import math
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from omni_serve.kernels import int16
from omni_serve.kernels.block import PANEL, PROCESSOR, Block, compiled
from omni_serve.kernels.processor import aligned
from omni_serve.kernels.tiles import Tiling

_helpers = ThreadPoolExecutor(thread_name_prefix="convolution")
_own = threading.local()


class Signal(NamedTuple):
    rows: np.ndarray
    mean: np.ndarray
    variance: np.ndarray
    """Of each channel, over time."""


def padded(channels: int) -> int:
    """A convolution reads and writes this many. The extra ones are multiplied by zeros."""
    return -(-channels // PANEL) * PANEL


def widened(x: np.ndarray) -> np.ndarray:
    """A copy with zeros for those extra channels."""
    made = np.zeros((*x.shape[:-1], padded(x.shape[-1])), np.float32)
    made[..., : x.shape[-1]] = x
    return made


def share(work: Callable[..., object], items: Iterable, threads: int) -> None:
    """Each thread takes the next item, so one that starts late holds up no other."""
    left = iter(list(items))
    helpers = [_helpers.submit(list, map(work, left)) for _ in range(threads - 1)]
    try:
        list(map(work, left))
    finally:
        for helper in helpers:
            helper.cancel() or helper.result()


class Convolution:
    """`conv(activation(x * scale + shift)) + bias`, plus up to two other signals.

    The activation is Snake, `x + sin(alpha * x) ** 2 / alpha`, or without an `alpha` a leaky ReLU.
    The kernel is [outputs, inputs, taps]. `pad` rows of zeros go on each side of the activation.
    Unless it is `exact`, it multiplies in 16 bits where the processor is faster so.
    """

    def __init__(
        self,
        kernel: np.ndarray,
        bias: np.ndarray,
        tiling: Tiling,
        pad: int = 0,
        dilation: int = 1,
        alpha: np.ndarray | None = None,
        slope: float = 1.0,
        exact: bool = True,
    ) -> None:
        outputs, inputs, taps = kernel.shape
        pairs = None if exact else int16.instruction(PROCESSOR)
        self.block = k = Block(padded(inputs), padded(outputs), tiling, alpha is not None, pairs)
        if dilation > k.most_tiles:
            raise ValueError(f"a dilation of {dilation} is more than {k.most_tiles}")
        self._run, self._pad, self._dilation = compiled(k), pad, dilation
        kernel = np.pad(kernel, [(0, k.outputs - outputs), (0, k.inputs - inputs), (0, 0)])
        panels = kernel.reshape(-1, PANEL, k.inputs, taps).transpose(3, 0, 2, 1).reshape(taps, -1)
        self._weights = _floats(k.points, panels.shape[1])
        np.matmul(tiling.for_kernel().astype(np.float32), panels, out=self._weights)
        if pairs:
            floats = self._weights.reshape(-1, k.inputs, PANEL)
            self._weights = _floats(len(floats), (k.inputs // 2 + 1) * PANEL)
            int16.pack(floats, self._weights.reshape(len(floats), -1, PANEL))
        self._bias, self._zeros = widened(bias), np.zeros(k.outputs, np.float32)
        self._factors = np.zeros((4, k.inputs), np.float32)
        self._factors[2:, :inputs] = slope if alpha is None else (alpha / np.pi, 1 / alpha)

    def __call__(
        self,
        x: np.ndarray,
        threads: int = 1,
        scale: np.ndarray | float = 1.0,
        shift: np.ndarray | float = 0.0,
        plus: Sequence[np.ndarray] = (),
    ) -> Signal:
        """The result is the same, to the bit, for any number of threads."""
        k, dilation = self.block, self._dilation
        length = len(x) + 2 * self._pad - dilation * (k.tiling.taps - 1)
        y, factors = _floats(length, k.outputs), self._factors.copy()
        factors[0], factors[1] = scale, shift
        added = [(_address(other, y.shape), k.outputs) for other in plus]
        added += [(self._zeros.ctypes.data, 0)] * (2 - len(plus))  # one row, for every row
        (one, one_stride), (other, other_stride) = added
        before = [_address(x, (len(x), k.inputs))]
        before += [array.ctypes.data for array in (factors, self._weights, self._bias)]

        group = k.tile * dilation
        groups = math.ceil(length / group)
        blocks = math.ceil(groups / (k.most_tiles // dilation))
        blocks += blocks % 2 if 1 < blocks < groups else 0  # so that two cores finish together
        bounds = [groups * n // blocks for n in range(blocks + 1)]
        # With too few blocks to go round, threads share a block's outputs, and so its weights.
        panels = k.outputs // PANEL
        parts = min(math.ceil(threads / blocks), panels)
        columns = [panels * n // parts * PANEL for n in range(parts + 1)]
        moments = np.zeros((blocks, 2, k.outputs), np.float32)
        made, sums = y.ctypes.data, moments.ctypes.data

        def run(item: int) -> None:
            block, part = divmod(item, parts)
            first, last = bounds[block : block + 2]
            row = first * group
            self._run(
                *before,
                made + 4 * row * k.outputs,
                one + 4 * row * one_stride,
                other + 4 * row * other_stride,
                sums + 8 * block * k.outputs,
                _scratch(k.room),
                *(row - self._pad, len(x), length - row, last - first, dilation),
                *(one_stride, other_stride, *columns[part : part + 2]),
            )

        share(run, range(blocks * parts), threads)
        return _signal(y, np.minimum(np.array(bounds) * group, length), moments)


def _signal(y: np.ndarray, edges: np.ndarray, moments: np.ndarray) -> Signal:
    """From each block's sums, and sums of squares, of its differences from its first row."""
    counts, firsts = np.diff(edges)[:, None], y[edges[:-1]]
    sums, squares = moments.transpose(1, 0, 2)
    mean = (sums + counts * firsts).sum(axis=0) / len(y)
    off = firsts - mean
    return Signal(y, mean, (squares + off * (2 * sums + counts * off)).sum(axis=0) / len(y))


def _address(array: np.ndarray, shape: tuple[int, ...]) -> int:
    if array.shape != shape or array.dtype != np.float32 or not array.flags.c_contiguous:
        raise ValueError(f"expected contiguous float32 of {shape}, not {array.dtype} {array.shape}")
    return array.ctypes.data


def _floats(rows: int, columns: int) -> np.ndarray:
    """Like `np.empty`, from the start of a cache line, so that no vector lies across two."""
    spare = np.empty(rows * columns + 16, np.float32)
    return spare[-spare.ctypes.data % 64 // 4 :][: rows * columns].reshape(rows, columns)


def _scratch(floats: int) -> int:
    """The address of this thread's own. It is kept, because fresh memory is slow to touch."""
    if getattr(_own, "floats", 0) < floats:
        _own.array = aligned(4 * floats)
        _own.floats, _own.address = floats, _own.array.ctypes.data
    return _own.address
