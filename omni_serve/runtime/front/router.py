"""Moves each request's chunks between the stages, and ends each request exactly once.

The router does no I/O and decodes no payload. Stages' messages come in through `handle` and leave
through the replicas' `send`.

Flow control: a stage acknowledges the input that its engine has taken, and the client each chunk
that it has read. The router passes the lowest count to the stage that made those chunks, as
`Credit`. A stage pauses a request whose output is too far ahead of its credit, and then takes no
more input for it. So a slow client holds back its own request, up to the first stage, and no other.

Recovery: when a process dies or a batch raises, the requests in it are opened again from their
`Subrequest`s, each isolated in batches of its own, so that only the one at fault fails.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from omni_serve.config.schema import Pipeline
from omni_serve.errors import InvalidRequest, OmniError, Overloaded, StageError, Unavailable
from omni_serve.pipeline.routes import CLIENT_FIELDS, Hop
from omni_serve.runtime.front.admission import Admission
from omni_serve.runtime.messages import (
    NO_KEY,
    AbortRequest,
    AboutRequest,
    ContextUpdate,
    Credit,
    EncodedPayload,
    InputAck,
    InputChunk,
    OpenRequest,
    OutputChunk,
    PlaybackUpdate,
    RequestFailed,
    RunningIsolated,
    SpokenUpdate,
    StepStats,
    ToRouter,
    WaitingForInput,
    check_sendable,
)
from omni_serve.runtime.observe.monitor import Monitor
from omni_serve.runtime.request_state import ClientHandle, ReplicaHandle, RequestState, Subrequest
from omni_serve.runtime.scheduler import FIRST_AUDIO_SLACK, is_long_transcription
from omni_serve.types.request import Request

MEASURE_EVERY_AUDIO_SECONDS = 30.0
"""A stream's cost is measured when it ends, and this often if it is long, so that costs keep up."""
MAX_CRASHES = 2
"""A request fails when its stage has died this often while running it alone. Once may be chance."""


