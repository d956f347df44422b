"""Convolutions of float32 [time, channels] arrays, fused with their activations and residuals."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from omni_serve.kernels import int16
from omni_serve.kernels.convolution_kernel import PANEL, PROCESSOR, ConvolutionKernel, compiled
from omni_serve.kernels.processor import aligned_empty_floats, aligned_zeros
from omni_serve.kernels.tiles import Tiling

log = logging.getLogger("omni_serve")

_Item = TypeVar("_Item")
_FLOAT_BYTES = 4
_thread_pool = ThreadPoolExecutor(thread_name_prefix="convolution")
_thread_local = threading.local()


class Signal(NamedTuple):
    """A convolution's output, with each channel's mean and variance over time."""

    rows: np.ndarray
    mean: np.ndarray
    variance: np.ndarray


def padded_channels(channels: int) -> int:
    """Returns the channels that a convolution reads or writes. Extra ones meet zero weights."""
    return math.ceil(channels / PANEL) * PANEL


def pad_channels(x: np.ndarray) -> np.ndarray:
    """Returns a float32 copy of `x` whose channels are padded with zeros."""
    channels = x.shape[-1]
    copy = np.zeros((*x.shape[:-1], padded_channels(channels)), np.float32)
    copy[..., :channels] = x
    return copy


def parallel_for_each(
    work: Callable[[_Item], object], items: Iterable[_Item], threads: int
) -> None:
    """Calls `work` for each item, on so many threads including this one.

    Each thread takes the next item, so a thread that starts late, or never, holds up no other.
    However this function ends, no item is started afterwards.
    """
    remaining = deque(partial(work, item) for item in items)

    def take_items() -> None:
        while True:
            try:
                task = remaining.popleft()
            except IndexError:
                return
            task()

    def help_out(helper: Future[None]) -> None:
        if not helper.set_running_or_notify_cancel():
            return
        try:
            take_items()
            helper.set_result(None)
        except BaseException as error:
            helper.set_exception(error)

    # The futures are made here because a `submit` that fails to start a thread returns none, and
    # yet leaves its job in the queue for the pool's other threads.
    helpers: list[Future[None]] = [Future() for _ in range(threads - 1)]
    try:
        for helper in helpers:
            try:
                _thread_pool.submit(help_out, helper)
            except RuntimeError as error:
                _warn_once(str(error))
        take_items()
    finally:
        remaining.clear()
        for helper in helpers:
            if not helper.cancel():
                helper.result()


@cache
def _warn_once(reason: str) -> None:
    log.warning("the convolutions go on with fewer threads: %s", reason)


class Convolution:
    """Computes `conv(activation(x * scale + shift)) + bias`, plus up to two other signals."""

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
        """`kernel` is [out_channels, in_channels, taps].

        With an `alpha` the activation is Snake, `x + sin(alpha * x) ** 2 / alpha`. Without one, it
        is a leaky ReLU with `slope`. `pad` rows of zeros go on each side of the activation. Unless
        `exact` is set, the products are in int16 on processors where that is faster.
        """
        out_channels, in_channels, _ = kernel.shape
        if bias.shape != (out_channels,):
            raise ValueError(f"expected a bias for {out_channels} channels, not {bias.shape}")
        self.block = ConvolutionKernel(
            in_channels=padded_channels(in_channels),
            out_channels=padded_channels(out_channels),
            tiling=tiling,
            snake=alpha is not None,
            int16_instruction=None if exact else int16.instruction(PROCESSOR),
        )
        if dilation > self.block.max_tiles:
            raise ValueError(f"a dilation of {dilation} is more than {self.block.max_tiles}")
        self._run_block = compiled(self.block)
        self._pad = pad
        self._dilation = dilation
        self._weights = _pack_weights(kernel, self.block)
        self._bias = pad_channels(bias)
        self._zero_row = np.zeros(self.block.out_channels, np.float32)
        self._activation = np.zeros((4, self.block.in_channels), np.float32)
        if alpha is None:
            self._activation[2, :in_channels] = slope
        else:
            self._activation[2, :in_channels] = alpha / np.pi
            self._activation[3, :in_channels] = 1 / alpha

    def __call__(
        self,
        x: np.ndarray,
        threads: int = 1,
        scale: np.ndarray | float = 1.0,
        shift: np.ndarray | float = 0.0,
        plus: Sequence[np.ndarray] = (),
    ) -> Signal:
        """The result is the same, to the bit, for any number of threads."""
        block = self.block
        channels = block.out_channels
        dilation = self._dilation
        length = len(x) + 2 * self._pad - dilation * (block.tiling.taps - 1)
        _check_array(x, (len(x), block.in_channels))
        for residual in plus:
            _check_array(residual, (length, channels))
        # A missing residual is a row of zeros with a stride of zero.
        missing = 2 - len(plus)
        residual_a, residual_b = list(plus) + [self._zero_row] * missing
        stride_a, stride_b = [channels] * len(plus) + [0] * missing
        activation = self._activation.copy()
        activation[0] = scale
        activation[1] = shift
        y = aligned_empty_floats(length, channels)

        group_rows = block.tile_rows * dilation
        group_bounds = _even_split(math.ceil(length / group_rows), block.max_tiles // dilation)
        num_blocks = len(group_bounds) - 1
        # With too few blocks to go round, threads share a block's output channels.
        num_panels = channels // PANEL
        num_parts = min(math.ceil(threads / num_blocks), num_panels)
        columns = [num_panels * part // num_parts * PANEL for part in range(num_parts + 1)]
        moments = np.zeros((num_blocks, 2, channels), np.float32)

        arrays = (x, activation, self._weights, self._bias, y, residual_a, residual_b, moments)
        *inputs, y_at, a_at, b_at, moments_at = [array.ctypes.data for array in arrays]

        # The default argument keeps the arrays alive while a thread may use their addresses.
        def run(item: int, owned: tuple[np.ndarray, ...] = arrays) -> None:
            index, part = divmod(item, num_parts)
            row = group_bounds[index] * group_rows
            self._run_block(
                *inputs,
                y_at + _FLOAT_BYTES * row * channels,
                a_at + _FLOAT_BYTES * row * stride_a,
                b_at + _FLOAT_BYTES * row * stride_b,
                moments_at + _FLOAT_BYTES * index * 2 * channels,
                _thread_scratch_address(block.scratch_floats),
                row - self._pad,
                len(x),
                length - row,
                group_bounds[index + 1] - group_bounds[index],
                dilation,
                stride_a,
                stride_b,
                columns[part],
                columns[part + 1],
            )

        parallel_for_each(run, range(num_blocks * num_parts), threads)
        row_bounds = np.minimum(np.array(group_bounds) * group_rows, length)
        return _with_statistics(y, row_bounds, moments)


def _pack_weights(kernel: np.ndarray, block: ConvolutionKernel) -> np.ndarray:
    """Returns the transformed kernel as [points, panels, in_channels, PANEL], flattened."""
    out_channels, in_channels, taps = kernel.shape
    padding = [(0, block.out_channels - out_channels), (0, block.in_channels - in_channels), (0, 0)]
    by_panel = np.pad(kernel, padding).reshape(-1, PANEL, block.in_channels, taps)
    by_tap = by_panel.transpose(3, 0, 2, 1).reshape(taps, -1)
    transformed = aligned_empty_floats(block.num_points, by_tap.shape[1])
    np.matmul(block.tiling.kernel_transform().astype(np.float32), by_tap, out=transformed)
    if not block.int16_instruction:
        return transformed
    panels = transformed.reshape(-1, block.in_channels, PANEL)
    quantized = aligned_empty_floats(len(panels), (block.in_channels // 2 + 1) * PANEL)
    int16.quantize_panels(panels, quantized.reshape(len(panels), -1, PANEL))
    return quantized


def _even_split(num_groups: int, max_groups: int) -> list[int]:
    """Returns the bounds of blocks of about equal size, each of at most `max_groups` groups."""
    num_blocks = math.ceil(num_groups / max_groups)
    if 1 < num_blocks < num_groups:
        num_blocks += num_blocks % 2  # With an even number, two cores finish together.
    return [num_groups * index // num_blocks for index in range(num_blocks + 1)]


def _with_statistics(y: np.ndarray, row_bounds: np.ndarray, moments: np.ndarray) -> Signal:
    """Combines the blocks' moments, each of which is about that block's first row."""
    counts = np.diff(row_bounds)[:, None]
    first_rows = y[row_bounds[:-1]]
    sums = moments[:, 0]
    squares = moments[:, 1]
    mean = (sums + counts * first_rows).sum(axis=0) / len(y)
    offsets = first_rows - mean
    variance = (squares + offsets * (2 * sums + counts * offsets)).sum(axis=0) / len(y)
    return Signal(y, mean, variance)


def _check_array(array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape or array.dtype != np.float32 or not array.flags.c_contiguous:
        raise ValueError(f"expected contiguous float32 of {shape}, not {array.dtype} {array.shape}")


def _thread_scratch_address(num_floats: int) -> int:
    """Each thread keeps its scratch memory, because fresh memory is slow to touch."""
    if getattr(_thread_local, "num_floats", 0) < num_floats:
        scratch = aligned_zeros(_FLOAT_BYTES * num_floats)
        # One assignment, so that an interruption cannot part the address from its array.
        _thread_local.scratch = (scratch, scratch.ctypes.data)
        _thread_local.num_floats = num_floats
    return _thread_local.scratch[1]
