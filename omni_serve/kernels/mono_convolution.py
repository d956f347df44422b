"""A float32 convolution to one channel, such as a vocoder ends with.

`Convolution` has its output channels in a vector's lanes, so one channel would cost as much as a
whole panel. Here the lanes hold the input channels, and are summed last.
"""

from collections.abc import Callable
from functools import cache, partial
from operator import add

import numpy as np
from llvmlite import ir

from omni_serve.kernels.code import F32, I64, POINTER, Array, Code, Value, Variable
from omni_serve.kernels.convolution import check_array, pad_channels
from omni_serve.kernels.convolution_kernel import LANES, PROCESSOR

_PREFETCH_FLOATS = 1_024


class MonoConvolution:
    """Computes `conv(leaky_relu(x)) + bias`, with zeros around `x` so that it keeps its length."""

    def __init__(self, kernel: np.ndarray, bias: float, slope: float) -> None:
        """`kernel` is [in_channels, taps]."""
        self._weights = pad_channels(kernel.T)
        self._bias = np.float32(bias)
        self._slope = slope

    def apply(self, x: np.ndarray) -> np.ndarray:
        """Returns a sample for each row of `x`."""
        taps, channels = self._weights.shape
        check_array(x, (len(x), channels))
        y = np.empty(len(x) + taps - 1, np.float32)
        run = _compiled(taps, channels, self._slope)
        run(x.ctypes.data, self._weights.ctypes.data, y.ctypes.data, len(x))
        return y[taps // 2 :][: len(x)] + self._bias


@cache
def _compiled(taps: int, channels: int, slope: float) -> Callable[..., None]:
    description = f"mono convolution {taps} {channels} {slope}"
    object_code = PROCESSOR.compile_cached(description, partial(source, taps, channels, slope))
    return PROCESSOR.load(object_code, "mono", 4)


def source(taps: int, channels: int, slope: float) -> str:
    """The kernel. It writes every sum that any row has a part in: `taps - 1` more than rows."""
    code = Code(ir.Module(), "mono", [POINTER, POINTER, POINTER, I64])
    *pointers, raw_length = code.function.args
    x, weights, y = [Array(code, pointer, F32) for pointer in pointers]
    length = Value(code, raw_length)

    # Each row adds to the sums of the next `taps` samples, and so completes the first of them.
    zeros = code.zeros(lanes=LANES)
    unfinished = [Variable(zeros) for _ in range(taps - 1)]
    for row in code.range(0, length):
        sums = [*(total.value for total in unfinished), zeros]
        for at in range(0, channels, LANES):
            inputs = x + row * channels + at
            (inputs + _PREFETCH_FLOATS).prefetch()
            value = inputs.vector(0, LANES)
            value = value.max(value * slope)
            for index, tap in enumerate(reversed(range(taps))):
                sums[index] = value.fma(weights.vector(tap * channels + at, LANES), sums[index])
        y[row] = sums[0].reduce(add)
        for total, later in zip(unfinished, sums[1:], strict=True):
            total.value = later
    for index, total in enumerate(unfinished):
        y[length + index] = total.value.reduce(add)
    return code.finish()
