"""Kills the processes named as arguments, and all their descendants, when standard input closes.

A local Ray cluster dies with the front process, but its agents linger for a minute afterwards.
"""

import contextlib
import select
import sys

import psutil


def main() -> None:
    known = {psutil.Process(int(pid)) for pid in sys.argv[1:]}
    while not select.select([sys.stdin], [], [], 1)[0]:
        for process in list(known):
            try:
                known.update(process.children())
            except psutil.NoSuchProcess:
                known.remove(process)
    for process in known:
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil also notices a reused pid
            process.kill()


if __name__ == "__main__":
    main()
