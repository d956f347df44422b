"""Starts stage processes on this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

from omni_serve.config.schema import Stage
from omni_serve.runtime.cores import Board, usable_cores

QUIET_THREADS = {
    # Stages share cores, so a thread that waits must sleep.
    "OMP_WAIT_POLICY": "PASSIVE",
    "GOMP_SPINCOUNT": "2000",
    "KMP_BLOCKTIME": "0",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MALLOC_ARENA_MAX": "2",
}
WRITE_BYTES = 1 << 20


class LocalProcess(asyncio.Protocol):
    """One stage process and the byte stream to it."""

    def __init__(
        self,
        child: subprocess.Popen[bytes],
        lifeline: int,
        receive: Callable[[bytes], None],
        release_cores: Callable[[], None],
    ) -> None:
        self._release_cores = release_cores
        self._child, self._lifeline, self._receive = child, lifeline, receive
        self._transport: asyncio.Transport | None = None
        self._lost = asyncio.Event()
        self._unsent: deque[memoryview] = deque()
        self._paused = False
        self.pid = child.pid

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._receive(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost.set()

    def send(self, data: bytes) -> None:
        self._unsent.append(memoryview(data))
        self._write()

    def pause_writing(self) -> None:
        self._paused = True

    def resume_writing(self) -> None:
        self._paused = False
        self._write()

    def _write(self) -> None:
        """In slices: the transport copies what it cannot send, and large media would take long."""
        transport = self._transport
        while self._unsent and not self._paused and transport and not transport.is_closing():
            data = self._unsent.popleft()
            if len(data) > WRITE_BYTES:
                self._unsent.appendleft(data[WRITE_BYTES:])
            transport.write(data[:WRITE_BYTES])

    async def activity(self) -> float:
        total = 0.0
        with contextlib.suppress(psutil.Error):  # one that has gone adds nothing
            root = psutil.Process(self.pid)
            for process in (root, *root.children(recursive=True)):
                total += sum(process.cpu_times()[:2])
                if hasattr(process, "io_counters"):
                    total += process.io_counters().write_bytes / 1e6
        return total

    async def wait(self) -> str:
        while not self._lost.is_set() and self._child.poll() is None:
            # A forked child of the stage can keep the socket open after the stage has died.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._lost.wait(), 0.5)
        for _ in range(50):
            if (status := self._child.poll()) is not None:
                if status < 0:
                    names = {number.value: number.name for number in signal.Signals}
                    return f"was killed by {names.get(-status, f'signal {-status}')}"
                return f"exited with status {status}"
            await asyncio.sleep(0.01)
        return "closed its connection"

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # the group is gone
            os.killpg(self.pid, signal.SIGKILL)

    async def close(self) -> None:
        self.kill()
        if self._transport is not None:
            self._transport.abort()
        os.close(self._lifeline)
        while self._child.poll() is None:
            await asyncio.sleep(0.005)
        self._release_cores()  # a dead process cannot withdraw its own claim


def import_paths(stage: Stage) -> list[str]:
    """Where a stage looks for a user's modules. Another Python keeps to its own libraries."""
    return [*map(os.path.abspath, sys.path[:1] if stage.python else sys.path), os.getcwd()]


class LocalLauncher:
    """Each stage gets a socket pair, so there is no address to find, guard or clean up."""

    def __init__(self, slots: int, cores: int | None = None, paths: Sequence[str] = ()) -> None:
        self.cores: int | None = cores or usable_cores()
        self._paths = paths
        self._board_file = Board.create(slots)
        self._board = Board(self._board_file.fileno(), self.cores)

    async def open(self) -> None:
        pass

    async def start(
        self, name: str, stage: Stage, slot: int, receive: Callable[[bytes], None]
    ) -> LocalProcess:
        ours, theirs = socket.socketpair()
        watched, lifeline = os.pipe()
        fds = {"socket": theirs.fileno(), "lifeline": watched, "board": self._board_file.fileno()}
        numbers = {**fds, "slot": slot, "cores": self.cores}
        paths = [*import_paths(stage), *self._paths]
        command = [stage.python or sys.executable, "-P", "-m", "omni_serve.runtime.stage"]
        command += [f"--{key}={value}" for key, value in numbers.items()]
        command += [*(f"--path={path}" for path in paths), "--", name]
        try:
            child = subprocess.Popen(
                command,
                env=self._environment(stage),
                stdin=subprocess.DEVNULL,
                stdout=2,  # the front's standard output may be someone's data
                pass_fds=tuple(fds.values()),
                start_new_session=True,  # Ctrl-C is the front's to handle
            )
        except Exception:
            ours.close()
            os.close(lifeline)
            raise
        finally:
            theirs.close()
            os.close(watched)
        process = LocalProcess(child, lifeline, receive, lambda: self._board.release(slot))
        try:
            await asyncio.get_running_loop().create_unix_connection(lambda: process, sock=ours)
        except BaseException:
            await process.close()
            raise
        return process

    async def close(self) -> None:
        self._board_file.close()
        del self._board

    def _environment(self, stage: Stage) -> dict[str, str]:
        environment = {**QUIET_THREADS, "OMP_NUM_THREADS": str(self.cores), **os.environ}
        if stage.threads:  # over an inherited number, such as the one that Ray gives each actor
            environment["OMP_NUM_THREADS"] = str(stage.threads)
        environment |= stage.env
        root = Path(__file__).parents[3]
        if (root / "pyproject.toml").is_file():  # a clone, which may not be installed
            paths = [str(root), environment.get("PYTHONPATH", "")]
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        return environment
