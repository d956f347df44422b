"""Signals of few channels as [1, channels, 1, time], for ONNX Runtime's own 2-D convolutions.

With so few channels, Winograd's transforms cost what they save. The runtime convolves fastest in a
blocked memory layout of its own, and these methods emit only what lets it keep that layout.
"""

import numpy as np
from onnx import ValueInfoProto

from omni_serve.loading.onnx.builder import floats
from omni_serve.loading.onnx.convolution import Convolutions

MOST_CHANNELS = 32
BLOCK = 8
"""The fewest output channels that a convolution in that layout computes."""


class Images(Convolutions):
    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[ValueInfoProto] = []
        """Told that two images are equally long, the runtime adds one within a convolution."""
        self._sizes: dict[str, tuple[int, str]] = {}
        """An image's channels, and the rows that it came from, whose name stands for its length."""
        self._scaled: set[str] = set()
        self._leaky: dict[tuple[str, float], str] = {}

    def to_image(self, x: str, channels: int) -> str:
        image = self.op("Reshape", x, self.ints(1, 1, -1, channels))
        image = self._sized(self.op("Transpose", image, perm=[0, 3, 1, 2]), channels, x)
        return self._times(image, 1.0)

    def to_rows(self, x: str) -> str:
        return self._flat(x, self._sizes[x][0])

    def convolve_image(self, x: str, kernel: np.ndarray, bias: np.ndarray, dilation: int) -> str:
        pad = dilation * (kernel.shape[2] - 1) // 2
        weights = self.weight(kernel[:, :, None]), self.weight(bias)
        made = self.op("Conv", x, *weights, dilations=[1, dilation], pads=[0, pad] * 2)
        return self._sized(made, len(kernel), self._sizes[x][1])

    def to_samples(self, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
        """A convolution to one channel, as rows. It fills a block with neighbouring samples."""
        pad = kernel.shape[2] // 2
        shifted = [np.pad(kernel, [(0, 0), (0, 0), (n, BLOCK - 1 - n)]) for n in range(BLOCK)]
        weights = self.weight(np.concatenate(shifted)[:, :, None]), self.weight(bias.repeat(BLOCK))
        made = self.op("Conv", x, *weights, strides=[1, BLOCK], pads=[0, pad, 0, pad + BLOCK - 1])
        length = self.count_rows(self._sizes[x][1])
        return self.op("Slice", self._flat(made, 1), self.ints(0), length)

    def sum(self, a: str, b: str) -> str:
        return self._sized(self.op("Add", a, b), *self._sizes[a])

    def scaled(self, x: str, factor: float) -> str:
        self._scaled.add(made := self._times(x, factor))
        return made

    def leaky(self, x: str, alpha: float) -> str:
        """The layout survives a LeakyRelu only as part of a convolution that nothing else reads."""
        if (x, alpha) not in self._leaky:
            source = x if x in self._scaled else self._times(x, 1.0)
            made = self.op("LeakyRelu", source, alpha=alpha)
            self._leaky[x, alpha] = self._sized(made, *self._sizes[x])
        return self._leaky[x, alpha]

    def _times(self, x: str, factor: float) -> str:
        channels, time = self._sizes[x]
        factors = self.weight(np.full((channels, 1, 1, 1), factor, np.float32))
        return self._sized(self.op("Conv", x, factors, group=channels), channels, time)

    def _flat(self, x: str, channels: int) -> str:
        x = self.op("Transpose", x, perm=[0, 2, 3, 1])
        return self.op("Reshape", x, self.ints(-1, channels))

    def _sized(self, x: str, channels: int, time: str) -> str:
        self._sizes[x] = channels, time
        self.shapes.append(floats(x, [1, channels, 1, time]))
        return x
