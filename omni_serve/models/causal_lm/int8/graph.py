"""Builds the ONNX graph of a Llama-like language model."""

from omni_serve.backends.onnx.decoder import Decoder
from omni_serve.backends.onnx.weights import Weights
from omni_serve.models.causal_lm.int8.checkpoint import Architecture


def build(model: Architecture, weights: Weights) -> bytes:
    """It gives `logits` for the rows `last`. `Decoder.whole` describes the inputs."""
    graph = Decoder(model, weights)
    head = weights.floats(f"{'model.embed_tokens' if model.tied else 'lm_head'}.weight")
    graph.linear(graph.states(), head)
    graph.nodes[-1].output[0] = "logits"
    return graph.whole("logits")
