"""Takes from a process what macOS lacks. Python runs this file if its folder is on PYTHONPATH."""

import errno
import fcntl
import os
import select
import signal
import socket
import sys
import types

import psutil

LINUX_ONLY = {
    os: "eventfd fdatasync memfd_create pidfd_open pipe2 posix_fadvise posix_fallocate getxattr "
    "sched_getaffinity sched_setaffinity O_TMPFILE",
    fcntl: "F_SETSIG F_SETPIPE_SZ",
    select: "epoll",
    signal: "SIGRTMIN SIGPWR pidfd_send_signal sigtimedwait",
    socket: "SO_PEERCRED TCP_CORK TCP_KEEPIDLE TCP_QUICKACK TCP_USER_TIMEOUT",
    psutil.Process: "cpu_affinity cpu_num io_counters ionice memory_maps rlimit",
}


class Sys(types.ModuleType):
    @property
    def platform(self):
        """Libraries are told the truth, because their builds for Linux are what is installed."""
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return "darwin" if caller.startswith("omni_serve") else "linux"


def stat_without_linux_folders(path, real_stat=os.stat, **options):
    if str(path).startswith(("/proc/", "/sys/")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    return real_stat(path, **options)


for owner, names in LINUX_ONLY.items():
    for name in names.split():
        delattr(owner, name)
sys.__class__ = Sys
os.stat = stat_without_linux_folders
