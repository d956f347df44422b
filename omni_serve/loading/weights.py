"""A decoder's sizes and weights. Reading them imports neither torch nor onnx, which is slow."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors import safe_open


@dataclass(frozen=True)
class Shape:
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    positions: int
    rope_theta: float
    epsilon: float


class Weights:
    """Those of a checkpoint whose names start with `prefix`, by the rest of the name."""

    def __init__(self, folder: str, prefix: str = "") -> None:
        self.paths, self._prefix = sorted(Path(folder).glob("model*.safetensors")), prefix
        files = [safe_open(path, "np") for path in self.paths]
        self._homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._homes

    def stored(self, name: str) -> np.ndarray:
        if name not in self:
            raise ValueError(f"the checkpoint lacks the weight {self._prefix}{name}")
        return self._homes[self._prefix + name].get_tensor(self._prefix + name)

    def floats(self, name: str) -> np.ndarray:
        return self.stored(name).astype(np.float32)
