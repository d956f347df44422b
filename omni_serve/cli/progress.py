"""A run's progress: a bar on a terminal, and whole lines in a log."""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

LINE_SECONDS = 10


@contextmanager
def progress(total: int) -> Iterator[Callable[[], object]]:
    """Gives a function to call once for each prompt that ends."""
    # With -v the stages write to the same terminal, and would tear a bar.
    if sys.stderr.isatty() and not logging.getLogger("omni_serve").isEnabledFor(logging.INFO):
        tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a kill would leak
        with tqdm(total=total, unit="prompt", miniters=1) as bar, logging_redirect_tqdm():
            yield bar.update
        return
    ended, started, shown = 0, time.monotonic(), -math.inf

    def advance() -> None:
        nonlocal ended, shown
        ended, now = ended + 1, time.monotonic()
        if ended == total or now - shown >= LINE_SECONDS:
            shown = now
            print(f"{ended}/{total} prompts in {now - started:.0f} s", file=sys.stderr, flush=True)

    yield advance
