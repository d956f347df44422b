"""Two ways to convolve a tile of rows with few products, between two cheap transforms.

For a filter `g` and a signal `x`, `transform_output(kernel_transform() @ g * transform_input(x))`
is `g` slid along `x`. The input and output transforms emit code, for lists of vectors.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from omni_serve.kernels.code import Value
from omni_serve.kernels.winograd import WinogradTransforms, winograd_transforms

_Real = Value | None
"""None is a zero, for which no code is emitted."""
_Complex = tuple[_Real, _Real]


@dataclass(frozen=True)
class Winograd:
    """Takes the fewest products for a few taps. A span of more than 8 rows would round badly."""

    span: int
    """The input rows of a tile."""
    taps: int

    def kernel_transform(self) -> np.ndarray:
        return self._transforms().kernel

    def transform_input(self, rows: Sequence[Value]) -> list[Value]:
        matrix = self._transforms().input.tolist()
        return _nonzero([_weighted_sum(rows, factors) for factors in matrix])

    def transform_output(self, products: Sequence[Value]) -> list[Value]:
        matrix = self._transforms().output.tolist()
        return _nonzero([_weighted_sum(products, factors) for factors in matrix])

    def _transforms(self) -> WinogradTransforms:
        return winograd_transforms(self.span - self.taps + 1, self.taps)


@dataclass(frozen=True)
class Fourier:
    """Multiplies spectra, with three real products for each complex one.

    A span of 32 rows gives 22 outputs of 11 taps for 47 products, where the plain sum takes 242.
    """

    span: int
    """The input rows of a tile, a power of two."""
    taps: int

    def kernel_transform(self) -> np.ndarray:
        spectra = np.fft.rfft(np.eye(self.span, self.taps), axis=0).conj() / self.span
        rows = [spectra[0].real, spectra[-1].real]
        for z in spectra[1:-1]:
            rows += [z.real, z.imag - z.real, z.real + z.imag]
        return np.array(rows)

    def transform_input(self, rows: Sequence[Value]) -> list[Value]:
        spectrum = _rfft(rows)
        # The first and the last frequency are real.
        points = [spectrum[0][0], spectrum[-1][0]]
        for real, imaginary in spectrum[1:-1]:
            points += [_weighted_sum((real, imaginary), (1, 1)), real, imaginary]
        return _nonzero(points)

    def transform_output(self, products: Sequence[Value]) -> list[Value]:
        spectrum: list[_Complex] = [(products[0], None)]
        for at in range(2, len(products), 3):
            of_sum, of_real, of_imaginary = products[at : at + 3]
            spectrum.append((of_sum - of_imaginary, of_sum + of_real))
        spectrum.append((products[1], None))
        return _nonzero(_irfft(spectrum)[: self.span - self.taps + 1])


@dataclass(frozen=True)
class Direct:
    """No tiles, but the plain sum. With few taps or channels, transforms cost what they save."""

    taps: int


Tiling = Winograd | Fourier


def _nonzero(values: Sequence[_Real]) -> list[Value]:
    """Narrows the type of a transform's results, each of which depends on some input."""
    present = [value for value in values if value is not None]
    assert len(present) == len(values)
    return present


def _weighted_sum(values: Sequence[_Real], factors: Sequence[float]) -> _Real:
    total = None
    for value, factor in zip(values, factors, strict=True):
        if value is None or abs(factor) <= 1e-12:
            continue
        total = value * factor if total is None else value.fma(factor, total)
    return total


def _twiddle(z: _Complex, turns: float) -> _Complex:
    """Rotates a complex number by a fraction of a full turn."""
    cos = math.cos(2 * math.pi * turns)
    sin = math.sin(2 * math.pi * turns)
    return _weighted_sum(z, (cos, -sin)), _weighted_sum(z, (sin, cos))


def _rfft(x: Sequence[Value]) -> list[_Complex]:
    """Emits `np.fft.rfft`, by radix 2."""
    if len(x) == 1:
        return [(x[0], None)]
    spectrum = {}
    for k, (even, odd) in enumerate(zip(_rfft(x[::2]), _rfft(x[1::2]), strict=True)):
        reals, imaginaries = zip(even, _twiddle(odd, -k / len(x)), strict=True)
        mirrored = len(x) // 2 - k
        spectrum[mirrored] = (_weighted_sum(reals, (1, -1)), _weighted_sum(imaginaries, (-1, 1)))
        spectrum[k] = (_weighted_sum(reals, (1, 1)), _weighted_sum(imaginaries, (1, 1)))
    return [spectrum[k] for k in sorted(spectrum)]


def _irfft(spectrum: Sequence[_Complex]) -> list[_Real]:
    """Emits `np.fft.irfft` times the signal's length, by radix 2."""
    half = len(spectrum) - 1
    if half == 0:
        return [spectrum[0][0]]
    even = []
    odd = []
    for k in range(half // 2 + 1):
        reals, imaginaries = zip(spectrum[k], spectrum[half - k], strict=True)
        even.append((_weighted_sum(reals, (1, 1)), _weighted_sum(imaginaries, (1, -1))))
        difference = (_weighted_sum(reals, (1, -1)), _weighted_sum(imaginaries, (1, 1)))
        odd.append(_twiddle(difference, k / (2 * half)))
    signal: list[_Real] = []
    for pair in zip(_irfft(even), _irfft(odd), strict=True):
        signal += pair
    return signal
