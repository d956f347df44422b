"""Rewrites an ONNX graph's wide convolutions as products of spectra, which a CPU does sooner.

Overlap-save: a block of 24 samples gives 14 outputs of an 11-tap filter for 35 products per pair
of channels, where the plain way takes 154. Every step is a matrix product, and the result is the
same up to rounding.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_BLOCK = 24
"""Longer blocks are hardly faster, and their weights take more memory."""
_MIN_TAPS = 7
"""Below this, moving the data costs more than is saved."""


def speed_up_convolutions(graph: onnx.GraphProto) -> None:
    biases = {tensor.name: tensor.dims[0] for tensor in graph.initializer if len(tensor.dims) == 1}
    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        if node.op_type == "Conv" and ("/resblocks." in node.name or "/noise_res." in node.name):
            attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
            (taps,), (dilation,) = attributes["kernel_shape"], attributes["dilations"]
            if taps >= _MIN_TAPS:
                nodes += _by_spectra(graph, node, biases[node.input[2]], taps, dilation)
                continue
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _by_spectra(
    graph: onnx.GraphProto, conv: onnx.NodeProto, channels: int, taps: int, dilation: int
) -> list[onnx.NodeProto]:
    """Nodes for a convolution that keeps its input's length and number of channels."""
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: object, **attributes: object) -> str:
        name = f"{conv.name}/{len(nodes)}"
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        graph.initializer.extend(
            numpy_helper.from_array(np.asarray(x), constant)
            for x, constant in zip(inputs, names, strict=True)
            if not isinstance(x, str)
        )
        nodes.append(helper.make_node(kind, names, [name], name, **attributes))  # type: ignore[arg-type]
        return name

    signal, weight, bias = conv.input
    block, hop = _BLOCK, _BLOCK - taps + 1
    of_signal, of_weight, back = _transforms(block, taps)
    length = op("Shape", signal, start=2)
    rows = op("Transpose", op("Squeeze", signal, [0]))
    rows = op("Pad", rows, [taps // 2 * dilation, 0, block * dilation, 0])
    # A dilated filter is a plain one on each of `dilation` interleaved signals.
    starts = op("Range", 0, op("Squeeze", length), hop * dilation)
    within = np.arange(block * dilation).reshape(block, 1, dilation)
    blocks = op("Gather", rows, op("Add", op("Unsqueeze", starts, [1]), within))
    spectra = op("MatMul", of_signal, op("Reshape", blocks, [block, -1]))
    weights = op("Einsum", of_weight, weight, equation="mk,oik->mio")  # folded at load
    products = op("MatMul", op("Reshape", spectra, [0, -1, channels]), weights)
    blocks = op("MatMul", back, op("Reshape", products, [0, -1]))
    rows = op("Transpose", op("Reshape", blocks, [hop, -1, dilation * channels]), perm=[1, 0, 2])
    rows = op("Slice", op("Reshape", rows, [-1, channels]), [0], length)
    op("Unsqueeze", op("Transpose", op("Add", rows, bias)), [0])
    nodes[-1].output[0] = conv.output[0]
    return nodes


def _transforms(block: int, taps: int) -> list[np.ndarray]:
    """A, B and C such that C @ ((A @ x) * (B @ w)) is the correlation of x with w.

    They are a real Fourier transform and its inverse, with three real products for a complex one.
    """
    angles = 2 * np.pi * np.outer(np.arange(block // 2 + 1), np.arange(block)) / block
    cos, sin = np.cos(angles), np.sin(angles)
    real, c, s = cos[[0, -1]], cos[1:-1], sin[1:-1]
    of_signal = np.concatenate([real, c - s, c, -s])
    of_weight = np.concatenate([real, c, s - c, c + s])[:, :taps]
    back = np.concatenate([real / 2, c - s, -s, -c]).T[: block - taps + 1] * 2 / block
    return [np.ascontiguousarray(matrix, np.float32) for matrix in (of_signal, of_weight, back)]
