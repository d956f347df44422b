"""Convolutions of [time, channels] tensors as matrix products, with few multiplications.

Winograd's method cuts time into tiles. A kernel of `k` taps then makes a tile of `m` rows with
`m + k - 1` products instead of `m * k`, between two cheap transforms. The result differs from the
plain sum only by rounding: a few millionths of the signal with the points below.
"""

import math

import numpy as np

from omni_serve.loading.onnx.builder import Builder

END = 2**62
"""As the end of a slice: all that there is."""
POINTS = (0, 1, -1, 2, -2, 1 / 2, -1 / 2, 4 / 3, -4 / 3, 3 / 4, -3 / 4)
"""Where the polynomials are evaluated, with infinity. More of them would round much worse."""
MOST_TAPS = 7
"""A wider kernel is cut into parts, which act as more channels."""

Transforms = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For the input, the kernel and the output: `out @ ((kernel @ g) * (input @ x))` is `g` slid
along `x`."""


def tiling(width: int, long: bool) -> tuple[int, int, int]:
    """A kernel's parts, the taps of each, and the rows of a tile.

    Larger tiles need more weights, which a short signal would read for too few rows.
    """
    parts = math.ceil(width / MOST_TAPS)
    return parts, math.ceil(width / parts), 6 if long else 4


def winograd(tile: int, taps: int) -> Transforms:
    """Polynomial multiplication by evaluation, transposed."""
    size = tile + taps - 1

    def evaluation(terms: int) -> np.ndarray:
        finite = np.vander(POINTS[: size - 1], terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    return np.linalg.inv(evaluation(size)).T, evaluation(taps), evaluation(tile).T


class Convolutions(Builder):
    """Kernels are [outputs, inputs, taps]. Nothing is padded, so a result is shorter than `x`."""

    def product(self, x: str, kernel: np.ndarray, bias: np.ndarray) -> str:
        """The plain way, which is the fastest for one or two taps."""
        if (taps := kernel.shape[2]) > 1:
            bounds = [(self.ints(n), self.ints(n + 1 - taps or END)) for n in range(taps)]
            x = self.op("Concat", *(self.op("Slice", x, *rows) for rows in bounds), axis=1)
        matrix = kernel.transpose(2, 1, 0).reshape(-1, len(kernel))
        return self.op("Gemm", x, self.weight(matrix), self.weight(bias))

    def convolve(
        self, x: str, kernel: np.ndarray, bias: np.ndarray, dilation: int = 1, long: bool = False
    ) -> str:
        """`long` says that `x` will have hundreds of rows, not tens."""
        if kernel.shape[2] == 1:
            return self.product(x, kernel, bias)
        _, taps, tile = tiling(kernel.shape[2], long)
        return self.tiled(x, kernel, bias, dilation, winograd(tile, taps), long)

    def tiled(
        self,
        x: str,
        kernel: np.ndarray,
        bias: np.ndarray,
        dilation: int,
        by: Transforms,
        long: bool,
    ) -> str:
        (outputs, inputs, width), (into, for_kernel, back) = kernel.shape, by
        span, taps, tile = into.shape[1], for_kernel.shape[1], len(back)
        parts = math.ceil(width / taps)
        kernel = np.pad(kernel, [(0, 0), (0, 0), (0, parts * taps - width)])
        by_tap = kernel.reshape(outputs, inputs, parts, taps).transpose(3, 2, 1, 0)

        rows = self.count_rows(x)
        length = self.op("Sub", rows, self.ints(dilation * (width - 1)))
        # [point, tile, phase, part]: with a dilation, each phase of time has its own tiles.
        point, phase, part = np.ix_(range(span), range(dilation), range(parts))
        offsets = (dilation * (point + taps * part) + phase)[:, None].astype(np.int64)
        bounds = self.scalar(np.int64(0)), self.op("Squeeze", length)
        starts = self.op("Range", *bounds, self.scalar(np.int64(tile * dilation)))
        indices = self.op(
            "Add", self.op("Reshape", starts, self.ints(-1, 1, 1)), self.weight(offsets)
        )
        # The last tiles overhang. What they make of the repeated row is cut off below.
        indices = self.op("Min", indices, self.op("Sub", rows, self.ints(1)))

        x = self._transform(into, self.op("Gather", x, indices))
        x = self._products(x, for_kernel, by_tap.reshape(taps, -1, outputs), long)
        x = self.op("Reshape", self._transform(back, x), self.ints(tile, -1, dilation * outputs))
        x = self.op("Reshape", self.op("Transpose", x, perm=[1, 0, 2]), self.ints(-1, outputs))
        return self.op("Add", self.op("Slice", x, self.ints(0), length), self.weight(bias))

    def count_rows(self, x: str) -> str:
        return self.op("Slice", self.op("Shape", x), self.ints(0), self.ints(1))

    def _transform(self, matrix: np.ndarray, x: str) -> str:
        x = self.op("Reshape", x, self.ints(matrix.shape[1], -1))
        return self.op("MatMul", self.weight(matrix.astype(np.float32)), x)

    def _products(self, x: str, for_kernel: np.ndarray, by_tap: np.ndarray, long: bool) -> str:
        """ONNX Runtime packs a lone matrix once, and a stack of them at every run. That costs
        less than splitting `x` only if it is long."""
        size, inputs = len(for_kernel), by_tap.shape[1]
        matrices = np.tensordot(for_kernel, by_tap, 1).astype(np.float32)
        if long:
            x = self.op("Reshape", x, self.ints(size, -1, inputs))
            return self.op("MatMul", x, self.weight(matrices))
        each = self.ops("Split", size, self.op("Reshape", x, self.ints(-1, inputs)), axis=0)
        made = [self.op("MatMul", a, self.weight(b)) for a, b in zip(each, matrices, strict=True)]
        return self.op("Concat", *made, axis=0)
