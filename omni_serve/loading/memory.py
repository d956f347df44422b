"""Gives back to the system what loading a model left over."""

import ctypes
import gc


def release_freed_memory() -> None:
    """Returns freed blocks that glibc would keep. Loading a model frees hundreds of megabytes."""
    gc.collect()
    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if malloc_trim is not None:  # Only glibc has it.
        malloc_trim(0)
