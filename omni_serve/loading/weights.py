"""Reads a checkpoint's safetensors as NumPy arrays, without the slow import of torch."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors import safe_open

from omni_serve.loading.checkpoint import weight_files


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


class UnreadableWeights(ValueError):
    """A folder does not hold one unambiguous set of safetensors weights."""


class Weights:
    """The tensors in the files that transformers would load from a folder, and in no others.

    With a `prefix`, these are only the tensors whose names start with it, by the rest of the name.
    """

    def __init__(self, folder: str, prefix: str = "") -> None:
        self.paths = [Path(folder, name) for name in weight_files(Path(folder))]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        """Each tensor's type as safetensors names it, such as BF16."""
        self._prefix = prefix
        self._files: dict[str, safe_open] = {}
        for path in self.paths:
            if not path.is_file():
                raise UnreadableWeights(f"there is no {path.name}")
            self._add_file(safe_open(path, "np"))

    def _add_file(self, file: safe_open) -> None:
        for stored_name in file.keys():  # noqa: SIM118 (the file is not a mapping)
            if not stored_name.startswith(self._prefix):
                continue
            name = stored_name.removeprefix(self._prefix)
            if name in self._files:
                raise UnreadableWeights(f"two shards hold the tensor {stored_name}")
            header = file.get_slice(stored_name)
            self.shapes[name] = tuple(header.get_shape())
            self.dtypes[name] = header.get_dtype()
            self._files[name] = file

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def stored(self, name: str) -> np.ndarray:
        """Returns a tensor in the type in which it is stored."""
        if name not in self:
            raise ValueError(f"the checkpoint lacks the weight {self._prefix}{name}")
        return self._files[name].get_tensor(self._prefix + name)

    def floats(self, name: str) -> np.ndarray:
        """Returns a writable float32 copy of a tensor."""
        return self.stored(name).astype(np.float32)
