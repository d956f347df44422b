"""What the front process knows about a request while it runs."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from omni_serve.errors import OmniError
from omni_serve.pipeline.routes import Hop
from omni_serve.runtime import messages as m
from omni_serve.runtime.scheduler import NEWCOMER, WRITING_LEAD
from omni_serve.types.request import Request
from omni_serve.types.results import SpokenPiece

STALL_SECONDS = 0.1
PAUSE_SECONDS = 1.0
"""A writer who sends nothing for this long has paused, however much audio is left to play."""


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

    def warn(self, warnings: list[str]) -> None:
        """Some may have come before."""

    def end(self, finish_reason: str | None, error: OmniError | None) -> None:
        """Called exactly once. Both are None if the request was cancelled."""


@dataclass(eq=False)
class Leg:
    """One request at one stage, through all of its attempts."""

    flight: "RequestState"
    hop: Hop
    source: "Leg | None" = None
    readers: list["Leg"] = field(default_factory=list)
    station: Station | None = None
    key: int = 0
    inputs: deque[m.Feed] = field(default_factory=deque)
    """What a new attempt must be fed."""
    taken: int = 0
    idle_after: int = 0
    """It has made all that it can of this many inputs."""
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

    @property
    def can_resume(self) -> bool:
        return self.sent == 0 or self.hop.resume != "never"

    @property
    def drained(self) -> bool:
        return self.idle_after >= (self.source.sent if self.source else self.flight.written)

    def record(self, emit: m.Emit) -> None:
        """Keep what a new attempt would need to go on after this chunk, and no more."""
        self.sent, self.seconds = self.sent + 1, self.seconds + emit.seconds
        self.finish_reason, self.strikes, self.alone = emit.finish_reason, 0, False
        if emit.finish_reason is not None or not self.can_resume:
            self.inputs.clear()
            return
        if emit.rest is not None:
            self.marks.clear()
            self.idle_after = max(self.idle_after, emit.rest)
            while self.inputs and self.inputs[0].seq < emit.rest:
                feed = self.inputs.popleft()
                if feed.finish_reason is not None:  # a new attempt must still learn of the end
                    self.inputs.append(m.Feed(0, feed.seq, {}, feed.finish_reason))
                    break
        self.marks.append(emit.mark)

    def covered(self) -> float:
        """The seconds of speech that later stages have made or have the material for."""
        return max((max(leg.seconds, leg.covered()) for leg in self.readers), default=0.0)


@dataclass(eq=False)
class RequestState:
    request: Request
    caller: Caller
    order: int
    arrived_at: float
    legs: list[Leg] = field(default_factory=list)
    branch: str = ""
    """The stage that gives its audio, if it has any."""
    size: int = 1
    """The bytes of a text that is read aloud."""
    written: int = 0
    """The chunks of input that the caller has given."""
    unsent: list[m.Feed] = field(default_factory=list)
    """Those of them that wait for admission."""
    on_taken: Callable[[int], None] | None = None
    """While more may come: tells the caller how many the first stage has taken."""
    wrote_at: float = 0.0
    asked_at: float = 0.0
    """From when its first audio is the server's to give: the writer's delay is not in it."""
    resumed_at: float | None = None
    """When the stages last had to wait for the writer, if no audio has come since."""
    preparing: bool = False
    """Its voice is still being prepared, so no stage may open it yet."""
    began_at: float | None = None
    served_at: float = 0.0
    """When it began, or last got audio."""
    unread: int = 0
    read_at: float = 0.0
    first_audio_at: float | None = None
    dry_at: float = 0.0
    """When the listener will have played all the audio delivered so far."""
    seconds: float = 0.0
    silence: float = 0.0
    """The pauses that its text has asked for, which cost nothing. They are known before made."""
    spoken: dict[str, list[SpokenPiece]] = field(default_factory=dict)
    """What each stage that reads text aloud has given its talker, in the order of the route."""
    stalls: int = 0

    @property
    def heard(self) -> bool:
        return bool(self.branch)

    @property
    def speech(self) -> float:
        return max(0.0, self.seconds - self.silence)

    @property
    def listening(self) -> bool:
        return self.heard and self.request.live

    @property
    def writing(self) -> bool:
        return self.on_taken is not None

    @property
    def drained(self) -> bool:
        """Nothing more can be made of it until its writer goes on."""
        return self.writing and all(leg.drained for leg in self.legs)

    @property
    def finish_reason(self) -> str:
        odd = [leg.finish_reason for leg in self.legs if leg.finish_reason not in (None, "stop")]
        return "length" if "length" in odd else str(odd[0]) if odd else "stop"

    def paused(self, now: float) -> bool:
        """A writer who keeps ahead of the listener is not, though the stages often wait for it."""
        return self.drained and now >= min(self.dry_at, self.wrote_at + PAUSE_SECONDS)

    def resume(self, now: float) -> None:
        """The next audio is of input that has only just come."""
        self.resumed_at = now
        if self.first_audio_at is None:
            self.asked_at = now

    def play(self, seconds: float, now: float) -> None:
        """Advance the listener's clock by a chunk of audio that arrives now."""
        due = self.dry_at
        if self.resumed_at is not None:
            due, self.resumed_at = max(due, self.resumed_at + WRITING_LEAD), None
        if self.first_audio_at is None:
            self.first_audio_at = now
        elif now - due > STALL_SECONDS:
            self.stalls += 1
        self.dry_at = max(self.dry_at, now) + seconds / self.request.speed
        self.seconds, self.served_at = self.seconds + seconds, now

    def played(self, now: float) -> float | None:
        if self.first_audio_at is None:
            return None
        due = self.dry_at
        if self.resumed_at is not None:  # a long pause would make it the most urgent of all
            due = max(due, max(self.resumed_at, self.served_at) + NEWCOMER)
        return self.seconds - (due - now) * self.request.speed
