"""Measures what a second of speech costs at each stage, for admission. It does no I/O.

A *resource* is a stage's replicas, or the cores that all stages share. A *load* is the fraction of
a resource's time that some streams need in order to keep up with playback.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from omni_serve.runtime.request_state import RequestState

CORES = ""
"""The name of the resource that the stages of one machine share. No stage can have this name."""
HALF_LIFE_AUDIO_SECONDS = 120.0
"""A measurement counts half after this much newer audio, so that costs follow a change in load."""
OUTLIER_FACTOR = 3.0
OUTLIER_MARGIN = 0.01
"""One odd request counts as no more than the usual cost times the factor, plus the margin. The
margin lets a cost that is near zero rise."""
INITIAL_STEP_COST = 0.01
INITIAL_CPU_COST = 0.06
"""Guesses for a stage that has not been measured, in seconds of work for a second of speech."""


@dataclass
class MovingAverage:
    """An exponentially weighted mean. Its initial value has little weight."""

    value: float
    weight: float = 0.01

    def add(self, value: float, weight: float, half_life: float = HALF_LIFE_AUDIO_SECONDS) -> None:
        """Add a sample. Older ones count half after newer ones that weigh `half_life` together."""
        if weight > 0:
            self.weight = self.weight * 0.5 ** (weight / half_life) + weight
            self.value += (value - self.value) * weight / self.weight


class CostModel:
    """Each stage's seconds of stepping, and of CPU time, for one second of speech."""

    def __init__(self, num_replicas: Mapping[str, int], cores: int | None) -> None:
        """`cores` is None if the stages do not share one machine."""
        self._num_replicas = num_replicas
        self._cores = cores
        self._step_cost = {stage: MovingAverage(INITIAL_STEP_COST) for stage in num_replicas}
        self._cpu_cost = {stage: MovingAverage(INITIAL_CPU_COST) for stage in num_replicas}
        self._measured_stages: set[str] = set()

    def measure(self, state: RequestState, weight: float) -> None:
        """Add the work that each stage has done for a request since it was last measured."""
        for subrequest in state.subrequests:
            produced = max(
                state.audio_seconds, subrequest.audio_seconds, subrequest.downstream_seconds()
            )
            speech = produced - state.silence_seconds
            new_speech = speech - subrequest.measured_audio_seconds
            if new_speech <= 0:
                continue

            stage = subrequest.hop.stage
            samples = [
                (self._step_cost[stage], subrequest.step_seconds),
                (self._cpu_cost[stage], subrequest.cpu_seconds),
            ]
            for average, spent in samples:
                max_cost = math.inf
                if stage in self._measured_stages:
                    max_cost = OUTLIER_FACTOR * average.value + OUTLIER_MARGIN
                average.add(min(spent / new_speech, max_cost), new_speech * weight)
            self._measured_stages.add(stage)
            subrequest.measured_audio_seconds = speech
            subrequest.step_seconds = 0.0
            subrequest.cpu_seconds = 0.0

    def forget(self, stages: Iterable[str]) -> None:
        """Let the next measurements of these stages replace what is known."""
        for stage in stages:
            self._step_cost[stage].weight = 0.0
            self._cpu_cost[stage].weight = 0.0
            self._measured_stages.discard(stage)

    def load(self, num_streams: Mapping[str, float]) -> dict[str, float]:
        """The load on each resource of the given number of streams at each stage."""
        load = {}
        for stage, count in num_streams.items():
            load[stage] = self._step_cost[stage].value * count / self._num_replicas[stage]
        if self._cores and num_streams:
            cpu = sum(self._cpu_cost[stage].value * count for stage, count in num_streams.items())
            load[CORES] = cpu / self._cores
        return load

    def load_of(self, states: Iterable[RequestState]) -> dict[str, float]:
        """The load on each resource of these requests. One at double speed counts twice."""
        num_streams: dict[str, float] = defaultdict(float)
        for state in states:
            for subrequest in state.subrequests:
                if subrequest.finish_reason is None:
                    num_streams[subrequest.hop.stage] += state.request.speed
        return self.load(num_streams)
