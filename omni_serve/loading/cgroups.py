"""The limits that a container puts on this process, as Linux's control groups state them."""

from pathlib import Path

import psutil


def cpu_quotas(root: Path = Path("/")) -> list[float]:
    """The CPU quotas, in cores, of this process's cgroup and of those above it."""
    cgroups = root / "sys/fs/cgroup"
    # Each limit is a quota and a period. Version 2 has them in one file, and version 1 in two.
    limits = [_read_words(group / "cpu.max") for group in _own_groups(root)]
    v1_quota = _read_words(cgroups / "cpu/cpu.cfs_quota_us")
    v1_period = _read_words(cgroups / "cpu/cpu.cfs_period_us")
    limits.append(v1_quota + v1_period)

    quotas = []
    for limit in limits:
        if len(limit) == 2 and limit[0].isdigit():  # "max" and "-1" mean no limit.
            quotas.append(int(limit[0]) / int(limit[1]))
    return quotas


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of the machine's memory, or a container's limit if that is lower."""
    limits = _read_words(root / "sys/fs/cgroup/memory/memory.limit_in_bytes")  # Version 1
    for group in _own_groups(root):
        limits += _read_words(group / "memory.max")
    numbers = [int(limit) for limit in limits if limit.isdigit()]  # "max" means no limit.
    return min([psutil.virtual_memory().total, *numbers])


def _own_groups(root: Path) -> list[Path]:
    """The folders of this process's version 2 cgroup and of those above it."""
    own_group = Path()
    for line in _read_words(root / "proc/self/cgroup"):
        if line.startswith("0::/"):
            own_group = Path(line.removeprefix("0::/"))
            break
    return [root / "sys/fs/cgroup" / group for group in (own_group, *own_group.parents)]


def _read_words(path: Path) -> list[str]:
    if not path.is_file():
        return []
    return path.read_text().split()
