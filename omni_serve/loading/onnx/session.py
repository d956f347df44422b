"""ONNX Runtime sessions that share the machine's cores with other stages."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

MAX_USEFUL_THREADS = 4
"""These models are so small that further threads wait more than they work."""


def open_session(model: bytes | str, threads: int = 1) -> "InferenceSession":
    """Open a serialized model, or the file at a path. Opening holds the GIL."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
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
    """One model opened twice, for one core and for several, since a session's threads are fixed."""

    def __init__(self, model: bytes, threads: int) -> None:
        self._max_threads = min(threads, MAX_USEFUL_THREADS)
        self._sessions = {count: open_session(model, count) for count in {1, self._max_threads}}

    def using(self, threads: int) -> "InferenceSession":
        """Return the fastest session that takes no more than `threads` cores."""
        if threads >= self._max_threads:
            return self._sessions[self._max_threads]
        return self._sessions[1]
