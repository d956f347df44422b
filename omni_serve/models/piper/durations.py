"""Builds the flows of a voice's duration predictor anew, for one sentence without padding.

The exported predictor has over a thousand nodes, most of which mask and scatter a few numbers. They
take a third of the talker's time, and most of the time to load it. Here tensors are
[phonemes, channels].
"""

import math
import re
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto, numpy_helper

from omni_serve.loading.onnx.builder import END
from omni_serve.models.piper.convolution import Conv1dBuilder

_NUM_LAYERS = 3
_NUM_BINS = 10
_BOUND = 5.0
"""A spline maps the numbers between this and its negative, and leaves the others as they are."""
_MIN_SHARE = 1e-3
"""The least share of the range that a bin has."""
_MIN_SLOPE = 1e-3


class DurationFlowBuilder(Conv1dBuilder):
    """VITS's stochastic duration predictor, from the noise up to its last, affine layer."""

    def __init__(
        self, weights: Mapping[str, TensorProto], encoded: str, speaker_table: str | None
    ) -> None:
        """`encoded` names the encoder's output, and `speaker_table` the speakers' embeddings.

        It raises KeyError if a weight does not have its usual name.
        """
        super().__init__(prefix="duration_")
        self._weights = weights
        x = self._pointwise(self._to_rows(encoded), "pre")
        if speaker_table:
            speaker = self.op("Gather", speaker_table, "sid")
            x = self.op("Add", x, self._pointwise(speaker, "cond"))
        condition = self._pointwise(self._separable_layers(x, "convs"), "proj")

        noise_scale = self.op("Gather", "scales", self.ints(2))
        noise = self.op("Mul", self._to_rows("noise"), noise_scale)
        first, second = self.ops("Split", 2, noise, axis=1)
        matches = (re.fullmatch(r"dp\.flows\.(\d+)\.pre\.weight", name) for name in weights)
        for number in sorted((int(match[1]) for match in matches if match), reverse=True):
            changed = self._coupling(second, first, condition, f"flows.{number}")
            first = second
            second = changed
        self.output = self._from_rows(self.op("Concat", second, first, axis=1))
        """The name of the result: [1, 2, phonemes], as the exported affine layer takes it."""

    def _coupling(self, kept: str, changed: str, condition: str, flow: str) -> str:
        """Map `changed` back through a spline whose shape depends on `kept`."""
        x = self.op("Add", self._pointwise(kept, f"{flow}.pre"), condition)
        shape = self._pointwise(self._separable_layers(x, f"{flow}.convs"), f"{flow}.proj")
        channels = len(self._array(f"{flow}.pre.bias"))
        logits = self.op("Mul", shape, self._number(channels**-0.5))
        x_knots = self._knots(self._columns(logits, 0, _NUM_BINS))
        y_knots = self._knots(self._columns(logits, _NUM_BINS, 2 * _NUM_BINS))
        slopes = self.op("Softplus", self._columns(shape, 2 * _NUM_BINS, END))
        slopes = self.op("Add", slopes, self._number(_MIN_SLOPE))
        slopes = self.op("Pad", slopes, self.ints(0, 1, 0, 1), self._number(1))

        clipped = self.op("Clip", changed, self._number(-_BOUND), self._number(_BOUND))
        mapped = self._inverse_spline(clipped, x_knots, y_knots, slopes)
        return self.op("Where", self.op("Equal", clipped, changed), mapped, changed)

    def _knots(self, logits: str) -> str:
        """The edges of bins whose shares of the range are the softmax of `logits`."""
        size = 2 * _BOUND
        sums = np.triu(np.ones((_NUM_BINS, _NUM_BINS + 1)), 1) * (1 - _MIN_SHARE * _NUM_BINS)
        least = np.arange(_NUM_BINS + 1) * _MIN_SHARE
        matrix = self.weight((size * sums).astype(np.float32))
        offsets = self.weight((size * least - _BOUND).astype(np.float32))
        return self.op("Gemm", self.op("Softmax", logits, axis=1), matrix, offsets)

    def _inverse_spline(self, y: str, x_knots: str, y_knots: str, slopes: str) -> str:
        """Solve a rational quadratic spline for x, as in "Neural Spline Flows" (2019)."""
        is_past = self.op("GreaterOrEqual", y, self._columns(y_knots, 1, _NUM_BINS))
        counts = self.op("Cast", is_past, to=TensorProto.INT64)
        bin_index = self.op("ReduceSum", counts, self.ints(1))
        edges = self.op("Add", bin_index, self.ints(0, 1))

        def at_edges(values: str) -> list[str]:
            return self.ops("Split", 2, self.op("GatherElements", values, edges, axis=1), axis=1)

        left, right = at_edges(x_knots)
        bottom, top = at_edges(y_knots)
        left_slope, right_slope = at_edges(slopes)
        width = self.op("Sub", right, left)
        height = self.op("Sub", top, bottom)
        mean_slope = self.op("Div", height, width)
        rise = self.op("Sub", y, bottom)
        twice_mean = self.op("Add", mean_slope, mean_slope)
        bend = self.op("Sub", self.op("Add", left_slope, right_slope), twice_mean)

        # The position within the bin solves a * t**2 + b * t = c.
        b = self.op("Sub", self.op("Mul", height, left_slope), self.op("Mul", rise, bend))
        a = self.op("Sub", self.op("Mul", height, mean_slope), b)
        twice_c = self.op("Mul", twice_mean, rise)
        four_ac = self.op("Mul", self.op("Add", a, a), twice_c)
        discriminant = self.op("Relu", self.op("Add", self.op("Mul", b, b), four_ac))
        position = self.op("Div", twice_c, self.op("Add", b, self.op("Sqrt", discriminant)))
        return self.op("Add", left, self.op("Mul", position, width))

    def _separable_layers(self, x: str, name: str) -> str:
        """Residual layers, each a dilated depthwise convolution and a pointwise one."""
        for index in range(_NUM_LAYERS):
            kernel = self._array(f"{name}.convs_sep.{index}.weight")
            bias = self._array(f"{name}.convs_sep.{index}.bias")
            channels, _, taps = kernel.shape
            dilation = taps**index
            pad = dilation * (taps // 2)
            inputs = [self._from_rows(x), self.weight(kernel), self.weight(bias)]
            y = self.op("Conv", *inputs, group=channels, dilations=[dilation], pads=[pad, pad])
            y = self._norm_and_gelu(self._to_rows(y), f"{name}.norms_1.{index}")
            y = self._pointwise(y, f"{name}.convs_1x1.{index}")
            x = self.op("Add", x, self._norm_and_gelu(y, f"{name}.norms_2.{index}"))
        return x

    def _norm_and_gelu(self, x: str, layer: str) -> str:
        scale = self.weight(self._array(f"{layer}.gamma"))
        shift = self.weight(self._array(f"{layer}.beta"))
        x = self.op("LayerNormalization", x, scale, shift, epsilon=1e-5)
        # ONNX Runtime fuses these nodes into one.
        erf = self.op("Erf", self.op("Div", x, self._number(math.sqrt(2))))
        doubled = self.op("Mul", x, self.op("Add", erf, self._number(1)))
        return self.op("Mul", doubled, self._number(0.5))

    def _pointwise(self, x: str, layer: str) -> str:
        return self.convolve(x, self._array(f"{layer}.weight"), self._array(f"{layer}.bias"))

    def _to_rows(self, x: str) -> str:
        return self.op("Transpose", self.op("Squeeze", x, self.ints(0)), perm=[1, 0])

    def _from_rows(self, x: str) -> str:
        return self.op("Unsqueeze", self.op("Transpose", x, perm=[1, 0]), self.ints(0))

    def _columns(self, x: str, start: int, stop: int) -> str:
        return self.op("Slice", x, self.ints(start), self.ints(stop), self.ints(1))

    def _number(self, value: float) -> str:
        return self.scalar(np.float32(value))

    def _array(self, name: str) -> np.ndarray:
        return numpy_helper.to_array(self._weights[f"dp.{name}"])
