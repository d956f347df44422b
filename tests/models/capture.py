"""What can be learned about CUDA graphs without a GPU."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Operations(TorchDispatchMode):
    """Lists the operations that torch dispatches inside the `with`."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(str(op))
        return op(*args, **(kwargs or {}))


def _needs_the_host(op, args):
    """On a GPU, these copy a list of Python's to the device, or wait for their result's shape."""
    if op is torch.ops.aten.lift_fresh.default:
        return args[0].ndim > 0
    if op is torch.ops.aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return torch.Tag.dynamic_output_shape in op.tags


class _Graph(TorchDispatchMode):
    """Like a CUDA graph: capture changes nothing, and a replay runs no Python of the step's."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # torch tags these as random, but outside training they draw nothing.
        is_idle_dropout = op is torch.ops.aten.dropout.default and not args[2]
        draws_nothing = is_idle_dropout or "attention" in str(op)
        forbidden_tags = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
        if (forbidden_tags & set(op.tags) and not draws_nothing) or _needs_the_host(op, args):
            raise RuntimeError(f"{op}: operation not permitted when stream is capturing")
        for index, argument in enumerate(op._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                target = args[index] if index < len(args) else kwargs[argument.name]
                self.overwritten.append((target, target.clone()))
        result = op(*args, **kwargs)
        self.calls.append((op, args, kwargs, result))
        return result

    def undo(self):
        while self.overwritten:
            target, before = self.overwritten.pop()
            target.copy_(before)

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class _Stream:
    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass


class _Device(str):
    """The CPU to torch, and a GPU to whoever asks its type."""

    type = "cuda"


class FakeCuda:
    """Stands in for the parts of `torch.cuda` that `Graphs` uses."""

    device = _Device("cpu")

    def __init__(self, monkeypatch):
        self.graphs = []
        self.main = self.current = _Stream()
        for name, value in {
            "CUDAGraph": _Graph,
            "Stream": _Stream,
            "current_stream": lambda device=None: self.current,
            "graph_pool_handle": object,
            "stream": self._stream,
            "graph": self._capture,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)

    @contextmanager
    def _stream(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        # As in torch, a capture that fails leaves its stream current.
        before, self.current = self.current, stream
        try:
            with graph:
                yield
        finally:
            graph.undo()
        self.current, graph.pool = before, pool
        self.graphs.append(graph)
