"""Writes the text encoder's convolutions into an ONNX graph, in forms that are faster than Conv.

Kernels are [outputs, inputs, taps], as in PyTorch.
"""

import numpy as np

from omni_serve.kernels.winograd import winograd_transforms
from omni_serve.loading.onnx.builder import END, GraphBuilder

TILE = 4
"""Larger tiles need more weights, which a sentence would read for too few rows."""
_MAX_TAPS = 7
"""Winograd's method would round badly with more taps than this."""


class Conv1dBuilder(GraphBuilder):
    """Convolves [time, channels] tensors by matrix products, with Winograd's few multiplications.

    Nothing is padded, so a result is shorter than its input.
    """

    def convolve(self, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
        if 1 < kernel.shape[2] <= _MAX_TAPS:
            return self._convolve_tiles(x, kernel, bias)
        return self._convolve_directly(x, kernel, bias)

    def _convolve_directly(self, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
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

    def _convolve_tiles(self, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
        outputs, _, taps = kernel.shape
        transforms = winograd_transforms(TILE, taps)
        matrices = np.tensordot(transforms.kernel, kernel.T, 1).astype(np.float32)

        num_rows = self.op("Slice", self.op("Shape", x), self.ints(0), self.ints(1))
        length = self.op("Sub", num_rows, self.ints(taps - 1))
        zero = self.scalar(np.int64(0))
        starts = self.op("Range", zero, self.op("Squeeze", length), self.scalar(np.int64(TILE)))
        points = np.arange(len(matrices), dtype=np.int64)[:, None]
        indices = self.op("Add", starts, self.weight(points))
        # The last tile overhangs. What it makes of the repeated last row is cut off below.
        indices = self.op("Min", indices, self.op("Sub", num_rows, self.ints(1)))

        x = self._transform(transforms.input, self.op("Gather", x, indices))
        x = self._transform(transforms.output, self._multiply_points(x, matrices))
        x = self.op("Reshape", x, self.ints(TILE, -1, outputs))
        x = self.op("Transpose", x, perm=[1, 0, 2])
        x = self.op("Reshape", x, self.ints(-1, outputs))
        x = self.op("Slice", x, self.ints(0), length)
        return self.op("Add", x, self.weight(bias))

    def _transform(self, matrix: np.ndarray, x: str) -> str:
        x = self.op("Reshape", x, self.ints(matrix.shape[1], -1))
        return self.op("MatMul", self.weight(matrix.astype(np.float32)), x)

    def _multiply_points(self, x: str, matrices: np.ndarray) -> str:
        """Multiply the rows of each evaluation point by that point's matrix.

        ONNX Runtime packs a lone matrix once, but a stack of them at every run.
        """
        num_points, inputs, _ = matrices.shape
        x = self.op("Reshape", x, self.ints(-1, inputs))
        by_point = self.ops("Split", num_points, x, axis=0)
        products = [
            self.op("MatMul", rows, self.weight(matrix))
            for rows, matrix in zip(by_point, matrices, strict=True)
        ]
        return self.op("Concat", *products, axis=0)
