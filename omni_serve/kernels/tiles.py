"""Ways to convolve a tile of rows with few products, between two cheap transforms.

`back(for_kernel() @ g * into(x))` is `g` slid along `x`. `into` and `back` take and
give lists of vectors, and write the code that transforms them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from omni_serve.kernels.code import Value
from omni_serve.loading.onnx.convolution import winograd

Complex = tuple[Value | None, Value | None]
"""None is a zero, for which no code is written."""


@dataclass(frozen=True)
class Winograd:
    """The fewest products for a few taps. A span of more than 8 rows would round badly."""

    span: int
    taps: int

    def for_kernel(self) -> np.ndarray:
        return self._matrices()[1]

    def into(self, rows: list) -> list:
        return [_mix(rows, line) for line in self._matrices()[0].tolist()]

    def back(self, products: list) -> list:
        return [_mix(products, line) for line in self._matrices()[2].tolist()]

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
        return [first[0], last[0], *(part for z in others for part in (_mix(z, (1, 1)), *z))]

    def back(self, products: list) -> list:
        first, last, *rest = products
        threes = zip(rest[::3], rest[1::3], rest[2::3], strict=True)
        spectrum = [(first, None), *((a - c, a + b) for a, b, c in threes), (last, None)]
        return _signal(spectrum)[: self.span - self.taps + 1]


Tiling = Winograd | Fourier


def _mix(values: Sequence[Value | None], factors: Sequence[float]) -> Value | None:
    total = None
    for value, factor in zip(values, factors, strict=True):
        if value is not None and abs(factor) > 1e-12:
            total = value * factor if total is None else value.fma(factor, total)
    return total


def _turned(z: Complex, turns: float) -> Complex:
    cos, sin = math.cos(2 * math.pi * turns), math.sin(2 * math.pi * turns)
    return _mix(z, (cos, -sin)), _mix(z, (sin, cos))


def _spectrum(x: list) -> list[Complex]:
    """As `np.fft.rfft`, by halves."""
    if len(x) == 1:
        return [(x[0], None)]
    made = {}
    for k, (even, odd) in enumerate(zip(_spectrum(x[::2]), _spectrum(x[1::2]), strict=True)):
        real, imaginary = zip(even, _turned(odd, -k / len(x)), strict=True)
        made[len(x) // 2 - k] = _mix(real, (1, -1)), _mix(imaginary, (-1, 1))
        made[k] = _mix(real, (1, 1)), _mix(imaginary, (1, 1))
    return [made[k] for k in sorted(made)]


def _signal(spectrum: list[Complex]) -> list:
    """As `np.fft.irfft`, times the length."""
    if not (half := len(spectrum) - 1):
        return [spectrum[0][0]]
    even, odd = [], []
    for k in range(half // 2 + 1):
        real, imaginary = zip(spectrum[k], spectrum[half - k], strict=True)
        even.append((_mix(real, (1, 1)), _mix(imaginary, (1, -1))))
        odd.append(_turned((_mix(real, (1, -1)), _mix(imaginary, (1, 1))), k / (2 * half)))
    return [x for pair in zip(_signal(even), _signal(odd), strict=True) for x in pair]
