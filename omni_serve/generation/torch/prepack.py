"""Faster float32 matrix products for small batches on an x86 CPU.

With more than one row, torch lays a layer's weights out afresh in every call, so two requests
cost nearly twice as much as one. oneDNN can keep them laid out, at the price of a second copy.
"""

import platform
from functools import partial

import torch


def prepack(model: torch.nn.Module) -> None:
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = layer.weight
            if weight.is_cpu and weight.dtype == torch.float32:
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, 8)
                layer.forward = partial(_linear, weight, packed, layer.bias)


def _linear(
    weight: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, rows: torch.Tensor
) -> torch.Tensor:
    if rows.numel() <= rows.shape[-1]:
        return torch.nn.functional.linear(rows, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
