"""A run's progress: a bar on a terminal, and whole lines in a log."""

import logging
import math
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from omni_serve.batch.plan import BatchItem

LINE_SECONDS = 10
_BAR_FORMAT = "{percentage:3.0f}%|{bar}| {desc}, {elapsed} gone, {remaining} left"


class Progress:
    """Counts the items that have ended. With `by_text`, long ones weigh more in the time left."""

    def __init__(self, items: Sequence[BatchItem], by_text: bool, unit: str) -> None:
        self._by_text = by_text
        self._unit = unit
        self._num_items = len(items)
        self._num_ended = 0
        self._total_weight = sum(map(self._weight, items))
        self._ended_weight = 0
        self._started_at = time.monotonic()
        self._shown_at = -math.inf
        self._bar: tqdm | None = None

    def open_bar(self) -> tqdm:
        tqdm.set_lock(threading.RLock())  # Its default is a semaphore, which a kill would leak.
        # tqdm's own look-up draws nothing where a terminal reports no size.
        columns, rows = shutil.get_terminal_size()
        self._bar = tqdm(
            desc=self._count,
            total=self._total_weight,
            miniters=1,
            smoothing=0,  # Results come in bursts, so the time left is from the whole run's rate.
            nrows=rows,
            ncols=columns - 1,
            bar_format=_BAR_FORMAT,
        )
        return self._bar

    def advance(self, item: BatchItem) -> None:
        self._num_ended += 1
        self._ended_weight += self._weight(item)
        if self._bar is None:
            self._print_line()
        else:
            self._bar.set_description_str(self._count, refresh=False)
            self._bar.update(self._weight(item))

    @property
    def _count(self) -> str:
        return f"{self._num_ended}/{self._num_items} {self._unit}"

    def _weight(self, item: BatchItem) -> int:
        if self._by_text:
            return len(item.prompt.content) + 1
        return 1

    def _print_line(self) -> None:
        now = time.monotonic()
        is_last = self._num_ended == self._num_items
        if not is_last and now - self._shown_at < LINE_SECONDS:
            return
        self._shown_at = now
        elapsed = now - self._started_at
        line = f"{self._count} in {elapsed:.0f} s"
        # The first item says little about the rate, since many were begun with it.
        if self._num_ended > 1 and not is_last:
            share = self._ended_weight / self._total_weight
            line += f": {share:.0%}, {tqdm.format_interval(elapsed * (1 - share) / share)} left"
        print(line, file=sys.stderr, flush=True)


@contextmanager
def show_progress(
    items: Sequence[BatchItem], by_text: bool, unit: str = "prompts"
) -> Iterator[Progress]:
    progress = Progress(items, by_text, unit)
    # With -v the stages write to the same terminal, and would tear a bar.
    verbose = logging.getLogger("omni_serve").isEnabledFor(logging.INFO)
    if verbose or not sys.stderr.isatty():
        yield progress
        return
    with progress.open_bar(), logging_redirect_tqdm():
        yield progress
