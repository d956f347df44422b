"""Writes ONNX graphs a node at a time."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper


class Builder:
    """Each method returns the name of the value that it adds."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._small: dict[Any, str] = {}

    def op(self, kind: str, *inputs: str, **options: Any) -> str:
        return self.ops(kind, 1, *inputs, **options)[0]

    def ops(self, kind: str, count: int, *inputs: str, **options: Any) -> list[str]:
        names = [f"value_{len(self.nodes)}_{n}" for n in range(count)]
        self.nodes.append(helper.make_node(kind, inputs, names, **options))
        return names

    def weight(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def ints(self, *values: int) -> str:
        return self._once(np.array(values, np.int64))

    def scalar(self, value: np.generic) -> str:
        return self._once(np.array(value))

    def _once(self, array: np.ndarray) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._small:
            self._small[key] = self.weight(array)
        return self._small[key]
