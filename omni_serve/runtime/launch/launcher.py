"""What the supervisor needs from a way of starting stage processes."""

from collections.abc import Callable
from typing import Protocol

from omni_serve.config.schema import Stage


class Process(Protocol):
    pid: int

    def send(self, data: bytes) -> None: ...

    async def activity(self) -> float:
        """A number that grows, in rough CPU seconds, while it or its children compute or load."""

    async def wait(self) -> str:
        """Return how it ended, once it has."""

    def kill(self) -> None: ...

    async def close(self) -> None:
        """End it, if need be, and free all that it held."""


class Launcher(Protocol):
    cores: int | None
    """How many cores all the stages share. None if they may be on different machines."""

    async def open(self) -> None: ...

    async def start(
        self, name: str, stage: Stage, slot: int, receive: Callable[[bytes], None]
    ) -> Process:
        """Raises OSError if there is no way to start it now."""

    async def close(self) -> None: ...
