"""Kills the processes named as arguments, and all their descendants, when standard input closes.

A local Ray cluster dies with the front process, but its agents linger for a minute afterwards.
"""

import contextlib
import select
import sys

import psutil

SCAN_SECONDS = 1.0
"""Descendants are collected this often, since an orphan can no longer be traced to its parent."""


def main() -> None:
    processes = {psutil.Process(int(pid)) for pid in sys.argv[1:]}
    while not _stdin_closes_within(SCAN_SECONDS):
        for process in list(processes):
            try:
                processes.update(process.children())
            except psutil.NoSuchProcess:
                processes.remove(process)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil also notices a reused pid.
            process.kill()


def _stdin_closes_within(seconds: float) -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)


if __name__ == "__main__":
    main()