class Router:
    """The state of all running requests, and the rules by which it changes."""

    def __init__(
        self,
        pipeline: Pipeline,
        monitor: Monitor,
        cores: int | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.monitor = monitor
        self.admission = Admission(pipeline, cores)
        self.replicas: dict[str, list[ReplicaHandle]] = {name: [] for name in pipeline.stages}
        self.requests: dict[str, RequestState] = {}
        self._pipeline = pipeline
        self._clock = clock
        self._ids = itertools.count(1)
        self._subrequests: dict[int, Subrequest] = {}
        """Those that are open at a replica, by the key of their attempt."""
        self._num_open: Counter[int] = Counter()
        """How many are open at each replica, by its slot."""
        self._last_used_at: dict[int, float] = {}
        """When each replica became ready or last closed a request, by its slot."""
        self._running_isolated: dict[int, int | None] = {}
        """The key of the isolated request that each replica is working on, by its slot."""
        self._is_admitting = False

    # Calls from the client

    def submit(
        self,
        request: Request,
        route: Sequence[Hop],
        prompt: Sequence[EncodedPayload],
        client: ClientHandle,
        on_input_ack: Callable[[int], None] | None = None,
        waits_for_voice: bool = False,
    ) -> RequestState:
        """Accept a request, or raise without keeping anything of it.

        With `on_input_ack`, the input is streamed through `write` instead of given as `prompt`.
        With `waits_for_voice`, no stage opens the request until `on_voice_loaded` is called.
        """
        now = self._clock()
        state = RequestState(
            request,
            client,
            arrival_order=next(self._ids),
            arrived_at=now,
            waits_for_voice=waits_for_voice,
            on_input_ack=on_input_ack,
            last_input_at=now,
            first_audio_wait_from=now,
        )
        _add_subrequests(state, route)
        self._check_can_accept(request, route)
        self._queue_input(state, prompt, last=not state.input_open)
        self.requests[request.id] = state
        self._try_to_send_input(state)
        return state

    def write(
        self, state: RequestState, payloads: Sequence[EncodedPayload], last: bool = False
    ) -> None:
        """Add streamed input. A call with no payloads shows that the client is still there."""
        state.last_input_at = self._clock()
        if state.is_drained:
            state.resume_input(state.last_input_at)
        try:
            self._queue_input(state, payloads, last)
        except Overloaded as error:
            self.monitor.refused.inc()
            self.end(state, error=error)
        else:
            self._try_to_send_input(state)

    def on_voice_loaded(self, state: RequestState, request: Request) -> None:
        """Let a request that waited for its voice go on. `request` now has that voice."""
        state.request = request
        state.waits_for_voice = False
        if state.started_at is not None:  # It was admitted, but `_open` had to wait for the voice.
            self._start(state)

    def ack_output(self, state: RequestState, output: str) -> None:
        """Note that the client has consumed one chunk of this kind of output."""
        state.num_unread -= 1
        state.last_read_at = self._clock()
        for subrequest in state.subrequests:
            if subrequest.hop.output == output:
                subrequest.num_read += 1
                self._send_credit(subrequest)

    def end(
        self, state: RequestState, finish_reason: str | None = None, error: OmniError | None = None
    ) -> None:
        """End a request, which no other code does. With no reason and no error, it is cancelled."""
        if self.requests.get(state.request.id) is not state:
            return
        del self.requests[state.request.id]
        state.on_input_ack = None
        state.pending_inputs = []
        frees_room = False
        if state.is_live_audio:
            frees_room = self.admission.remove(state, completed=bool(finish_reason))

        for subrequest in state.subrequests:
            if subrequest.replica:
                subrequest.replica.send(AbortRequest(subrequest.key))
            self._detach(subrequest)
            # Breaking the reference cycles frees the chunks now, and not at the next collection.
            subrequest.inputs.clear()
            subrequest.consumers.clear()
        state.subrequests = []

        if finish_reason:
            outcome = "done"
        elif error:
            outcome = "failed"
        else:
            outcome = "cancelled"
        self.monitor.record_end(state, outcome, self._clock())
        state.client.end(finish_reason, error)
        if frees_room:
            self._admit_waiting()

    # Calls from the orchestrator and the replicas

    def tick(self) -> None:
        """Apply the time limits and admit waiting streams. Call this a few times a second."""
        now = self._clock()
        live = [state for state in self.requests.values() if state.request.live]
        for state in live:
            self._check_live_timeouts(state, now)

        limit = self._pipeline.limits.slow_client_seconds
        paused = [state for state in self.requests.values() if state.is_paused(now)]
        for state in paused:
            self.admission.pause(state)
            if now - max(state.last_input_at, state.underrun_at) > limit:
                reason = f"no text came for {limit:g} s (limits.slow_client_seconds)"
                self.end(state, error=InvalidRequest(reason, "input"))

        self._admit_waiting()
        for state in self.admission.overdue(now):
            self.end(state, error=self.admission.refusal(state))
            self.monitor.refused.inc()

        if not self.admission.warming_up:
            self._put_idle_replicas_to_sleep(now)

    def handle(self, replica: ReplicaHandle, message: ToRouter) -> None:
        """Act on one message from a stage."""
        if isinstance(message, RunningIsolated):
            self._running_isolated[replica.slot] = message.key
        elif isinstance(message, StepStats):
            self._on_step(replica, message)
        else:
            self._on_request_message(message)

    def on_replica_ready(self, replica: ReplicaHandle) -> None:
        """Open the requests that were waiting for a replica of this stage."""
        self._last_used_at[replica.slot] = self._clock()
        for subrequest in self._unfinished_at(replica.name):
            if subrequest.replica is None:
                self._open(subrequest)

    def on_replica_lost(self, replica: ReplicaHandle) -> bool:
        """Move or fail a dead replica's requests, and return whether one of them killed it."""
        suspect = None
        suspect_key = self._running_isolated.pop(replica.slot, None)
        if suspect_key is not None:
            suspect = self._subrequests.get(suspect_key)
        for subrequest in self._unfinished_at(replica.name):
            if subrequest.replica is replica:
                self._detach(subrequest)
                subrequest.isolated = True
                if subrequest is suspect:
                    subrequest.num_crashes += 1
        is_guilty = suspect is not None and suspect.num_crashes >= MAX_CRASHES

        for subrequest in self._unfinished_at(replica.name):
            if subrequest.replica is not None:
                continue
            if is_guilty and subrequest is suspect:
                cause = f"{replica.error} each time that it ran this request"
                self.end(subrequest.parent, error=StageError(cause))
            elif not subrequest.can_resume or self._has_failed(replica.name):
                self.end(subrequest.parent, error=StageError(str(replica.error)))
            else:
                self._open(subrequest)
        return is_guilty

    def num_open(self, replica: ReplicaHandle) -> int:
        """How many requests are open at a replica."""
        return self._num_open[replica.slot]

    # Input and admission

    def _check_can_accept(self, request: Request, route: Sequence[Hop]) -> None:
        check_sendable(request)
        if request.id in self.requests:
            raise InvalidRequest(f"request {request.id} is already running", "request_id")
        for hop in route:
            if self._has_failed(hop.stage):
                raise Unavailable(self._why_down(hop.stage))
        limit = self._pipeline.limits.max_requests
        if len(self.requests) >= limit:
            raise Overloaded(f"{limit} requests are running already (limits.max_requests)")

    def _queue_input(
        self, state: RequestState, payloads: Sequence[EncodedPayload], last: bool
    ) -> None:
        """Hold input for admission. The first chunk that must wait puts the stream in the queue."""
        is_queued = bool(state.pending_inputs)
        if last:
            state.on_input_ack = None
        for number, payload in enumerate(payloads, 1):
            finish_reason = None
            if last and number == len(payloads):
                finish_reason = "stop"
            chunk = InputChunk(NO_KEY, state.num_input_chunks, payload, finish_reason)
            state.pending_inputs.append(chunk)
            state.num_input_chunks += 1
            if state.request.verbatim and "text" in payload:
                state.text_bytes += len(payload["text"]) - 1  # The encoding adds a byte or a few.
        if payloads and not is_queued and not self.admission.is_admitted(state):
            self.admission.enqueue(state, self._clock())

    def _try_to_send_input(self, state: RequestState) -> None:
        if not state.pending_inputs:
            return
        if self.admission.is_admitted(state):
            self._send_pending_input(state)
        else:
            self._admit_waiting()

    def _admit_waiting(self) -> None:
        if self._is_admitting:  # A long queue that fails as it starts would recurse through `end`.
            return
        self._is_admitting = True
        try:
            while state := self.admission.admit_next(self._clock()):
                state.last_served_at = self._clock()
                self._send_pending_input(state)
        finally:
            self._is_admitting = False

    def _send_pending_input(self, state: RequestState) -> None:
        first_stage = state.subrequests[0]
        chunks = state.pending_inputs
        state.pending_inputs = []
        if first_stage.finish_reason is not None:
            return
        first_stage.inputs += chunks
        if state.started_at is None:
            self._start(state)
            return
        if state.underrun_at < self._clock() + FIRST_AUDIO_SLACK:
            # After a pause in the input, the stages' idea of the playback clock is out of date.
            self._send_playback_updates(state)
        _send_inputs(first_stage, chunks)

    def _check_live_timeouts(self, state: RequestState, now: float) -> None:
        """Fail a live request whose stage stays down, or whose client has stopped reading."""
        restart_limit = self._pipeline.supervision.restart_seconds
        for subrequest in state.subrequests:
            since = subrequest.no_replica_since
            if since is not None and now - since > restart_limit:
                cause = self._why_down(subrequest.hop.stage)
                reason = f"{cause}, and is not back after {restart_limit:g} s"
                self.end(state, error=Unavailable(reason))
        read_limit = self._pipeline.limits.slow_client_seconds
        if state.num_unread and now - state.last_read_at > read_limit:
            reason = f"nothing was read for {read_limit:g} s (limits.slow_client_seconds)"
            self.end(state, error=Overloaded(reason))

    # Sleep

    def _put_idle_replicas_to_sleep(self, now: float) -> None:
        for name, replicas in self.replicas.items():
            limit = self._pipeline.stages[name].sleep_after_seconds
            if limit is None:
                continue
            for replica in replicas:
                is_idle = replica.state == "ready" and not self.num_open(replica)
                if is_idle and now - self._last_used_at[replica.slot] >= limit:
                    replica.sleep()

    def _wake_if_needed(self, replicas: Sequence[ReplicaHandle]) -> None:
        """Wake one of a stage's replicas for a new request, unless one is free or waking."""
        for replica in replicas:
            is_free = replica.state == "ready" and not self.num_open(replica)
            if is_free or replica.state == "waking":
                return
        for replica in replicas:
            if replica.state == "asleep":
                replica.wake()
                return

    # Attempts

    def _start(self, state: RequestState) -> None:
        state.started_at = self._clock()
        for subrequest in state.subrequests:
            if self._has_failed(subrequest.hop.stage):
                self.end(state, error=StageError(self._why_down(subrequest.hop.stage)))
                return
            self._open(subrequest)

    def _open(self, subrequest: Subrequest) -> None:
        """Open a new attempt at the least loaded replica, or leave that to `on_replica_ready`."""
        state = subrequest.parent
        if state.waits_for_voice:
            return
        replicas = self.replicas[subrequest.hop.stage]
        self._wake_if_needed(replicas)
        ready = [replica for replica in replicas if replica.state == "ready"]
        if not ready:
            if subrequest.no_replica_since is None:
                subrequest.no_replica_since = self._clock()
            return

        replica = min(ready, key=self.num_open)
        subrequest.no_replica_since = None
        subrequest.replica = replica
        subrequest.key = next(self._ids)
        self._subrequests[subrequest.key] = subrequest
        self._num_open[replica.slot] += 1
        message = OpenRequest(
            key=subrequest.key,
            request=state.request,
            wanted=subrequest.hop.wanted,
            arrival_order=state.arrival_order,
            has_audio=state.has_audio,
            num_sent=subrequest.num_sent,
            marks=list(subrequest.marks),
            audio_seconds=subrequest.audio_seconds,
            isolated=subrequest.isolated,
            input_open=state.input_open,
        )
        replica.send(message)
        self._send_playback_update(subrequest)
        _send_inputs(subrequest, subrequest.inputs)

    def _detach(self, subrequest: Subrequest) -> None:
        """Close the current attempt, so that its late messages are ignored."""
        if subrequest.replica:
            self._num_open[subrequest.replica.slot] -= 1
            self._last_used_at[subrequest.replica.slot] = self._clock()
            del self._subrequests[subrequest.key]
            subrequest.replica = None

    def _unfinished_at(self, stage: str) -> list[Subrequest]:
        unfinished = []
        for state in self.requests.values():
            if state.started_at is None:
                continue
            for subrequest in state.subrequests:
                if subrequest.hop.stage == stage and subrequest.finish_reason is None:
                    unfinished.append(subrequest)
        return unfinished

    def _has_failed(self, stage: str) -> bool:
        """Whether the stage has no replica that is running or will run again."""
        return all(replica.state == "failed" for replica in self.replicas[stage])

    def _why_down(self, stage: str) -> str:
        if not self.replicas[stage]:
            return f"stage {stage!r} is not running"
        return self.replicas[stage][0].error or f"stage {stage!r} is waking from its sleep"

    # Messages from the stages

    def _on_request_message(self, message: AboutRequest) -> None:
        subrequest = self._subrequests.get(message.key)
        if subrequest is None:
            return  # The attempt ended while the message was on its way.
        state = subrequest.parent
        if isinstance(message, OutputChunk):
            self._on_output(subrequest, message)
        elif isinstance(message, InputAck):
            subrequest.num_acked = max(subrequest.num_acked, message.num_chunks)
            if subrequest.source:
                self._send_credit(subrequest.source)
            elif state.on_input_ack:
                state.on_input_ack(subrequest.num_acked)
        elif isinstance(message, ContextUpdate):
            state.silence_seconds = max(state.silence_seconds, message.silence_seconds)
            state.client.warn(message.warnings)
        elif isinstance(message, SpokenUpdate):
            # A new attempt repeats the pieces of the one before, and so writes over them.
            pieces = state.spoken.setdefault(subrequest.hop.stage, [])
            pieces[message.start : message.start + len(message.pieces)] = message.pieces
        elif isinstance(message, WaitingForInput):
            self._on_waiting_for_input(subrequest, message.num_chunks)
        else:
            self._on_failure(subrequest, message)

    def _on_output(self, subrequest: Subrequest, chunk: OutputChunk) -> None:
        state = subrequest.parent
        for consumer in subrequest.consumers:
            if consumer.finish_reason is not None:
                continue
            payload = _select_fields(chunk.payload, consumer.hop.input_fields)
            forwarded = InputChunk(
                consumer.key, subrequest.num_sent, payload, chunk.finish_reason, chunk.pause
            )
            consumer.inputs.append(forwarded)
            if consumer.replica:
                consumer.replica.send(forwarded)
        subrequest.record_output(chunk)
        if subrequest.hop.output:
            self._deliver(subrequest, subrequest.hop.output, chunk)

        if chunk.finish_reason is not None:
            self._detach(subrequest)
            if subrequest.source:  # A consumer that has finished holds its source back no longer.
                self._send_credit(subrequest.source)
            if all(other.finish_reason for other in state.subrequests if other.hop.output):
                self.end(state, state.finish_reason)
        self._send_credit(subrequest)
        if chunk.audio_seconds:
            self._send_playback_updates(state)

    def _deliver(self, subrequest: Subrequest, output: str, chunk: OutputChunk) -> None:
        state = subrequest.parent
        now = self._clock()
        if output == "audio" and chunk.audio_seconds:
            state.record_audio(chunk.audio_seconds, now)
            if state.is_live_audio:
                unmeasured = state.speech_seconds - subrequest.measured_audio_seconds
                if unmeasured > MEASURE_EVERY_AUDIO_SECONDS:
                    self.admission.measure(state)
        if not state.num_unread:  # A client is not slow while it has nothing to read.
            state.last_read_at = now
        state.num_unread += 1
        state.client.deliver(output, _select_fields(chunk.payload, CLIENT_FIELDS[output]))

    def _on_waiting_for_input(self, subrequest: Subrequest, num_chunks: int) -> None:
        state = subrequest.parent
        now = self._clock()
        subrequest.num_processed = max(subrequest.num_processed, num_chunks)
        # A quick client's next chunk is always on its way to the first stage. So if it is that
        # stage which reports, it counts as drained although the router has sent it more.
        must_be_drained = state.subrequests
        if subrequest.source is None:
            must_be_drained = [other for other in state.subrequests if other is not subrequest]
        if state.input_open and all(other.is_drained for other in must_be_drained):
            state.resume_input(now)
        if state.is_paused(now):
            self.admission.pause(state)
            self._admit_waiting()

    def _on_failure(self, subrequest: Subrequest, failure: RequestFailed) -> None:
        self._detach(subrequest)
        if failure.in_batch and subrequest.can_resume:
            subrequest.isolated = True
            self._open(subrequest)
        else:
            self.end(subrequest.parent, error=failure.error.to_exception())

    def _on_step(self, replica: ReplicaHandle, step: StepStats) -> None:
        subrequests = [self._subrequests[key] for key in step.keys if key in self._subrequests]
        states = [subrequest.parent for subrequest in subrequests]
        seconds_per_request = step.seconds / len(step.keys)
        if any(state.is_live_audio for state in states):
            self.admission.record_step(replica.name, seconds_per_request)
        for subrequest in subrequests:
            # A long file yields to every stream, so its cost says nothing of how many streams fit.
            if not is_long_transcription(subrequest.hop.output, subrequest.num_sent):
                subrequest.step_seconds += seconds_per_request
                subrequest.cpu_seconds += step.cpu_seconds / len(step.keys)
        self.monitor.record_step(replica, step, states, self._clock())

    # Messages to the stages

    def _send_credit(self, subrequest: Subrequest) -> None:
        """Tell a stage how many of its chunks the slowest of their consumers has taken."""
        if subrequest.replica is None:
            return
        num_chunks = subrequest.num_read if subrequest.hop.output else subrequest.num_sent
        for consumer in subrequest.consumers:
            if consumer.finish_reason is None:
                num_chunks = min(num_chunks, consumer.num_acked)
        if num_chunks > subrequest.num_credited:
            subrequest.num_credited = num_chunks
            subrequest.replica.send(Credit(subrequest.key, num_chunks))

    def _send_playback_updates(self, state: RequestState) -> None:
        for subrequest in state.subrequests:
            self._send_playback_update(subrequest)

    def _send_playback_update(self, subrequest: Subrequest) -> None:
        state = subrequest.parent
        if subrequest.replica is None or not state.is_live_audio:
            return
        downstream_seconds = subrequest.downstream_seconds()
        if downstream_seconds or state.audio_seconds:
            played = state.played_seconds(self._clock())
            subrequest.replica.send(PlaybackUpdate(subrequest.key, played, downstream_seconds))


def _add_subrequests(state: RequestState, route: Sequence[Hop]) -> None:
    """Give a new request a subrequest for each hop, linked to its source and its consumers."""
    by_stage: dict[str | None, Subrequest] = {}
    for hop in route:
        source = by_stage.get(hop.source)
        subrequest = Subrequest(state, hop, source)
        if source:
            source.consumers.append(subrequest)
        by_stage[hop.stage] = subrequest
        state.subrequests.append(subrequest)
        if hop.output == "audio":
            state.branch = hop.stage


def _send_inputs(subrequest: Subrequest, chunks: Iterable[InputChunk]) -> None:
    """Send stored input chunks under the key of the current attempt, if there is one."""
    if subrequest.replica is None:
        return
    for chunk in chunks:
        message = InputChunk(
            subrequest.key, chunk.seq, chunk.payload, chunk.finish_reason, chunk.pause
        )
        subrequest.replica.send(message)


def _select_fields(payload: EncodedPayload, names: frozenset[str]) -> EncodedPayload:
    return {name: data for name, data in payload.items() if name in names}
