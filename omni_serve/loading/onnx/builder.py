"""Writes ONNX graphs a node at a time."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

END = 2**62
"""As the end of a slice, this takes everything up to the end of the axis."""


class GraphBuilder:
    """Collects nodes and weights. Its methods take and return the names of the graph's values."""

    def __init__(self, prefix: str = "") -> None:
        """`prefix` begins its names, so that two builders can write parts of one graph."""
        self._prefix = prefix
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._constants: dict[Hashable, str] = {}

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a node with one output."""
        return self.ops(op_type, 1, *inputs, **attributes)[0]

    def ops(self, op_type: str, num_outputs: int, *inputs: str, **attributes: Any) -> list[str]:
        """Add a node with several outputs."""
        outputs = [f"{self._prefix}value_{len(self.nodes)}_{index}" for index in range(num_outputs)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def weight(self, array: np.ndarray) -> str:
        name = f"{self._prefix}weight_{len(self.weights)}"
        self.weights.append(numpy_helper.from_array(array, name))
        return name

    def ints(self, *values: int) -> str:
        """A constant vector of int64, such as a shape or the bounds of a slice."""
        return self._shared_constant(np.array(values, np.int64))

    def scalar(self, value: np.generic) -> str:
        return self._shared_constant(np.array(value))

    def assemble(self, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> bytes:
        """Return the serialized model."""
        graph = helper.make_graph(self.nodes, "graph", inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    def _shared_constant(self, array: np.ndarray) -> str:
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight(array)
        return self._constants[key]


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def float_value_info(name: str, shape: Sequence[int | str] | None = None) -> ValueInfoProto:
    """Declare a float32 value. A string in its shape names a size that varies."""
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
