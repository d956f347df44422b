"""Converts between torch and NumPy, without importing torch into a process that does not use it."""

import sys
from typing import TYPE_CHECKING, TypeGuard

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    import torch


def is_tensor(value: object) -> TypeGuard["np.ndarray | torch.Tensor"]:
    """Returns whether `value` is a NumPy array or a torch tensor."""
    if isinstance(value, np.ndarray):
        return True
    # A process that has not imported torch cannot hold one of its tensors.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def to_numpy(tensor: "np.ndarray | torch.Tensor") -> np.ndarray:
    """Returns a detached CPU array with the same dtype. It may share memory with a CPU tensor."""
    if isinstance(tensor, np.ndarray):
        return tensor
    import torch

    on_cpu = tensor.detach().cpu()
    if on_cpu.dtype == torch.bfloat16:
        return on_cpu.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return on_cpu.numpy()


def to_torch(array: np.ndarray, device: "str | torch.device" = "cpu") -> "torch.Tensor":
    """Returns a copy of `array` as a tensor on `device`, with the same dtype, even bfloat16."""
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16).to(device)
    return torch.from_numpy(array.copy()).to(device)
