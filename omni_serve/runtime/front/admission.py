"""Admission control: which live audio streams may start, so that no started stream underruns.

A stream starts when the measured load leaves room for it. Until then it waits in a queue, and it
is refused if its first audio would come later than `limits.max_wait_seconds`. Batch and text-only
requests need no admission, because the scheduler makes them yield. This module does no I/O.
"""

import bisect
import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from omni_serve.config.schema import Pipeline
from omni_serve.errors import Overloaded
from omni_serve.runtime.front.costs import CostModel, MovingAverage
from omni_serve.runtime.request_state import RequestState

TARGET_LOAD = 0.8
"""Streams may fill a resource to this. The rest is left because starting a stream costs more than
keeping one going, and streams tend to start together."""
MAX_LOAD = 0.95
"""A branch that uses less of a resource than the other branches do may fill it to this, so that a
crowd on one voice cannot lock out another."""

LONG_STEP_SECONDS = 0.25
RESERVE_STEPS = 4
"""A step cannot be interrupted. Where steps are long, a new stream waits until every running one
has this many steps' time buffered: enough for the new one's first chunks, then to take turns."""
MAX_RESERVE_SECONDS = 8.0
"""Flow control lets a stream buffer little more than this, so a larger reserve is never reached."""

ABSENT_CLIENT_SECONDS = 10.0
"""A client that has read nothing for this long adds no load. It is long, since players read in
bursts."""
WAIT_MARGIN_SECONDS = 0.5
"""This much of `max_wait_seconds` is kept back for errors in the estimates."""
MAX_RETRY_AFTER_SECONDS = 60
"""Estimates of longer waits are too rough to pass on to a client."""

INITIAL_SECONDS_PER_BYTE = 0.07
INITIAL_REPLY_SECONDS = 5.0
"""Guesses at the length of speech, until some is measured: for text read aloud, and for a reply."""
REQUEST_HALF_LIFE = 8
STEP_HALF_LIFE = 10
"""A branch's averages forget half after this many requests, or this many seconds of steps."""

_MIN_LOAD = 1e-9
"""It keeps a stage that costs nothing from causing a division by zero."""


@dataclass
class BranchState:
    """The running streams of one branch, and what has been measured of its requests."""

    stages: Sequence[str]
    num_parallel_steps: int
    """How many steps of its last stage can run side by side."""
    streams: set[RequestState] = field(default_factory=set)
    step_seconds: MovingAverage = field(default_factory=lambda: MovingAverage(0.0))
    """One request's share of a step of the last stage."""
    first_audio_seconds: MovingAverage = field(default_factory=lambda: MovingAverage(0.0))
    """The time from admission to first audio."""
    seconds_per_byte: MovingAverage = field(
        default_factory=lambda: MovingAverage(INITIAL_SECONDS_PER_BYTE)
    )
    reply_seconds: MovingAverage = field(
        default_factory=lambda: MovingAverage(INITIAL_REPLY_SECONDS)
    )

    @property
    def reserve_seconds(self) -> float:
        """The audio that each running stream must have buffered before another may start."""
        if self.step_seconds.value > LONG_STEP_SECONDS:
            return min(RESERVE_STEPS * self.step_seconds.value, MAX_RESERVE_SECONDS)
        return 0.0

    def speech_length(self, state: RequestState) -> MovingAverage:
        """The average that gives a request's seconds of speech when multiplied by `text_bytes`."""
        if state.request.verbatim:
            return self.seconds_per_byte
        return self.reply_seconds

    def remaining_seconds(self, state: RequestState) -> float:
        """Estimate the audio still to be made. One that runs long is taken to have a tenth left."""
        expected = self.speech_length(state).value * state.text_bytes
        return max(expected - state.speech_seconds, expected / 10) / state.request.speed


