"""Records steps and ended requests in the Prometheus metrics, the recent activity and the trace."""

import os
from collections.abc import Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from omni_serve.runtime.messages import StepStats
from omni_serve.runtime.observe.activity import Activity
from omni_serve.runtime.observe.trace import Trace
from omni_serve.runtime.request_state import ReplicaHandle, RequestState
from omni_serve.version import VERSION

SECONDS_BUCKETS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 1, 2, 5, 15, 60)
BATCH_SIZE_BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256)
STALL_BUCKETS = (0, 1, 2, 5)


class Monitor:
    """The metrics of one running pipeline. `Orchestrator.metrics` sets the gauges on demand."""

    def __init__(self, stages: Sequence[str], trace: str | os.PathLike[str] | None = None) -> None:
        self.registry = CollectorRegistry()
        gauge = partial(Gauge, namespace="omni", registry=self.registry)
        counter = partial(Counter, namespace="omni", registry=self.registry)
        histogram = partial(Histogram, namespace="omni", registry=self.registry)
        by_stage = ["stage"]

        build_info = gauge("build_info", "Always 1, with omni-serve's version", ["version"])
        build_info.labels(VERSION).set(1)
        self.in_flight = gauge("requests_in_flight", "Requests that have not ended")
        self.capacity = gauge("listener_capacity", "The largest omni_branch_capacity")
        self.branch_capacity = gauge(
            "branch_capacity",
            "Estimated live audio streams that a branch, named by its last stage, can run at once",
            by_stage,
        )
        self.restarts = gauge("stage_restarts", "Restarts of the stage's replicas", by_stage)
        self.memory = gauge(
            "stage_memory_bytes",
            "Resident memory of the stage's processes, apart from a GPU's, sampled every 5 s",
            by_stage,
        )
        self.queue_depth = gauge(
            "stage_queue_depth", "Ready requests left out of the last step", by_stage
        )
        self.open_requests = gauge("stage_requests", "Requests open at the stage", by_stage)
        self.refused = counter("requests_refused", "Requests refused for overload")
        self._ended = counter("requests", "Requests that have ended", ["outcome"])
        self._audio_seconds = counter("audio_seconds", "Seconds of audio made")
        self._batch_size = histogram(
            "stage_batch_size", "Requests in a step", by_stage, buckets=BATCH_SIZE_BUCKETS
        )
        self._step_seconds = histogram(
            "stage_step_seconds", "Duration of a step", by_stage, buckets=SECONDS_BUCKETS
        )
        self._first_audio_seconds = histogram(
            "request_first_audio_seconds",
            "A live stream's time to first audio, less any wait for the client's streamed text",
            buckets=SECONDS_BUCKETS,
        )
        self._stalls = histogram(
            "request_stalls",
            "Gaps over 100 ms in a live stream's audio, except where the client's text paused",
            buckets=STALL_BUCKETS,
        )
        for stage in stages:  # A stage's series exist from the start, with zeros.
            for metric in (self._batch_size, self._step_seconds, self.queue_depth):
                metric.labels(stage)

        self.activity = Activity(stages)
        self._trace = Trace(trace) if trace else None

    def record_step(
        self, replica: ReplicaHandle, step: StepStats, states: Sequence[RequestState], now: float
    ) -> None:
        """Record a step that has just ended. `states` are those of its requests that still run."""
        batch_size = len(step.keys)
        start = now - step.seconds
        self._batch_size.labels(replica.name).observe(batch_size)
        self._step_seconds.labels(replica.name).observe(step.seconds)
        self.queue_depth.labels(replica.name).set(step.num_waiting)
        self.activity.record_step(replica.name, batch_size, states, start, now)
        if self._trace:
            self._trace.record_step(replica, states, start, now)

    def record_end(self, state: RequestState, outcome: str, now: float) -> None:
        """Record a request that has ended as "done", "failed" or "cancelled"."""
        self._ended.labels(outcome).inc()
        self._audio_seconds.inc(state.audio_seconds)
        if state.is_live_audio and state.first_audio_at is not None:
            self._first_audio_seconds.observe(state.first_audio_at - state.first_audio_wait_from)
            self._stalls.observe(state.num_stalls)
        self.activity.record_end(state, outcome, now)
        if self._trace:
            self._trace.record_end(state, outcome, now)

    def close(self) -> None:
        if self._trace:
            self._trace.close()
            self._trace = None
