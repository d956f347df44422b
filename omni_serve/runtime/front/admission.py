"""Which listeners may begin, so that none of those who have begun runs dry. Pure."""

import bisect
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from omni_serve.config.schema import Pipeline
from omni_serve.errors import Overloaded
from omni_serve.runtime.front.costs import Costs, Ratio
from omni_serve.runtime.request_state import RequestState

HEADROOM = 0.8
"""Starting a listener costs more than keeping one going, and crowds start together."""
CEILING = 0.95
"""A branch that uses less of a resource than the others do may fill it up to this."""
RESERVE_STEPS = 4
"""A step cannot be interrupted. Where steps are long, a newcomer waits until every listener has
this many of them in hand: enough for its first chunks, and then for the two to take turns."""
LONG_STEP_SECONDS = 0.25
MOST_RESERVE_SECONDS = 8.0
"""Flow control lets a listener have little more."""
ABSENT_SECONDS = 10.0
"""A listener who has read nothing for this long makes no demand. Players read in bursts."""
MARGIN_SECONDS = 0.5


@dataclass
class _Branch:
    stages: Sequence[str]
    lanes: int
    """How many steps of the last stage can run side by side."""
    listeners: set[RequestState] = field(default_factory=set)
    step: Ratio = field(default_factory=lambda: Ratio(0.0))
    """A request's share of a step of the last stage. Long steps count for more."""
    start: Ratio = field(default_factory=lambda: Ratio(0.0))
    """From beginning to first audio."""
    length: dict[bool, Ratio] = field(default_factory=lambda: {True: Ratio(0.07), False: Ratio(5)})
    """Seconds of speech: for a byte of verbatim text, and for a reply."""

    @property
    def reserve(self) -> float:
        long = self.step.value > LONG_STEP_SECONDS
        return min(RESERVE_STEPS * self.step.value, MOST_RESERVE_SECONDS) if long else 0.0

    def remaining(self, flight: RequestState) -> float:
        expected = self.length[flight.request.verbatim].value * flight.size
        return max(expected - flight.speech, expected / 10) / flight.request.speed


