"""What the stages did lately, for the playground to draw. It holds times and sizes, never text."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omni_serve.runtime.request_state import RequestState

BUCKET_SECONDS = 0.5
NUM_BUCKETS = 60
"""The page charts each stage's largest batch in each half second of the last half minute."""
MAX_SPANS = 64
"""A request's steps at a stage are merged into this many spans at most, to bound the memory."""
MAX_ENDED = 128
"""This many ended requests are remembered, so that the page can still ask for its own."""


@dataclass
class _StageSteps:
    """One request's steps at one stage, as spans of time. Steps close together share a span."""

    spans: list[list[float]] = field(default_factory=list)
    merge_gap: float = 0.002
    """Spans no further apart than this are merged. It doubles whenever there are too many."""
    num_steps: int = 0
    seconds: float = 0.0
    max_batch_size: int = 0

    def add(self, start: float, end: float, batch_size: int) -> None:
        self.num_steps += 1
        self.seconds += end - start
        if batch_size > self.max_batch_size:
            self.max_batch_size = batch_size
        self._add_span(start, end)
        while len(self.spans) > MAX_SPANS:
            old_spans = self.spans
            self.spans = []
            self.merge_gap *= 2
            for span in old_spans:
                self._add_span(*span)

    def _add_span(self, start: float, end: float) -> None:
        if self.spans and start - self.spans[-1][1] <= self.merge_gap:
            self.spans[-1][1] = end
        else:
            self.spans.append([start, end])


@dataclass
class _RequestTimeline:
    id: str
    start: float
    stages: defaultdict[str, _StageSteps] = field(default_factory=lambda: defaultdict(_StageSteps))
    first_audio: float | None = None
    end: float | None = None
    outcome: str = "running"


class Activity:
    """Recent batch sizes for each stage, and a timeline for each recent request."""

    def __init__(self, stages: Sequence[str]) -> None:
        self._peaks = {stage: deque[tuple[int, int]](maxlen=NUM_BUCKETS) for stage in stages}
        """For each stage, pairs of a time bucket's number and the largest batch in it."""
        self._running: dict[RequestState, _RequestTimeline] = {}
        self._ended: deque[_RequestTimeline] = deque(maxlen=MAX_ENDED)

    def record_step(
        self, stage: str, batch_size: int, states: Sequence[RequestState], start: float, end: float
    ) -> None:
        peaks = self._peaks[stage]
        bucket = int(end / BUCKET_SECONDS)
        if not peaks or peaks[-1][0] != bucket:
            peaks.append((bucket, batch_size))
        elif batch_size > peaks[-1][1]:
            peaks[-1] = (bucket, batch_size)
        for state in states:
            timeline = self._running.get(state)
            if timeline is None:
                timeline = _RequestTimeline(state.request.id, state.arrived_at)
                self._running[state] = timeline
            timeline.stages[stage].add(start, end, batch_size)

    def record_end(self, state: RequestState, outcome: str, now: float) -> None:
        timeline = self._running.pop(state, _RequestTimeline(state.request.id, state.arrived_at))
        timeline.first_audio = state.first_audio_at
        timeline.end = now
        timeline.outcome = outcome
        self._ended.append(timeline)

    def batches(self, stage: str, now: float) -> list[int]:
        """The stage's largest batch in each recent time bucket, oldest first."""
        peaks = dict(self._peaks[stage])
        last = int(now / BUCKET_SECONDS)
        return [peaks.get(bucket, 0) for bucket in range(last - NUM_BUCKETS + 1, last + 1)]

    def timeline(self, id: str, asr_prefix: str | None, now: float) -> dict[str, Any] | None:
        """A request's steps, in seconds from its start. None if it is forgotten or has had none.

        A spoken turn is transcribed by requests of its own, whose ids start with `asr_prefix`. The
        last of them is the one that counted, so the timeline starts with that one.
        """
        for state, timeline in self._running.items():
            timeline.first_audio = state.first_audio_at
        known = [*self._ended, *self._running.values()]
        replies = [timeline for timeline in known if timeline.id == id]
        if not replies:
            return None
        reply = replies[-1]
        transcriptions = []
        if asr_prefix:
            transcriptions = [timeline for timeline in known if timeline.id.startswith(asr_prefix)]
        parts = [*transcriptions[-1:], reply]
        origin = min(part.start for part in parts)

        def relative(moment: float) -> float:
            # A step's start is computed from its length, so it can seem a little too early.
            return round(max(0.0, moment - origin), 4)

        stages = []
        for part in parts:
            for name, steps in part.stages.items():
                stages.append(
                    {
                        "name": name,
                        "spans": [[relative(start), relative(end)] for start, end in steps.spans],
                        "steps": steps.num_steps,
                        "seconds": round(steps.seconds, 4),
                        "batch": steps.max_batch_size,
                    }
                )
        end = max(now if part.end is None else part.end for part in parts)
        first_audio = None
        if reply.first_audio is not None:
            first_audio = relative(reply.first_audio)
        return {
            "outcome": reply.outcome,
            "seconds": relative(end),
            "first_audio": first_audio,
            "stages": stages,
        }
