"""Starts stage processes on this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Sequence

import psutil

from omni_serve.config.schema import Stage
from omni_serve.runtime.cores import SlackTable, usable_cores
from omni_serve.runtime.launch.spawn import SLOT_MESSAGE, spawn, stage_command

WRITE_SLICE_BYTES = 1 << 20
"""asyncio copies what it cannot send at once, and a whole large file would hold up the loop."""
WRITTEN_BYTES_PER_CPU_SECOND = 1e6
"""Writing counts as activity, so that a download that uses little CPU is not taken for a hang."""
EXIT_POLL_SECONDS = 0.5
"""A forked child can keep the socket open after the stage has died, so the status is polled too."""

_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


class LocalProcess(asyncio.Protocol):
    """A stage process on this machine, and the socket to it. It is a `StageProcess`."""

    def __init__(
        self,
        child: subprocess.Popen[bytes],
        parent_pipe: int,
        on_data: Callable[[bytes], None],
        release_cores: Callable[[], None],
    ) -> None:
        self.pid = child.pid
        self._child = child
        self._parent_pipe = parent_pipe
        self._on_data = on_data
        self._release_cores = release_cores
        self._transport: asyncio.Transport | None = None
        self._disconnected = asyncio.Event()
        self._unsent: deque[memoryview] = deque()
        self._is_paused = False

    # asyncio.Protocol

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._on_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._disconnected.set()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._write_unsent()

    # StageProcess

    def send(self, data: bytes) -> None:
        self._unsent.append(memoryview(data))
        self._write_unsent()

    def _write_unsent(self) -> None:
        transport = self._transport
        if transport is None:
            return
        while self._unsent and not self._is_paused and not transport.is_closing():
            data = self._unsent.popleft()
            if len(data) > WRITE_SLICE_BYTES:
                self._unsent.appendleft(data[WRITE_SLICE_BYTES:])
            transport.write(data[:WRITE_SLICE_BYTES])

    async def activity(self) -> float:
        total = 0.0
        with contextlib.suppress(psutil.Error):  # A process that has gone adds nothing.
            for process in self._process_tree():
                times = process.cpu_times()
                total += times.user + times.system
                if hasattr(process, "io_counters"):  # macOS has none.
                    total += process.io_counters().write_bytes / WRITTEN_BYTES_PER_CPU_SECOND
        return total

    async def resident_bytes(self) -> int:
        total = 0
        with contextlib.suppress(psutil.Error):  # A process that has gone adds nothing.
            # To find the children, psutil reads the state of every process on the machine.
            for process in await asyncio.to_thread(self._process_tree):
                total += process.memory_info().rss
        return total

    def _process_tree(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]

    async def wait(self) -> str:
        while not self._disconnected.is_set() and self._child.poll() is None:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._disconnected.wait(), EXIT_POLL_SECONDS)
        for _ in range(50):  # The socket closes a moment before the status can be read.
            status = self._child.poll()
            if status is not None:
                return _describe_exit(status)
            await asyncio.sleep(0.01)
        return "closed its connection"

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # The group has gone.
            os.killpg(self.pid, signal.SIGKILL)

    async def close(self) -> None:
        self.kill()
        if self._transport is not None:
            self._transport.abort()
        os.close(self._parent_pipe)
        while self._child.poll() is None:
            await asyncio.sleep(0.005)
        self._release_cores()  # A dead process cannot withdraw its own claim.


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    name = _SIGNAL_NAMES.get(-status, f"signal {-status}")
    return f"was killed by {name}"


class LocalLauncher:
    """Starts each stage with a socket pair, so there is no address to find, guard or clean up."""

    def __init__(
        self, num_slots: int, cores: int | None = None, extra_paths: Sequence[str] = ()
    ) -> None:
        self._cores = cores or usable_cores()
        self.cores: int | None = self._cores
        self._extra_paths = extra_paths
        self._table_file = SlackTable.create_file(num_slots)
        self._slack_table = SlackTable(self._table_file.fileno(), self._cores)

    async def open(self) -> None:
        pass

    async def start(
        self, name: str, stage: Stage, slot: int, on_data: Callable[[bytes], None]
    ) -> LocalProcess:
        env = stage.env
        if stage.threads:  # It overrides an inherited number, such as Ray gives each actor.
            env = {"OMP_NUM_THREADS": str(stage.threads), **env}
        child = spawn(stage_command(self._cores, stage.python, env, self._extra_paths), name)
        # If the process has died already, `wait` reports how.
        with contextlib.suppress(BrokenPipeError):
            message = SLOT_MESSAGE.pack(slot, self._cores)
            socket.send_fds(child.socket, [message], [self._table_file.fileno()])

        process = LocalProcess(
            child.process, child.parent_pipe, on_data, lambda: self._slack_table.release(slot)
        )
        loop = asyncio.get_running_loop()
        try:
            await loop.create_unix_connection(lambda: process, sock=child.socket)
        except BaseException:
            await process.close()
            raise
        return process

    async def close(self) -> None:
        self._table_file.close()
        del self._slack_table  # Its mapping holds a descriptor of its own.
