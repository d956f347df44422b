"""What the kernels choose by the processor's instructions."""

import numpy as np

from omni_serve.kernels.int8.layout import LARGEST_WEIGHT
from omni_serve.kernels.processor import Processor


class Target(Processor):
    @property
    def products(self) -> str:
        """The best of its instructions for 8 bits."""
        known = "avx512vnni", "avxvnni", "avx2", "dotprod"
        return next((name for name in known if f"+{name}" in self.features), "portable")

    @property
    def zero(self) -> int:
        """What is added to each weight: x86 wants one side of a product unsigned."""
        return LARGEST_WEIGHT if self.products.startswith("avx") else 0

    @property
    def rows(self) -> int:
        """How many vectors of sums fit in its registers, beside what is being added to them."""
        return 12 if "+avx512f" in self.features else 6

    @property
    def cached(self) -> type[np.floating]:
        """The type of keys and values: 16 bits, if it has instructions to convert them."""
        halves = "+f16c" in self.features or self.triple.startswith(("aarch64", "arm64"))
        return np.float16 if halves else np.float32
