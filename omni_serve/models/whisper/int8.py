"""Linear layers in 8 bits on a CPU. Each row has its own scale, so no request touches another's."""

from concurrent.futures import ThreadPoolExecutor

import torch

from omni_serve.backends.onnx.builder import floats
from omni_serve.backends.onnx.int8 import Int8
from omni_serve.backends.onnx.session import open_session

_ROWS_PER_THREAD = 32
# One pool for all layers: threads of their own would be hundreds.
_pool = ThreadPoolExecutor(thread_name_prefix="int8")


class Int8Linear:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor) -> None:
        builder = Int8(full_range=True)
        y = builder.biased(builder.linear("x", weight.numpy()), bias.numpy())
        graph = builder.assemble([floats("x", ["rows", weight.shape[1]])], [floats(y)])
        self._session = open_session(graph, arena=False)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        threads = min(torch.get_num_threads(), len(x) // _ROWS_PER_THREAD)
        if threads < 2:
            return self._run(x)
        return torch.cat(list(_pool.map(self._run, x.chunk(threads))))

    def _run(self, x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._session.run(None, {"x": x.contiguous().numpy()})[0])
