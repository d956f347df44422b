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
from omni_serve.kernels.convolution_chain import ConvolutionChain, Step
from omni_serve.kernels.convolution_kernel import PANEL, PROCESSOR
from omni_serve.kernels.mono_convolution import MonoConvolution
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
    if taps <= 7 and channels > 64:  # Wide layers have few rows, which long tiles would overhang.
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


@dataclass(frozen=True)
class Coupling:
    """Subtracts from half of the channels what a WaveNet makes of the other half."""

    layers: Sequence[Layer]
    speaker: SpeakerBias | None

    def mirrored(self) -> "Coupling":
        """The same coupling for halves whose channels are in reverse order."""
        first, *wavenet, last = self.layers
        first = replace(first, kernel=first.kernel[:, ::-1])
        return replace(self, layers=[first, *wavenet, last.outputs(slice(None, None, -1))])

    def steps(self, kept: str, changed: str, name: str, float32: bool) -> list[Step]:
        """With a speaker, each gate's input also gets a row, named by `name` and its number."""
        first, *wavenet, last = self.layers
        hidden = len(first.kernel)
        mixers = wavenet[1::2]
        # The last layer is linear in the sum of the skip connections, so it is folded into each.
        projection = -last.kernel[:, :, 0]
        steps = [Step(first.compile(float32), kept, "hidden")]
        for index, (dilated, mixer) in enumerate(zip(wavenet[::2], mixers, strict=True)):
            speaker_rows = (f"{name} {index}",) if self.speaker else ()
            gates = dilated.padded_in_parts(2).compile(float32)
            steps.append(Step(gates, "hidden", "gates", speaker_rows))

            skip = mixer.outputs(slice(-hidden, None))
            kernel = np.tensordot(projection, skip.kernel, 1)
            bias = projection @ skip.bias - last.bias / len(mixers)
            folded = Layer(kernel, bias).compile(float32, gated=True)
            steps.append(Step(folded, "gates", changed, (changed,)))
            if mixer is not mixers[-1]:
                residual = mixer.outputs(slice(hidden)).compile(float32, gated=True)
                steps.append(Step(residual, "gates", "hidden", ("hidden",)))
        return steps


class Flow(Block):
    """The couplings in the order in which they run.

    The model reverses the channels before each. Here every other coupling is mirrored instead.
    """

    min_window = 384

    def __init__(self, couplings: Sequence[Coupling], float32: bool) -> None:
        self.margin = sum(layer.reach for coupling in couplings for layer in coupling.layers)
        self._ends_reversed = len(couplings) % 2 == 1
        self._num_gates = len(couplings[0].layers) // 2 - 1
        self._speakers: dict[str, SpeakerBias] = {}
        self._speaker_rows: dict[str, np.ndarray] = {}
        steps = []
        for index, coupling in enumerate(couplings):
            name = f"speaker {index}"
            if index % 2:
                steps += coupling.steps("first", "second", name, float32)
            else:
                steps += coupling.mirrored().steps("second", "first", name, float32)
            if coupling.speaker:
                self._speakers[name] = coupling.speaker
        self._chain = ConvolutionChain(steps)

    def prepare(self, speaker_input: Mapping[str, np.ndarray]) -> None:
        for name, speaker in self._speakers.items():
            halves = speaker.of(speaker_input).reshape(self._num_gates, 2, -1)
            for index, row in enumerate(pad_channels(halves)):
                self._speaker_rows[f"{name} {index}"] = row.ravel()

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        """Its layers are too small to share among threads."""
        half = x.shape[1] // 2
        halves = {"first": pad_channels(x[:, :half]), "second": pad_channels(x[:, half:])}
        signals = self._chain.apply(halves | self._speaker_rows)
        y = np.hstack([signals["first"][:, :half], signals["second"][:, :half]])
        if self._ends_reversed:
            y = y[:, ::-1]
        return pad_channels(y)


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


@dataclass(frozen=True)
class ResBlock:
    """Units of one or two convolutions, each unit with a residual connection."""

    units: Sequence[Sequence[Layer]]

    @property
    def reach(self) -> int:
        return sum(layer.reach for unit in self.units for layer in unit)

    def steps(self, adds_to_total: bool, float32: bool) -> list[Step]:
        """From "x" to "total". The last convolution adds, which saves a pass over memory."""
        steps = []
        unit_input = "x"
        for index, (*inner, last) in enumerate(self.units):
            source = unit_input
            for depth, layer in enumerate(inner):
                steps.append(Step(layer.compile(float32, _SLOPE), source, f"inner {depth}"))
                source = steps[-1].target
            step = Step(last.compile(float32, _SLOPE), source, f"unit {index % 2}", (unit_input,))
            steps.append(step)
            unit_input = step.target
        if adds_to_total:
            step = step._replace(plus=(*step.plus, "total"))
        return [*steps[:-1], step._replace(target="total")]


class UpsamplingStage(Block):
    """A transposed convolution, and then the sum of residual blocks that run side by side.

    The model takes the blocks' mean. The division is left to the next layer's weights.
    """

    min_window = 128

    def __init__(self, layer: Layer, blocks: Sequence[ResBlock], float32: bool) -> None:
        self.upsampling = layer.stride
        steps = [step for block in blocks for step in block.steps(block is not blocks[0], float32)]
        self._res_blocks = ConvolutionChain(steps)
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
        return self._res_blocks.apply({"x": x}, threads)["total"]


class PostConvolution(Block):
    """The last stage, and then the convolution to one channel, which is always in float32."""

    def __init__(self, stage: UpsamplingStage, layer: Layer) -> None:
        self._stage = stage
        self.upsampling = stage.upsampling
        self.margin = stage.margin + math.ceil(layer.reach / stage.upsampling)
        self._convolution = MonoConvolution(layer.kernel[0], layer.bias.item(), _LAST_SLOPE)

    def __call__(self, x: np.ndarray, threads: int) -> np.ndarray:
        return np.tanh(self._convolution.apply(self._stage(x, threads)))
