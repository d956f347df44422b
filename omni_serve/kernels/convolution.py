"""Convolutions of float32 [time, channels] arrays, fused with their activations and residuals."""

import ctypes
import logging
import math
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from omni_serve.kernels import int16
from omni_serve.kernels.convolution_kernel import (
    MAX_DILATION,
    PANEL,
    PROCESSOR,
    Activation,
    ConvolutionKernel,
    DirectKernel,
    TiledKernel,
    compiled,
)
from omni_serve.kernels.processor import aligned_empty_floats, aligned_zeros
from omni_serve.kernels.tiles import Direct, Tiling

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


class Addresses(NamedTuple):
    """Where a convolution's machine code and its own arrays are."""

    function: int
    activation: int
    weights: int
    bias: int
    zero_row: int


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
    if threads == 1:
        for item in items:
            work(item)
        return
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
        tiling: Tiling | Direct,
        pad: int = 0,
        dilation: int = 1,
        alpha: np.ndarray | None = None,
        slope: float = 1.0,
        exact: bool = True,
        beta: np.ndarray | None = None,
        gated: bool = False,
        elu: bool = False,
    ) -> None:
        """`kernel` is [out_channels, in_channels, taps].

        With an `alpha` the activation is Snake, `x + sin(alpha * x) ** 2 / beta`, where `beta` is
        `alpha` unless it is given. Without one, it is a leaky ReLU with `slope`. `pad` rows of
        zeros go on each side of the activation. Unless `exact` is set, the products are in int16
        on processors where that is faster.

        If `gated`, the input is two padded halves, and the activation is WaveNet's
        `tanh(first) * sigmoid(second)`. If `elu`, the activation is ELU.
        """
        out_channels, in_channels, taps = kernel.shape
        if bias.shape != (out_channels,):
            raise ValueError(f"expected a bias for {out_channels} channels, not {bias.shape}")
        if taps != tiling.taps:
            raise ValueError(f"expected a kernel of {tiling.taps} taps, not {taps}")
        if not 1 <= dilation <= MAX_DILATION:
            raise ValueError(f"a dilation of {dilation} is not between 1 and {MAX_DILATION}")
        activation: Activation = "leaky_relu"
        if gated:
            activation = "gate"
        elif elu:
            activation = "elu"
        elif alpha is not None:
            activation = "snake"
        channels = (padded_channels(in_channels), padded_channels(out_channels))
        instruction = None if exact else int16.instruction(PROCESSOR)
        self.block: DirectKernel | TiledKernel
        if isinstance(tiling, Direct):
            self.block = DirectKernel(*channels, activation, instruction, tiling)
        else:
            self.block = TiledKernel(*channels, activation, instruction, tiling)
        self.pad = pad
        self.dilation = dilation
        self.added_rows = 2 * pad - dilation * (taps - 1)
        """How much longer the output is than the input."""
        self._weights = _pack_weights(kernel, self.block)
        self._bias = pad_channels(bias)
        self._zero_row = np.zeros(self.block.out_channels, np.float32)
        self._activation = np.zeros((4, self.block.in_channels), np.float32)
        self._activation[0] = 1
        if alpha is None:
            self._activation[2, :in_channels] = slope
        else:
            self._activation[2, :in_channels] = alpha / np.pi
            self._activation[3, :in_channels] = 1 / (alpha if beta is None else beta)
        self._bind()

    def _bind(self) -> None:
        """Looks up what holds only in this process: the machine code and the arrays' addresses.

        NumPy is slow to give an address, and a streaming vocoder makes many short calls.
        """
        self._run_block = compiled(self.block)
        constants = (self._activation, self._weights, self._bias, self._zero_row)
        function = ctypes.cast(self._run_block, ctypes.c_void_p)  # type: ignore[arg-type]
        self.addresses = Addresses(function.value or 0, *(array.ctypes.data for array in constants))

    def __getstate__(self) -> dict[str, object]:
        """A pickled convolution holds its packed weights, and suits only this processor."""
        return {**vars(self), "_run_block": None, "addresses": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._weights = _aligned_copy(self._weights)
        self._bind()

    def __call__(
        self,
        x: np.ndarray,
        threads: int = 1,
        scale: np.ndarray | float = 1.0,
        shift: np.ndarray | float = 0.0,
        plus: Sequence[np.ndarray] = (),
    ) -> Signal:
        """The result is the same, to the bit, for any number of threads."""
        activation = self._activation.copy()
        activation[0] = scale
        activation[1] = shift
        # The moments are summed block by block, so the blocks must not depend on the threads.
        row_bounds = self._row_bounds(len(x), max_blocks=sys.maxsize)
        moments = np.zeros((len(row_bounds) - 1, 2, self.block.out_channels), np.float32)
        y = self._run(x, threads, plus, row_bounds, activation, moments)
        return _with_statistics(y, np.array(row_bounds), moments)

    def apply(self, x: np.ndarray, threads: int = 1, plus: Sequence[np.ndarray] = ()) -> np.ndarray:
        """Returns the rows that a call would, sooner, since it does not measure them."""
        return self._run(x, threads, plus, self._row_bounds(len(x), threads))

    def _row_bounds(self, input_length: int, max_blocks: int) -> list[int]:
        """Cuts the output into blocks of about equal size."""
        block = self.block
        length = input_length + self.added_rows
        if length < 1:
            raise ValueError(f"{input_length} rows are too few for this convolution")
        if max_blocks == 1:
            return [0, length]
        group_rows = block.group_rows(self.dilation)
        num_groups = math.ceil(length / group_rows)
        num_blocks = min(block.num_blocks(num_groups, self.dilation), max_blocks)
        starts = [num_groups * index // num_blocks * group_rows for index in range(num_blocks)]
        return [*starts, length]

    def _run(
        self,
        x: np.ndarray,
        threads: int,
        plus: Sequence[np.ndarray],
        row_bounds: list[int],
        activation: np.ndarray | None = None,
        moments: np.ndarray | None = None,
    ) -> np.ndarray:
        """Each of `plus` has the output's shape, or is one row that is added to every row."""
        block = self.block
        channels = block.out_channels
        length = row_bounds[-1]
        check_array(x, (len(x), block.x_channels))
        _, activation_at, weights_at, bias_at, zero_row_at = self.addresses
        residuals = [locate(residual, length, channels, may_be_row=True) for residual in plus]
        residuals += [(zero_row_at, 0)] * (2 - len(plus))
        (a_at, stride_a), (b_at, stride_b) = residuals
        y = aligned_empty_floats(length, channels)

        # With too few blocks to go round, threads share a block's output channels.
        num_blocks = len(row_bounds) - 1
        num_panels = channels // PANEL
        num_parts = min(math.ceil(threads / num_blocks), num_panels)
        group_rows = block.group_rows(self.dilation)

        x_at = x.ctypes.data
        y_at = y.ctypes.data
        if activation is not None:
            activation_at = activation.ctypes.data
        moments_at = 0 if moments is None else moments.ctypes.data

        # The default argument keeps the arrays alive while a thread may use their addresses.
        def run(item: int, owned: object = (x, y, plus, activation, moments)) -> None:
            index, part = divmod(item, num_parts)
            row = row_bounds[index]
            self._run_block(
                x_at,
                activation_at,
                weights_at,
                bias_at,
                y_at + _FLOAT_BYTES * row * channels,
                a_at + _FLOAT_BYTES * row * stride_a,
                b_at + _FLOAT_BYTES * row * stride_b,
                moments_at + _FLOAT_BYTES * index * 2 * channels,
                thread_scratch_address(block.scratch_floats),
                row - self.pad,
                len(x),
                length - row,
                math.ceil((row_bounds[index + 1] - row) / group_rows),
                self.dilation,
                stride_a,
                stride_b,
                num_panels * part // num_parts * PANEL,
                num_panels * (part + 1) // num_parts * PANEL,
                int(moments is not None),
            )

        parallel_for_each(run, range(num_blocks * num_parts), threads)
        return y


def transposed_as_plain(
    kernel: np.ndarray, bias: np.ndarray, stride: int
) -> tuple[np.ndarray, np.ndarray]:
    """Turns a transposed convolution into a plain one, each of whose rows holds `stride` rows.

    `kernel` is [in_channels, out_channels, width]. The plain one needs `taps - 1` rows of padding.
    """
    inputs, outputs, width = kernel.shape
    taps = width // stride
    kernel = kernel.reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(3, 1, 0, 2)
    return kernel.reshape(-1, inputs, taps), np.tile(bias, stride)


def _pack_weights(kernel: np.ndarray, block: ConvolutionKernel) -> np.ndarray:
    """Returns the weights as the kernel reads them, with a row for each panel."""
    out_channels, in_channels, taps = kernel.shape
    padding = [(0, block.out_channels - out_channels), (0, block.in_channels - in_channels), (0, 0)]
    by_panel = np.pad(kernel, padding).reshape(-1, PANEL, block.in_channels, taps)
    panels = block.panels(by_panel.transpose(3, 0, 2, 1)).astype(np.float32, copy=False)
    count, depth, _ = panels.shape
    if not block.int16_instruction:
        return _aligned_copy(panels.reshape(count, -1))
    quantized = aligned_empty_floats(count, (depth // 2 + 1) * PANEL)
    int16.quantize_panels(panels, quantized.reshape(count, -1, PANEL))
    return quantized


def _aligned_copy(matrix: np.ndarray) -> np.ndarray:
    copy = aligned_empty_floats(*matrix.shape)
    copy[:] = matrix
    return copy


def locate(signal: np.ndarray, length: int, channels: int, may_be_row: bool) -> tuple[int, int]:
    """Checks a signal, and returns its address and the floats from each row to the next."""
    if may_be_row and signal.ndim == 1:
        check_array(signal, (channels,))
        return signal.ctypes.data, 0
    check_array(signal, (length, channels))
    return signal.ctypes.data, channels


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


def check_array(array: np.ndarray, shape: tuple[int, ...]) -> None:
    """Refuses an array that a kernel would misread."""
    if array.shape != shape or array.dtype != np.float32 or not array.flags.c_contiguous:
        raise ValueError(f"expected contiguous float32 of {shape}, not {array.dtype} {array.shape}")


def thread_scratch_address(num_floats: int) -> int:
    """Each thread keeps its scratch memory, because fresh memory is slow to touch."""
    if getattr(_thread_local, "num_floats", 0) < num_floats:
        scratch = aligned_zeros(_FLOAT_BYTES * num_floats)
        # One assignment, so that an interruption cannot part the address from its array.
        _thread_local.scratch = (scratch, scratch.ctypes.data)
        _thread_local.num_floats = num_floats
    return _thread_local.scratch[1]
