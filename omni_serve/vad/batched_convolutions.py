"""Rewrites Silero's graph so that each convolution takes all frames in one matrix product.

The frames are the graph's batch, and ONNX Runtime convolves a batch one item at a time. An item
has only a few steps, so that takes four times as long as convolving them as the rows of one image.
"""

from pathlib import Path

import onnx

from omni_serve.loading.onnx.builder import GraphBuilder, attributes


def with_batched_convolutions(path: Path) -> bytes:
    """Returns the serialized model, whose results differ from the file's only by rounding."""
    model = onnx.load(path)
    builder = GraphBuilder("batched_")
    for node in model.graph.node:
        if node.op_type == "Conv":
            _add_batched(builder, node)
        else:
            builder.nodes.append(node)
    del model.graph.node[:]
    model.graph.node.extend(builder.nodes)
    model.graph.initializer.extend(builder.weights)
    return model.SerializeToString()


def _add_batched(builder: GraphBuilder, node: onnx.NodeProto) -> None:
    """Convolves [frames, channels, steps] as an image of [1, channels, frames, steps]."""
    x, kernel, *bias = node.input
    settings = attributes(node)
    for name in settings.keys() & {"dilations", "kernel_shape", "strides"}:
        settings[name] = [1, *settings[name]]
    before, after = settings.get("pads", (0, 0))
    settings["pads"] = [0, before, 0, after]

    by_channel = builder.op("Transpose", x, perm=[1, 0, 2])
    image = builder.op("Unsqueeze", by_channel, builder.ints(0))
    one_row_kernel = builder.op("Unsqueeze", kernel, builder.ints(2))
    convolved = builder.op("Conv", image, one_row_kernel, *bias, **settings)
    by_channel = builder.op("Squeeze", convolved, builder.ints(0))
    builder.nodes.append(
        onnx.helper.make_node("Transpose", [by_channel], list(node.output), perm=[1, 0, 2])
    )
