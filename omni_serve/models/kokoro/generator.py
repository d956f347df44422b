"""Kokoro's generator, written anew from the graph's weights: features and a source in, samples out.

Two stages each stretch time, add what they make of the source's spectrum, and run three residual
blocks side by side. All arrays are [time, channels].
"""

from typing import NamedTuple

import numpy as np

from omni_serve.kernels.convolution import Convolution, Signal, padded
from omni_serve.kernels.tiles import Fourier, Winograd
from omni_serve.models.kokoro.engine import FRAME
from omni_serve.models.kokoro.graph import Graph, Norm
from omni_serve.models.kokoro.spectrum import BINS, HOP, WINDOW, Spectrum

_STRETCH = (10, 6)
_ROWS = (2 * _STRETCH[0], FRAME // HOP)
"""A frame's rows in each stage."""

Statistics = dict[Convolution, tuple[np.ndarray, np.ndarray]]
"""For each normalised convolution, the mean and variance of its input."""


class _Run(NamedTuple):
    style: np.ndarray
    statistics: Statistics
    threads: int


class _Layer:
    """Adaptive instance normalisation, Snake and a convolution that keeps the length."""

    def __init__(self, graph: Graph, block: str, half: int, n: int, exact: bool) -> None:
        name = f"{block}/convs{half}.{n}/Conv"
        kernel, bias = graph.weights(name)
        taps, dilation = kernel.shape[2], graph.dilation(name)
        tiling = Winograd(8, taps) if taps == 3 else Fourier(32, taps)
        alpha = graph.named(f"{block}.alpha{half}.{n}").ravel()
        pad = dilation * (taps // 2)
        self.convolve = Convolution(kernel, bias, tiling, pad, dilation, alpha, exact=exact)
        self._norm = Norm(graph, f"{block}/adain{half}.{n}")

    def __call__(self, x: Signal, run: _Run, plus: list[np.ndarray]) -> Signal:
        mean, variance = run.statistics.setdefault(self.convolve, (x.mean, x.variance))
        scale, shift = self._norm(mean, variance, run.style)
        return self.convolve(x.rows, run.threads, scale, shift, plus)


class _Block:
    def __init__(self, graph: Graph, name: str, exact: bool) -> None:
        self.pairs = [[_Layer(graph, name, half, n, exact) for half in (1, 2)] for n in range(3)]

    def __call__(self, x: Signal, run: _Run, plus: list[np.ndarray]) -> Signal:
        for pair in self.pairs:
            first, second = pair
            x = second(first(x, run, []), run, [x.rows, *(plus if pair is self.pairs[-1] else [])])
        return x


class _Stage:
    def __init__(self, graph: Graph, n: int, exact: bool) -> None:
        self.noise = _Block(graph, f"generator/noise_res.{n}", exact)
        self.blocks = [_Block(graph, f"generator/resblocks.{3 * n + k}", exact) for k in range(3)]

    def __call__(self, stretched: np.ndarray, source: Signal, run: _Run) -> np.ndarray:
        """Three times the stage's output."""
        x = self.noise(source, run, [stretched])
        total: list[np.ndarray] = []
        for block in self.blocks:
            total = [block(x, run, total).rows]
        return total[0]


class Generator:
    """What reads the source or writes the samples is float32, even if the rest is not `exact`."""

    def __init__(self, graph: Graph, exact: bool) -> None:
        self._spectrum = Spectrum(graph.input("generator/STFT", 2))
        self._stages = [_Stage(graph, n, exact) for n in range(2)]
        self._ups = [
            _transposed(
                *graph.weights(f"generator/ups.{n}/ConvTranspose"), stride, span, 0.1, exact
            )
            for n, (stride, span) in enumerate(zip(_STRETCH, (3, 7), strict=True))
        ]
        # A stride of 6 is a stride of 1 over rows of six.
        kernel, bias = graph.weights("generator/noise_convs.0/Conv")
        kernel = np.pad(kernel, [(0, 0), (0, padded(2 * BINS) - 2 * BINS), (0, 0)])
        kernel = kernel.reshape(len(kernel), -1, 2, 6).transpose(0, 3, 1, 2)
        self._coarse = Convolution(kernel.reshape(len(kernel), -1, 2), bias, Winograd(3, 2))
        self._fine = Convolution(*graph.weights("generator/noise_convs.1/Conv"), Winograd(1, 1))
        self._post = Convolution(
            *graph.weights("generator/conv_post/Conv"), Fourier(16, 7), pad=3, slope=0.01
        )
        basis = graph.input("generator/istft/stft/ConvTranspose", 1)
        self._overlap = _transposed(basis * (WINDOW / HOP), np.zeros(1), HOP, 5)
        self._first_sums = graph.named("generator/stft.istft.stft.window_sum")[WINDOW // 2 :]

    def __call__(
        self,
        features: np.ndarray,
        source: np.ndarray,
        style: np.ndarray,
        statistics: Statistics,
        threads: int = 1,
        wanted: slice = slice(None),
    ) -> np.ndarray:
        """It uses the `statistics` that it is given, and adds those that it has to measure."""
        run = _Run(style, statistics, threads)
        spectrum = self._spectrum(source.ravel(), threads)
        x = self._ups[0](np.concatenate(features), threads).rows.reshape(-1, 256)[5:-5]
        sixes = np.pad(spectrum, [(3, 2), (0, 0)]).reshape(len(x) + 1, -1)
        x = self._stages[0](x, self._coarse(sixes, threads), run)

        start, stop, _ = wanted.indices(len(source))
        first, last = max(0, start - 1), min(len(source), stop + 1)
        x = self._ups[1](x[first * _ROWS[0] : last * _ROWS[0]], threads, scale=1 / 3).rows
        x = x.reshape(-1, 128)[2:-3]
        x[0] = x[2]  # one more row, by reflection
        spectrum = spectrum[first * _ROWS[1] : last * _ROWS[1] + 1]
        x = self._stages[1](x, self._fine(spectrum, threads), run)

        x = self._post(x, threads, scale=1 / 3).rows
        size, phase = np.exp(x[:, :BINS].copy()), np.sin(x[:, BINS : 2 * BINS].copy())
        x[:, :BINS], x[:, BINS : 2 * BINS] = size * np.cos(phase), size * np.sin(phase)
        audio = self._overlap(x, threads).rows[:, :HOP].ravel()[WINDOW // 2 : -WINDOW // 2]
        audio[: WINDOW // 2] /= self._first_sums  # the graph evens out its first window alone
        return audio[(start - first) * FRAME : (stop - first) * FRAME]


def _transposed(
    kernel: np.ndarray,
    bias: np.ndarray,
    stride: int,
    span: int,
    slope: float = 1.0,
    exact: bool = True,
) -> Convolution:
    """A transposed convolution as a plain one, each of whose rows holds `stride` rows."""
    inputs, outputs, width = kernel.shape
    taps = width // stride
    kernel = kernel.reshape(inputs, outputs, taps, stride)[:, :, ::-1].transpose(3, 1, 0, 2)
    kernel, bias = kernel.reshape(-1, inputs, taps), np.tile(bias, stride)
    return Convolution(kernel, bias, Winograd(span, taps), pad=taps - 1, slope=slope, exact=exact)
