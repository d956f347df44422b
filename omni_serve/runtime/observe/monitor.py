"""What operators see: Prometheus metrics, recent activity, and a timeline that Perfetto opens."""

import os
from collections.abc import Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from omni_serve.runtime import messages as m
from omni_serve.runtime.observe.activity import Activity
from omni_serve.runtime.observe.trace import Trace
from omni_serve.runtime.request_state import RequestState, Station

SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 15, 60)
SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)


class Monitor:
    def __init__(self, stages: Sequence[str], trace: str | os.PathLike[str] | None = None) -> None:
        self.registry = CollectorRegistry()
        own: dict[str, Any] = {"namespace": "omni", "registry": self.registry}
        staged = {**own, "labelnames": ["stage"]}
        self.in_flight = Gauge("requests_in_flight", "Requests that have not ended", **own)
        self.capacity = Gauge("listener_capacity", "Listeners that can be carried at once", **own)
        self.branch_capacity = Gauge("branch_capacity", "The same, of one branch", **staged)
        self.restarts = Gauge("stage_restarts", "Restarts of the stage's replicas", **staged)
        self.depth = Gauge("stage_queue_depth", "Requests left out of the last step", **staged)
        self.held = Gauge("stage_requests", "Requests open at the stage", **staged)
        self.refused = Counter("requests_refused", "Requests refused for overload", **own)
        self._ended = Counter("requests", "Requests that have ended", ["outcome"], **own)
        self._audio = Counter("audio_seconds", "Audio made", **own)
        self._size = Histogram("stage_batch_size", "Requests a step", buckets=SIZES, **staged)
        self._time = Histogram("stage_step_seconds", "Time a step", buckets=SECONDS, **staged)
        self._first = Histogram(
            "request_first_audio_seconds", "A listener's wait for audio", buckets=SECONDS, **own
        )
        self._stalls = Histogram(
            "request_stalls", "Gaps over 100 ms in a listener's audio", buckets=(0, 1, 2, 5), **own
        )
        for stage in stages:
            for metric in (self._size, self._time, self.depth):
                metric.labels(stage)
        self.activity = Activity(stages)
        self._trace = Trace(trace) if trace else None

    def stepped(
        self, station: Station, step: m.Stepped, flights: Sequence[RequestState], now: float
    ) -> None:
        self._size.labels(station.name).observe(len(step.keys))
        self._time.labels(station.name).observe(step.seconds)
        self.depth.labels(station.name).set(step.waiting)
        self.activity.stepped(station.name, len(step.keys), flights, now - step.seconds, now)
        if self._trace:
            self._trace.step(station, flights, now - step.seconds, now)

    def ended(self, flight: RequestState, outcome: str, now: float) -> None:
        self._ended.labels(outcome).inc()
        self._audio.inc(flight.seconds)
        if flight.listening and flight.first_audio_at is not None:
            self._first.observe(flight.first_audio_at - flight.asked_at)
            self._stalls.observe(flight.stalls)
        self.activity.ended(flight, outcome, now)
        if self._trace:
            self._trace.request(flight, outcome, now)

    def close(self) -> None:
        if self._trace:
            self._trace.close()
            self._trace = None
