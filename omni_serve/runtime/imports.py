"""Speeds up the imports with which a process begins."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Spare the collector the objects that exist by the end of the block, then and afterwards.

    Imports make many objects and almost no garbage, so walking them again and again is wasted.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
