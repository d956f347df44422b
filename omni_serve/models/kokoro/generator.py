"""Kokoro's generator, an iSTFTNet, built on our kernels from the graph's weights.

It turns the decoder's features and a source signal into samples. Two stages each upsample, add
what they make of the source's spectrum, and run three residual blocks side by side. An inverse
short-time Fourier transform then gives the samples. All arrays are [time, channels].
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from omni_serve.kernels.convolution import (
    Convolution,
    Signal,
    padded_channels,
    parallel_for_each,
    transposed_as_plain,
)
from omni_serve.kernels.tiles import Fourier, Winograd
from omni_serve.loading.onnx.builder import GraphBuilder, float_value_info
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.kokoro.engine import FRAME_SAMPLES
from omni_serve.models.kokoro.graph import AdaIN, KokoroGraph

_FFT_SIZE = 20
_HOP_LENGTH = 5
_BINS = _FFT_SIZE // 2 + 1
_STFT_BATCH = 512
"""How many windows one thread transforms at a time."""

_FIRST_STRIDE = 10
_SECOND_STRIDE = 6
_FIRST_ROWS_PER_FRAME = 2 * _FIRST_STRIDE
_SECOND_ROWS_PER_FRAME = _FIRST_ROWS_PER_FRAME * _SECOND_STRIDE
_BLOCKS_PER_STAGE = 3

NormStatistics = dict[Convolution, tuple[np.ndarray, np.ndarray]]
"""For each convolution whose input is normalised, the mean and the variance of that input."""


class _ForwardContext(NamedTuple):
    style: np.ndarray
    statistics: NormStatistics
    threads: int


class _AdaINSnakeConv:
    """Adaptive instance normalisation, Snake, and a convolution that keeps the length."""

    def __init__(self, graph: KokoroGraph, block: str, suffix: str, float32: bool) -> None:
        name = f"{block}/convs{suffix}/Conv"
        kernel, bias = graph.weight_and_bias(name)
        taps = kernel.shape[2]
        dilation = graph.dilation(name)
        tiling = Winograd(8, taps) if taps == 3 else Fourier(32, taps)
        alpha = graph.named_weight(f"{block}.alpha{suffix}").ravel()
        pad = dilation * (taps // 2)
        self._conv = Convolution(kernel, bias, tiling, pad, dilation, alpha, exact=float32)
        self._norm = AdaIN(graph, f"{block}/adain{suffix}")

    def __call__(
        self, x: Signal, context: _ForwardContext, addends: Sequence[np.ndarray] = ()
    ) -> Signal:
        mean, variance = context.statistics.setdefault(self._conv, (x.mean, x.variance))
        scale, shift = self._norm(mean, variance, context.style)
        return self._conv(x.rows, context.threads, scale, shift, addends)


class _SnakeResBlock:
    """Three pairs of layers, each pair with a residual connection."""

    def __init__(self, graph: KokoroGraph, name: str, float32: bool) -> None:
        self._pairs = []
        for index in range(3):
            first = _AdaINSnakeConv(graph, name, f"1.{index}", float32)
            second = _AdaINSnakeConv(graph, name, f"2.{index}", float32)
            self._pairs.append((first, second))

    def __call__(
        self, x: Signal, context: _ForwardContext, addends: Sequence[np.ndarray] = ()
    ) -> Signal:
        """The last convolution adds `addends` to the result, which saves a pass over memory."""
        for first, second in self._pairs[:-1]:
            x = second(first(x, context), context, [x.rows])
        first, second = self._pairs[-1]
        return second(first(x, context), context, [x.rows, *addends])


class _GeneratorStage:
    """What follows one upsampling."""

    def __init__(self, graph: KokoroGraph, index: int, float32: bool) -> None:
        self._source_block = _SnakeResBlock(graph, f"generator/noise_res.{index}", float32)
        numbers = range(index * _BLOCKS_PER_STAGE, (index + 1) * _BLOCKS_PER_STAGE)
        self._blocks = [_SnakeResBlock(graph, f"generator/resblocks.{n}", float32) for n in numbers]

    def __call__(
        self, upsampled: np.ndarray, source: Signal, context: _ForwardContext
    ) -> np.ndarray:
        """Return the sum of the blocks. The next convolution scales it to their mean."""
        x = self._source_block(source, context, [upsampled])
        total = self._blocks[0](x, context).rows
        for block in self._blocks[1:]:
            total = block(x, context, [total]).rows
        return total


class _SourceStft:
    """The short-time spectrum of the source signal.

    The generator reads the phase even of bins that hold nothing but rounding errors. So only ONNX
    Runtime's own transform, slow as it is, gives the audio of the original graph.
    """

    def __init__(self, window: np.ndarray) -> None:
        builder = GraphBuilder()
        step = builder.scalar(np.int64(_FFT_SIZE))
        output = builder.op("STFT", "x", step, builder.weight(window))
        self._session = open_session(
            builder.assemble([float_value_info("x")], [float_value_info(output)])
        )

    def __call__(self, source: np.ndarray, threads: int) -> np.ndarray:
        """Return a row for each hop: the bins' magnitudes, and then their phases."""
        centred = np.pad(source, _FFT_SIZE // 2, "reflect")
        windows = sliding_window_view(centred, _FFT_SIZE)[::_HOP_LENGTH]
        # Where the voice rests the source is flat, and a window equals the one before it.
        is_new = np.r_[True, (windows[1:] != windows[:-1]).any(axis=1)]
        windows = windows[is_new]
        rows = np.zeros((len(windows), padded_channels(2 * _BINS)), np.float32)

        def transform(start: int) -> None:
            batch = slice(start, start + _STFT_BATCH)
            (spectrum,) = self._session.run(None, {"x": windows[batch].reshape(1, -1, 1)})
            real, imaginary = spectrum[0].transpose(2, 0, 1)
            rows[batch, :_BINS] = np.sqrt(real**2 + imaginary**2)
            phase = np.abs(np.arctan2(imaginary, real))
            rows[batch, _BINS : 2 * _BINS] = np.where(imaginary > 0, phase, -phase)

        parallel_for_each(transform, range(0, len(windows), _STFT_BATCH), threads)
        return rows[np.cumsum(is_new) - 1]


class KokoroGenerator:
    def __init__(self, graph: KokoroGraph, float32: bool) -> None:
        """Without `float32`, it multiplies in int16 on processors where that is faster.

        The layers that read the source or write the samples are always in float32.
        """
        self._stft = _SourceStft(graph.node_input("generator/STFT", 2))
        self._first_stage = _GeneratorStage(graph, 0, float32)
        self._second_stage = _GeneratorStage(graph, 1, float32)

        kernel, bias = graph.weight_and_bias("generator/ups.0/ConvTranspose")
        self._first_upsample = _conv_transpose(
            kernel, bias, _FIRST_STRIDE, tile=3, slope=0.1, float32=float32
        )
        kernel, bias = graph.weight_and_bias("generator/ups.1/ConvTranspose")
        self._second_upsample = _conv_transpose(
            kernel, bias, _SECOND_STRIDE, tile=7, slope=0.1, float32=float32
        )

        # This layer has a stride of six, which is a stride of one over rows of six hops each.
        kernel, bias = graph.weight_and_bias("generator/noise_convs.0/Conv")
        outputs = len(kernel)
        kernel = np.pad(kernel, [(0, 0), (0, padded_channels(2 * _BINS) - 2 * _BINS), (0, 0)])
        kernel = kernel.reshape(outputs, -1, 2, _SECOND_STRIDE).transpose(0, 3, 1, 2)
        self._first_source_conv = Convolution(kernel.reshape(outputs, -1, 2), bias, Winograd(3, 2))
        kernel, bias = graph.weight_and_bias("generator/noise_convs.1/Conv")
        self._second_source_conv = Convolution(kernel, bias, Winograd(1, 1))

        kernel, bias = graph.weight_and_bias("generator/conv_post/Conv")
        self._post_conv = Convolution(kernel, bias, Fourier(16, 7), pad=3, slope=0.01)
        basis = graph.node_input("generator/istft/stft/ConvTranspose", 1)
        basis = basis * (_FFT_SIZE / _HOP_LENGTH)
        self._overlap_add = _conv_transpose(basis, np.zeros(1), _HOP_LENGTH, tile=5)
        window_sums = graph.named_weight("generator/stft.istft.stft.window_sum")
        self._first_window_sums = window_sums[_FFT_SIZE // 2 :]
        # The module that makes the source signal runs with the encoder.
        graph.check_all_read(r"generator/(?!m_source/)")

    def __call__(
        self,
        features: np.ndarray,
        source: np.ndarray,
        style: np.ndarray,
        statistics: NormStatistics,
        threads: int = 1,
        wanted: slice = slice(None),
    ) -> np.ndarray:
        """Return the samples of the `wanted` frames. The other frames serve as context.

        `features` is [frames, 2, channels] and `source` is [frames, samples]. Layers normalise with
        the `statistics` that they find there, and otherwise measure their input and add that.
        """
        context = _ForwardContext(style, statistics, threads)
        spectrum = self._stft(source.ravel(), threads)

        x = self._first_upsample(np.concatenate(features), threads).rows
        x = x.reshape(-1, 256)[5:-5]
        grouped_spectrum = np.pad(spectrum, [(3, 2), (0, 0)]).reshape(len(x) + 1, -1)
        x = self._first_stage(x, self._first_source_conv(grouped_spectrum, threads), context)

        # The second stage is most of the work, and needs only one frame of context on each side.
        start, stop, _ = wanted.indices(len(source))
        context_start = max(0, start - 1)
        context_stop = min(len(source), stop + 1)
        x = x[context_start * _FIRST_ROWS_PER_FRAME : context_stop * _FIRST_ROWS_PER_FRAME]
        first_hop = context_start * _SECOND_ROWS_PER_FRAME
        last_hop = context_stop * _SECOND_ROWS_PER_FRAME
        spectrum = spectrum[first_hop : last_hop + 1]

        x = self._second_upsample(x, threads, scale=1 / _BLOCKS_PER_STAGE).rows
        x = x.reshape(-1, 128)[2:-3]
        # The model pads one row onto the start, by reflection.
        x[0] = x[2]
        x = self._second_stage(x, self._second_source_conv(spectrum, threads), context)

        x = self._post_conv(x, threads, scale=1 / _BLOCKS_PER_STAGE).rows
        audio = self._inverse_stft(x, threads)
        return audio[
            (start - context_start) * FRAME_SAMPLES : (stop - context_start) * FRAME_SAMPLES
        ]

    def _inverse_stft(self, x: np.ndarray, threads: int) -> np.ndarray:
        """Turn the last layer's output, which is overwritten, into samples."""
        # numpy's vectorised functions are fast only on contiguous arrays, hence the copies.
        magnitude = np.exp(x[:, :_BINS].copy())
        phase = np.sin(x[:, _BINS : 2 * _BINS].copy())
        x[:, :_BINS] = magnitude * np.cos(phase)
        x[:, _BINS : 2 * _BINS] = magnitude * np.sin(phase)
        audio = self._overlap_add(x, threads).rows[:, :_HOP_LENGTH].ravel()
        half_window = _FFT_SIZE // 2
        audio = audio[half_window:-half_window]
        # The exported graph divides by the windows' sum only within the first window.
        audio[:half_window] /= self._first_window_sums
        return audio


def _conv_transpose(
    kernel: np.ndarray,
    bias: np.ndarray,
    stride: int,
    tile: int,
    slope: float = 1.0,
    float32: bool = True,
) -> Convolution:
    """A transposed convolution as a plain one, each of whose output rows holds `stride` rows."""
    kernel, bias = transposed_as_plain(kernel, bias, stride)
    taps = kernel.shape[2]
    return Convolution(kernel, bias, Winograd(tile, taps), pad=taps - 1, slope=slope, exact=float32)
