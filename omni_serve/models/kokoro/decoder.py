"""Kokoro's decoder, written anew from the graph's weights: it makes the generator's features."""

from functools import partial

import numpy as np

from omni_serve.kernels.convolution import Convolution, widened
from omni_serve.kernels.tiles import Winograd
from omni_serve.models.kokoro.graph import Graph, Norm

_SLOPE = 0.2
_TILES = Winograd(6, 3)
"""Larger tiles need more weights, which a sentence would read for too few rows."""


class _Block:
    """Two convolutions beside a shortcut. The last block doubles the rows."""

    def __init__(self, graph: Graph, name: str, doubles: bool, exact: bool) -> None:
        convolution = partial(Convolution, exact=exact)
        self._norms = [Norm(graph, f"{name}/norm{n}") for n in (1, 2)]
        self._pool = graph.weights(f"{name}/pool/ConvTranspose") if doubles else None
        kernel, bias = graph.weights(f"{name}/conv1/Conv")
        self._first = convolution(kernel, bias, _TILES, pad=1, slope=1 if doubles else _SLOPE)
        kernel, bias = graph.weights(f"{name}/conv2/Conv")
        self._second = convolution(kernel / 2**0.5, bias / 2**0.5, _TILES, pad=1, slope=_SLOPE)
        kernel = graph.input(f"{name}/conv1x1/Conv", 1)
        self._shortcut = convolution(kernel / 2**0.5, np.zeros(len(kernel)), Winograd(1, 1))

    def __call__(self, x: np.ndarray, style: np.ndarray, threads: int) -> np.ndarray:
        scale, shift = self._norms[0](x.mean(axis=0), x.var(axis=0), style)
        rows = widened(x)
        shortcut = self._shortcut(rows, threads).rows
        if self._pool:
            x, shortcut = x * scale + shift, shortcut.repeat(2, axis=0)
            made = self._first(widened(_doubled(np.maximum(x, _SLOPE * x), *self._pool)), threads)
        else:
            made = self._first(rows, threads, widened(scale), widened(shift))
        scale, shift = self._norms[1](made.mean, made.variance, style)
        return self._second(made.rows, threads, scale, shift, [shortcut]).rows


class Decoder:
    def __init__(self, graph: Graph, exact: bool) -> None:
        self.first = _Block(graph, "encode", False, exact)
        self.others = [_Block(graph, f"decode.{n}", n == 3, exact) for n in range(4)]

    def __call__(
        self, encoded: np.ndarray, phonemes: np.ndarray, style: np.ndarray, threads: int
    ) -> np.ndarray:
        """A row for each frame in, and two out. `encoded` ends with the pitch and the energy."""
        x = self.first(encoded, style, threads)
        for block in self.others:
            x = block(np.hstack([x, phonemes, encoded[:, -2:]]), style, threads)
        return x


def _doubled(x: np.ndarray, kernel: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A transposed convolution of each channel by itself, with three taps and a stride of two."""
    before, here, after = kernel[:, 0].T.copy()
    pairs = np.stack([x * here, x * after], axis=1) + bias
    pairs[:-1, 1] += x[1:] * before
    return pairs.reshape(2 * len(x), -1)
