"""Float weights to 8 bits, with no calibration text.

Outlier channels would waste those bits. So channels are rescaled to even them out, and both sides
of each product are rotated by a Hadamard matrix, which spreads what is left. Neither changes the
product.
"""

import functools
import math

import numpy as np

from omni_serve.loading.onnx.builder import CONTRIB, Builder

LARGEST_ACTIVATION = 100
"""Activations are stored unsigned, as 0 to twice this."""
_LARGEST_PAIR = (2**15 - 1) // (2 * LARGEST_ACTIVATION) - 1  # rounding can add one


class Int8(Builder):
    """Products of [rows, inputs] values with [outputs, inputs] matrices.

    Weights have a scale per output and activations one per row, so no request's numbers touch
    another's.
    """

    def linear(self, x: str, matrix: np.ndarray) -> str:
        width = matrix.shape[1]
        block = block_for(width)
        x = self.op("Reshape", x, self.ints(-1, block))
        x = self.op("MatMul", x, self._once(hadamard(block)))
        return self.rotated(self.op("Reshape", x, self.ints(-1, width)), rotate(matrix, block))

    def rotated(self, x: str, matrix: np.ndarray) -> str:
        """For sides that are rotated already."""
        signed, scales = codes(matrix)
        top = LARGEST_ACTIVATION
        step, zero = self.scalar(np.float32(1 / top)), self.scalar(np.uint8(top))
        factors = self.weight(signed), step, self.weight(scales), zero
        peak = self.op("ReduceMax", self.op("Abs", x), axes=[1])
        x = self.op("QuantizeLinear", self.op("Div", x, peak), step, zero)
        y = self.op("MatMulIntegerToFloat", x, *factors, domain=CONTRIB)
        return self.op("Mul", y, peak)

    def biased(self, x: str, bias: np.ndarray) -> str:
        return self.op("Add", x, self.weight(bias)) if bias.any() else x


@functools.cache
def hadamard(size: int) -> np.ndarray:
    if size == 1:
        return np.ones((1, 1), np.float32)
    half = hadamard(size // 2)
    return np.block([[half, half], [half, -half]]) / np.float32(math.sqrt(2))


def block_for(width: int) -> int:
    return math.gcd(width, 64)


def rotate(matrix: np.ndarray, block: int) -> np.ndarray:
    """Each run of `block` columns."""
    return (matrix.reshape(-1, block) @ hadamard(block)).reshape(matrix.shape)


def norms(matrix: np.ndarray, gains: np.ndarray | None = None) -> np.ndarray:
    """Each row's length, with the columns scaled by `gains`."""
    scaled = matrix if gains is None else matrix * gains
    return np.sqrt(np.einsum("ij,ij->i", scaled, scaled))


def balance(inputs: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """What to divide inputs and multiply columns by, given their sizes, to make those equal."""
    tiny = np.float32(1e-4)  # a dead channel must not get an infinite factor
    inputs, columns = (sizes / max(sizes.mean(), 1e-30) + tiny for sizes in (inputs, columns))
    return np.sqrt(inputs / columns)


def codes(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Signed codes as [inputs, outputs], and a scale for each output. `matrix` is changed.

    Unsigned activations by signed weights is the product that VNNI, AMX and ARM's dot products
    run, and the faster kind in plain AVX2 too. There, though, each pair of adjacent products is
    summed in 16 bits, which saturate. So activations give up a third of a bit, and the scale
    bounds each pair of weights, which costs them less. The sums are then exact on every CPU.
    """
    pairs = matrix[:, 0:-1:2] + matrix[:, 1::2]
    scales = np.maximum(_peaks(matrix) / 127, _peaks(pairs) / _LARGEST_PAIR)
    matrix /= scales[:, None]
    return np.rint(matrix, out=matrix).astype(np.int8).T, scales


def _peaks(matrix: np.ndarray) -> np.ndarray:
    return np.maximum(matrix.max(axis=1, initial=1e-30), -matrix.min(axis=1, initial=0))
