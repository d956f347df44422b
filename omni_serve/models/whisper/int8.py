"""Linear layers in 8 bits on a CPU. Each row has its own scale, so no request touches another's."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from onnx import TensorProto, helper

from omni_serve.backends.onnx.builder import Builder
from omni_serve.backends.onnx.session import open_session

_ROWS_PER_THREAD = 32
# One pool for all layers: threads of their own would be hundreds.
_pool = ThreadPoolExecutor(thread_name_prefix="int8")


class Int8Linear:
    """Both sides are first rotated, which spreads the outliers and leaves the product as it is."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        width = weight.shape[1]
        rotation = np.ones((1, 1), np.float32)
        while len(rotation) < math.gcd(width, 32):
            rotation = np.block([[rotation, rotation], [rotation, -rotation]]) / np.float32(2**0.5)
        matrix = (weight.numpy().reshape(-1, len(rotation)) @ rotation).reshape(-1, width)
        scales = np.maximum(np.abs(matrix).max(axis=1), 1e-30) / 127
        # Unsigned, since on x86 without VNNI the sums of signed weights saturate at 16 bits.
        codes = (np.rint(matrix / scales[:, None]) + 128).astype(np.uint8).T

        b = Builder()
        one, middle = b.scalar(np.float32(1 / 127)), b.scalar(np.uint8(128))
        x = b.op("MatMul", b.op("Reshape", "x", b.ints(-1, len(rotation))), b.weight(rotation))
        x = b.op("Reshape", x, b.ints(-1, width))
        peak = b.op("Add", b.op("ReduceMax", b.op("Abs", x), axes=[1]), b.scalar(np.float32(1e-20)))
        x = b.op("QuantizeLinear", b.op("Div", x, peak), one, middle)
        factors = b.weight(codes), one, b.weight(scales), middle, middle
        y = b.op("MatMulIntegerToFloat", x, *factors, domain="com.microsoft")
        y = b.op("Add", b.op("Mul", y, peak), b.weight(bias.numpy()))
        value = helper.make_tensor_value_info
        ends = [value("x", TensorProto.FLOAT, ["rows", width])], [value(y, TensorProto.FLOAT, None)]
        model = helper.make_model(
            helper.make_graph(b.nodes, "linear", *ends, b.weights),
            opset_imports=[helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)],
            ir_version=8,
        )
        self._session = open_session(model.SerializeToString(), arena=False)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        threads = min(torch.get_num_threads(), len(x) // _ROWS_PER_THREAD)
        if threads < 2:
            return self._run(x)
        return torch.cat(list(_pool.map(self._run, x.chunk(threads))))

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._session.run(None, {"x": x.contiguous().numpy()})[0])
