"""Ways to convolve a tile of rows with few products, between two cheap transforms.

`back(for_kernel() @ g * into(x))` is `g` slid along `x`. The transforms take lists of anything that
has arithmetic, so the same code computes with numbers and writes a kernel.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from omni_serve.backends.onnx.convolution import winograd

Complex = tuple[Any, Any]


@dataclass(frozen=True)
class Winograd:
    """The fewest products for a few taps. A span of more than 8 rows would round badly."""

    span: int
    taps: int

    def for_kernel(self) -> np.ndarray:
        return self._matrices()[1]

    def into(self, rows: list) -> list:
        return _times(self._matrices()[0], rows)

    def back(self, products: list) -> list:
        return _times(self._matrices()[2], products)

    def _matrices(self) -> tuple[np.ndarray, ...]:
        return winograd(self.span - self.taps + 1, self.taps)


@dataclass(frozen=True)
class Fourier:
    """With three real products for a complex one. 32 rows give 22 outputs of 11 taps for 47
    products, where the plain way takes 242. The span is a power of two."""

    span: int
    taps: int

    def for_kernel(self) -> np.ndarray:
        spectra = np.fft.rfft(np.eye(self.span, self.taps), axis=0).conj() / self.span
        threes = [
            part for z in spectra[1:-1] for part in (z.real, z.imag - z.real, z.real + z.imag)
        ]
        return np.array([spectra[0].real, spectra[-1].real, *threes])

    def into(self, rows: list) -> list:
        first, *others, last = _spectrum(rows)
        return [first[0], last[0], *(part for re, im in others for part in (re + im, re, im))]

    def back(self, products: list) -> list:
        first, last, *rest = products
        threes = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
        spectrum = [(first, 0), *((a - c, a + b) for a, b, c in threes), (last, 0)]
        return _signal(spectrum)[: self.span - self.taps + 1]


Tiling = Winograd | Fourier


def _times(matrix: np.ndarray, rows: list) -> list:
    return [sum(row * k for row, k in zip(rows, line, strict=True)) for line in matrix.tolist()]


def _turned(z: Complex, turns: float) -> Complex:
    cos, sin = math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns)
    return z[0] * cos - z[1] * sin, z[0] * sin + z[1] * cos


def _spectrum(x: list) -> list[Complex]:
    """As `np.fft.rfft`, by halves."""
    if len(x) == 1:
        return [(x[0], 0)]
    made = {}
    for k, (even, odd) in enumerate(zip(_spectrum(x[::2]), _spectrum(x[1::2]), strict=True)):
        re, im = _turned(odd, -k / len(x))
        made[len(x) // 2 - k] = even[0] - re, im - even[1]
        made[k] = even[0] + re, even[1] + im
    return [made[k] for k in sorted(made)]


def _signal(spectrum: list[Complex]) -> list:
    """As `np.fft.irfft`, times the length."""
    if not (half := len(spectrum) - 1):
        return [spectrum[0][0]]
    even, odd = [], []
    for k in range(half // 2 + 1):
        (a, b), (c, d) = spectrum[k], spectrum[half - k]
        even.append((a + c, b - d))
        odd.append(_turned((a - c, b + d), k / (2 * half)))
    return [x for pair in zip(_signal(even), _signal(odd), strict=True) for x in pair]
