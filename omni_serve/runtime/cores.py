"""The machine's cores, and the board on which its stages say how urgently they need them."""

import math
import mmap
import os
import tempfile
import zlib
from pathlib import Path
from typing import IO, Any

from omni_serve.runtime.scheduler import share_of_cores


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use, counting affinity and a container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *(math.ceil(quota) for quota in _quotas(root))]))


def _quotas(root: Path) -> list[float]:
    def read(path: Path) -> list[str]:
        return path.read_text().split() if path.is_file() else []

    groups = root / "sys/fs/cgroup"
    own = [line[4:] for line in read(root / "proc/self/cgroup") if line.startswith("0::/")]
    leaf = Path(own[0] if own else "")
    pairs = [read(groups / group / "cpu.max") for group in (leaf, *leaf.parents)]
    pairs.append(read(groups / "cpu/cpu.cfs_quota_us") + read(groups / "cpu/cpu.cfs_period_us"))
    return [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]


class Board:
    """For each stage process, in a shared, nameless file: its slack, or NaN while idle, and the
    resource that it works on.

    Each process writes only its own slot and decides for itself, so priority holds between
    processes without a message or a lock. A stale read costs one step at the wrong priority.
    """

    def __init__(self, fd: int, cores: int) -> None:
        numbers: Any = memoryview(mmap.mmap(fd, 0)).cast("d")
        self._slacks, self._resources, self._cores = numbers[::2], numbers[1::2], cores

    @staticmethod
    def create(slots: int) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
        file.write(b"\xff" * 16 * slots)  # all bits set is a NaN
        file.flush()
        return file

    def claim(self, slot: int, slack: float, device: str = "cpu") -> int:
        """Announce work, and return how many cores it may use now: 0 means wait.

        A GPU's stages run side by side, and wait only for a listener there with nothing to play.
        """
        resource = zlib.crc32(device.encode())
        self._resources[slot], self._slacks[slot] = resource, slack
        slacks = [
            value if other == resource and not math.isnan(value) else None
            for value, other in zip(self._slacks.tolist(), self._resources.tolist(), strict=True)
        ]
        slacks[slot] = slack
        if device == "cpu":
            return share_of_cores(slacks, slot, self._cores)
        return min(1, share_of_cores(slacks, slot, len(slacks)))

    def release(self, slot: int) -> None:
        self._slacks[slot] = math.nan
