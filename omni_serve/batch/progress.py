"""A run's progress: a bar on a terminal, and whole lines in a log."""

import logging
import math
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from omni_serve.batch.plan import Task

LINE_SECONDS = 10
_BAR = "{percentage:3.0f}%|{bar}| {desc}, {elapsed} gone, {remaining} left"


@contextmanager
def progress(
    tasks: Sequence[Task], by_text: bool, what: str = "prompts"
) -> Iterator[Callable[[Task], None]]:
    """Gives a function to call for each task that ends. With `by_text`, long ones count more."""

    def size(task: Task) -> int:
        return len(task.prompt.content) + 1 if by_text else 1

    total, started = sum(map(size, tasks)), time.monotonic()
    ended, done, shown = 0, 0, -math.inf
    # With -v the stages write to the same terminal, and would tear a bar.
    in_lines = not sys.stderr.isatty() or logging.getLogger("omni_serve").isEnabledFor(logging.INFO)

    def advance(task: Task) -> None:
        nonlocal ended, done, shown
        ended, done, now = ended + 1, done + size(task), time.monotonic()
        count = f"{ended}/{len(tasks)} {what}"
        if not in_lines:
            bar.set_description_str(count, refresh=False)
            bar.update(size(task))
        elif done == total or now - shown >= LINE_SECONDS:
            shown, line = now, f"{count} in {now - started:.0f} s"
            if 1 < ended < len(tasks):  # the first says little, as many were begun with it
                left = tqdm.format_interval((now - started) * (total - done) / done)
                line += f": {done / total:.0%}, {left} left"
            print(line, file=sys.stderr, flush=True)

    if in_lines:
        yield advance
        return
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a kill would leak
    columns, rows = shutil.get_terminal_size()  # tqdm draws nothing where a terminal gives none
    # Results come in bursts, so the time left is from the whole run's rate.
    bar = tqdm(
        desc=f"0/{len(tasks)} {what}",
        total=total,
        miniters=1,
        smoothing=0,
        nrows=rows,
        ncols=columns - 1,
        bar_format=_BAR,
    )
    with bar, logging_redirect_tqdm():
        yield advance
