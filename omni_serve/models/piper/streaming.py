"""Rewrites a voice's flow and decoder into a graph that takes a sentence a few frames at a time.

Each convolution keeps the last rows of its input as state, so nothing is computed twice and the
pieces join up to exactly the whole. A convolution cannot give its last rows until later input
arrives, so its output lags; where two paths meet, the one in front waits in a queue, which is state
too. The call that is marked `last` pads as the original does, and empties the queues.

Late in the decoder a frame is hundreds of rows, and copying them into and out of a queue at each
convolution costs more than computing a few twice. There, all the layers between two upsamplings
share one window: they pad as the original does, and the margins that this spoils are cut off.

Tensors are [time, channels], but for windows of few channels, which are images: see `images.py`.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper

from omni_serve.loading.onnx.builder import attributes, floats
from omni_serve.loading.onnx.convolution import END
from omni_serve.models.piper.conv2d import MOST_CHANNELS, Images
from omni_serve.models.piper.graph import VoiceGraph, with_facts

FLAGS = ("first", "last")
POINTWISE = {"LeakyRelu", "Relu", "Tanh", "Sigmoid", "Identity"}
ARITHMETIC = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide}
OF_A_FILL = {"Neg": np.negative, "Exp": np.exp, "Slice": float, "Identity": float}


@dataclass(frozen=True)
class Signal:
    name: str
    channels: int
    lag: int = 0
    """How many rows it is behind the input."""
    rate: int = 1
    """Its rows for each frame."""
    margin: int = 0
    """In a window: how many rows at each inner edge are there only as context."""
    image: bool = False


def make_streaming(graph: VoiceGraph) -> onnx.ModelProto:
    """Inputs: `latents`, `first`, `last`, `sid` if there are speakers, and the states.

    Outputs: the audio, then the new states in the same order. Facts: the shapes of the `states` at
    the start of a sentence, when they are zeros; and the `lookahead`: the first call must bring
    more frames than that, unless it is also the last.
    """
    return _Rewriter(graph).run()


def _reach(layers: list[NodeProto]) -> Counter[str]:
    """How many rows to each side a value affects, up to the next upsampling."""
    reach: Counter[str] = Counter()
    for node in reversed(layers):
        if node.op_type != "ConvTranspose":
            pad = attributes(node)["pads"][0] if node.op_type == "Conv" else 0
            for name in node.input:
                reach[name] = max(reach[name], pad + max(reach[made] for made in node.output))
    return reach


class _Rewriter(Images):
    def __init__(self, graph: VoiceGraph) -> None:
        super().__init__()
        self._graph = graph
        self._layers = graph.needed_for([graph.audio], given={graph.latents})
        self._reach = _reach(self._layers)
        self._states: dict[str, tuple[int, int]] = {}
        self._new_states: list[str] = []
        self._speaker_values: set[str] = set()
        self._made: dict[Any, Any] = {}
        # A float stands for a tensor that is filled with it: a mask, or zeros_like.
        self._values: dict[str, Signal | float] = {}

    def run(self) -> onnx.ModelProto:
        graph = self._graph
        channels = graph.channels
        self._values[graph.latents] = Signal("latents", channels)
        for node in self._layers:
            if any(name in self._values for name in node.input):
                self._values.update(zip(node.output, self._rewrite(node), strict=True))
        audio = self._values[graph.audio]
        assert isinstance(audio, Signal)
        audio = self._trimmed(audio)
        inputs = [floats("latents", ["frames", channels])]
        inputs += [helper.make_tensor_value_info(n, onnx.TensorProto.BOOL, [1]) for n in FLAGS]
        inputs += [value for value in graph.model.graph.input if value.name == "sid"]
        inputs += [floats(n, [f"{n}_size", s[1]]) for n, s in self._states.items()]
        nodes = graph.needed_for(self._speaker_values) + self.nodes
        model = graph.assemble(nodes, inputs, [audio.name, *self._new_states], self.weights)
        model.graph.value_info.extend(self.shapes)
        lookahead = math.ceil(audio.lag / graph.samples_per_frame)
        return with_facts(model, states=self._states, lookahead=lookahead)

    def _rewrite(self, node: NodeProto) -> list[Signal | float]:
        kind, x = node.op_type, self._values.get(node.input[0])
        if kind in ARITHMETIC:
            return [self._arithmetic(kind, *map(self._operand, node.input))]
        if kind == "Shape":
            return [math.nan]  # only ConstantOfShape reads it
        if kind == "ConstantOfShape":
            return [float(numpy_helper.to_array(attributes(node)["value"]).item())]
        if isinstance(x, float) and kind in OF_A_FILL:
            return [float(OF_A_FILL[kind](x))]  # type: ignore[operator]
        if isinstance(x, Signal):
            if kind == "LeakyRelu" and x.image:
                return [replace(x, name=self.leaky(x.name, **attributes(node)))]
            x = x if kind == "Conv" else self._rows(x)
            if kind in POINTWISE:
                return [replace(x, name=self.op(kind, x.name, **attributes(node)))]
            if kind == "Conv":
                return [self._convolution(node, x)]
            if kind == "ConvTranspose":
                return [self._upsampling(node, x)]
            if kind == "Slice":
                return [self._channel_slice(node, x)]
            if kind == "Split":
                size = x.channels // len(node.output)
                starts = range(0, x.channels, size)
                names = [self._slice(x.name, start, start + size, 1) for start in starts]
                return [replace(x, name=name, channels=size) for name in names]
            if kind == "Concat":
                parts = self._aligned([self._rows(self._values[name]) for name in node.input])
                joined = self.op("Concat", *(part.name for part in parts), axis=1)
                return [replace(parts[0], name=joined, channels=sum(p.channels for p in parts))]
            if kind == "Unsqueeze" and node.output[0] == self._graph.audio:
                return [x]
        raise ValueError(f"its decoder has a {kind} node that cannot be streamed")

    def _operand(self, name: str) -> Signal | float | str:
        """A signal, a fill, or the name of a per-speaker vector."""
        if name in self._values:
            return self._values[name]
        if name not in self._made:
            sources = {n for node in self._graph.needed_for([name]) for n in node.input}
            if "input_lengths" in sources:
                self._made[name] = 1.0  # the mask of padding, of which a stream has none
            elif "sid" in sources:
                self._speaker_values.add(name)
                self._made[name] = self.op("Reshape", name, self.ints(1, -1))
            else:
                self._made[name] = float(self._constant(name).item())
        return self._made[name]

    def _arithmetic(self, kind: str, a: Any, b: Any) -> Signal | float:
        if isinstance(a, float) and isinstance(b, float):
            return float(ARITHMETIC[kind](a, b))
        if kind in ("Add", "Mul") and not isinstance(a, Signal):
            a, b = b, a
        if not isinstance(a, Signal):
            raise ValueError(f"its decoder has a {kind} node that cannot be streamed")
        if isinstance(b, float) and b == (kind in ("Mul", "Div")):  # adding 0, or multiplying by 1
            return a
        if a.image and kind == "Div" and isinstance(b, float):
            return replace(a, name=self.scaled(a.name, 1 / b))
        if a.image and kind == "Add" and isinstance(b, Signal) and b.image:
            return replace(a, name=self.sum(a.name, b.name))
        a = self._rows(a)
        if isinstance(b, Signal):
            a, b = self._aligned([a, self._rows(b)])
            b = b.name
        elif isinstance(b, float):
            b = self.weight(np.array(b, np.float32))
        return replace(a, name=self.op(kind, a.name, b))

    def _layer(self, node: NodeProto, outputs: int) -> tuple[np.ndarray, np.ndarray]:
        """The kernel and the bias. `outputs` is the kernel's axis of output channels."""
        kernel, *bias = map(self._constant, node.input[1:])
        return kernel, bias[0] if bias else np.zeros(kernel.shape[outputs], np.float32)

    def _convolution(self, node: NodeProto, x: Signal) -> Signal:
        options, (kernel, bias) = attributes(node), self._layer(node, 0)
        pad, dilation = options["pads"][0], options["dilations"][0]
        if options["strides"][0] != 1 or 2 * pad != dilation * (kernel.shape[2] - 1):
            raise ValueError("its decoder has a convolution that changes the length")
        made = replace(x, channels=len(kernel))
        if x.image and len(kernel) == dilation == 1:
            return replace(made, name=self.to_samples(x.name, kernel, bias), image=False)
        if x.image:
            return replace(made, name=self.convolve_image(x.name, kernel, bias, dilation))
        if not pad:
            source = x.name
        elif x.margin:
            zeros = self.weight(np.zeros((pad, x.channels), np.float32))
            source = self.op("Concat", zeros, x.name, zeros, axis=0)
        else:
            source = self._with_context(x, before=pad, keep=2 * pad, after=pad)
            made = replace(made, lag=x.lag + pad)
        return replace(made, name=self.convolve(source, kernel, bias, dilation, long=x.rate > 1))

    def _upsampling(self, node: NodeProto, x: Signal) -> Signal:
        options, (kernel, bias) = attributes(node), self._layer(node, 1)
        (_, channels, width), pad, stride = kernel.shape, options["pads"][0], options["strides"][0]
        if width != 2 * stride or 2 * pad != stride:
            raise ValueError("its decoder upsamples in a way that cannot be streamed")
        x = self._trimmed(x)
        source = self._with_context(x, before=1, keep=1, after=1)
        # Each of the `stride` phases of the output is a plain convolution of two rows, and with
        # the phases side by side the output is already in order.
        phases = kernel.reshape(x.channels, channels, 2, stride)[:, :, ::-1].transpose(3, 1, 0, 2)
        name = self.product(source, phases.reshape(-1, x.channels, 2), np.tile(bias, stride))
        name = self.op("Reshape", name, self.ints(-1, channels))
        start, end = self._if("first", pad, 0), self._if("last", -pad, END)
        x = Signal(self._slice(name, start, end), channels, x.lag * stride + pad, x.rate * stride)
        margin = self._reach[node.output[0]]
        if not 0 < margin <= x.rate:  # or a first call might not fill the window
            return x
        x = replace(x, name=self._queue(x, 0, 2 * margin), margin=margin)
        if channels > MOST_CHANNELS:
            return x
        return replace(x, name=self.to_image(x.name, channels), image=True)

    def _trimmed(self, x: Signal) -> Signal:
        if not x.margin:
            return x
        start, end = self._if("first", 0, x.margin), self._if("last", END, -x.margin)
        return Signal(self._slice(x.name, start, end), x.channels, x.lag + x.margin, x.rate)

    def _rows(self, x: Any) -> Signal:
        return replace(x, name=self.to_rows(x.name), image=False) if x.image else x

    def _channel_slice(self, node: NodeProto, x: Signal) -> Signal:
        start, end, axis, step = [*(int(self._constant(n).item()) for n in node.input[1:]), 1][:4]
        if axis == 1:
            channels = len(range(x.channels)[start:end:step])
            return replace(x, name=self._slice(x.name, start, end, 1, step), channels=channels)
        if (start, step) != (0, 1) or end < 2**31 - 1:
            raise ValueError("its decoder cuts along time")
        return x

    def _with_context(self, x: Signal, before: int, keep: int, after: int) -> str:
        """`x` between its own past, at first `before` zeros, and at last `after` zeros."""
        key = ("padding", x.channels, after)
        if key not in self._made:
            zeros = self.weight(np.zeros((after, x.channels), np.float32))
            self._made[key] = self._slice(zeros, 0, self._if("last", after, 0))
        return self._queue(x, before, keep, self._made[key])

    def _aligned(self, signals: list[Any]) -> list[Signal]:
        lag = max(signal.lag for signal in signals)
        for x in signals:
            if x.lag < lag and (x, lag) not in self._made:
                queue, end = self._queue(x, 0, lag - x.lag), self._if("last", END, x.lag - lag)
                self._made[x, lag] = replace(x, name=self._slice(queue, 0, end), lag=lag)
        return [self._made.get((x, lag), x) for x in signals]

    def _queue(self, x: Signal, zeros: int, keep: int, *tail: str) -> str:
        state = f"state_{len(self._states)}"
        self._states[state] = zeros, x.channels
        joined = self.op("Concat", state, x.name, *tail, axis=0)
        self._new_states.append(self._slice(joined, -keep, END))
        return joined

    def _slice(
        self, name: str, start: int | str, end: int | str, axis: int = 0, step: int = 1
    ) -> str:
        bounds = [self.ints(n) if isinstance(n, int) else n for n in (start, end, axis, step)]
        return self.op("Slice", name, *bounds)

    def _if(self, flag: str, yes: int, no: int) -> str:
        if (flag, yes, no) not in self._made:
            self._made[flag, yes, no] = self.op("Where", flag, self.ints(yes), self.ints(no))
        return self._made[flag, yes, no]

    def _constant(self, name: str) -> np.ndarray:
        graph = self._graph
        if name in graph.weights:
            return numpy_helper.to_array(graph.weights[name])
        if graph.makers[name].op_type == "Constant":
            return numpy_helper.to_array(attributes(graph.makers[name])["value"])
        from onnx.reference import ReferenceEvaluator

        model = graph.assemble(graph.needed_for([name]), [], [name])
        return ReferenceEvaluator(model).run(None, {})[0]  # type: ignore[index]
