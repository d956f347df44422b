"""Writes 1-D convolutions into an ONNX graph, in forms that run faster than its Conv operator.

Kernels are [outputs, inputs, taps], as in PyTorch.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import ValueInfoProto

from omni_serve.kernels.winograd import WinogradTransforms, winograd_transforms
from omni_serve.loading.onnx.builder import END, GraphBuilder, float_value_info

MAX_IMAGE_CHANNELS = 32
"""With more channels than this, Winograd's method is faster than convolving an image."""
_MAX_TAPS = 7
"""For Winograd's method, a wider kernel is cut into parts, which act as more input channels."""
_CHANNEL_BLOCK = 8
"""The fewest output channels that a convolution in the blocked layout computes."""


class Conv1dBuilder(GraphBuilder):
    """Convolves [time, channels] tensors by matrix products, with Winograd's few multiplications.

    Nothing is padded, so a result is shorter than its input.
    """

    def convolve(
        self, x: str, kernel: np.ndarray, bias: np.ndarray, dilation: int = 1, long: bool = False
    ) -> str:
        """`long` says that `x` will have hundreds of rows, and not tens."""
        width = kernel.shape[2]
        if width == 1:
            return self.convolve_directly(x, kernel, bias)
        num_parts = math.ceil(width / _MAX_TAPS)
        taps = math.ceil(width / num_parts)
        # Larger tiles need more weights, which a short signal would read for too few rows.
        tile = 6 if long else 4
        return self.tiled(x, kernel, bias, dilation, winograd_transforms(tile, taps), long)

    def convolve_directly(self, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
        """Convolve by one matrix product, which is the fastest way for one or two taps."""
        taps = kernel.shape[2]
        if taps > 1:
            ends = [*range(1 - taps, 0), END]
            shifted = [
                self.op("Slice", x, self.ints(start), self.ints(end))
                for start, end in enumerate(ends)
            ]
            x = self.op("Concat", *shifted, axis=1)
        matrix = kernel.transpose(2, 1, 0).reshape(-1, len(kernel))
        return self.op("Gemm", x, self.weight(matrix), self.weight(bias))

    def tiled(
        self,
        x: str,
        kernel: np.ndarray,
        bias: np.ndarray,
        dilation: int,
        transforms: WinogradTransforms,
        long: bool,
    ) -> str:
        """Convolve by Winograd's method."""
        outputs, inputs, width = kernel.shape
        num_points, taps = transforms.kernel.shape
        tile = len(transforms.output)
        num_parts = math.ceil(width / taps)
        kernel = np.pad(kernel, [(0, 0), (0, 0), (0, num_parts * taps - width)])
        by_tap = kernel.reshape(outputs, inputs, num_parts, taps).transpose(3, 2, 1, 0)
        matrices = np.tensordot(transforms.kernel, by_tap.reshape(taps, -1, outputs), 1)

        num_rows = self.count_rows(x)
        length = self.op("Sub", num_rows, self.ints(dilation * (width - 1)))
        # The indices are [point, tile, phase, part]. With a dilation, each phase of time has its
        # own tiles.
        point, phase, part = np.ix_(range(num_points), range(dilation), range(num_parts))
        offsets = (dilation * (point + taps * part) + phase)[:, None].astype(np.int64)
        zero = self.scalar(np.int64(0))
        tile_step = self.scalar(np.int64(tile * dilation))
        starts = self.op("Range", zero, self.op("Squeeze", length), tile_step)
        starts = self.op("Reshape", starts, self.ints(-1, 1, 1))
        indices = self.op("Add", starts, self.weight(offsets))
        # The last tiles overhang. What they make of the repeated last row is cut off below.
        indices = self.op("Min", indices, self.op("Sub", num_rows, self.ints(1)))

        x = self._transform(transforms.input, self.op("Gather", x, indices))
        x = self._multiply_points(x, matrices.astype(np.float32), long)
        x = self._transform(transforms.output, x)
        x = self.op("Reshape", x, self.ints(tile, -1, dilation * outputs))
        x = self.op("Transpose", x, perm=[1, 0, 2])
        x = self.op("Reshape", x, self.ints(-1, outputs))
        x = self.op("Slice", x, self.ints(0), length)
        return self.op("Add", x, self.weight(bias))

    def count_rows(self, x: str) -> str:
        return self.op("Slice", self.op("Shape", x), self.ints(0), self.ints(1))

    def _transform(self, matrix: np.ndarray, x: str) -> str:
        x = self.op("Reshape", x, self.ints(matrix.shape[1], -1))
        return self.op("MatMul", self.weight(matrix.astype(np.float32)), x)

    def _multiply_points(self, x: str, matrices: np.ndarray, long: bool) -> str:
        """Multiply the rows of each evaluation point by that point's matrix.

        ONNX Runtime packs a lone matrix once, but a stack of them at every run. That costs less
        than splitting `x` only if `x` is long.
        """
        num_points, inputs, _ = matrices.shape
        if long:
            x = self.op("Reshape", x, self.ints(num_points, -1, inputs))
            return self.op("MatMul", x, self.weight(matrices))
        x = self.op("Reshape", x, self.ints(-1, inputs))
        by_point = self.ops("Split", num_points, x, axis=0)
        products = [
            self.op("MatMul", rows, self.weight(matrix))
            for rows, matrix in zip(by_point, matrices, strict=True)
        ]
        return self.op("Concat", *products, axis=0)


class _ImageShape(NamedTuple):
    channels: int
    source: str
    """The [time, channels] value that the image came from, whose name stands for its length."""


class Conv2dBuilder(Conv1dBuilder):
    """Also convolves signals of few channels, for which Winograd's transforms cost what they save.

    Such a signal is kept as an image, [1, channels, 1, time], for ONNX Runtime's own 2-D
    convolutions. Those are fastest in a blocked memory layout of the runtime's own, and these
    methods emit only the operators that let it keep that layout.
    """

    def __init__(self) -> None:
        super().__init__()
        self.value_info: list[ValueInfoProto] = []
        """The images' shapes. If the runtime knows that two images are equally long, it fuses
        their sum into a convolution."""
        self._shapes: dict[str, _ImageShape] = {}
        self._scaled: set[str] = set()
        self._activations: dict[tuple[str, float], str] = {}

    def to_image(self, rows: str, channels: int) -> str:
        """Turn [time, channels] into an image."""
        image = self.op("Reshape", rows, self.ints(1, 1, -1, channels))
        image = self.op("Transpose", image, perm=[0, 3, 1, 2])
        self._declare(image, _ImageShape(channels, rows))
        return self._multiply(image, 1.0)

    def to_rows(self, image: str) -> str:
        """Turn an image into [time, channels]."""
        return self._flatten(image, self._shapes[image].channels)

    def convolve_image(
        self, image: str, kernel: np.ndarray, bias: np.ndarray, dilation: int
    ) -> str:
        """Convolve with padding that keeps the length."""
        pad = dilation * (kernel.shape[2] - 1) // 2
        weights = [self.weight(kernel[:, :, None]), self.weight(bias)]
        output = self.op("Conv", image, *weights, dilations=[1, dilation], pads=[0, pad, 0, pad])
        return self._declare(output, _ImageShape(len(kernel), self._shapes[image].source))

    def convolve_to_samples(self, image: str, kernel: np.ndarray, bias: np.ndarray) -> str:
        """Convolve to one channel, and return [time, 1].

        A whole block of channels is computed anyway, so it is filled with neighbouring samples.
        """
        block = _CHANNEL_BLOCK
        pad = kernel.shape[2] // 2
        shifted = [np.pad(kernel, [(0, 0), (0, 0), (n, block - 1 - n)]) for n in range(block)]
        block_kernel = np.concatenate(shifted)[:, :, None]
        weights = [self.weight(block_kernel), self.weight(bias.repeat(block))]
        pads = [0, pad, 0, pad + block - 1]
        output = self.op("Conv", image, *weights, strides=[1, block], pads=pads)
        length = self.count_rows(self._shapes[image].source)
        return self.op("Slice", self._flatten(output, 1), self.ints(0), length)

    def add_images(self, first: str, second: str) -> str:
        return self._declare(self.op("Add", first, second), self._shapes[first])

    def scale_image(self, image: str, factor: float) -> str:
        output = self._multiply(image, factor)
        self._scaled.add(output)
        return output

    def leaky_relu(self, image: str, alpha: float) -> str:
        """The layout survives a LeakyRelu only if it is fused into a convolution that nothing else
        reads, so one that changes nothing is put before it where needed."""
        if (image, alpha) not in self._activations:
            source = image if image in self._scaled else self._multiply(image, 1.0)
            output = self.op("LeakyRelu", source, alpha=alpha)
            self._activations[image, alpha] = self._declare(output, self._shapes[image])
        return self._activations[image, alpha]

    def _multiply(self, image: str, factor: float) -> str:
        """Multiply by a depthwise convolution, which keeps the layout where a Mul would not."""
        shape = self._shapes[image]
        factors = self.weight(np.full((shape.channels, 1, 1, 1), factor, np.float32))
        return self._declare(self.op("Conv", image, factors, group=shape.channels), shape)

    def _flatten(self, image: str, channels: int) -> str:
        channels_last = self.op("Transpose", image, perm=[0, 2, 3, 1])
        return self.op("Reshape", channels_last, self.ints(-1, channels))

    def _declare(self, image: str, shape: _ImageShape) -> str:
        self._shapes[image] = shape
        self.value_info.append(float_value_info(image, [1, shape.channels, 1, shape.source]))
        return image
