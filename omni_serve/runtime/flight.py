"""What the front process knows about a request while it runs."""

from collections import deque
from dataclasses import dataclass, field
from typing import Protocol

from omni_serve.errors import OmniError
from omni_serve.runtime import messages as m
from omni_serve.runtime.routes import Hop
from omni_serve.types.request import Request

STALL_SECONDS = 0.1


class Station(Protocol):
    """One replica of a stage, as the router sees it."""

    name: str
    slot: int
    state: str
    error: str | None

    def send(self, message: m.Message) -> None: ...


class Caller(Protocol):
    def deliver(self, output: str, payload: dict[str, bytes]) -> None:
        """Take a chunk, and later call `Router.read` for it."""

    def end(self, finish_reason: str | None, error: OmniError | None) -> None:
        """Called exactly once. Both are None if the request was cancelled."""


@dataclass(eq=False)
class Leg:
    """One request at one stage, through all of its attempts."""

    flight: "Flight"
    hop: Hop
    source: "Leg | None" = None
    readers: list["Leg"] = field(default_factory=list)
    station: Station | None = None
    key: int = 0
    inputs: deque[m.Feed] = field(default_factory=deque)
    """What a new attempt must be fed."""
    taken: int = 0
    sent: int = 0
    marks: list[bytes] = field(default_factory=list)
    seconds: float = 0.0
    read: int = 0
    credited: int = 0
    finish_reason: str | None = None
    strikes: int = 0
    """Deaths of its stage while that ran it alone, since it last made progress."""
    alone: bool = False
    parked_at: float | None = None
    """Since when it has waited for a replica to become ready."""
    busy: float = 0.0
    cpu: float = 0.0
    measured: float = 0.0
    """`busy` and `cpu` are its share of the stage's time since it had made this much speech."""

    def covered(self) -> float:
        """The seconds of speech that later stages have made or have the material for."""
        return max((max(leg.seconds, leg.covered()) for leg in self.readers), default=0.0)


@dataclass(eq=False)
class Flight:
    request: Request
    caller: Caller
    order: int
    arrived_at: float
    legs: list[Leg] = field(default_factory=list)
    branch: str = ""
    """The stage that gives its audio, if it has any."""
    size: int = 1
    """The bytes of a text that is read aloud."""
    began_at: float | None = None
    served_at: float = 0.0
    """When it began, or last got audio."""
    unread: int = 0
    read_at: float = 0.0
    first_audio_at: float | None = None
    dry_at: float = 0.0
    """When the listener will have played all the audio delivered so far."""
    seconds: float = 0.0
    stalls: int = 0

    @property
    def heard(self) -> bool:
        return bool(self.branch)

    @property
    def listening(self) -> bool:
        return self.heard and self.request.live

    def play(self, seconds: float, now: float) -> None:
        """Advance the listener's clock by a chunk of audio that arrives now."""
        if self.first_audio_at is None:
            self.first_audio_at = now
        elif now - self.dry_at > STALL_SECONDS:
            self.stalls += 1
        self.dry_at = max(self.dry_at, now) + seconds / self.request.speed
        self.seconds, self.served_at = self.seconds + seconds, now

    def played(self, now: float) -> float | None:
        if self.first_audio_at is None:
            return None
        return self.seconds - (self.dry_at - now) * self.request.speed
