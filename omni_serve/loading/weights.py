"""Reads a checkpoint's safetensors as NumPy arrays, without the slow import of torch."""

from pathlib import Path

import ml_dtypes  # noqa: F401 (lets safetensors read bfloat16)
import numpy as np
from safetensors import safe_open

from omni_serve.loading.checkpoint import weight_files


class UnreadableWeights(ValueError):
    """A folder does not hold one unambiguous set of safetensors weights."""


class Weights:
    """The tensors of one file, or of the files that transformers would load from a folder."""

    def __init__(self, location: str | Path) -> None:
        location = Path(location)
        self.paths = [location]
        if not location.is_file():
            self.paths = [location / name for name in weight_files(location)]
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}
        """Each tensor's type as safetensors names it, such as BF16."""
        self._files: dict[str, safe_open] = {}
        for path in self.paths:
            if not path.is_file():
                raise UnreadableWeights(f"there is no {path.name}")
            self._add_file(safe_open(path, "np"))

    def _add_file(self, file: safe_open) -> None:
        for name in file.keys():  # noqa: SIM118 (the file is not a mapping)
            if name in self._files:
                raise UnreadableWeights(f"two shards hold the tensor {name}")
            header = file.get_slice(name)
            self.shapes[name] = tuple(header.get_shape())
            self.dtypes[name] = header.get_dtype()
            self._files[name] = file

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def stored(self, name: str) -> np.ndarray:
        """Returns a tensor in the type in which it is stored."""
        if name not in self:
            raise ValueError(f"the checkpoint lacks the weight {name}")
        return self._files[name].get_tensor(name)

    def floats(self, name: str) -> np.ndarray:
        """Returns a writable float32 copy of a tensor."""
        return self.stored(name).astype(np.float32)
