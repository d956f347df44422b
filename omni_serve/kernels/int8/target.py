"""The choices that the int8 kernels make by the processor's instructions."""

import numpy as np

from omni_serve.kernels.int8.quantize import MAX_WEIGHT
from omni_serve.kernels.processor import Processor


class Int8Target(Processor):
    @property
    def dot_product(self) -> str:
        """The best of the processor's instruction sets for 8-bit dot products."""
        for name in ("avx512vnni", "avxvnni", "avx2", "dotprod"):
            if f"+{name}" in self.features:
                return name
        return "portable"

    @property
    def zero_point(self) -> int:
        """What is added to each weight, because x86 wants one side of a product unsigned."""
        if self.dot_product.startswith("avx"):
            return MAX_WEIGHT
        return 0

    @property
    def max_sums(self) -> int:
        """How many vectors of sums fit in the registers, beside what is being added to them."""
        if "+avx512f" in self.features:
            return 24
        return 6

    @property
    def attention_tile_rows(self) -> int:
        """How many query rows share a reading of the keys and values."""
        return min(12, self.max_sums)

    @property
    def kv_dtype(self) -> type[np.floating]:
        """The type of cached keys and values: 16 bits, if the processor can convert them."""
        if "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64")):
            return np.float16
        return np.float32
