"""Makes torch's layers from a Pocket TTS file, and refuses one that its YAML does not describe."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.loading.weights import Weights


class LayerReader:
    """Gives float32 layers on the CPU. Each is asked for with the sizes that it must have."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with hub.reading(path):
            self.weights = Weights(path)
        self._expected: set[str] = set()

    def expect(self, name: str, *shape: int) -> None:
        """Check a tensor without reading it."""
        stored = self.weights.shapes.get(name)
        if stored is None:
            raise ConfigError(f"{self._path} lacks the tensor {name}, which its YAML calls for")
        if stored != shape:
            raise ConfigError(
                f"{self._path} has {name} in the shape {stored}, and its YAML calls for {shape}"
            )
        self._expected.add(name)

    def refuse_others(self, *prefixes: str) -> None:
        """Raise ConfigError if a tensor under these prefixes has not been asked for."""
        for name in self.weights.shapes:
            if name.startswith(prefixes) and name not in self._expected:
                raise ConfigError(f"{self._path} has {name}, for which its YAML has no place")

    def tensor(self, name: str, *shape: int) -> torch.Tensor:
        self.expect(name, *shape)
        return torch.from_numpy(self.weights.floats(name))

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        if bias:
            return linear_of(weight, self.tensor(f"{name}.bias", outputs))
        return linear_of(weight)

    def layer_norm(self, name: str, width: int, eps: float) -> nn.LayerNorm:
        norm = nn.LayerNorm(width, eps)
        norm.weight.data = self.tensor(f"{name}.weight", width)
        norm.bias.data = self.tensor(f"{name}.bias", width)
        return norm.requires_grad_(False)


def linear_of(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Linear:
    outputs, inputs = weight.shape
    layer = nn.Linear(inputs, outputs, bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias, requires_grad=False)
    return layer


def pairs_to_halves(num_heads: int, head_dim: int) -> np.ndarray:
    """The order of query or key channels that puts each head's even ones before its odd ones.

    Pocket TTS's RoPE turns adjacent pairs, and ours turns a head's halves. In this order both give
    the same attention.
    """
    return np.arange(num_heads * head_dim).reshape(num_heads, -1, 2).transpose(0, 2, 1).ravel()


def split_in_proj(num_heads: int, num_kv_heads: int, head_dim: int) -> dict[str, np.ndarray]:
    """The rows of a layer's stacked `in_proj` that make each of its three projections."""
    query_size = num_heads * head_dim
    key_size = num_kv_heads * head_dim
    return {
        "q_proj": pairs_to_halves(num_heads, head_dim),
        "k_proj": query_size + pairs_to_halves(num_kv_heads, head_dim),
        "v_proj": query_size + key_size + np.arange(key_size),
    }
