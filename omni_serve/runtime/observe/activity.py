"""What the stages did lately, for the playground to draw. It holds times and sizes, never text."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omni_serve.runtime.request_state import RequestState

TICK_SECONDS = 0.5
TICKS = 60
MAX_SPANS = 64
MAX_ENDED = 128


@dataclass
class _Lane:
    """One request's steps at one stage. The longer it runs, the wider the gaps that it closes."""

    spans: list[list[float]] = field(default_factory=list)
    gap: float = 0.002
    steps: int = 0
    seconds: float = 0.0
    batch: int = 0

    def add(self, start: float, end: float, batch: int) -> None:
        self.steps += 1
        self.seconds += end - start
        if batch > self.batch:
            self.batch = batch
        self._join(start, end)
        while len(self.spans) > MAX_SPANS:
            spans, self.spans, self.gap = self.spans, [], 2 * self.gap
            for span in spans:
                self._join(*span)

    def _join(self, start: float, end: float) -> None:
        if self.spans and start - self.spans[-1][1] <= self.gap:
            self.spans[-1][1] = end
        else:
            self.spans.append([start, end])


@dataclass
class _Timeline:
    id: str
    start: float
    lanes: defaultdict[str, _Lane] = field(default_factory=lambda: defaultdict(_Lane))
    first_audio: float | None = None
    end: float | None = None
    outcome: str = "running"


class Activity:
    def __init__(self, stages: Sequence[str]) -> None:
        self._peaks = {name: deque[tuple[int, int]](maxlen=TICKS) for name in stages}
        self._running: dict[RequestState, _Timeline] = {}
        self._ended: deque[_Timeline] = deque(maxlen=MAX_ENDED)

    def stepped(
        self, stage: str, batch: int, flights: Sequence[RequestState], start: float, end: float
    ) -> None:
        peaks, tick = self._peaks[stage], int(end / TICK_SECONDS)
        if not peaks or peaks[-1][0] != tick:
            peaks.append((tick, batch))
        elif batch > peaks[-1][1]:
            peaks[-1] = tick, batch
        for flight in flights:
            if (timeline := self._running.get(flight)) is None:
                timeline = self._running[flight] = _Timeline(flight.request.id, flight.arrived_at)
            timeline.lanes[stage].add(start, end, batch)

    def ended(self, flight: RequestState, outcome: str, now: float) -> None:
        timeline = self._running.pop(flight, _Timeline(flight.request.id, flight.arrived_at))
        timeline.first_audio, timeline.end, timeline.outcome = flight.first_audio_at, now, outcome
        self._ended.append(timeline)

    def batches(self, stage: str, now: float) -> list[int]:
        """The largest batch of each recent tick, oldest first."""
        peaks, last = dict(self._peaks[stage]), int(now / TICK_SECONDS)
        return [peaks.get(tick, 0) for tick in range(last - TICKS + 1, last + 1)]

    def timeline(self, id: str, heard: str | None, now: float) -> dict[str, Any] | None:
        """Request `id` in seconds from its start, or None if it is forgotten or has had no step.

        A spoken turn is transcribed by requests of its own, whose ids start with `heard`. The last
        of them is the one that counted, so the turn starts with it.
        """
        for flight, timeline in self._running.items():
            timeline.first_audio = flight.first_audio_at
        known = [*self._ended, *self._running.values()]
        reply = next((timeline for timeline in reversed(known) if timeline.id == id), None)
        if reply is None:
            return None
        transcriptions = [part for part in known if heard and part.id.startswith(heard)]
        parts = [*transcriptions[-1:], reply]
        zero = min(part.start for part in parts)

        def since(moment: float) -> float:
            # A step's start is reckoned from its length, so it can seem a little too early.
            return round(max(0.0, moment - zero), 4)

        return {
            "outcome": reply.outcome,
            "seconds": since(max(now if part.end is None else part.end for part in parts)),
            "first_audio": None if reply.first_audio is None else since(reply.first_audio),
            "stages": [
                {
                    "name": name,
                    "spans": [[since(start), since(end)] for start, end in lane.spans],
                    "steps": lane.steps,
                    "seconds": round(lane.seconds, 4),
                    "batch": lane.batch,
                }
                for part in parts
                for name, lane in part.lanes.items()
            ],
        }
