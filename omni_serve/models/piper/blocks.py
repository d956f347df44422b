"""VITS's flow and its HiFi-GAN decoder, as compositions of the compiled convolution.

All signals are [time, channels], with the channels padded as the convolution needs.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from omni_serve.kernels import int16
from omni_serve.kernels.convolution import (
    Convolution,
    pad_channels,
    padded_channels,
    transposed_as_plain,
)
from omni_serve.kernels.convolution_kernel import PANEL, PROCESSOR
from omni_serve.kernels.tiles import Direct, Fourier, Tiling, Winograd
from omni_serve.models.piper.streaming import Block

_SLOPE = 0.1
_LAST_SLOPE = 0.01
_MIN_SHARED_PRODUCTS = 8_000_000
"""With fewer products for each tap, a convolution is over before another thread has woken."""


@dataclass(frozen=True)
class Layer:
    """The weights of one of the voice's convolutions."""

    kernel: np.ndarray
    """[outputs, inputs, taps], or [inputs, outputs, taps] if the convolution is transposed."""
    bias: np.ndarray
    dilation: int = 1
    stride: int = 1

    @property
    def taps(self) -> int:
        return self.kernel.shape[2]

    @property
    def reach(self) -> int:
        """On how many rows to each side an output row depends."""
        return self.dilation * (self.taps // 2)

    def outputs(self, channels: slice) -> "Layer":
        return replace(self, kernel=self.kernel[channels], bias=self.bias[channels])

    def padded_in_parts(self, num_parts: int) -> "Layer":
        """The same layer with each of so many equal parts of its output channels padded."""
        _, inputs, taps = self.kernel.shape
        kernel = pad_channels(self.kernel.T.reshape(taps, inputs, num_parts, -1))
        bias = pad_channels(self.bias.reshape(num_parts, -1))
        return replace(self, kernel=kernel.reshape(taps, inputs, -1).T, bias=bias.ravel())

    def compile(self, float32: bool, slope: float = 1.0, gated: bool = False) -> Convolution:
        """A convolution that keeps the length."""
        tiling = _fastest_tiling(self.kernel.shape[1], self.taps, float32)
        return Convolution(
            self.kernel,
            self.bias,
            tiling,
            pad=self.reach,
            dilation=self.dilation,
            slope=slope,
            exact=float32,
            gated=gated,
        )


def _fastest_tiling(channels: int, taps: int, float32: bool) -> Tiling | Direct:
    in_int16 = not float32 and int16.instruction(PROCESSOR)
    if taps == 1 or taps > 16 or (in_int16 and channels * taps <= 5 * PANEL):
        return Direct(taps)
    if taps <= 5:
        return Winograd(8, taps)
    if taps <= 7:
        return Fourier(16, taps)
    return Fourier(32, taps)


@dataclass(frozen=True)
class SpeakerBias:
    """What each speaker adds to a layer's output: a projection of the speaker's embedding."""

    embeddings: np.ndarray
    projection: Layer

    def of(self, speaker_input: Mapping[str, np.ndarray]) -> np.ndarray:
        embedding = self.embeddings[speaker_input["sid"].item()]
        return self.projection.kernel[:, :, 0] @ embedding + self.projection.bias


class Coupling:
    """Subtracts from half of the channels what a WaveNet makes of the other half."""

    def __init__(self, layers: Sequence[Layer], speaker: SpeakerBias | None, float32: bool) -> None:
        first, *wavenet, last = layers
        hidden = len(first.kernel)
        self.reach = sum(layer.reach for layer in wavenet)
        self._speaker = speaker
        self._first = first.compile(float32)
        self._dilated = [layer.padded_in_parts(2).compile(float32) for layer in wavenet[::2]]
        self._speaker_rows: list[list[np.ndarray]] = [[] for _ in self._dilated]
        mixers = wavenet[1::2]
        self._residuals = [
            mixer.outputs(slice(hidden)).compile(float32, gated=True) for mixer in mixers[:-1]
        ]

        # The last layer is linear in the sum of the skip connections, so it is folded into each.
        projection = -last.kernel[:, :, 0]
        self._skips = []
        for mixer in mixers:
            skip = mixer.outputs(slice(-hidden, None))
            kernel = np.tensordot(projection, skip.kernel, 1)
            bias = projection @ skip.bias - last.bias / len(mixers)
            self._skips.append(Layer(kernel, bias).compile(float32, gated=True))

    def prepare(self, speaker_input: Mapping[str, np.ndarray]) -> None:
        if self._speaker:
            halves = self._speaker.of(speaker_input).reshape(len(self._dilated), 2, -1)
            self._speaker_rows = [[row.ravel()] for row in pad_channels(halves)]

    def __call__(self, kept: np.ndarray, changed: np.ndarray) -> np.ndarray:
        hidden = self._first.apply(kept)
        for index, dilated in enumerate(self._dilated):
            gates = dilated.apply(hidden, plus=self._speaker_rows[index])
            changed = self._skips[index].apply(gates, plus=[changed])
            if index < len(self._residuals):
                hidden = self._residuals[index].apply(gates, plus=[hidden])
        return changed


class Flow(Block):
    """The couplings in the order in which they run. The channels are reversed before each."""

    min_window = 384

    def __init__(self, couplings: Sequence[Coupling]) -> None:
        self._couplings = couplings
        self.margin = sum(coupling.reach for coupling in couplings)

    def prepare(self, speaker_input: Mapping[str, np.ndarray]) -> None:
        for coupling in self._couplings:
            coupling.prepare(speaker_input)

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        """Its layers are too small to share among threads."""
        half = x.shape[1] // 2
        first = x[:, :half]
        second = x[:, half:]
        for coupling in self._couplings:
            kept = pad_channels(second[:, ::-1])
            second = coupling(kept, pad_channels(first[:, ::-1]))[:, :half]
            first = kept[:, :half]
        return pad_channels(np.hstack([first, second]))


class PreConvolution(Block):
    """The decoder's first convolution."""

    min_window = 384

    def __init__(self, layer: Layer, speaker: SpeakerBias | None, float32: bool) -> None:
        self.margin = layer.reach
        self._convolution = layer.compile(float32)
        self._speaker = speaker
        self._speaker_rows: list[np.ndarray] = []

    def prepare(self, speaker_input: Mapping[str, np.ndarray]) -> None:
        if self._speaker:
            self._speaker_rows = [pad_channels(self._speaker.of(speaker_input))]

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        return self._convolution.apply(x, plus=self._speaker_rows)


class ResBlock:
    """Units of one or two convolutions, each unit with a residual connection."""

    def __init__(self, units: Sequence[Sequence[Layer]], float32: bool) -> None:
        self.reach = sum(layer.reach for unit in units for layer in unit)
        self._units = [[layer.compile(float32, _SLOPE) for layer in unit] for unit in units]

    def __call__(self, x: np.ndarray, threads: int, addends: Sequence[np.ndarray]) -> np.ndarray:
        """The last convolution adds `addends` to the result, which saves a pass over memory."""
        for unit in self._units:
            plus = [x]
            if unit is self._units[-1]:
                plus += addends
            for convolution in unit[:-1]:
                x = convolution.apply(x, threads)
            x = unit[-1].apply(x, threads, plus)
        return x


class UpsamplingStage(Block):
    """A transposed convolution, and then the sum of residual blocks that run side by side.

    The model takes the blocks' mean. The division is left to the next layer's weights.
    """

    min_window = 128

    def __init__(self, layer: Layer, blocks: Sequence[ResBlock], float32: bool) -> None:
        self.upsampling = layer.stride
        self._blocks = blocks
        self._channels = padded_channels(layer.kernel.shape[1])
        self._overhang = (layer.taps - layer.stride) // 2
        reach = self._overhang + max(block.reach for block in blocks)
        self.margin = math.ceil(reach / layer.stride)
        plain = Layer(*transposed_as_plain(layer.kernel, layer.bias, layer.stride))
        plain = plain.padded_in_parts(layer.stride)
        self._upsample = Convolution(
            plain.kernel,
            plain.bias,
            _fastest_tiling(len(layer.kernel), plain.taps, float32),
            pad=plain.taps - 1,
            slope=_SLOPE,
            exact=float32,
        )

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        length = len(x) * self.upsampling
        if length * self._channels**2 < _MIN_SHARED_PRODUCTS:
            threads = 1
        x = self._upsample.apply(x, threads).reshape(-1, self._channels)
        x = x[self._overhang : self._overhang + length]
        total = self._blocks[0](x, threads, [])
        for block in self._blocks[1:]:
            total = block(x, threads, [total])
        return total


class PostConvolution(Block):
    """The last stage, and then the convolution to one channel, which is always in float32."""

    def __init__(self, stage: UpsamplingStage, layer: Layer) -> None:
        self._stage = stage
        self.upsampling = stage.upsampling
        self.margin = stage.margin + math.ceil(layer.reach / stage.upsampling)
        self._taps = layer.taps
        self._bias = np.float32(layer.bias.item())
        # A whole panel of channels is computed anyway, so each tap is given a channel of its own.
        self._tap_products = Convolution(
            layer.kernel.transpose(2, 1, 0),
            np.zeros(layer.taps),
            Direct(1),
            pad=layer.reach,
            slope=_LAST_SLOPE,
        )

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        x = self._stage(x, threads)
        products = self._tap_products.apply(x)
        samples = np.full(len(x), self._bias)
        for tap in range(self._taps):
            samples += products[tap : tap + len(x), tap]
        return np.tanh(samples)
