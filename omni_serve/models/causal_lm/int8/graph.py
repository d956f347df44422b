"""Builds the ONNX graph of a Llama-like language model."""

from onnx import TensorProto, helper

from omni_serve.backends.onnx.builder import floats
from omni_serve.backends.onnx.decoder import Decoder
from omni_serve.backends.onnx.weights import Weights
from omni_serve.models.causal_lm.int8.checkpoint import Architecture


def build(model: Architecture, weights: Weights) -> bytes:
    """Inputs: `embeddings` [tokens, width]; `last`, the rows that get logits; and those of
    `Decoder.attended`, whose keys and values are overwritten in place.
    """
    graph, x = Decoder(model, weights), "embeddings"
    for layer in range(model.layers):
        attended = graph.attended(graph.projected(x, layer), layer)
        x = graph.op("Add", x, graph.merged(attended, layer))
        if layer == model.layers - 1:
            x = graph.op("Gather", x, "last")
        x = graph.op("Add", x, graph.mlp(x, layer))
    head = weights.floats(f"{'model.embed_tokens' if model.tied else 'lm_head'}.weight")
    graph.linear(graph.norm(x, weights.floats("model.norm.weight")), head)
    graph.nodes[-1].output[0] = "logits"

    inputs = [
        floats("embeddings", ["tokens", model.width]),
        helper.make_tensor_value_info("last", TensorProto.INT64, ["sampled"]),
        *graph.attention_inputs(),
    ]
    names = ["logits", *(f"present_{n}" for n in range(2 * model.layers))]
    return graph.assemble(inputs, [floats(name) for name in names])
