"""How many listeners the pipeline can carry, from what finished requests cost. Pure."""

import math
from collections.abc import Collection, Mapping

from omni_serve.errors import Overloaded
from omni_serve.runtime.flight import Flight

HEADROOM = 0.75
"""Starting a listener costs more than keeping one going, and crowds start together."""
MEMORY_SECONDS = 120.0
"""A measurement counts half after this much newer audio."""
COMFORT_SECONDS = 4.0
"""If every listener has this much in hand, there is room, whatever the estimate says."""
ABSENT_SECONDS = 10.0
"""A listener who has read nothing for this long makes no demand. Players read in bursts."""


class Admission:
    def __init__(self, replicas: Mapping[str, int], cores: int | None, max_wait: float) -> None:
        """`cores` is None where the stages do not share one machine."""
        self._replicas, self._cores, self._max_wait = replicas, cores, max_wait
        # Until requests have finished, assume four listeners a core and replies of 3 seconds.
        # The guess weighs little, so that the first measurements replace it.
        self._count, self._seconds, self._cpu = 0.1, 0.3, 0.3 * HEADROOM / 4
        self._busy = dict.fromkeys(replicas, 0.3 / 100)

    def measure(self, flight: Flight) -> None:
        keep = 0.5 ** (flight.seconds / MEMORY_SECONDS)
        self._count = self._count * keep + 1
        self._seconds = self._seconds * keep + flight.seconds
        self._cpu = self._cpu * keep + flight.cpu_seconds
        self._busy = {name: t * keep + flight.busy.get(name, 0) for name, t in self._busy.items()}

    @property
    def capacity(self) -> int:
        """Listeners at once: bounded by the slowest stage, and by the cores that all share."""
        loads = [busy / self._replicas[name] for name, busy in self._busy.items()]
        if self._cores:
            loads.append(self._cpu / self._cores)
        return max(1, round(HEADROOM * self._seconds / max(*loads, 1e-9)))

    def has_room(self, listeners: Collection[Flight], now: float) -> bool:
        if len(listeners) < self.capacity:
            return True
        active = [f for f in listeners if not (f.unread and now - f.read_at > ABSENT_SECONDS)]
        return sum(f.request.speed for f in active) < self.capacity or all(
            f.dry_at - now > COMFORT_SECONDS for f in active
        )

    def check_wait(self, ahead: int) -> None:
        """Refuse a listener who would wait too long behind `ahead` others."""
        wait = (ahead + 1) / self.capacity * self._seconds / self._count
        if wait > self._max_wait:
            raise Overloaded(
                f"the server carries {self.capacity} listeners at once and {ahead} more are "
                f"waiting; the wait would pass limits.max_wait_seconds ({self._max_wait:g})",
                retry_after=math.ceil(wait - self._max_wait),
            )
