"""ONNX Runtime sessions that share the machine's cores with other stages."""

import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

MAX_USEFUL_THREADS = 4
"""These models are so small that further threads wait more than they work."""


def optimize(model: bytes) -> bytes:
    """Return the model as this version of ONNX Runtime rewrites it, which is half of an opening."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    # The levels above this one depend on the CPU, and a cache may move to another machine.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimized.onnx")
        options.optimized_model_filepath = str(path)
        onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()


def open_session(
    model: bytes | str, threads: int = 1, *, is_optimized: bool = False
) -> "InferenceSession":
    """Open a serialized model, or the file at a path. Opening holds the GIL."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if is_optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Threads that spin between runs would take the cores from other stages.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # With memory patterns, a session keeps a plan for every input length that it meets.
    options.enable_mem_pattern = False
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    # The session keeps a copy of the whole model, only to fall back on another provider.
    session.disable_fallback()
    session._model_bytes = None
    return session


class SessionPair:
    """An optimized model on one core and on several, since a session's threads are fixed."""

    def __init__(self, model: bytes, threads: int) -> None:
        self._max_threads = min(threads, MAX_USEFUL_THREADS)
        self._one_core = open_session(model, is_optimized=True)
        self._several_cores = self._one_core
        self._lock = threading.Lock()
        self._unopened: bytes | None = None
        if self._max_threads > 1:
            self._unopened = model

    def open_for_several_cores(self) -> None:
        """Open the second session, unless it is open. Until then, every run takes one core."""
        with self._lock:
            if self._unopened is None:
                return
            self._several_cores = open_session(self._unopened, self._max_threads, is_optimized=True)
            self._unopened = None

    def using(self, threads: int) -> "InferenceSession":
        """Return the fastest open session that takes no more than `threads` cores."""
        if threads >= self._max_threads:
            return self._several_cores
        return self._one_core
