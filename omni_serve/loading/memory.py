"""Gives back to the system what loading a model left over."""

import ctypes
import gc


def release_freed_memory() -> None:
    """glibc keeps freed blocks for reuse, and converting a model frees hundreds of megabytes."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
