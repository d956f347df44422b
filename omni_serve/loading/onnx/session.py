"""ONNX Runtime sessions that share the machine with other stages."""

from typing import Any

MAX_USEFUL_THREADS = 4
"""These models are small; past this, threads wait more than they work."""


def open_session(model: bytes | str, threads: int = 1, optimize: bool = True) -> Any:
    """Opening holds the GIL, so skip `optimize` for a large graph that gains nothing from it."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # sleep between runs
    options.enable_mem_pattern = False  # it would keep a plan for every input length it meets
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    session.disable_fallback()
    session._model_bytes = None  # kept only for that fallback, and as large as the model
    return session


class Sessions:
    """A session's threads are fixed, so this is two: for one core, and for several."""

    def __init__(self, model: bytes, threads: int, optimize: bool = True) -> None:
        self._several = min(threads, MAX_USEFUL_THREADS)
        self._sessions = {n: open_session(model, n, optimize) for n in {1, self._several}}

    def using(self, threads: int) -> Any:
        return self._sessions[self._several if threads >= self._several else 1]
