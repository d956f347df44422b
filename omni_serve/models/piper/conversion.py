"""Reads a voice's flow and decoder into blocks that run on the compiled convolution.

The layers are told apart by their order and their shapes, since names vary by export. That is only
a guess at the model, so the blocks are used only if they give the audio of the exported graph.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np
from onnx import NodeProto

from omni_serve.loading.onnx.builder import attributes
from omni_serve.models.piper.blocks import (
    Coupling,
    Flow,
    Layer,
    PostConvolution,
    PreConvolution,
    ResBlock,
    SpeakerBias,
    UpsamplingStage,
)
from omni_serve.models.piper.graph import VoiceGraph
from omni_serve.models.piper.streaming import Block, ExportedVocoder

log = logging.getLogger("omni_serve.piper")

_PROBE_FRAMES = 24
_MAX_FLOAT32_ERROR = 1e-3
_MAX_INT16_ERROR = 2e-2
"""How far the blocks' audio may be from the exported graph's, as a share of the latter's size."""


def convert(path: Path, float32: bool) -> list[Block]:
    """Return the blocks that turn the voice's latents into samples."""
    graph = VoiceGraph(path)
    exported = graph.vocoder()
    model = exported.SerializeToString()
    try:
        blocks = _BlockReader(graph, exported.graph.node, float32).read()
        reference = ExportedVocoder(model, graph.samples_per_frame)
        speaker_input = {"sid": np.zeros(1, np.int64)} if len(exported.graph.input) > 1 else {}
        wanted = _probe([reference], graph.channels, speaker_input)
        error = _probe(blocks, graph.channels, speaker_input) - wanted
        max_error = _MAX_FLOAT32_ERROR if float32 else _MAX_INT16_ERROR
        if not np.linalg.norm(error) <= max_error * np.linalg.norm(wanted):
            raise ValueError("its layers are not joined as usual")
    except ValueError as reason:
        log.warning(
            "%s has an unusual decoder, which runs as exported: more slowly, and a whole sentence "
            "at a time (%s)",
            path.name,
            reason,
        )
        return [ExportedVocoder(model, graph.samples_per_frame)]
    return blocks


def _probe(
    blocks: Sequence[Block], channels: int, speaker_input: dict[str, np.ndarray]
) -> np.ndarray:
    """The samples that `blocks` make of fixed noise."""
    x = np.random.default_rng(0).standard_normal((_PROBE_FRAMES, channels), np.float32)
    for block in blocks:
        block.prepare(speaker_input)
        x = block(x, 1)
    return x


class _BlockReader:
    """Raises ValueError where the layers cannot be those of VITS."""

    def __init__(self, graph: VoiceGraph, nodes: Sequence[NodeProto], float32: bool) -> None:
        """`nodes` are all those of the voice's second half."""
        self._graph = graph
        self._float32 = float32
        signal_nodes = graph.signal_nodes()
        self._convolutions = [node for node in signal_nodes if node.op_type.startswith("Conv")]
        self._summed = {
            name for node in signal_nodes if node.op_type == "Add" for name in node.input
        }
        self._speaker_biases = self._read_speaker_biases(nodes)

    def read(self) -> list[Block]:
        nodes = self._convolutions
        starts = [at for at, node in enumerate(nodes) if node.op_type == "ConvTranspose"]
        if not starts or starts[0] < 2:
            raise ValueError("it has no flow, or no upsampling")
        *flow_layers, first_layer = map(self._layer, nodes[: starts[0]])
        blocks: list[Block] = [self._flow(flow_layers)]
        blocks.append(PreConvolution(first_layer, next(self._speaker_biases, None), self._float32))

        stages = []
        num_summed = 1
        for start, stop in pairwise([*starts, len(nodes) - 1]):
            upsampling = self._layer(nodes[start], divisor=num_summed)
            res_blocks = self._res_blocks(nodes[start + 1 : stop])
            stages.append(UpsamplingStage(upsampling, res_blocks, self._float32))
            num_summed = len(res_blocks)
        last_layer = self._layer(nodes[-1], divisor=num_summed)
        return [*blocks, *stages[:-1], PostConvolution(stages[-1], last_layer)]

    def _flow(self, layers: Sequence[Layer]) -> Flow:
        """A coupling has a pointwise layer at each end, and one after each of its wide layers."""
        num_wide = sum(layer.taps > 1 for layer in layers)
        num_couplings = len(layers) // 2 - num_wide
        if num_couplings < 1 or not num_wide or len(layers) % (2 * num_couplings):
            raise ValueError("its flow is not made of WaveNet couplings")
        size = len(layers) // num_couplings
        couplings = [
            Coupling(layers[start : start + size], next(self._speaker_biases, None))
            for start in range(0, len(layers), size)
        ]
        return Flow(couplings, self._float32)

    def _res_blocks(self, nodes: Sequence[NodeProto]) -> list[ResBlock]:
        """Each block has its own width of kernel. A unit ends where a layer's output is summed."""
        blocks = []
        for _, block_nodes in groupby(nodes, lambda node: self._layer(node).taps):
            units: list[list[Layer]] = [[]]
            for node in block_nodes:
                units[-1].append(self._layer(node))
                if node.output[0] in self._summed:
                    units.append([])
            if len(units) == 1:
                raise ValueError("a block has no residual connection")
            blocks.append(ResBlock(units[:-1]))
        if not blocks:
            raise ValueError("an upsampling has no residual blocks")
        return blocks

    def _read_speaker_biases(self, nodes: Sequence[NodeProto]) -> Iterator[SpeakerBias]:
        """The convolutions of the speaker's embedding, in running order."""
        for lookup in nodes:
            if lookup.op_type != "Gather" or lookup.input[1] != "sid":
                continue
            embeddings = self._graph.constant(lookup.input[0])
            for node in nodes:
                if node.op_type == "Conv" and node not in self._convolutions:
                    yield SpeakerBias(embeddings, self._layer(node))

    def _layer(self, node: NodeProto, divisor: int = 1) -> Layer:
        """`divisor` divides the input, which a leaky ReLU lets the weights do instead."""
        if node.op_type not in ("Conv", "ConvTranspose"):
            raise ValueError(f"it has a {node.op_type} node")
        kernel = self._graph.constant(node.input[1])
        if kernel.ndim != 3:
            raise ValueError("it has a convolution of more than one dimension")
        options = attributes(node)
        output_axis = 1 if node.op_type == "ConvTranspose" else 0
        layer = Layer(
            kernel=kernel / np.float32(divisor),
            bias=np.zeros(kernel.shape[output_axis], np.float32),
            dilation=options.get("dilations", [1])[0],
            stride=options.get("strides", [1])[0],
        )
        if len(node.input) > 2:
            return replace(layer, bias=self._graph.constant(node.input[2]))
        return layer
