"""Writes ONNX graphs a node at a time."""

from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

CONTRIB = "com.microsoft"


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

    def assemble(self, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> bytes:
        graph = helper.make_graph(self.nodes, "graph", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    def _once(self, array: np.ndarray) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._small:
            self._small[key] = self.weight(array)
        return self._small[key]


def attributes(node: NodeProto) -> dict:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def floats(name: str, shape: list[int | str] | None = None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
