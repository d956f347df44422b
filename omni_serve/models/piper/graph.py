"""Finds the parts of a Piper voice's ONNX graph by their structure, since names vary by export."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper, numpy_helper

from omni_serve.loading.onnx.builder import GraphBuilder, attributes, float_value_info
from omni_serve.loading.onnx.session import open_session
from omni_serve.models.piper.durations import DurationFlowBuilder
from omni_serve.models.piper.encoder import TextEncoderBuilder, has_standard_weights

log = logging.getLogger("omni_serve.piper")

_PROBE_PHONEMES = 64


class _Constant(GraphBuilder):
    def __init__(self, array: np.ndarray) -> None:
        super().__init__()
        self.output = self.weight(array)


_Rebuilt = TextEncoderBuilder | DurationFlowBuilder | _Constant
"""New nodes, whose `output` takes the place of one of the exported graph's values."""


class VoiceGraph:
    """A VITS model: a text encoder and a duration predictor, noise, then a flow and a decoder.

    The attributes `audio`, `duration_noise`, `durations`, `means`, `log_scales` and `latents` are
    the names of those values in the graph.
    """

    def __init__(self, path: Path) -> None:
        self.model = onnx.load(path)
        self.nodes = list(self.model.graph.node)
        self.weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self._producers = {name: node for node in self.nodes for name in node.output}
        self.audio = self.model.graph.output[0].name

        draws = [node for node in self.nodes if node.op_type.startswith("RandomNormal")]
        ceilings = [node for node in self.nodes if node.op_type == "Ceil"]
        if len(draws) != 2 or len(ceilings) != 1:
            raise ValueError("it is not a Piper voice: a VITS graph draws noise twice")
        self.duration_noise = draws[0].output[0]
        self.durations = ceilings[0].output[0]

        # latents = spread(means) + noise * exp(spread(log_scales)) * noise_scale,
        # where `spread` is a MatMul that repeats each phoneme's row for each of its frames.
        noise = draws[1].output[0]
        times_scales = self._consumer(noise, "Mul")
        times_noise_scale = self._consumer(times_scales.output[0], "Mul")
        plus_means = self._consumer(times_noise_scale.output[0], "Add")
        scales = next(name for name in times_scales.input if name != noise)
        self.latents = plus_means.output[0]
        self.means = self._ancestor(plus_means.input[0], "MatMul").input[1]
        self.log_scales = self._ancestor(scales, "MatMul").input[1]

        # One convolution of the encoder's output gives both the means and the scales.
        projection = self._ancestor(self.means, "Conv")
        self._encoder_output = projection.input[0]
        self.channels = self.weights[projection.input[1]].dims[0] // 2
        upsamplings = [node for node in self.nodes if node.op_type == "ConvTranspose"]
        self.samples_per_frame = math.prod(attributes(node)["strides"][0] for node in upsamplings)

    def talker(self) -> onnx.ModelProto:
        """The first half as a model of its own.

        It takes the voice's inputs and seeded `noise`, and gives each phoneme's means, log scales
        and duration in frames. Its metadata has `channels` and `samples_per_frame`.
        """
        rebuilt: dict[str, _Rebuilt] = {}
        encoder = self._rebuilt_encoder()
        if encoder:
            rebuilt[self._encoder_output] = encoder
        rebuilt.update(self._rebuilt_duration_flows())
        model = self._part([self.means, self.log_scales, self.durations], rebuilt)
        metadata = {"channels": self.channels, "samples_per_frame": self.samples_per_frame}
        helper.set_model_props(model, {name: str(value) for name, value in metadata.items()})
        return model

    def vocoder(self) -> onnx.ModelProto:
        """The second half as it was exported, for one sentence without padding.

        It takes `latents` of [1, channels, frames], and `sid` if there are several speakers.
        """
        signal_nodes = self.signal_nodes()
        signals = {self.latents, *(name for node in signal_nodes for name in node.output)}
        side_inputs = {name for node in signal_nodes for name in node.input} - signals
        # What else depends on the text is the mask of a batch's padding.
        masks = sorted(name for name in side_inputs if "input_lengths" in self.sources_of(name))
        ones = [numpy_helper.from_array(np.ones((1, 1, 1), np.float32), name) for name in masks]
        nodes = [helper.make_node("Identity", ["latents"], [self.latents])]
        nodes += self.needed_for([self.audio], given={self.latents, *masks})
        inputs = [float_value_info("latents", [1, self.channels, "frames"])]
        inputs += [value for value in self.model.graph.input if value.name == "sid"]
        return self.assemble(nodes, inputs, [self.audio], ones)

    def signal_nodes(self) -> list[NodeProto]:
        """The nodes through which the latents become audio, in running order."""
        signals = {self.latents}
        nodes = []
        for node in self.needed_for([self.audio], given={self.latents}):
            if not signals.isdisjoint(node.input):
                signals.update(node.output)
                nodes.append(node)
        return nodes

    def needed_for(self, outputs: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
        """The nodes that compute `outputs` from the values `given`, in running order."""
        needed = set()
        pending = list(outputs)
        while pending:
            name = pending.pop()
            if name not in needed and name not in given and name in self._producers:
                needed.add(name)
                pending += self._producers[name].input
        return [node for node in self.nodes if not needed.isdisjoint(node.output)]

    def sources_of(self, name: str) -> set[str]:
        """The names of all the inputs, weights and other values on which a value depends."""
        return {source for node in self.needed_for([name]) for source in node.input}

    def constant(self, name: str) -> np.ndarray:
        """Evaluate a value that depends on none of the graph's inputs."""
        if name in self.weights:
            return numpy_helper.to_array(self.weights[name])
        producer = self._producers[name]
        if producer.op_type == "Constant":
            return numpy_helper.to_array(attributes(producer)["value"])
        # The evaluator is slow to import, and most voices never need it.
        from onnx.reference import ReferenceEvaluator

        model = self.assemble(self.needed_for([name]), [], [name])
        return ReferenceEvaluator(model).run(None, {})[0]  # type: ignore[index]

    def assemble(
        self,
        nodes: list[NodeProto],
        inputs: list[onnx.ValueInfoProto],
        outputs: list[str],
        extra_weights: Iterable[TensorProto] = (),
    ) -> onnx.ModelProto:
        """Make a model of `nodes`, with those of the voice's weights that they read."""
        used = {name for node in nodes for name in node.input}
        all_weights = [*self.weights.values(), *extra_weights]
        weights = [weight for weight in all_weights if weight.name in used]
        declared_outputs = [float_value_info(name) for name in outputs]
        graph = helper.make_graph(nodes, "part", inputs, declared_outputs, weights)
        return helper.make_model(
            graph, opset_imports=self.model.opset_import, ir_version=self.model.ir_version
        )

    def _part(self, outputs: list[str], rebuilt: Mapping[str, _Rebuilt]) -> onnx.ModelProto:
        """A model of the voice's inputs and `noise`, in which some values are computed anew."""
        nodes = [helper.make_node("Identity", ["noise"], [self.duration_noise])]
        weights = []
        for name, builder in rebuilt.items():
            nodes += builder.nodes
            nodes.append(helper.make_node("Identity", [builder.output], [name]))
            weights += builder.weights
        given = {name for node in nodes for name in node.output}
        read = [name for node in nodes for name in node.input]
        # ONNX Runtime sorts the nodes itself.
        nodes += self.needed_for([*outputs, *read], given)
        inputs = [*self.model.graph.input, float_value_info("noise", [1, 2, "phonemes"])]
        return self.assemble(nodes, inputs, outputs, weights)

    def _rebuilt_duration_flows(self) -> dict[str, DurationFlowBuilder]:
        """Faster flows by the name of their output, if they give what the exported ones do."""
        try:
            output = self._consumer("dp.flows.0.m", "Sub").input[0]
            speaker_table = None
            if "dp.cond.weight" in self.weights:
                speaker_table = self._consumer("sid", "Gather").input[0]
            flows = DurationFlowBuilder(self.weights, self._encoder_output, speaker_table)
            if np.allclose(
                self._probe(output, {output: flows}), self._probe(output, {}), atol=1e-3
            ):
                return {output: flows}
        except (KeyError, ValueError):
            pass  # Its weights have other names, which is reported below.
        log.info("the voice's duration predictor is unusual, so it runs as exported, more slowly")
        return {}

    def _probe(self, output: str, rebuilt: Mapping[str, _Rebuilt]) -> np.ndarray:
        """A value of the duration predictor, with fixed noise even as the encoder's output."""
        random = np.random.default_rng(0)
        channels = self.weights["dp.pre.weight"].dims[1]
        encoder = _Constant(random.standard_normal((1, channels, _PROBE_PHONEMES), np.float32))
        model = self._part([output], {self._encoder_output: encoder, **rebuilt})
        values = {
            "input": np.zeros((1, _PROBE_PHONEMES), np.int64),
            "input_lengths": np.array([_PROBE_PHONEMES], np.int64),
            "scales": np.array([1, 1, 3], np.float32),  # Some noise lies beyond the splines.
            "sid": np.zeros(1, np.int64),
            "noise": random.standard_normal((1, 2, _PROBE_PHONEMES), np.float32),
        }
        inputs = {value.name: values[value.name] for value in model.graph.input}
        return open_session(model.SerializeToString()).run(None, inputs)[0]

    def _rebuilt_encoder(self) -> TextEncoderBuilder | None:
        """A faster encoder, unless the exported one reads other weights than that would."""
        embedding = self._consumer("input", "Gather").input[0]
        layer_weights = {}
        for name in self.sources_of(self._encoder_output) - {embedding}:
            # Some exports store shapes and scalar constants as weights too.
            weight = self.weights.get(name)
            if weight and weight.data_type != TensorProto.INT64 and math.prod(weight.dims) > 1:
                layer_weights[name] = weight
        if embedding not in self.weights or not has_standard_weights(layer_weights):
            log.info("the voice's encoder has unusual weights, so it runs as exported, more slowly")
            return None
        return TextEncoderBuilder(self.weights[embedding], layer_weights)

    def _consumer(self, name: str, op_type: str) -> NodeProto:
        """The first node of this type that reads the value `name`."""
        for node in self.nodes:
            if node.op_type == op_type and name in node.input:
                return node
        raise ValueError(f"it is not a Piper voice: no {op_type} follows {name}")

    def _ancestor(self, name: str, op_type: str) -> NodeProto:
        """The nearest node of this type before the value `name`, following first inputs."""
        node = self._producers[name]
        while node.op_type != op_type:
            node = self._producers[node.input[0]]
        return node
