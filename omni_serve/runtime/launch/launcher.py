"""The interface through which a `Replica` starts its processes, on this machine or under Ray."""

from collections.abc import Callable
from typing import Protocol

from omni_serve.config.schema import Stage


class StageProcess(Protocol):
    """A running stage process, and the byte stream to it."""

    pid: int

    def send(self, data: bytes) -> None:
        """Queue bytes for the process, without waiting."""

    async def activity(self) -> float:
        """A number that grows, in rough CPU seconds, while it or its children compute or load."""

    async def resident_bytes(self) -> int:
        """The memory that it and its children hold, apart from a GPU's."""

    async def wait(self) -> str:
        """Wait for the process to end, and return how it did, as in "exited with status 1"."""

    def kill(self) -> None:
        """Kill the process and its children."""

    async def close(self) -> None:
        """Kill the process if it still runs, and free all that it held."""


class Launcher(Protocol):
    """A way to start stage processes."""

    cores: int | None
    """How many cores all the stages share. It is None if they may be on different machines."""

    async def open(self) -> None:
        """Prepare to start processes."""

    async def start(
        self, name: str, stage: Stage, slot: int, on_data: Callable[[bytes], None]
    ) -> StageProcess:
        """Start a process whose output goes to `on_data`, or raise OSError."""

    async def close(self) -> None:
        """Free what the launcher holds, once all its processes are closed."""
