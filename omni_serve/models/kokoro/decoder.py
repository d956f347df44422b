"""Kokoro's decoder, built on our kernels from the graph's weights. It makes the generator's input.

All arrays are [time, channels].
"""

import numpy as np

from omni_serve.kernels.convolution import Convolution, pad_channels
from omni_serve.kernels.tiles import Winograd
from omni_serve.models.kokoro.graph import AdaIN, KokoroGraph

_LEAKY_SLOPE = 0.2
_TILING = Winograd(6, 3)
"""Larger tiles need more weights, which a sentence would read for too few rows."""
_SQRT_2 = 2**0.5
"""The model divides each block's sum by this. Here it is folded into the weights."""


class _AdaINResBlock:
    """Two convolutions beside a shortcut. A block that upsamples doubles the number of rows."""

    def __init__(
        self, graph: KokoroGraph, name: str, float32: bool, upsamples: bool = False
    ) -> None:
        self._norm1 = AdaIN(graph, f"{name}/norm1")
        self._norm2 = AdaIN(graph, f"{name}/norm2")
        self._upsampler = None
        first_slope = _LEAKY_SLOPE
        if upsamples:
            self._upsampler = graph.weight_and_bias(f"{name}/pool/ConvTranspose")
            # The activation comes before the upsampling, so the convolution must apply none.
            first_slope = 1

        kernel, bias = graph.weight_and_bias(f"{name}/conv1/Conv")
        self._conv1 = Convolution(kernel, bias, _TILING, pad=1, slope=first_slope, exact=float32)
        kernel, bias = graph.weight_and_bias(f"{name}/conv2/Conv")
        self._conv2 = Convolution(
            kernel / _SQRT_2, bias / _SQRT_2, _TILING, pad=1, slope=_LEAKY_SLOPE, exact=float32
        )
        kernel = graph.node_input(f"{name}/conv1x1/Conv", 1)
        no_bias = np.zeros(len(kernel))
        self._shortcut = Convolution(kernel / _SQRT_2, no_bias, Winograd(1, 1), exact=float32)

    def __call__(self, x: np.ndarray, style: np.ndarray, threads: int) -> np.ndarray:
        scale, shift = self._norm1(x.mean(axis=0), x.var(axis=0), style)
        rows = pad_channels(x)
        shortcut = self._shortcut(rows, threads).rows
        if self._upsampler:
            shortcut = shortcut.repeat(2, axis=0)
            normalised = x * scale + shift
            activated = np.maximum(normalised, _LEAKY_SLOPE * normalised)
            hidden = self._conv1(pad_channels(_upsample(activated, *self._upsampler)), threads)
        else:
            hidden = self._conv1(rows, threads, pad_channels(scale), pad_channels(shift))
        scale, shift = self._norm2(hidden.mean, hidden.variance, style)
        return self._conv2(hidden.rows, threads, scale, shift, [shortcut]).rows


class KokoroDecoder:
    def __init__(self, graph: KokoroGraph, float32: bool) -> None:
        """Without `float32`, it multiplies in int16 on processors where that is faster."""
        self._first_block = _AdaINResBlock(graph, "encode", float32)
        self._blocks = [_AdaINResBlock(graph, f"decode.{index}", float32) for index in range(3)]
        self._blocks.append(_AdaINResBlock(graph, "decode.3", float32, upsamples=True))
        graph.check_all_read(r"encode/|decode\.")

    def __call__(
        self, encoded: np.ndarray, phoneme_features: np.ndarray, style: np.ndarray, threads: int
    ) -> np.ndarray:
        """Take a row for each frame, and return two."""
        pitch_and_energy = encoded[:, -2:]
        x = self._first_block(encoded, style, threads)
        for block in self._blocks:
            x = block(np.hstack([x, phoneme_features, pitch_and_energy]), style, threads)
        return x


def _upsample(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A depthwise transposed convolution, with three taps and a stride of two."""
    left_tap, middle_tap, right_tap = kernel[:, 0].T.copy()
    pairs = np.stack([x * middle_tap, x * right_tap], axis=1) + bias
    pairs[:-1, 1] += x[1:] * left_tap
    return pairs.reshape(2 * len(x), -1)
