"""A stage's logic: messages in, engine calls, messages out. No socket and no process."""

import logging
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
from omni_serve.runtime import messages as m
from omni_serve.runtime import scheduler
from omni_serve.runtime.observe.quiet import traced
from omni_serve.runtime.scheduler import Candidate
from omni_serve.runtime.stage.device import device_fault
from omni_serve.runtime.stage.outputs import check_chunk, check_output

log = logging.getLogger("omni_serve.stage")

WINDOW_CHUNKS = 256
WINDOW_BYTES = 1 << 20
"""A request pauses while this much of its output is unread."""
FEED_SECONDS = 0.005
"""Input is taken in between steps for this long. What is left waits for its request's turn."""


@dataclass
class _Task:
    opened: m.Open
    context: Context
    sent: int
    seconds: float
    alone: bool
    idle_since: float
    to_replay: deque[bytes]
    inbox: deque[m.Feed] = field(default_factory=deque)
    feeding: m.Feed | None = None
    payloads: Iterator[Payload] = field(default_factory=lambda: iter(()))
    upcoming: Payload | None = None
    taken: int = 0
    idle_after: int = 0
    ended: bool = False
    unread: deque[int] = field(default_factory=deque)
    unread_bytes: int = 0
    played: float | None = None
    played_at: float = 0.0
    covered: float = 0.0
    labour: float = 0.0
    """The work that it has had since its last result, where 1 is as much as anyone waits for."""
    noted: tuple[int, float] = (0, 0.0)
    num_spoken_reported: int = 0
    stepped: bool = False
    """Since it was last fed. A step earns a slice of input, however great its labour."""

    @property
    def id(self) -> str:
        return self.opened.request.id

    @property
    def has_credit(self) -> bool:
        return len(self.unread) < WINDOW_CHUNKS and self.unread_bytes < WINDOW_BYTES


