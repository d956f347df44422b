"""A frame's two Llama-like decoders in int8, on a CPU. ONNX Runtime stands in for their layers.

A frame reads the backbone's weights once and the predictor's once for each code, so its time is
that of moving them from memory.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from omni_serve.generation.torch.attention import PACKED
from omni_serve.generation.torch.frames.onnx_decoder import Decoder
from omni_serve.generation.torch.frames.predictor import CodePredictor
from omni_serve.kernels.quantize import Int8
from omni_serve.loading import disk_cache
from omni_serve.loading.onnx.builder import CONTRIB, floats
from omni_serve.loading.onnx.session import Sessions, open_session
from omni_serve.loading.weights import Shape, Weights


def _shape(config: Any, positions: int) -> Shape:
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    rest = positions, config.rope_parameters["rope_theta"], config.rms_norm_eps
    return Shape(config.hidden_size, config.num_hidden_layers, *heads, *rest)


def _sessions(name: str, weights: Weights, build: Callable[[], bytes], threads: int) -> Sessions:
    key = disk_cache.key(name, weights.paths, Path(__file__).parent)
    return Sessions(disk_cache.remembered(key, build), threads, optimize=False)


class Int8Backbone:
    """The `forward` of a transformers decoder that has been loaded without its layers.

    A graph runs from one layer's attention to the next's. Attention itself stays in torch, where
    the pool of keys and values is.
    """

    def __init__(self, model: Any, weights: Weights, threads: int) -> None:
        self.threads, self._rotary, self._shape = 1, model.rotary_emb, _shape(model.config, 0)
        self._attention = AttentionInterface()[PACKED]
        self._graphs = [
            _sessions(f"{self._shape} {n}", weights, partial(self._graph, weights, n), threads)
            for n in range(self._shape.layers + 1)
        ]

    def _graph(self, weights: Weights, layer: int) -> bytes:
        shape, graph, x, names = self._shape, Decoder(self._shape, weights), "x", ["x"]
        if layer:
            names.append("attended")
            x = graph.op("Add", x, graph.merged("attended", layer - 1))
            x = graph.op("Add", x, graph.mlp(x, layer - 1))
        if layer == shape.layers:
            outputs = [graph.norm(x, weights.floats("model.norm.weight"))]
        else:
            names += ["cos", "sin"]
            by_head = graph.ints(1, -1, shape.heads + 2 * shape.kv_heads, shape.head_size)
            qkv = graph.op("Reshape", graph.projected(x, layer), by_head)
            qkv = graph.op("Transpose", qkv, perm=[0, 2, 1, 3])
            sizes = graph.ints(shape.heads, shape.kv_heads, shape.kv_heads)
            *turned, values = graph.ops("Split", 3, qkv, sizes, axis=1)
            angles = graph.ints(0), "cos", "sin"  # The tables have a row for each token.
            turned = [graph.op("RotaryEmbedding", one, *angles, domain=CONTRIB) for one in turned]
            outputs = [graph.op("Identity", x), *turned, values]
        return graph.assemble(list(map(floats, names)), list(map(floats, outputs)))

    def __call__(self, inputs_embeds: torch.Tensor, position_ids: torch.Tensor, **_: Any) -> Any:
        cos, sin = (
            table[0, :, : self._shape.head_size // 2].contiguous().numpy()
            for table in self._rotary(inputs_embeds, position_ids)
        )
        inputs = {"x": inputs_embeds[0].numpy()}
        for graph in self._graphs[:-1]:
            x, *qkv = graph.using(self.threads).run(None, {**inputs, "cos": cos, "sin": sin})
            attended = self._attention(None, *map(torch.from_numpy, qkv), None)[0]
            inputs = {"x": x, "attended": attended.numpy()}
        (states,) = self._graphs[-1].using(self.threads).run(None, inputs)
        return SimpleNamespace(last_hidden_state=torch.from_numpy(states)[None])


class Int8Predictor(CodePredictor):
    """Its model, too, has no layers. A whole pass is one graph, attention included."""

    def __init__(self, weights: Weights, threads: int, model: Any, *more: Any, **rest: Any) -> None:
        super().__init__(model, *more, **rest)
        self.threads, self._shape = 1, _shape(model.config, len(self._heads) + 1)
        build = partial(self._graph, weights)
        self._sessions = _sessions(f"predictor {self._shape}", weights, build, threads)
        for layer in [*self._heads, self._project]:
            if isinstance(layer, torch.nn.Linear):
                layer.forward = _linear(layer)

    def _graph(self, weights: Weights) -> bytes:
        graph = Decoder(self._shape, weights)
        return graph.whole(graph.states())

    def advance(self, hidden: torch.Tensor, length: int, cache: Any) -> tuple[torch.Tensor, Any]:
        shape, (rows, count, _) = self._shape, hidden.shape
        empty = np.zeros((rows, shape.kv_heads, 0, shape.head_size), np.float32)
        inputs = {
            "embeddings": hidden.flatten(0, 1).numpy(),
            "last": np.arange(count - 1, rows * count, count),
            "shape": np.array([rows, count, -1]),
            "lengths": np.full(rows, length - 1, np.int32),
            "longest": np.array([length], np.int32),
            **{f"past_{n}": cache[n] if cache else empty for n in range(2 * shape.layers)},
        }
        states, *cache = self._sessions.using(self.threads).run(None, inputs)
        return torch.from_numpy(states), cache


def _linear(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    graph = Int8()
    y = graph.linear("x", layer.weight.numpy())
    y = y if layer.bias is None else graph.biased(y, layer.bias.numpy())
    session = open_session(graph.assemble([floats("x")], [floats(y)]), optimize=False)
    return lambda x: torch.from_numpy(
        session.run(None, {"x": x.numpy()})[0].reshape(*x.shape[:-1], -1)
    )
