"""Between torch and NumPy, without importing torch into a process that has no use for it."""

import sys
from typing import Any

import ml_dtypes
import numpy as np


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray) or (torch is not None and isinstance(value, torch.Tensor))


def to_numpy(tensor: Any) -> np.ndarray:
    """A detached CPU array with the same dtype. It may share memory with a CPU tensor."""
    if isinstance(tensor, np.ndarray):
        return tensor
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_torch(array: np.ndarray, device: Any = "cpu") -> Any:
    """A tensor of its own on `device`, bfloat16 included."""
    import torch

    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16).copy()).view(torch.bfloat16).to(device)
    return torch.from_numpy(array.copy()).to(device)