class Worker:
    def __init__(
        self,
        name: str,
        pipeline: Pipeline,
        engine: Engine,
        processor: Processor | None,
        send: Callable[[m.Message], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._name, self._pipeline, self._stage = name, pipeline, pipeline.stages[name]
        self._engine, self._processor, self._send, self._clock = engine, processor, send, clock
        self._declared = engine.declare(self._stage)
        self._as_emitted = {name: per_request(f.when) for name, f in self._declared.items()}
        self._args = processor and declaration_of(processor).args.model_validate(
            self._stage.input.processor_args
        )
        self._tasks: dict[int, _Task] = {}
        self._ready = 0
        self._batch_served_at = clock()

    def handle(self, message: m.ToStage) -> None:
        if isinstance(message, m.Open):
            self._open(message)
        elif isinstance(message, m.Ping):
            self._fail_stuck()
            self._send(m.Pong())
        elif isinstance(message, m.Configure) or (task := self._tasks.get(message.key)) is None:
            return  # it ended here while the message was on its way
        elif isinstance(message, m.Feed):
            task.inbox.append(message)
        elif isinstance(message, m.Credit):
            while task.unread and task.sent - len(task.unread) < message.chunks:
                task.unread_bytes -= task.unread.popleft()
        elif isinstance(message, m.Due):
            task.played, task.covered = message.played, message.covered
            task.played_at = self._clock()
        else:
            self._close(task)

    def plan(self) -> list[Candidate]:
        """Feed the engine what it can take, and return the next batch: empty if there is none."""
        now, ready, spare = self._clock(), [], FEED_SECONDS
        for key, task in list(self._tasks.items()):
            if not task.has_credit:
                task.idle_since = now
                continue
            try:
                if spare > 0 and (task.labour <= 1 or task.stepped) and self._can_feed(task):
                    spare -= self._feed(task)
                    task.idle_since = now
                if (steps := self._engine.ready(task.id)) or self._can_feed(task):
                    task.idle_since = now
                    ready.append(self._candidate(key, task, now)._replace(feeds=not steps))
                elif self._engine.waits_for_room(task.id):
                    task.idle_since = now
                elif task.opened.writing:
                    self._report_idle(task)
            except Exception as error:
                self._fail(task, error)
        self._ready = len(ready)
        starving = now - self._batch_served_at > scheduler.STARVING_AFTER
        return scheduler.choose(ready, self._stage.max_batch_size, starving) if ready else []

    def step(self, batch: list[Candidate], threads: int) -> None:
        if batch[0].feeds:
            task = self._tasks[batch[0].key]
            try:
                self._feed(task)
            except Exception as error:
                self._fail(task, error)
            return
        tasks = {self._tasks[c.key].id: self._tasks[c.key] for c in batch}
        started, cpu = self._clock(), time.process_time()
        try:
            with self._accountable(self._tasks[batch[0].key]):
                tasks = {id: tasks[id] for id in self._engine.select(list(tasks), threads)}
                log.info("%s: batch of %d: %s", self._name, len(tasks), " ".join(tasks))
                output = self._engine.step(list(tasks))
            payloads = self._extract(output, tasks)
        except Exception as error:
            # The engine's state is now unknown, so each request starts over, alone.
            for task in tasks.values():
                self._fail(task, error, in_batch=len(tasks) > 1)
            return
        now, keys = self._clock(), [task.opened.key for task in tasks.values()]
        if any(not task.opened.request.live for task in tasks.values()):
            self._batch_served_at = now
        cpu = time.process_time() - cpu
        self._send(m.Stepped(keys, now - started, cpu, self._ready - len(keys)))
        for id, task in tasks.items():
            task.stepped = True
            task.labour += (now - started) / len(tasks) / scheduler.PATIENCE_SECONDS
            problem = output.failed.get(id) or payloads.get(id)
            try:
                if isinstance(problem, Exception):
                    raise problem
                if problem is not None or id in output.finished:
                    self._emit(task, problem, output)
            except Exception as error:
                self._fail(task, error)

    def _open(self, opened: m.Open) -> None:
        replays = self._engine.resume == "replay"
        context = Context(opened.request, self._args, abilities=self._engine.abilities)
        context.language_of = self._engine.language_after_change
        to_replay = deque(opened.marks if replays else ())
        task = _Task(
            opened, context, opened.sent, opened.seconds, opened.alone, self._clock(), to_replay
        )
        self._tasks[opened.key] = task
        marks = [] if replays else [codec.decode({"": mark})[""] for mark in opened.marks]
        try:
            with self._accountable(task):
                self._engine.open(Job(opened.request, opened.wanted, marks, context.warn))
                context.language = self._engine.language(opened.request)
        except Exception as error:
            self._fail(task, error)

    def _can_feed(self, task: _Task) -> bool:
        """Input goes in only while the engine is hungry: what is queued holds the source back."""
        if task.feeding is None and not (task.inbox and task.inbox[0].payload):
            return bool(task.inbox)
        return self._engine.hungry(task.id)

    def _report_idle(self, task: _Task) -> None:
        if task.idle_after < task.taken and not task.ended and self._engine.hungry(task.id):
            task.idle_after = task.taken
            self._send(m.Idle(task.opened.key, task.taken))

    def _feed(self, task: _Task) -> float:
        """One slice of input. Returns the seconds that it took."""
        taken, started, task.stepped = task.taken, self._clock(), False
        with self._accountable(task):
            self._feed_one(task)
            while self._clock() - started < FEED_SECONDS and self._can_feed(task):
                self._feed_one(task)
        self._note(task)
        if task.taken != taken:
            self._send(m.Took(task.opened.key, task.taken))
        seconds = self._clock() - started
        task.labour += seconds / scheduler.FEED_PATIENCE_SECONDS
        return seconds

    def _note(self, task: _Task) -> None:
        context = task.context
        if (noted := (len(context.warnings), context.silence)) != task.noted:
            task.noted = noted
            self._send(m.Noted(task.opened.key, list(context.warnings), context.silence))
        start = task.num_spoken_reported
        if len(context.spoken) > start:
            task.num_spoken_reported = len(context.spoken)
            self._send(m.Spoken(task.opened.key, start, context.spoken[start:]))

    def _feed_one(self, task: _Task) -> None:
        if task.feeding is None:
            task.feeding = task.inbox.popleft()
            task.payloads = self._process(task.feeding, task.context)
        else:
            assert task.upcoming is not None
            self._engine.add(task.id, task.upcoming)
        task.upcoming = next(task.payloads, None)
        if task.upcoming is None:
            if task.feeding.finish_reason is not None:
                self._engine.end(task.id)
                task.ended = True
            task.taken, task.feeding = task.feeding.seq + 1, None

    def _process(self, feed: m.Feed, context: Context) -> Iterator[Payload]:
        payload = codec.decode(feed.payload)
        if self._processor is None:
            if payload:
                yield payload
            return
        chunk = Chunk(payload, feed.finish_reason is not None, feed.finish_reason)
        for made in self._processor(chunk, context) or ():
            if not isinstance(made, dict):
                raise PayloadError(f"its processor must yield dicts, not {type(made).__name__}")
            yield made

    def _candidate(self, key: int, task: _Task, now: float) -> Candidate:
        request, heard, order = task.opened.request, task.opened.heard, task.opened.order
        if self._pipeline.scheduler == "fifo":
            return Candidate(scheduler.READER, order, key, task.alone, request.live)
        slack, laborious = self._slack(task, now), task.labour > 1
        reads = request.live and not heard and self._stage.output != "transcript"
        if reads:
            slack = scheduler.READER if task.sent or laborious else scheduler.NEW_READER
            limit = request.sampling.get("max_tokens", self._stage.sampling.max_tokens)
            order = scheduler.reader_order(order, task.sent, limit)
        elif laborious:
            slack = max(slack, scheduler.LABORIOUS)
        return Candidate(slack, order, key, task.alone, request.live, laborious, not reads)

    def _slack(self, task: _Task, now: float) -> float:
        request = task.opened.request
        if not request.live:
            return scheduler.BATCH
        if scheduler.is_long_upload(self._stage.output, task.sent):
            return scheduler.WELL_AHEAD
        if not task.opened.heard:
            return scheduler.NEWCOMER
        if self._stage.output == "audio" or len(task.unread) > 2:
            lead = 0.0  # with a backlog, it is the next stage that has to hurry
        else:
            lead = scheduler.TALKING_LEAD if task.seconds else scheduler.WRITING_LEAD
        played = task.played
        if played is not None:
            played += (now - task.played_at) * request.speed
        elif self._stage.output == "audio" and task.seconds:
            played = 0.0  # its first chunk is still on the way
        covered = max(task.covered, task.seconds)
        return scheduler.listener_slack(played, covered, request.speed, lead)

    def _extract(
        self, output: Output, tasks: Mapping[str, _Task]
    ) -> Mapping[str, Payload | PayloadError]:
        check_output(output, tasks)
        if not output.ids:
            return {}
        return extract(
            self._name,
            self._as_emitted if output.emitted else self._declared,
            output.ids,
            output.fields,
            output.rows,
            first={id for id, task in tasks.items() if task.sent == len(task.to_replay)},
            wanted={id: task.opened.wanted for id, task in tasks.items()},
        )

    def _emit(self, task: _Task, payload: Payload | None, output: Output) -> None:
        reason = output.finished.get(task.id)
        check_chunk(payload or {}, self._stage.output)
        emit = m.Emit(task.opened.key, codec.encode(payload or {}), reason)
        emit.seconds = float(output.seconds.get(task.id, 0.0))  # the wire takes no NumPy scalar
        if payload and self._stage.output == "audio":
            emit.seconds = float(len(payload.get("audio", ())) / payload.get("sample_rate", 1))
        if self._engine.resume == "replay":
            emit.mark = b"".join(zlib.crc32(data).to_bytes(4) for data in emit.payload.values())
        elif self._engine.resume == "marks":
            emit.mark = codec.encode({"mark": output.marks.get(task.id)})["mark"]
            if task.id in output.resting and self._processor is None:
                emit.rest = task.taken
        if task.to_replay:
            if task.to_replay.popleft() != emit.mark or (reason and task.to_replay):
                raise RuntimeError("it was interrupted, and its replay differs from what was sent")
            if reason is None:
                return
            emit = m.Emit(task.opened.key, {}, reason)
        self._note(task)
        self._send(emit)
        if emit.seconds or not (task.id in output.seconds or self._stage.output == "audio"):
            task.labour = 0.0
        size = sum(map(len, emit.payload.values()))
        task.unread.append(size)
        task.unread_bytes += size
        task.sent, task.seconds, task.alone = task.sent + 1, task.seconds + emit.seconds, False
        if reason is not None:
            self._close(task)

    def _fail_stuck(self) -> None:
        limit = self._pipeline.supervision.step_seconds
        for task in list(self._tasks.values()):
            if task.ended and self._clock() - task.idle_since > limit:
                self._fail(task, TimeoutError(f"no progress in {limit:g} s, with all its input"))

    def _fail(self, task: _Task, error: Exception, in_batch: bool = False) -> None:
        if fault := device_fault():
            # As after any death, the requests go on in a new process, and a culprit is found.
            log.error("%s: request %s raised. %s", self._name, task.id, traced(error))
            if task.alone:
                self._send(m.Working(task.opened.key))
            raise SystemExit(f"{self._name}: its GPU context is broken: {fault}")
        if not isinstance(error, OmniError):
            level = logging.INFO if in_batch else logging.ERROR
            log.log(level, "%s: request %s raised. %s", self._name, task.id, traced(error))
        self._send(m.Failed(task.opened.key, m.Failure.of(self._name, error), in_batch))
        self._close(task)

    def _close(self, task: _Task) -> None:
        del self._tasks[task.opened.key]
        try:
            self._engine.drop(task.id)
        except Exception as error:
            log.error("%s: dropping request %s raised. %s", self._name, task.id, traced(error))

    @contextmanager
    def _accountable(self, task: _Task) -> Iterator[None]:
        if not task.alone:
            yield
            return
        self._send(m.Working(task.opened.key))
        try:
            yield
        finally:
            self._send(m.Working(None))
