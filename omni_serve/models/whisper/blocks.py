"""What lies between one attention and the next: in torch, or as one graph in 8 bits on a CPU.

A decoder's step is so little work that a call for each operation would cost as much again.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F

from omni_serve.backends.onnx.builder import CONTRIB, floats
from omni_serve.backends.onnx.int8 import Int8
from omni_serve.backends.onnx.session import Sessions

_FEWEST_ROWS, _MOST_ROWS = 32, 256
"""In one run. Fewer are not worth a thread, and more would not stay in the cache."""
_VOCABULARY = 20_000
"""A projection with more outputs is half of a decoder's step, and worth threads even for a row."""


def _alone() -> None:
    torch.get_num_threads()  # A thread's first call takes over the process's number.
    torch.set_num_threads(1)


# One pool for all blocks: threads of their own would be hundreds.
pool = ThreadPoolExecutor(thread_name_prefix="int8", initializer=_alone)


@dataclass
class Block:
    """Adds the merged attention to `x`, then the MLP's result. Returns that, and its projection."""

    merge: Any
    """None in the first block, which no attention precedes."""
    mlp: Any
    """The layer whose MLP follows, or None."""
    norm: Any
    projections: Sequence[Any]

    def __post_init__(self) -> None:
        self._projection = _joined(self.projections)

    def __call__(self, x: torch.Tensor, attended: torch.Tensor) -> Sequence[torch.Tensor]:
        if self.merge:
            x = x + self.merge(attended)
        if layer := self.mlp:
            x = x + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(x))))
        return x, F.linear(self.norm(x), *self._projection)


class Int8Block:
    """The same. Each row has its own scale, so no request touches another's."""

    def __init__(self, merge: Any, mlp: Any, norm: Any, projections: Sequence[Any]) -> None:
        graph, x = Int8(), "x"

        def linear(x: str, *modules: Any) -> str:
            weight, bias = _joined(modules)
            return graph.biased(graph.linear(x, weight.numpy()), bias.numpy())

        def normed(x: str, norm: Any) -> str:
            gains, bias = graph.weight(norm.weight.numpy()), graph.weight(norm.bias.numpy())
            return graph.op("LayerNormalization", x, gains, bias, epsilon=norm.eps)

        if merge:
            x = graph.op("Add", x, linear("attended", merge))
        if mlp:
            up = linear(normed(x, mlp.final_layer_norm), mlp.fc1)
            x = graph.op("Add", x, linear(graph.op("Gelu", up, domain=CONTRIB), mlp.fc2))
        outputs = [floats(x), floats(linear(normed(x, norm), *projections))]
        inputs = [floats(name, ["rows", len(norm.weight)]) for name in ("x", "attended")]
        model = graph.assemble(inputs, outputs)
        wide = len(projections[0].weight) > _VOCABULARY
        self._sessions = Sessions(model, torch.get_num_threads() if wide else 1, arena=False)

    def __call__(self, x: torch.Tensor, attended: torch.Tensor) -> Sequence[torch.Tensor]:
        threads = max(1, min(torch.get_num_threads(), len(x) // _FEWEST_ROWS))
        if threads == 1 and len(x) <= _MOST_ROWS:
            return self._run(x, attended)
        each = pool.map if threads > 1 else map
        shares = each(self._share, x.chunk(threads), attended.chunk(threads))
        return [torch.cat(parts) for parts in zip(*chain(*shares), strict=True)]

    def _share(self, x: torch.Tensor, attended: torch.Tensor) -> list[list[torch.Tensor]]:
        return [*map(self._run, x.split(_MOST_ROWS), attended.split(_MOST_ROWS))]

    def _run(self, x: torch.Tensor, attended: torch.Tensor) -> list[torch.Tensor]:
        inputs = {"x": x.numpy(), "attended": attended.numpy()}
        outputs = self._sessions.using(torch.get_num_threads()).run(None, inputs)
        return [*map(torch.from_numpy, outputs)]


def _joined(modules: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """One weight and bias for all of `modules`, which read the same input."""
    weight = torch.cat([m.weight for m in modules]) if modules[1:] else modules[0].weight
    biases = [weight.new_zeros(len(m.weight)) if m.bias is None else m.bias for m in modules]
    return weight, torch.cat(biases)
