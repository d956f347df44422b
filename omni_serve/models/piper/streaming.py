"""Rewrites a voice's flow and decoder into a graph that takes a sentence a few frames at a time.

Each convolution keeps the last rows of its input as state, so nothing is computed twice and the
chunks join up to exactly the whole. A convolution cannot give its last rows until later input
arrives, so its output lags. Where two paths meet, the one in front waits in a queue, which is
state too. The call that is marked `last` pads as the original does, and empties the queues.

Late in the decoder a frame is hundreds of rows, and copying them into and out of a queue at each
convolution costs more than computing a few twice. There, all the layers between two upsamplings
share one window: they pad as the original does, and the margins that this spoils are cut off.

Tensors are [time, channels], except that windows of few channels are images: see `Conv2dBuilder`.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from omni_serve.loading.onnx.builder import END, attributes, float_value_info
from omni_serve.models.piper.convolution import MAX_IMAGE_CHANNELS, Conv2dBuilder
from omni_serve.models.piper.graph import VoiceGraph, set_metadata

_POINTWISE_OPS = {"LeakyRelu", "Relu", "Tanh", "Sigmoid", "Identity"}
_ARITHMETIC_OPS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
_NEUTRAL_OPERANDS = {"Add": 0.0, "Sub": 0.0, "Mul": 1.0, "Div": 1.0}
_FILL_OPS: dict[str, Callable[[float], float]] = {
    "Neg": np.negative,
    "Exp": np.exp,
    "Slice": float,
    "Identity": float,
}
"""What these operators do to the number with which a tensor is filled."""
_INT32_MAX = 2**31 - 1


@dataclass(frozen=True)
class _StreamedValue:
    """A value of the new graph that holds one chunk of a signal."""

    name: str
    channels: int
    lag: int = 0
    """How many rows it is behind the input."""
    rows_per_frame: int = 1
    margin: int = 0
    """In a window, how many rows at each inner edge are there only as context."""
    is_image: bool = False


_Value = _StreamedValue | float
"""What a value of the original graph becomes. A float stands for a tensor that is filled with that
number, such as a mask or the result of `zeros_like`."""
_Operand = _Value | str
"""A string is the name of a vector that depends on the speaker alone."""


def make_streaming(graph: VoiceGraph) -> onnx.ModelProto:
    """Return the second half of a voice as a streaming model.

    Its inputs are `latents`, the flags `first` and `last`, `sid` if there are several speakers,
    and the states. Its outputs are the audio, and then the new states in the same order.

    Its metadata has the shapes of the `states` at the start of a sentence, when they are zeros,
    and the `lookahead`: the first call must bring more frames than that, unless it is the last too.
    """
    return _StreamingRewriter(graph).rewrite()


def _receptive_margins(nodes: list[NodeProto]) -> Counter[str]:
    """For each value, how many rows to each side it affects, up to the next upsampling."""
    margins: Counter[str] = Counter()
    for node in reversed(nodes):
        if node.op_type == "ConvTranspose":
            continue
        margin = max(margins[name] for name in node.output)
        if node.op_type == "Conv":
            margin += attributes(node)["pads"][0]
        for name in node.input:
            margins[name] = max(margins[name], margin)
    return margins


def _cannot_stream(node: NodeProto) -> ValueError:
    return ValueError(f"its decoder has a {node.op_type} node that cannot be streamed")


class _StreamingRewriter(Conv2dBuilder):
    def __init__(self, graph: VoiceGraph) -> None:
        super().__init__()
        self._graph = graph
        self._original_nodes = graph.needed_for([graph.audio], given={graph.latents})
        self._margins = _receptive_margins(self._original_nodes)
        self._values: dict[str, _Value] = {}
        """The values that depend on the latents, by their names in the original graph."""
        self._state_shapes: dict[str, tuple[int, int]] = {}
        self._new_states: list[str] = []
        self._speaker_values: set[str] = set()
        # These hold what has been emitted already, so that nothing is computed twice.
        self._side_operands: dict[str, float | str] = {}
        self._end_paddings: dict[tuple[int, int], str] = {}
        self._delayed: dict[tuple[_StreamedValue, int], _StreamedValue] = {}
        self._choices: dict[tuple[str, int, int], str] = {}

    def rewrite(self) -> onnx.ModelProto:
        graph = self._graph
        self._values[graph.latents] = _StreamedValue("latents", graph.channels)
        for node in self._original_nodes:
            if any(name in self._values for name in node.input):
                self._values.update(zip(node.output, self._rewrite_node(node), strict=True))
        audio = self._values[graph.audio]
        if not isinstance(audio, _StreamedValue):
            raise ValueError("its audio does not depend on its latents")
        audio = self._without_margins(audio)

        inputs = [float_value_info("latents", ["frames", graph.channels])]
        for flag in ("first", "last"):
            inputs.append(helper.make_tensor_value_info(flag, onnx.TensorProto.BOOL, [1]))
        inputs += [value for value in graph.model.graph.input if value.name == "sid"]
        for name, (_, channels) in self._state_shapes.items():
            inputs.append(float_value_info(name, [f"{name}_size", channels]))
        nodes = graph.needed_for(self._speaker_values) + self.nodes
        model = graph.assemble(nodes, inputs, [audio.name, *self._new_states], self.weights)
        model.graph.value_info.extend(self.value_info)
        lookahead = math.ceil(audio.lag / graph.samples_per_frame)
        set_metadata(model, {"states": self._state_shapes, "lookahead": lookahead})
        return model

    def _rewrite_node(self, node: NodeProto) -> list[_Value]:
        """Emit what stands for `node`, and return what its outputs have become."""
        op_type = node.op_type
        x = self._values.get(node.input[0])
        if op_type in _ARITHMETIC_OPS:
            return [self._arithmetic(node)]
        if op_type == "Shape":
            # Only ConstantOfShape reads a shape, and a fill needs none.
            return [math.nan]
        if op_type == "ConstantOfShape":
            return [float(numpy_helper.to_array(attributes(node)["value"]).item())]
        if isinstance(x, float) and op_type in _FILL_OPS:
            return [float(_FILL_OPS[op_type](x))]
        if not isinstance(x, _StreamedValue):
            raise _cannot_stream(node)

        if op_type == "Conv":
            return [self._conv(node, x)]
        if op_type == "LeakyRelu" and x.is_image:
            return [replace(x, name=self.leaky_relu(x.name, **attributes(node)))]
        x = self._as_rows(x)
        if op_type in _POINTWISE_OPS:
            return [replace(x, name=self.op(op_type, x.name, **attributes(node)))]
        if op_type == "ConvTranspose":
            return [self._conv_transpose(node, x)]
        if op_type == "Slice":
            return [self._slice_channels(node, x)]
        if op_type == "Split":
            return self._split_channels(node, x)
        if op_type == "Concat":
            return [self._concat_channels(node)]
        if op_type == "Unsqueeze" and node.output[0] == self._graph.audio:
            return [x]
        raise _cannot_stream(node)

    def _arithmetic(self, node: NodeProto) -> _Value:
        op_type = node.op_type
        left, right = map(self._operand, node.input)
        if isinstance(left, float) and isinstance(right, float):
            return float(_ARITHMETIC_OPS[op_type](left, right))
        if op_type in ("Add", "Mul") and not isinstance(left, _StreamedValue):
            left, right = right, left
        if not isinstance(left, _StreamedValue):
            raise _cannot_stream(node)
        if right == _NEUTRAL_OPERANDS[op_type]:
            return left

        if left.is_image:
            if op_type == "Div" and isinstance(right, float):
                return replace(left, name=self.scale_image(left.name, 1 / right))
            if op_type == "Add" and isinstance(right, _StreamedValue) and right.is_image:
                return replace(left, name=self.add_images(left.name, right.name))

        left = self._as_rows(left)
        if isinstance(right, _StreamedValue):
            left, aligned_right = self._aligned([left, self._as_rows(right)])
            right_name = aligned_right.name
        elif isinstance(right, float):
            right_name = self.weight(np.array(right, np.float32))
        else:
            right_name = right
        return replace(left, name=self.op(op_type, left.name, right_name))

    def _operand(self, name: str) -> _Operand:
        if name in self._values:
            return self._values[name]
        if name not in self._side_operands:
            sources = self._graph.sources_of(name)
            if "input_lengths" in sources:
                # This is the mask of a batch's padding, of which a stream has none.
                self._side_operands[name] = 1.0
            elif "sid" in sources:
                self._speaker_values.add(name)
                self._side_operands[name] = self.op("Reshape", name, self.ints(1, -1))
            else:
                self._side_operands[name] = float(self._graph.constant(name).item())
        return self._side_operands[name]

    def _kernel_and_bias(self, node: NodeProto, output_axis: int) -> tuple[np.ndarray, np.ndarray]:
        options = attributes(node)
        left_pad, right_pad = options["pads"]
        if options.get("group", 1) != 1 or left_pad != right_pad:
            raise ValueError("its decoder has a convolution with groups, or with uneven padding")
        kernel = self._graph.constant(node.input[1])
        if len(node.input) > 2:
            return kernel, self._graph.constant(node.input[2])
        return kernel, np.zeros(kernel.shape[output_axis], np.float32)

    def _conv(self, node: NodeProto, x: _StreamedValue) -> _StreamedValue:
        kernel, bias = self._kernel_and_bias(node, output_axis=0)
        options = attributes(node)
        pad = options["pads"][0]
        dilation = options["dilations"][0]
        if options["strides"][0] != 1 or 2 * pad != dilation * (kernel.shape[2] - 1):
            raise ValueError("its decoder has a convolution that changes the length")

        output = replace(x, channels=len(kernel))
        if x.is_image and output.channels == 1 and dilation == 1:
            samples = self.convolve_to_samples(x.name, kernel, bias)
            return replace(output, name=samples, is_image=False)
        if x.is_image:
            return replace(output, name=self.convolve_image(x.name, kernel, bias, dilation))

        if not pad:
            padded = x.name
        elif x.margin:
            zeros = self.weight(np.zeros((pad, x.channels), np.float32))
            padded = self.op("Concat", zeros, x.name, zeros, axis=0)
        else:
            padded = self._with_context(x, pad=pad, keep=2 * pad)
            output = replace(output, lag=x.lag + pad)
        name = self.convolve(padded, kernel, bias, dilation, long=x.rows_per_frame > 1)
        return replace(output, name=name)

    def _conv_transpose(self, node: NodeProto, x: _StreamedValue) -> _StreamedValue:
        kernel, bias = self._kernel_and_bias(node, output_axis=1)
        _, channels, width = kernel.shape
        options = attributes(node)
        pad = options["pads"][0]
        stride = options["strides"][0]
        is_plain = options["dilations"] == [1] and not any(options.get("output_padding", ()))
        if not is_plain or width != 2 * stride or 2 * pad != stride:
            raise ValueError("its decoder upsamples in a way that cannot be streamed")

        x = self._without_margins(x)
        padded = self._with_context(x, pad=1, keep=1)
        # Each of the `stride` phases of the output is a plain convolution of two rows, and with
        # the phases side by side the output is already in order.
        phases = kernel.reshape(x.channels, channels, 2, stride)[:, :, ::-1]
        phases = phases.transpose(3, 1, 0, 2).reshape(-1, x.channels, 2)
        name = self.convolve_directly(padded, phases, np.tile(bias, stride))
        name = self.op("Reshape", name, self.ints(-1, channels))
        name = self._slice(name, self._choose("first", pad, 0), self._choose("last", -pad, END))
        output = _StreamedValue(name, channels, x.lag * stride + pad, x.rows_per_frame * stride)

        # A window's margin must fit in one frame, or the first call might not fill it.
        margin = self._margins[node.output[0]]
        if not 0 < margin <= output.rows_per_frame:
            return output
        window = replace(output, name=self._queue(output, keep=2 * margin), margin=margin)
        if channels > MAX_IMAGE_CHANNELS:
            return window
        return replace(window, name=self.to_image(window.name, channels), is_image=True)

    def _slice_channels(self, node: NodeProto, x: _StreamedValue) -> _StreamedValue:
        start, end, axis, *steps = [self._graph.constant(name).item() for name in node.input[1:]]
        step = steps[0] if steps else 1
        if axis == 1:
            name = self._slice(x.name, start, end, axis=1, step=step)
            return replace(x, name=name, channels=len(range(x.channels)[start:end:step]))
        if start != 0 or step != 1 or end < _INT32_MAX:
            raise ValueError("its decoder cuts along time")
        return x

    def _split_channels(self, node: NodeProto, x: _StreamedValue) -> list[_Value]:
        size = x.channels // len(node.output)
        sizes = attributes(node).get("split", [size])
        if len(node.input) > 1:
            sizes = self._graph.constant(node.input[1]).tolist()
        if attributes(node).get("axis") != 1 or set(sizes) != {size}:
            raise _cannot_stream(node)
        return [
            replace(x, name=self._slice(x.name, start, start + size, axis=1), channels=size)
            for start in range(0, x.channels, size)
        ]

    def _concat_channels(self, node: NodeProto) -> _StreamedValue:
        parts = []
        for name in node.input:
            part = self._values.get(name)
            if not isinstance(part, _StreamedValue) or attributes(node)["axis"] != 1:
                raise _cannot_stream(node)
            parts.append(self._as_rows(part))
        parts = self._aligned(parts)
        joined = self.op("Concat", *(part.name for part in parts), axis=1)
        return replace(parts[0], name=joined, channels=sum(part.channels for part in parts))

    def _as_rows(self, x: _StreamedValue) -> _StreamedValue:
        if not x.is_image:
            return x
        return replace(x, name=self.to_rows(x.name), is_image=False)

    def _without_margins(self, x: _StreamedValue) -> _StreamedValue:
        """Cut off a window's margins, except at the ends of the sentence, where they are right."""
        if not x.margin:
            return x
        start = self._choose("first", 0, x.margin)
        end = self._choose("last", END, -x.margin)
        name = self._slice(x.name, start, end)
        return _StreamedValue(name, x.channels, x.lag + x.margin, x.rows_per_frame)

    def _with_context(self, x: _StreamedValue, pad: int, keep: int) -> str:
        """`x` after `keep` rows of its own past. The sentence has `pad` zeros at each end."""
        key = (x.channels, pad)
        if key not in self._end_paddings:
            zeros = self.weight(np.zeros((pad, x.channels), np.float32))
            self._end_paddings[key] = self._slice(zeros, 0, self._choose("last", pad, 0))
        return self._queue(x, keep, initial_zeros=pad, end_padding=self._end_paddings[key])

    def _aligned(self, values: list[_StreamedValue]) -> list[_StreamedValue]:
        """Delay each of `values` to the lag of the one that is farthest behind."""
        lag = max(value.lag for value in values)
        return [self._delay(value, lag) for value in values]

    def _delay(self, x: _StreamedValue, lag: int) -> _StreamedValue:
        if x.lag == lag:
            return x
        if (x, lag) not in self._delayed:
            delay = lag - x.lag
            queued = self._queue(x, keep=delay)
            name = self._slice(queued, 0, self._choose("last", END, -delay))
            self._delayed[x, lag] = replace(x, name=name, lag=lag)
        return self._delayed[x, lag]

    def _queue(
        self, x: _StreamedValue, keep: int, initial_zeros: int = 0, end_padding: str | None = None
    ) -> str:
        """Put a new state before `x`. The last `keep` rows of the result are the next state."""
        state = f"state_{len(self._state_shapes)}"
        self._state_shapes[state] = (initial_zeros, x.channels)
        parts = [state, x.name]
        if end_padding:
            parts.append(end_padding)
        joined = self.op("Concat", *parts, axis=0)
        self._new_states.append(self._slice(joined, -keep, END))
        return joined

    def _slice(
        self, name: str, start: int | str, end: int | str, axis: int = 0, step: int = 1
    ) -> str:
        """A bound is a number, or the name of a value that holds one."""
        if isinstance(start, int):
            start = self.ints(start)
        if isinstance(end, int):
            end = self.ints(end)
        return self.op("Slice", name, start, end, self.ints(axis), self.ints(step))

    def _choose(self, flag: str, if_set: int, otherwise: int) -> str:
        """A number that depends on the input `first` or `last`."""
        key = (flag, if_set, otherwise)
        if key not in self._choices:
            self._choices[key] = self.op("Where", flag, self.ints(if_set), self.ints(otherwise))
        return self._choices[key]
