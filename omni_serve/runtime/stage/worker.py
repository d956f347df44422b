"""A stage's logic: it takes messages, calls the engine, and sends messages. It does no I/O.

The stage's loop calls `handle` for each message, `schedule` for the next batch, and `step` to run
that batch. Input passes from a request's inbox through the processor to the engine, but only while
the engine is hungry for it. What stays in the inbox is not acknowledged, which is what eventually
pauses the request at the previous stage.
"""

import logging
import os
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from omni_serve.config.schema import Pipeline
from omni_serve.engines import Context, Engine, Job, Output
from omni_serve.engines.processor import Processor, declaration_of
from omni_serve.errors import OmniError, PayloadError
from omni_serve.payload import Chunk, Payload, codec, per_request
from omni_serve.payload.extract import extract
from omni_serve.runtime import scheduler
from omni_serve.runtime.messages import (
    AbortRequest,
    Configure,
    ContextUpdate,
    Credit,
    InputAck,
    InputChunk,
    MemoryTurn,
    OpenRequest,
    OutputChunk,
    Ping,
    PlaybackUpdate,
    Pong,
    RequestFailed,
    RunningIsolated,
    SerializedError,
    SpokenUpdate,
    StageMessage,
    StepStats,
    ToStage,
    WaitingForInput,
)
from omni_serve.runtime.redaction import secret_values, traceback_for_log
from omni_serve.runtime.scheduler import Candidate
from omni_serve.runtime.stage import pauses
from omni_serve.runtime.stage.outputs import check_chunk, check_output
from omni_serve.runtime.stage.pauses import PAUSE_MARK, PendingPause
from omni_serve.types.request import SAMPLE_RATE, Request

log = logging.getLogger("omni_serve.stage")

WINDOW_CHUNKS = 256
WINDOW_BYTES = 1 << 20
"""The flow-control window. A request pauses while this much of its output has no credit, which
bounds the memory that a slow client can hold."""
INPUT_SLICE_SECONDS = 0.005
"""Input is processed for this long between two steps, so that a long text delays no stream. What is
left waits for its request's turn, as a step does."""
BACKLOG_CHUNKS = 2
"""With more chunks than this still unconsumed, the next stage is the bottleneck, so this stage is
ranked without its usual lead over playback."""


@dataclass
class _WorkerRequest:
    """One attempt of a request, as the stage sees it."""

    key: int
    request: Request
    opened: OpenRequest
    context: Context
    isolated: bool
    last_active_at: float
    """When it was last ready, or waiting for credit or room. If that is long ago, it is stuck."""

    # Input
    inbox: deque[InputChunk] = field(default_factory=deque)
    current_input: InputChunk | None = None
    processor_outputs: Iterator[Payload | PendingPause] = field(default_factory=lambda: iter(()))
    """What the processor has yet to make of `current_input`."""
    next_payload: Payload | PendingPause | None = None
    """It is fetched one ahead, so that the last payload of `current_input` is known as such."""
    num_taken: int = 0
    input_ended: bool = False

    # Output
    num_sent: int = 0
    audio_seconds: float = 0.0
    marks_to_replay: deque[bytes] = field(default_factory=deque)
    """The checksums of chunks that an earlier attempt sent, and that this one has yet to repeat."""
    uncredited_sizes: deque[int] = field(default_factory=deque)
    uncredited_bytes: int = 0
    num_pauses_sent: int = 0
    """How many of the chunks that were sent are pauses, and so are not the engine's."""
    num_pauses_to_skip: int = 0
    """How many pauses an earlier attempt sent that this one has yet to come to."""
    sample_rate: float = SAMPLE_RATE
    """That of its latest audio. Silence keeps it, so that the client's resampler runs on."""

    # Scheduling
    played_seconds: float | None = None
    played_at: float = 0.0
    downstream_seconds: float = 0.0
    budget_used: float = 0.0
    """The work that it has had since its last output, as a fraction of the scheduler's budget."""
    stepped_since_input: bool = False
    """If so, it may take a slice of input even over its budget. Otherwise a request that is always
    ready to step would never be given more input."""

    # What the router has been told
    num_taken_reported_waiting: int = 0
    context_reported: tuple[int, float] = (0, 0.0)
    num_spoken_reported: int = 0

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def has_credit(self) -> bool:
        return len(self.uncredited_sizes) < WINDOW_CHUNKS and self.uncredited_bytes < WINDOW_BYTES

    @property
    def is_at_first_chunk(self) -> bool:
        """A replay starts again with the first chunk, although that was sent before."""
        return self.num_sent - self.num_pauses_sent == len(self.marks_to_replay)

    def add_credit(self, num_chunks: int) -> None:
        """Take the first `num_chunks` of all its chunks out of the flow-control window."""
        while self.uncredited_sizes and self.num_sent - len(self.uncredited_sizes) < num_chunks:
            self.uncredited_bytes -= self.uncredited_sizes.popleft()


