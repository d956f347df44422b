"""Finds the parts of a Piper voice's ONNX graph by their structure, since names vary by export."""

import json
import logging
import math
from collections.abc import Collection, Iterable
from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, helper

from omni_serve.loading.onnx.builder import attributes, floats
from omni_serve.models.piper.encoder import Encoder

log = logging.getLogger("omni_serve.piper")


class VoiceGraph:
    """VITS: a text encoder and a duration predictor, noise, then a flow and a decoder."""

    def __init__(self, path: Path) -> None:
        self.model = onnx.load(path)
        self.nodes = list(self.model.graph.node)
        self.weights = {tensor.name: tensor for tensor in self.model.graph.initializer}
        self.makers = {name: node for node in self.nodes for name in node.output}
        self.audio = self.model.graph.output[0].name

        draws = [node for node in self.nodes if node.op_type.startswith("RandomNormal")]
        ceilings = [node for node in self.nodes if node.op_type == "Ceil"]
        if len(draws) != 2 or len(ceilings) != 1:
            raise ValueError("it is not a Piper voice: a VITS graph draws noise twice")
        self.duration_noise, self.durations = draws[0].output[0], ceilings[0].output[0]

        # latents = spread(means) + noise * exp(spread(log_scales)) * noise_scale,
        # where `spread` is a MatMul that repeats each phoneme's row for each of its frames.
        noise = draws[1].output[0]
        scaled = self._reader(noise, "Mul")
        total = self._reader(self._reader(scaled.output[0], "Mul").output[0], "Add")
        self.latents = total.output[0]
        self.means = self._first_back(total.input[0], "MatMul").input[1]
        scales = next(name for name in scaled.input if name != noise)
        self.log_scales = self._first_back(scales, "MatMul").input[1]
        projection = self._first_back(self.means, "Conv")  # it gives the means and the scales
        self._encoded = projection.input[0]
        self.channels = self.weights[projection.input[1]].dims[0] // 2
        self.samples_per_frame = math.prod(
            attributes(node)["strides"][0] for node in self.nodes if node.op_type == "ConvTranspose"
        )

    def talker(self) -> onnx.ModelProto:
        """Phoneme ids and seeded `noise` in; each phoneme's means, log scales and frames out."""
        outputs = [self.means, self.log_scales, self.durations]
        nodes = [helper.make_node("Identity", ["noise"], [self.duration_noise])]
        weights = []
        if encoder := self._encoder():
            nodes += [
                *encoder.nodes,
                helper.make_node("Identity", [encoder.output], [self._encoded]),
            ]
            weights = encoder.weights
        nodes += self.needed_for(outputs, given={name for node in nodes for name in node.output})
        inputs = [*self.model.graph.input, floats("noise", [1, 2, "phonemes"])]
        model = self.assemble(nodes, inputs, outputs, weights)
        return with_facts(model, channels=self.channels, samples_per_frame=self.samples_per_frame)

    def needed_for(self, outputs: Iterable[str], given: Collection[str] = ()) -> list[NodeProto]:
        """The nodes that `outputs` depend on, in running order."""
        names, pending = set(), list(outputs)
        while pending:
            name = pending.pop()
            if name not in names and name not in given and name in self.makers:
                names.add(name)
                pending += self.makers[name].input
        return [node for node in self.nodes if not names.isdisjoint(node.output)]

    def assemble(
        self,
        nodes: list[NodeProto],
        inputs: list[onnx.ValueInfoProto],
        outputs: list[str],
        extra_weights: Iterable[TensorProto] = (),
    ) -> onnx.ModelProto:
        used = {name for node in nodes for name in node.input}
        weights = [t for t in (*self.weights.values(), *extra_weights) if t.name in used]
        graph = helper.make_graph(nodes, "part", inputs, [floats(n) for n in outputs], weights)
        opsets, version = self.model.opset_import, self.model.ir_version
        return helper.make_model(graph, opset_imports=opsets, ir_version=version)

    def _encoder(self) -> Encoder | None:
        lookup = next(n for n in self.nodes if n.op_type == "Gather" and n.input[1] == "input")
        try:
            return Encoder(self.weights, lookup.input[0])
        except KeyError as missing:
            log.info("the voice has no weight %s, so its slower, exported encoder runs", missing)
            return None

    def _reader(self, name: str, kind: str) -> NodeProto:
        for node in self.nodes:
            if node.op_type == kind and name in node.input:
                return node
        raise ValueError(f"it is not a Piper voice: no {kind} follows {name}")

    def _first_back(self, name: str, kind: str) -> NodeProto:
        while (node := self.makers[name]).op_type != kind:
            name = node.input[0]
        return node


def with_facts(model: onnx.ModelProto, **facts: object) -> onnx.ModelProto:
    """What an engine must know to run the graph travels in it, and so is stored with it."""
    helper.set_model_props(model, {name: json.dumps(value) for name, value in facts.items()})
    return model
