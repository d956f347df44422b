"""The machine's CPU cores, and the shared table through which its stages divide them."""

import math
import mmap
import os
import tempfile
import zlib
from pathlib import Path
from typing import IO

from omni_serve.loading.cgroups import cpu_quotas
from omni_serve.runtime.scheduler import share_of_cores

_BYTES_PER_SLOT = 16
"""A slot holds two doubles: a slack, and the checksum of a device's name."""


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, counting affinity and a container's CPU quota."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    for quota in cpu_quotas(root):
        cores = min(cores, math.ceil(quota))
    return max(1, cores)


class SlackTable:
    """Shared memory in which each stage process posts its least slack and the device it runs on.

    Each process writes only its own slot and computes its own share of the cores, so priority holds
    between processes without a message or a lock. A stale read costs one step at the wrong
    priority. An idle process posts NaN.
    """

    def __init__(self, fd: int, cores: int) -> None:
        numbers = memoryview(mmap.mmap(fd, 0)).cast("d")
        self._slacks = numbers[::2]
        self._devices = numbers[1::2]
        self._cores = cores

    @staticmethod
    def create_file(num_slots: int) -> IO[bytes]:
        """Create the table's file. It has no name, so only the processes given it can open it."""
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the launcher closes it)
        file.write(b"\xff" * _BYTES_PER_SLOT * num_slots)  # A double with all bits set is NaN.
        file.flush()
        return file

    def claim(self, slot: int, slack: float, device: str = "cpu") -> int:
        """Post that a process has work, and return how many cores it may use now. 0 means wait.

        Stages on a GPU take no part in dividing the cores. They run side by side, and one waits
        only if it is well ahead while a stream on the same GPU has nothing to play.
        """
        device_id = zlib.crc32(device.encode())
        self._devices[slot] = device_id
        self._slacks[slot] = slack
        slacks: list[float | None] = []
        for posted, other_id in zip(self._slacks.tolist(), self._devices.tolist(), strict=True):
            if other_id == device_id and not math.isnan(posted):
                slacks.append(posted)
            else:
                slacks.append(None)
        slacks[slot] = slack
        if device == "cpu":
            return share_of_cores(slacks, slot, self._cores)
        return min(1, share_of_cores(slacks, slot, len(slacks)))

    def release(self, slot: int) -> None:
        """Post that a process is idle."""
        self._slacks[slot] = math.nan