class Admission:
    """The queue of streams that wait to start, and the decision when each may."""

    def __init__(self, pipeline: Pipeline, cores: int | None) -> None:
        num_replicas = {name: stage.replicas for name, stage in pipeline.stages.items()}
        self.costs = CostModel(num_replicas, cores)
        self._max_wait = pipeline.limits.max_wait_seconds
        self.branches: dict[str, BranchState] = {}
        for name in pipeline.stages_with_output("audio"):
            num_parallel_steps = min(num_replicas[name], cores or num_replicas[name])
            self.branches[name] = BranchState(_reading_stages(pipeline, name), num_parallel_steps)
        self.waiting: list[RequestState] = []
        self.warming_up = False
        """During the warm-up, every stream is admitted and every measurement counts in full."""

    def capacity(self, branch: str) -> int:
        """How many streams of text read aloud a branch can carry, if no other branch has any."""
        load = self.costs.load(dict.fromkeys(self.branches[branch].stages, 1))
        return _num_streams_that_fit(max(load.values()))

    def is_admitted(self, state: RequestState) -> bool:
        """Whether a request's input may go to the stages as it comes."""
        return not state.is_live_audio or state in self.branches[state.branch].streams

    def enqueue(self, state: RequestState, now: float) -> None:
        """Put a stream in the queue, or raise Overloaded if it would wait too long.

        A stream that returns from a pause in its input goes before those that started later, and
        once it has had audio it is never refused.
        """
        if state.started_at is not None:
            bisect.insort(self.waiting, state, key=_seniority)
            return
        ahead = [other for other in self.waiting if other.branch == state.branch]
        if ahead or not self._has_room(state, self.waiting, now):
            wait = self._estimate_wait(state, ahead)
            allowed_wait = self._allowed_wait(state)
            if wait >= allowed_wait:
                raise self.refusal(state, min(wait - allowed_wait, MAX_RETRY_AFTER_SECONDS))
        self.waiting.append(state)

    def admit_next(self, now: float) -> RequestState | None:
        """Admit the first stream that has room. Each branch keeps its own order of arrival."""
        first_blocked: dict[str, RequestState] = {}
        for state in self.waiting:
            if state.branch in first_blocked:
                continue
            if self._has_room(state, list(first_blocked.values()), now):
                self.waiting.remove(state)
                self.branches[state.branch].streams.add(state)
                return state
            first_blocked[state.branch] = state
        return None

    def overdue(self, now: float) -> Iterator[RequestState]:
        """Yield the streams whose wait was misjudged, so that their first audio would be late."""
        without_audio = [state for state in self.waiting if state.first_audio_at is None]
        for state in without_audio:
            if now - state.first_audio_wait_from > self._allowed_wait(state):
                yield state

    def refusal(self, state: RequestState, retry_after: float = 1.0) -> Overloaded:
        """The error for a stream that cannot start in time."""
        return Overloaded(
            f"the server carries {self.capacity(state.branch)} listeners of this voice at once, "
            f"and the wait for a turn passes limits.max_wait_seconds ({self._max_wait:g})",
            retry_after=max(1, math.ceil(retry_after)),
        )

    def record_step(self, stage: str, seconds_per_request: float) -> None:
        """Note a step that served a stream. Only those of a branch's last stage count."""
        branch = self.branches.get(stage)
        if branch is None:
            return
        # Long steps weigh more, since they cause the stalls, but one freak step must not dominate.
        weight = min(seconds_per_request, 2 * branch.step_seconds.value + LONG_STEP_SECONDS)
        branch.step_seconds.add(seconds_per_request, weight, STEP_HALF_LIFE)

    def measure(self, state: RequestState) -> None:
        """Update the costs from a stream. A lone one cannot show what batching saves, so the
        measurement weighs less the emptier its branch is."""
        weight = 1.0
        if not self.warming_up:
            fullness = len(self.branches[state.branch].streams) / self.capacity(state.branch)
            weight = min(1, fullness) ** 2
        self.costs.measure(state, weight)

    def pause(self, state: RequestState) -> None:
        """Free the room of a stream whose input has paused. Its next input is queued again."""
        if state.is_live_audio:
            self.branches[state.branch].streams.discard(state)

    def remove(self, state: RequestState, completed: bool) -> bool:
        """Forget a stream that has ended, and return whether that frees room for another."""
        branch = self.branches[state.branch]
        if state not in branch.streams:
            if state in self.waiting:
                self.waiting.remove(state)
            return False
        if completed or self.warming_up:
            self.measure(state)
        if completed and state.first_audio_at is not None and state.started_at is not None:
            delay = state.first_audio_at - max(state.started_at, state.first_audio_wait_from)
            # Without the cap, a few slow requests would leave no time for anyone to queue.
            branch.first_audio_seconds.add(min(delay, self._max_wait / 2), 1, REQUEST_HALF_LIFE)
            if not self.warming_up:
                length = state.speech_seconds / state.text_bytes
                branch.speech_length(state).add(length, 1, REQUEST_HALF_LIFE)
        branch.streams.remove(state)
        return True

    def _allowed_wait(self, state: RequestState) -> float:
        """How long a stream may stay in the queue and still get its first audio in time."""
        branch = self.branches[state.branch]
        margin = min(WAIT_MARGIN_SECONDS, self._max_wait / 2)
        others_steps = 2 * branch.step_seconds.value
        return self._max_wait - branch.first_audio_seconds.value - others_steps - margin

    def _has_room(self, state: RequestState, queued: Sequence[RequestState], now: float) -> bool:
        """Whether a stream can start now, given the streams that were `queued` before it."""
        if self.warming_up:
            return True
        if self._would_cause_underrun(self.branches[state.branch], now):
            return False

        loads = {name: self._branch_load(name, state, queued, now) for name in self.branches}
        own_load = loads.pop(state.branch)
        for resource, added in self.costs.load_of([state]).items():
            # Loads are capped so that an idle branch can always start one stream, however costly.
            own = own_load.get(resource, 0)
            others = sum(min(load.get(resource, 0), TARGET_LOAD) for load in loads.values())
            limit = MAX_LOAD if own < others else TARGET_LOAD
            if own + others + min(added, TARGET_LOAD) > limit:
                return False
        return True

    def _would_cause_underrun(self, branch: BranchState, now: float) -> bool:
        """Whether a running stream has too little buffered to sit out a new one's long steps."""
        reserve = branch.reserve_seconds
        if not reserve or len(branch.streams) < branch.num_parallel_steps:
            return False
        for stream in branch.streams:
            is_low = stream.underrun_at - now < reserve
            # One that has long had no audio is waiting for text, which a new stream does not delay.
            is_being_served = now - stream.last_served_at < reserve
            if is_low and is_being_served:
                return True
        return False

    def _branch_load(
        self, name: str, new: RequestState, queued: Sequence[RequestState], now: float
    ) -> dict[str, float]:
        """The load of the branch `name`, as it counts against the stream `new`."""
        streams = [stream for stream in self.branches[name].streams if not _is_absent(stream, now)]
        if not streams:  # Room is kept for the first that waits for an empty branch.
            streams = [stream for stream in queued if stream.branch == name][:1]
        if name != new.branch:
            # While its stage is down, a stream keeps its place but uses nothing that others need.
            streams = [stream for stream in streams if not _waits_for_replica(stream)]
        return self.costs.load_of(streams)

    def _estimate_wait(self, state: RequestState, ahead: Sequence[RequestState]) -> float:
        """Simulate the queue, in which each stream takes the next place that becomes free."""
        branch = self.branches[state.branch]
        cost = max(self.costs.load_of([state]).values()) / state.request.speed
        num_places = _num_streams_that_fit(cost)
        real_time_factor = cost * max(num_places, len(branch.streams))

        end_times = [real_time_factor * branch.remaining_seconds(other) for other in branch.streams]
        end_times = sorted(end_times)[-num_places:]
        num_free_places = min(num_places - len(end_times), len(ahead) + 1)
        free_at = [0.0] * num_free_places + end_times  # It is sorted, and therefore a heap.
        start = 0.0
        for queued in [*ahead, state]:
            # Where steps are long, each stream builds up its reserve before the next may start.
            start = max(free_at[0], start + branch.reserve_seconds * real_time_factor / 2)
            heapq.heapreplace(free_at, start + real_time_factor * branch.remaining_seconds(queued))
        return start


def _reading_stages(pipeline: Pipeline, last_stage: str) -> list[str]:
    """The stages of a branch that text to read aloud passes through."""
    path = pipeline.path_to(last_stage)
    for entry in pipeline.tasks.speak or ():
        if entry in path:
            return path[path.index(entry) :]
    return path


def _num_streams_that_fit(load_per_stream: float) -> int:
    return max(1, math.floor(TARGET_LOAD / max(load_per_stream, _MIN_LOAD)))


def _seniority(state: RequestState) -> float:
    if state.started_at is None:
        return math.inf
    return state.started_at


def _is_absent(state: RequestState, now: float) -> bool:
    return bool(state.num_unread) and now - state.last_read_at > ABSENT_CLIENT_SECONDS


def _waits_for_replica(state: RequestState) -> bool:
    return any(subrequest.no_replica_since is not None for subrequest in state.subrequests)
