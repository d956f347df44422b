"""What a second of speech costs at each stage, as measured. Pure."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from omni_serve.runtime.request_state import RequestState

CORES = ""
"""Among the stages' names, the resource that the stages of one machine share."""
MEMORY_SECONDS = 120.0
"""A measurement counts half after this much newer audio."""
MOST_SURPRISE = 3.0
"""One odd request counts as no more than this many times the usual."""


@dataclass
class Ratio:
    """A mean that follows its newer samples. The first guess weighs little."""

    value: float
    weight: float = 0.01

    def add(self, value: float, weight: float, memory: float = MEMORY_SECONDS) -> None:
        if weight > 0:
            self.weight = self.weight * 0.5 ** (weight / memory) + weight
            self.value += (value - self.value) * weight / self.weight


class Costs:
    def __init__(self, replicas: Mapping[str, int], cores: int | None) -> None:
        """`cores` is None where the stages do not share one machine."""
        self._replicas, self._cores = replicas, cores
        self._busy = {name: Ratio(0.01) for name in replicas}
        self._cpu = {name: Ratio(0.06) for name in replicas}
        self._measured: set[str] = set()

    def measure(self, flight: RequestState, weight: float) -> None:
        """Take in the work done for `flight` since the last call."""
        for leg in flight.legs:
            name, made = leg.hop.stage, max(flight.seconds, leg.seconds, leg.covered())
            made -= flight.silence
            if (seconds := made - leg.measured) <= 0:
                continue
            for ratio, spent in ((self._busy[name], leg.busy), (self._cpu[name], leg.cpu)):
                most = MOST_SURPRISE * ratio.value + 0.01 if name in self._measured else math.inf
                ratio.add(min(spent / seconds, most), seconds * weight)
            leg.measured, leg.busy, leg.cpu = made, 0.0, 0.0
            self._measured.add(name)

    def forget(self, stages: Iterable[str]) -> None:
        """Let the next measurements replace what is known."""
        for name in stages:
            self._busy[name].weight = self._cpu[name].weight = 0.0
            self._measured.discard(name)

    def load(self, listeners: Mapping[str, float]) -> dict[str, float]:
        """The share of each resource that so many listeners at each stage take."""
        load = {
            n: self._busy[n].value * count / self._replicas[n] for n, count in listeners.items()
        }
        if self._cores and listeners:
            cpu = sum(self._cpu[name].value * count for name, count in listeners.items())
            load[CORES] = cpu / self._cores
        return load

    def load_of(self, flights: Iterable[RequestState]) -> dict[str, float]:
        listeners: dict[str, float] = defaultdict(float)
        for flight in flights:
            for leg in flight.legs:
                if leg.finish_reason is None:
                    listeners[leg.hop.stage] += flight.request.speed
        return self.load(listeners)