class Admission:
    def __init__(self, pipeline: Pipeline, cores: int | None) -> None:
        self.costs = Costs({name: stage.replicas for name, stage in pipeline.stages.items()}, cores)
        self._max_wait = pipeline.limits.max_wait_seconds
        self.branches = {}
        for name in pipeline.giving("audio"):
            path = pipeline.path_to(name)
            entry = next((path.index(n) for n in pipeline.tasks.speak or () if n in path), 0)
            replicas = pipeline.stages[name].replicas
            self.branches[name] = _Branch(path[entry:], min(replicas, cores or replicas))
        self.waiting: list[RequestState] = []
        self.rehearsing = False
        """While warming up, everyone begins and every measurement counts in full."""

    def capacity(self, branch: str) -> int:
        """Listeners at once, for text read aloud, if no other branch has any."""
        load = self.costs.load(dict.fromkeys(self.branches[branch].stages, 1))
        return max(1, math.floor(HEADROOM / max(*load.values(), 1e-9)))

    def lets(self, flight: RequestState) -> bool:
        """Whether its input may go to the stages as it comes."""
        return not flight.listening or flight in self.branches[flight.branch].listeners

    def enter(self, flight: RequestState, now: float) -> None:
        """Put a listener in line, or refuse one who would wait too long.

        A writer who returns from a pause goes before those who began later, and once it has been
        heard it is never refused.
        """
        if flight.began_at is not None:
            return bisect.insort(self.waiting, flight, key=_seniority)
        ahead = [other for other in self.waiting if other.branch == flight.branch]
        if ahead or not self._has_room(flight, self.waiting, now):
            wait = self._wait(flight, ahead)
            if wait >= (patience := self._patience(flight)):
                raise self.refusal(flight, min(wait - patience, 60))
        self.waiting.append(flight)

    def next(self, now: float) -> RequestState | None:
        """Take a listener who may begin now out of the line. Each branch keeps its own order."""
        blocked: dict[str, RequestState] = {}
        for flight in self.waiting:
            if flight.branch in blocked:
                continue
            if self._has_room(flight, list(blocked.values()), now):
                self.waiting.remove(flight)
                self.branches[flight.branch].listeners.add(flight)
                return flight
            blocked[flight.branch] = flight
        return None

    def overdue(self, now: float) -> Iterator[RequestState]:
        """Those whose wait was misjudged, and whose first audio could no longer come in time."""
        unheard = [flight for flight in self.waiting if flight.first_audio_at is None]
        return (flight for flight in unheard if now - flight.asked_at > self._patience(flight))

    def refusal(self, flight: RequestState, retry_after: float = 1.0) -> Overloaded:
        return Overloaded(
            f"the server carries {self.capacity(flight.branch)} listeners of this voice at once, "
            f"and the wait for a turn passes limits.max_wait_seconds ({self._max_wait:g})",
            retry_after=max(1, math.ceil(retry_after)),
        )

    def stepped(self, stage: str, share: float) -> None:
        if branch := self.branches.get(stage):
            branch.step.add(share, min(share, 2 * branch.step.value + LONG_STEP_SECONDS), 10)

    def measure(self, flight: RequestState) -> None:
        """A lone request cannot show what batching saves, so it counts for less than a crowd."""
        fullness = len(self.branches[flight.branch].listeners) / self.capacity(flight.branch)
        self.costs.measure(flight, 1 if self.rehearsing else min(1, fullness) ** 2)

    def rest(self, flight: RequestState) -> None:
        """Its writer has paused. Further input enters the line again."""
        if flight.listening:
            self.branches[flight.branch].listeners.discard(flight)

    def leave(self, flight: RequestState, done: bool) -> bool:
        """Returns whether that makes room."""
        branch = self.branches[flight.branch]
        if flight not in branch.listeners:
            if flight in self.waiting:
                self.waiting.remove(flight)
            return False
        if done or self.rehearsing:
            self.measure(flight)
        if done and flight.first_audio_at is not None and flight.began_at is not None:
            start = flight.first_audio_at - max(flight.began_at, flight.asked_at)
            branch.start.add(min(start, self._max_wait / 2), 1, 8)
            if not self.rehearsing:
                branch.length[flight.request.verbatim].add(flight.speech / flight.size, 1, 8)
        branch.listeners.remove(flight)
        return True

    def _patience(self, flight: RequestState) -> float:
        branch = self.branches[flight.branch]
        margin = min(MARGIN_SECONDS, self._max_wait / 2)
        return self._max_wait - branch.start.value - 2 * branch.step.value - margin

    def _has_room(self, flight: RequestState, earlier: Sequence[RequestState], now: float) -> bool:
        """Room is kept for the first of the `earlier` of each branch that has no listener."""
        branch, costs = self.branches[flight.branch], self.costs
        if self.rehearsing:
            return True
        reserve = branch.reserve if len(branch.listeners) >= branch.lanes else 0.0
        if reserve and any(_fragile(f, reserve, now) for f in branch.listeners):
            return False
        loads = {}
        for name, other in self.branches.items():
            present = [f for f in other.listeners if not _absent(f, now)]
            present = present or [f for f in earlier if f.branch == name][:1]
            loads[name] = costs.load_of(f for f in present if other is branch or not _parked(f))
        own = loads.pop(flight.branch)
        for resource, more in costs.load_of([flight]).items():
            used = own.get(resource, 0)
            others = sum(min(load.get(resource, 0), HEADROOM) for load in loads.values())
            if used + others + min(more, HEADROOM) > (CEILING if used < others else HEADROOM):
                return False
        return True

    def _wait(self, flight: RequestState, ahead: Sequence[RequestState]) -> float:
        """Plays the line through: each takes the next seat that falls free."""
        branch = self.branches[flight.branch]
        cost = max(self.costs.load_of([flight]).values()) / flight.request.speed
        count = max(1, math.floor(HEADROOM / max(cost, 1e-9)))
        pace = cost * max(count, len(branch.listeners))
        seats = sorted(pace * branch.remaining(other) for other in branch.listeners)[-count:]
        seats = [0.0] * min(count - len(seats), len(ahead) + 1) + seats
        begins = 0.0
        for other in [*ahead, flight]:
            begins = max(seats[0], begins + branch.reserve * pace / 2)
            heapq.heapreplace(seats, begins + pace * branch.remaining(other))
        return begins


def _seniority(flight: RequestState) -> float:
    return math.inf if flight.began_at is None else flight.began_at


def _absent(flight: RequestState, now: float) -> bool:
    return bool(flight.unread) and now - flight.read_at > ABSENT_SECONDS


def _parked(flight: RequestState) -> bool:
    """While a stage of its own is down, it keeps its seat but uses nothing that others need."""
    return any(leg.parked_at is not None for leg in flight.legs)


def _fragile(flight: RequestState, reserve: float, now: float) -> bool:
    """One that has long had no audio is waiting for its text, which a newcomer does not delay."""
    return flight.dry_at - now < reserve and now - flight.served_at < reserve