class Worker:
    """Runs the requests of one stage process on its engine."""

    def __init__(
        self,
        name: str,
        pipeline: Pipeline,
        engine: Engine,
        processor: Processor | None,
        send: Callable[[StageMessage], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._name = name
        self._pipeline = pipeline
        self._stage = pipeline.stages[name]
        self._engine = engine
        self._processor = processor
        self._send = send
        self._clock = clock
        self._secrets = secret_values(self._stage, os.environ)

        self._declared_fields = engine.declare(self._stage)
        # `Output.emit` gives each request its own value of every field, however that is declared.
        self._emitted_fields = {
            name: per_request(declared.when) for name, declared in self._declared_fields.items()
        }
        self._processor_args = None
        self._processor_sees_pauses = False
        if processor:
            self._processor_sees_pauses = declaration_of(processor).sees_pauses
            schema = declaration_of(processor).args
            self._processor_args = schema.model_validate(self._stage.input.processor_args)

        self._requests: dict[int, _WorkerRequest] = {}
        self._num_ready = 0
        self._last_batch_work_at = clock()

    def handle(self, message: ToStage) -> None:
        """Act on one message from the front process."""
        if isinstance(message, OpenRequest):
            self._open(message)
            return
        if isinstance(message, Ping):
            self._fail_stuck_requests()
            self._send(Pong())
            return
        if isinstance(message, Configure | MemoryTurn):
            return  # The process reads these before it has a worker.

        state = self._requests.get(message.key)
        if state is None:
            return  # The request ended here while the message was on its way.
        if isinstance(message, InputChunk):
            state.inbox.append(message)
        elif isinstance(message, Credit):
            state.add_credit(message.num_chunks)
        elif isinstance(message, PlaybackUpdate):
            state.played_seconds = message.played_seconds
            state.played_at = self._clock()
            state.downstream_seconds = message.downstream_seconds
        elif isinstance(message, AbortRequest):
            self._close(state)

    def schedule(self) -> list[Candidate]:
        """Give the engine a slice of input, and return the next batch, which may be empty."""
        now = self._clock()
        input_seconds_left = INPUT_SLICE_SECONDS
        ready = []
        for state in list(self._requests.values()):
            if not state.has_credit:
                state.last_active_at = now
                continue
            try:
                may_take_input = state.budget_used <= 1 or state.stepped_since_input
                if input_seconds_left > 0 and may_take_input and self._can_take_input(state):
                    input_seconds_left -= self._process_input(state)
                    state.last_active_at = now
                can_step = self._engine.ready(state.id)
                if can_step or self._can_take_input(state):
                    state.last_active_at = now
                    ready.append(self._candidate(state, now, needs_input=not can_step))
                elif self._engine.waits_for_room(state.id):
                    state.last_active_at = now
                elif state.opened.input_open:
                    self._report_waiting_for_input(state)
            except Exception as error:
                self._fail(state, error)

        self._num_ready = len(ready)
        if not ready:
            return []
        batch_work_starves = now - self._last_batch_work_at > scheduler.BATCH_STARVATION_SECONDS
        return scheduler.select_batch(ready, self._stage.max_batch_size, batch_work_starves)

    def step(self, batch: list[Candidate], threads: int) -> None:
        """Run the batch that `schedule` returned, on at most `threads` cores."""
        head = self._requests[batch[0].key]
        if batch[0].needs_input:
            try:
                self._process_input(head)
            except Exception as error:
                self._fail(head, error)
            return

        states = {}
        for candidate in batch:
            state = self._requests[candidate.key]
            states[state.id] = state
        started_at = self._clock()
        cpu_before = time.process_time()
        try:
            with self._blame_for_crash(head):
                selected_ids = self._engine.select(list(states), threads)
                states = {id: states[id] for id in selected_ids}
                log.info("%s: batch of %d: %s", self._name, len(states), " ".join(states))
                output = self._engine.step(list(states))
            payloads = self._extract(output, states)
        except Exception as error:
            # The engine's state is now unknown, so the router starts each request over, isolated.
            for state in states.values():
                self._fail(state, error, in_batch=len(states) > 1)
            return

        now = self._clock()
        seconds = now - started_at
        cpu_seconds = time.process_time() - cpu_before
        if any(not state.request.live for state in states.values()):
            self._last_batch_work_at = now
        keys = [state.key for state in states.values()]
        self._send(StepStats(keys, seconds, cpu_seconds, self._num_ready - len(keys)))

        for id, state in states.items():
            state.stepped_since_input = True
            state.budget_used += seconds / len(states) / scheduler.STEP_BUDGET_SECONDS
            result = output.failed.get(id) or payloads.get(id)
            try:
                if isinstance(result, Exception):
                    raise result
                if result is not None or id in output.finished:
                    self._send_output(state, result or {}, output)
            except Exception as error:
                self._fail(state, error)

    # Opening and closing

    def _open(self, message: OpenRequest) -> None:
        context = Context(
            message.request,
            self._processor_args,
            abilities=self._engine.abilities,
            language_of=self._engine.language_after_change,
        )
        marks = [mark for mark in message.marks if mark != PAUSE_MARK]
        num_pauses = len(message.marks) - len(marks)
        state = _WorkerRequest(
            key=message.key,
            request=message.request,
            opened=message,
            context=context,
            isolated=message.isolated,
            last_active_at=self._clock(),
            num_sent=message.num_sent,
            audio_seconds=message.audio_seconds,
            num_pauses_sent=num_pauses,
            num_pauses_to_skip=num_pauses,
        )
        self._requests[message.key] = state
        engine_marks = []
        if self._engine.resume == "replay":
            state.marks_to_replay.extend(marks)
        else:
            engine_marks = [codec.decode({"mark": mark})["mark"] for mark in marks]
        try:
            with self._blame_for_crash(state):
                self._engine.open(Job(message.request, message.wanted, engine_marks, context.warn))
                context.set_locale(self._engine.language(message.request))
        except Exception as error:
            self._fail(state, error)

    def _close(self, state: _WorkerRequest) -> None:
        del self._requests[state.key]
        try:
            self._engine.drop(state.id)
        except Exception as error:
            details = traceback_for_log(error)
            log.error("%s: dropping request %s raised. %s", self._name, state.id, details)

    def _fail(self, state: _WorkerRequest, error: Exception, in_batch: bool = False) -> None:
        """Report a request's error and forget the request, or exit if the GPU is broken."""
        cuda_error = _sticky_cuda_error()
        if cuda_error:
            # As after any death, the requests go on in a new process, and the culprit is found.
            self._log_error(logging.ERROR, state, error)
            if state.isolated:
                self._send(RunningIsolated(state.key))
            raise SystemExit(f"{self._name}: its GPU context is broken: {cuda_error}")
        if not isinstance(error, OmniError):
            # After a failed batch each request is retried, and the one at fault is logged then.
            self._log_error(logging.INFO if in_batch else logging.ERROR, state, error)
        serialized = SerializedError.from_exception(self._name, error, self._secrets)
        self._send(RequestFailed(state.key, serialized, in_batch))
        self._close(state)

    def _log_error(self, level: int, state: _WorkerRequest, error: Exception) -> None:
        log.log(level, "%s: request %s raised. %s", self._name, state.id, traceback_for_log(error))

    def _fail_stuck_requests(self) -> None:
        """Fail the requests that have all their input, and that the engine never makes ready."""
        limit = self._pipeline.supervision.step_seconds
        for state in list(self._requests.values()):
            if state.input_ended and self._clock() - state.last_active_at > limit:
                self._fail(state, TimeoutError(f"no progress in {limit:g} s, with all its input"))

    @contextmanager
    def _blame_for_crash(self, state: _WorkerRequest) -> Iterator[None]:
        """If the request is isolated, tell the router that a crash in this block is its doing."""
        if not state.isolated:
            yield
            return
        self._send(RunningIsolated(state.key))
        try:
            yield
        finally:
            self._send(RunningIsolated(None))

    # Input

    def _can_take_input(self, state: _WorkerRequest) -> bool:
        if state.current_input is None:
            if not state.inbox:
                return False
            if not state.inbox[0].payload:  # An empty chunk, such as the end, needs no room.
                return True
        elif isinstance(state.next_payload, PendingPause):
            if not state.next_payload.announced:
                return True
            return state.has_credit and pauses.is_idle(self._engine, state.id)
        return self._engine.hungry(state.id)

    def _process_input(self, state: _WorkerRequest) -> float:
        """Give the engine one slice of a request's input, and return the seconds that this took."""
        num_taken_before = state.num_taken
        started_at = self._clock()
        state.stepped_since_input = False
        with self._blame_for_crash(state):
            self._advance_input(state)
            while self._clock() - started_at < INPUT_SLICE_SECONDS and self._can_take_input(state):
                self._advance_input(state)
        self._report_context(state)
        if state.num_taken != num_taken_before:
            self._send(InputAck(state.key, state.num_taken))
        seconds = self._clock() - started_at
        state.budget_used += seconds / scheduler.INPUT_BUDGET_SECONDS
        return seconds

    def _advance_input(self, state: _WorkerRequest) -> None:
        """Begin the next input chunk, or take the current chunk's next payload or pause."""
        if state.current_input is None:
            state.current_input = state.inbox.popleft()
            state.processor_outputs = self._inputs_of(state.current_input, state.context)
        elif isinstance(state.next_payload, PendingPause):
            if not state.next_payload.announced:
                state.next_payload.announced = True
                self._engine.before_pause(state.id)
                return
            self._send_pause(state, state.next_payload.seconds)
        else:
            assert state.next_payload is not None  # Or the chunk would have been completed.
            self._engine.add(state.id, state.next_payload)

        state.next_payload = next(state.processor_outputs, None)
        if state.next_payload is None:
            if state.current_input.finish_reason is not None:
                self._engine.end(state.id)
                state.input_ended = True
            state.num_taken = state.current_input.seq + 1
            state.current_input = None

    def _inputs_of(self, message: InputChunk, context: Context) -> Iterator[Payload | PendingPause]:
        """Yield the engine's payloads for one input chunk, and the pauses between them."""
        if not message.pause or self._processor_sees_pauses:
            for payload in self._run_processor(message, context):
                if self._processor and pauses.is_pause_for_runtime(payload, self._engine):
                    yield from pauses.split_pause(payload["pause"])
                else:
                    yield payload
        yield from pauses.split_pause(message.pause)

    def _run_processor(self, message: InputChunk, context: Context) -> Iterator[Payload]:
        payload = codec.decode(message.payload)
        if self._processor is None:
            if payload:
                yield payload
            return
        is_last = message.finish_reason is not None
        chunk = Chunk(payload, is_last, message.finish_reason, message.pause)
        for processed in self._processor(chunk, context) or ():
            if not isinstance(processed, dict):
                kind = type(processed).__name__
                raise PayloadError(f"its processor must yield dicts, not {kind}")
            yield processed

    def _report_waiting_for_input(self, state: _WorkerRequest) -> None:
        is_news = state.num_taken_reported_waiting < state.num_taken
        if is_news and not state.input_ended and self._engine.hungry(state.id):
            state.num_taken_reported_waiting = state.num_taken
            self._send(WaitingForInput(state.key, state.num_taken))

    def _report_context(self, state: _WorkerRequest) -> None:
        """Send the router whatever the processor or the engine has added to the `Context`."""
        context = state.context
        summary = (len(context.warnings), context.silence)
        if summary != state.context_reported:
            state.context_reported = summary
            self._send(ContextUpdate(state.key, list(context.warnings), context.silence))
        start = state.num_spoken_reported
        if len(context.spoken) > start:
            state.num_spoken_reported = len(context.spoken)
            self._send(SpokenUpdate(state.key, start, context.spoken[start:]))

    # Ranking

    def _candidate(self, state: _WorkerRequest, now: float, needs_input: bool) -> Candidate:
        request = state.request
        order = state.opened.arrival_order
        over_budget = False
        text_only = False
        if self._pipeline.scheduler == "fifo":
            slack = scheduler.TEXT_SLACK  # With equal slacks, the order of arrival decides.
        else:
            over_budget = state.budget_used > 1
            is_asr = self._stage.output == "transcript"
            text_only = request.live and not state.opened.has_audio and not is_asr
            if text_only:
                slack = scheduler.FIRST_TOKEN_SLACK
                if state.num_sent or over_budget:
                    slack = scheduler.TEXT_SLACK
                max_tokens = request.sampling.get("max_tokens", self._stage.sampling.max_tokens)
                order = scheduler.text_reply_order(order, state.num_sent, max_tokens)
            else:
                slack = self._slack(state, now)
                if over_budget:
                    slack = max(slack, scheduler.EXPENSIVE_SLACK)
        return Candidate(
            slack,
            order,
            state.key,
            state.isolated,
            request.live,
            over_budget,
            text_only,
            needs_input,
        )

    def _slack(self, state: _WorkerRequest, now: float) -> float:
        """The slack of any request but a live text-only reply."""
        request = state.request
        if not request.live:
            return scheduler.BATCH_SLACK
        if scheduler.is_long_transcription(self._stage.output, state.num_sent):
            return scheduler.WELL_AHEAD_SLACK
        if not state.opened.has_audio:  # It is an utterance to transcribe.
            return scheduler.FIRST_AUDIO_SLACK

        is_last_stage = self._stage.output == "audio"
        if is_last_stage or len(state.uncredited_sizes) > BACKLOG_CHUNKS:
            lead = 0.0
        elif state.audio_seconds:
            lead = scheduler.TALKER_LEAD_SECONDS
        else:
            lead = scheduler.SENTENCE_LEAD_SECONDS

        played = state.played_seconds
        if played is not None:
            played += (now - state.played_at) * request.speed
        elif is_last_stage and state.audio_seconds:
            played = 0.0  # Its first chunk is still on the way to the router.
        produced = max(state.downstream_seconds, state.audio_seconds)
        return scheduler.stream_slack(played, produced, request.speed, lead)

    # Output

    def _extract(
        self, output: Output, states: Mapping[str, _WorkerRequest]
    ) -> Mapping[str, Payload | PayloadError]:
        """Cut a step's output into each request's payload, as the engine declared its fields."""
        check_output(output, states)
        if not output.ids:
            return {}
        fields = self._emitted_fields if output.emitted else self._declared_fields
        first = {id for id, state in states.items() if state.is_at_first_chunk}
        wanted = {id: state.opened.wanted for id, state in states.items()}
        return extract(
            self._name, fields, output.ids, output.fields, output.rows, first=first, wanted=wanted
        )

    def _send_output(self, state: _WorkerRequest, payload: Payload, output: Output) -> None:
        chunk = self._output_chunk(state, payload, output)
        state.sample_rate = payload.get("sample_rate", state.sample_rate)
        finish_reason = chunk.finish_reason
        if state.marks_to_replay:
            expected_mark = state.marks_to_replay.popleft()
            ends_early = finish_reason and state.marks_to_replay
            if chunk.mark != expected_mark or ends_early:
                raise RuntimeError("it was interrupted, and its replay differs from what was sent")
            if finish_reason is None:
                return
            chunk = OutputChunk(state.key, {}, finish_reason)  # Only the end is new.

        self._send_chunk(state, chunk)
        # Where chunks stand for speech, one that stands for none is no progress for the client.
        measures_speech = state.id in output.seconds or self._stage.output == "audio"
        if chunk.audio_seconds or not measures_speech:
            state.budget_used = 0.0
        state.isolated = False
        if finish_reason is not None:
            self._close(state)

    def _send_pause(self, state: _WorkerRequest, seconds: float) -> None:
        """Pass a pause on to the next stage, or as silence to the client."""
        if state.num_pauses_to_skip:
            state.num_pauses_to_skip -= 1
            return
        chunk = OutputChunk(state.key, {}, None, audio_seconds=seconds, mark=PAUSE_MARK)
        if self._stage.output == "audio":
            chunk.payload = codec.encode(pauses.silence(seconds, state.sample_rate))
        else:
            chunk.pause = seconds
        self._send_chunk(state, chunk)
        state.num_pauses_sent += 1
        state.budget_used = 0.0

    def _send_chunk(self, state: _WorkerRequest, chunk: OutputChunk) -> None:
        self._report_context(state)
        self._send(chunk)
        size = sum(map(len, chunk.payload.values()))
        state.uncredited_sizes.append(size)
        state.uncredited_bytes += size
        state.num_sent += 1
        state.audio_seconds += chunk.audio_seconds

    def _output_chunk(self, state: _WorkerRequest, payload: Payload, output: Output) -> OutputChunk:
        """Encode a request's payload, with its length in speech and the mark to resume from."""
        check_chunk(payload, self._stage.output)
        chunk = OutputChunk(state.key, codec.encode(payload), output.finished.get(state.id))
        seconds = output.seconds.get(state.id, 0.0)
        if payload and self._stage.output == "audio":
            seconds = len(payload.get("audio", ())) / payload.get("sample_rate", 1)
        chunk.audio_seconds = float(seconds)  # A NumPy scalar could not be encoded.

        if self._engine.resume == "replay":
            chunk.mark = b"".join(zlib.crc32(data).to_bytes(4) for data in chunk.payload.values())
        elif self._engine.resume == "marks":
            chunk.mark = codec.encode({"mark": output.marks.get(state.id)})["mark"]
            # A processor has state of its own, which only all of the input can rebuild.
            if state.id in output.resting and self._processor is None:
                chunk.checkpoint_seq = state.num_taken
        return chunk


def _sticky_cuda_error() -> RuntimeError | None:
    """The error that has broken the GPU for every request, if one has.

    After an illegal access or a failed assert, every CUDA call fails until the process ends.
    """
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    try:
        for device in range(torch.cuda.device_count()):
            if torch.cuda.memory_reserved(device):  # Asking any other would open a context on it.
                torch.cuda.synchronize(device)
    except RuntimeError as error:
        return error
    return None
