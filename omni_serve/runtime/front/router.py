"""The orchestrator's logic: moves each request's chunks between stages and ends it exactly once.

It does no I/O and decodes no payload. Messages come in through `handle` and leave through stations.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from omni_serve.config.schema import Pipeline
from omni_serve.errors import InvalidRequest, OmniError, Overloaded, StageError, Unavailable
from omni_serve.pipeline.routes import CALLER_READS, Hop
from omni_serve.runtime import messages as m
from omni_serve.runtime.front.admission import Admission
from omni_serve.runtime.observe.monitor import Monitor
from omni_serve.runtime.request_state import Caller, Leg, RequestState, Station
from omni_serve.runtime.scheduler import NEWCOMER, is_long_upload
from omni_serve.types.request import Request

MEASURE_EVERY_SECONDS = 30.0
"""Of a long stream's audio. Others are measured as they end."""


class Router:
    def __init__(
        self,
        pipeline: Pipeline,
        monitor: Monitor,
        cores: int | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._pipeline, self.monitor, self._clock = pipeline, monitor, clock
        self.admission = Admission(pipeline, cores)
        self.stations: dict[str, list[Station]] = {name: [] for name in pipeline.stages}
        self.flights: dict[str, RequestState] = {}
        self._legs: dict[int, Leg] = {}
        self._load: Counter[int] = Counter()
        self._working: dict[int, int | None] = {}
        self._letting_in = False
        self._numbers = itertools.count(1)

    def submit(
        self,
        request: Request,
        route: Sequence[Hop],
        prompt: Sequence[dict[str, bytes]],
        caller: Caller,
        on_taken: Callable[[int], None] | None = None,
        preparing: bool = False,
    ) -> RequestState:
        """Accept a request, or raise without keeping anything of it.

        With `on_taken`, its input comes by `write` instead of as `prompt`.
        """
        now = self._clock()
        flight = RequestState(request, caller, next(self._numbers), now, preparing=preparing)
        flight.on_taken, flight.asked_at, flight.wrote_at = on_taken, now, now
        flight.branch = next((hop.stage for hop in route if hop.output == "audio"), "")
        legs: dict[str | None, Leg] = {}
        for hop in route:
            leg = legs[hop.stage] = Leg(flight, hop, legs.get(hop.source))
            if leg.source:
                leg.source.readers.append(leg)
        flight.legs = list(legs.values())
        self._check(flight, route)
        self._hold(flight, prompt, last=not flight.writing)
        self.flights[request.id] = flight
        self._offer(flight)
        return flight

    def write(
        self, flight: RequestState, chunks: Sequence[dict[str, bytes]], last: bool = False
    ) -> None:
        """More input for a request that is `writing`. No chunks say that the writer is there."""
        flight.wrote_at = self._clock()
        if flight.drained:
            flight.resume(flight.wrote_at)
        try:
            self._hold(flight, chunks, last)
        except Overloaded as error:
            self.monitor.refused.inc()
            self.end(flight, error=error)
        else:
            self._offer(flight)

    def release(self, flight: RequestState, request: Request) -> None:
        """Let a request that was submitted `preparing` go on, now that it is complete."""
        flight.request, flight.preparing = request, False
        if flight.began_at is not None:
            self._begin(flight)

    def read(self, flight: RequestState, output: str) -> None:
        """The caller has taken one chunk."""
        flight.unread, flight.read_at = flight.unread - 1, self._clock()
        for leg in flight.legs:
            if leg.hop.output == output:
                leg.read += 1
                self._credit(leg)

    def end(
        self, flight: RequestState, finish_reason: str | None = None, error: OmniError | None = None
    ) -> None:
        """The only way out for a request. With neither reason nor error, it is cancelled."""
        if self.flights.get(flight.request.id) is not flight:
            return
        del self.flights[flight.request.id]
        flight.on_taken, flight.unsent = None, []
        makes_room = flight.listening and self.admission.leave(flight, bool(finish_reason))
        for leg in flight.legs:
            if leg.station:
                leg.station.send(m.Drop(leg.key))
            self._detach(leg)
            leg.inputs.clear()
            leg.readers.clear()
        flight.legs = []
        outcome = "done" if finish_reason else "failed" if error else "cancelled"
        self.monitor.ended(flight, outcome, self._clock())
        flight.caller.end(finish_reason, error)
        if makes_room:
            self._let_in()

    def tick(self) -> None:
        """Call it a few times a second."""
        now, limit = self._clock(), self._pipeline.limits.slow_client_seconds
        patience = self._pipeline.supervision.restart_seconds
        for flight in [flight for flight in self.flights.values() if flight.request.live]:
            for leg in flight.legs:
                if leg.parked_at is not None and now - leg.parked_at > patience:
                    reason = f"{self._why(leg.hop.stage)}, and is not back after {patience:g} s"
                    self.end(flight, error=Unavailable(reason))
            if flight.unread and now - flight.read_at > limit:
                reason = f"nothing was read for {limit:g} s (limits.slow_client_seconds)"
                self.end(flight, error=Overloaded(reason))
        for flight in [flight for flight in self.flights.values() if flight.paused(now)]:
            self.admission.rest(flight)
            if now - max(flight.wrote_at, flight.dry_at) > limit:
                reason = f"no text came for {limit:g} s (limits.slow_client_seconds)"
                self.end(flight, error=InvalidRequest(reason, "input"))
        self._let_in()
        for flight in self.admission.overdue(now):
            self.end(flight, error=self.admission.refusal(flight))
            self.monitor.refused.inc()

    def handle(self, station: Station, message: m.Report) -> None:
        if isinstance(message, m.Working):
            self._working[station.slot] = message.key
        elif isinstance(message, m.Stepped):
            self._stepped(station, message)
        elif (leg := self._legs.get(message.key)) is None:
            return  # it ended while the message was on its way
        elif isinstance(message, m.Emit):
            self._emitted(leg, message)
        elif isinstance(message, m.Noted):
            leg.flight.silence = max(leg.flight.silence, message.silence)
            leg.flight.caller.warn(message.warnings)
        elif isinstance(message, m.Spoken):
            # A new attempt repeats the pieces of the one before, and so writes over them.
            pieces = leg.flight.spoken.setdefault(leg.hop.stage, [])
            pieces[message.start : message.start + len(message.pieces)] = message.pieces
        elif isinstance(message, m.Took):
            leg.taken = max(leg.taken, message.chunks)
            self._credit(leg.source)
            if leg.source is None and leg.flight.on_taken:
                leg.flight.on_taken(leg.taken)
        elif isinstance(message, m.Idle):
            self._idled(leg, message.chunks)
        else:
            self._detach(leg)
            if message.in_batch and leg.can_resume:
                leg.alone = True
                self._place(leg)
            else:
                self.end(leg.flight, error=message.failure.error())

    def arrived(self, station: Station) -> None:
        """A station has become ready: give it what was waiting."""
        for leg in self._legs_at(station.name):
            if leg.station is None:
                self._place(leg)

    def lost(self, station: Station) -> bool:
        """A station has died. Move or fail its requests, and say whether one of them killed it."""
        culprit = self._legs.get(self._working.pop(station.slot, None) or 0)
        for leg in self._legs_at(station.name):
            if leg.station is station:
                self._detach(leg)
                leg.alone = True
                leg.strikes += leg is culprit
        guilty = culprit is not None and culprit.strikes > 1
        for leg in self._legs_at(station.name):
            if leg.station is not None:
                continue
            if guilty and leg is culprit:
                cause = f"{station.error} each time that it ran this request"
                self.end(leg.flight, error=StageError(cause))
            elif not leg.can_resume or self._gone(station.name):
                self.end(leg.flight, error=StageError(str(station.error)))
            else:
                self._place(leg)
        return guilty

    def _check(self, flight: RequestState, route: Sequence[Hop]) -> None:
        m.check_sendable(flight.request)
        if flight.request.id in self.flights:
            raise InvalidRequest(f"request {flight.request.id} is already running", "request_id")
        for hop in route:
            if self._gone(hop.stage):
                raise Unavailable(self._why(hop.stage))
        limit = self._pipeline.limits.max_requests
        if len(self.flights) >= limit:
            raise Overloaded(f"{limit} requests are running already (limits.max_requests)")

    def _hold(self, flight: RequestState, chunks: Sequence[dict[str, bytes]], last: bool) -> None:
        """Input waits here for admission, so the line is entered by the first of it."""
        waits, flight.on_taken = bool(flight.unsent), None if last else flight.on_taken
        for number, payload in enumerate(chunks, 1):
            reason = "stop" if last and number == len(chunks) else None
            flight.unsent.append(m.Feed(0, flight.written, payload, reason))
            flight.written += 1
            if flight.request.verbatim and "text" in payload:
                flight.size += len(payload["text"]) - 1
        if chunks and not waits and not self.admission.lets(flight):
            self.admission.enter(flight, self._clock())

    def _offer(self, flight: RequestState) -> None:
        if flight.unsent and self.admission.lets(flight):
            self._feed(flight)
        elif flight.unsent:
            self._let_in()

    def _let_in(self) -> None:
        if self._letting_in:  # a queue that fails as it begins would recurse through `end`
            return
        self._letting_in = True
        try:
            while flight := self.admission.next(self._clock()):
                flight.served_at = self._clock()
                self._feed(flight)
        finally:
            self._letting_in = False

    def _feed(self, flight: RequestState) -> None:
        entry, feeds, flight.unsent = flight.legs[0], flight.unsent, []
        if entry.finish_reason is not None:
            return
        entry.inputs += feeds
        if flight.began_at is None:
            return self._begin(flight)
        if flight.dry_at < self._clock() + NEWCOMER:
            for leg in flight.legs:
                self._send_due(leg)
        _send_feeds(entry, feeds)

    def _idled(self, leg: Leg, chunks: int) -> None:
        flight, now = leg.flight, self._clock()
        leg.idle_after = max(leg.idle_after, chunks)
        # A quick writer's next chunk is always on its way to the first stage.
        if flight.writing and all(o.drained for o in flight.legs if o.source or o is not leg):
            flight.resume(now)
        if flight.paused(now):
            self.admission.rest(flight)
            self._let_in()

    def _begin(self, flight: RequestState) -> None:
        flight.began_at = self._clock()
        for leg in flight.legs:
            if self._gone(leg.hop.stage):
                self.end(flight, error=StageError(self._why(leg.hop.stage)))
                return
            self._place(leg)

    def _place(self, leg: Leg) -> None:
        """Open a new attempt at the least loaded replica. If none is ready, `arrived` will."""
        if leg.flight.preparing:
            return
        ready = [s for s in self.stations[leg.hop.stage] if s.state == "ready"]
        if not ready:
            leg.parked_at = self._clock() if leg.parked_at is None else leg.parked_at
            return
        leg.parked_at = None
        station = leg.station = min(ready, key=lambda s: self._load[s.slot])
        key, flight = next(self._numbers), leg.flight
        leg.key, self._legs[key] = key, leg
        self._load[station.slot] += 1
        opened = m.Open(key, flight.request, leg.hop.wanted, flight.order, flight.heard)
        opened.sent, opened.marks, opened.seconds = leg.sent, list(leg.marks), leg.seconds
        opened.alone, opened.writing = leg.alone, flight.writing
        station.send(opened)
        self._send_due(leg)
        _send_feeds(leg, leg.inputs)

    def _detach(self, leg: Leg) -> None:
        if leg.station:
            self._load[leg.station.slot] -= 1
            del self._legs[leg.key]
            leg.station = None

    def _emitted(self, leg: Leg, emit: m.Emit) -> None:
        flight, now = leg.flight, self._clock()
        for reader in leg.readers:
            if reader.finish_reason is None:
                payload = {k: v for k, v in emit.payload.items() if k in reader.hop.needs}
                reader.inputs.append(m.Feed(reader.key, leg.sent, payload, emit.finish_reason))
                if reader.station:
                    reader.station.send(reader.inputs[-1])
        leg.record(emit)
        if output := leg.hop.output:
            if output == "audio" and emit.seconds:
                flight.play(emit.seconds, now)
                if flight.listening and flight.speech - leg.measured > MEASURE_EVERY_SECONDS:
                    self.admission.measure(flight)
            if not flight.unread:
                flight.read_at = now
            flight.unread += 1
            reads = CALLER_READS[output]
            flight.caller.deliver(output, {k: v for k, v in emit.payload.items() if k in reads})
        if emit.finish_reason is not None:
            self._detach(leg)
            self._credit(leg.source)
            if all(other.finish_reason for other in flight.legs if other.hop.output):
                self.end(flight, flight.finish_reason)
        self._credit(leg)
        if emit.seconds:
            for other in flight.legs:
                self._send_due(other)

    def _credit(self, leg: Leg | None) -> None:
        if leg is None or leg.station is None:
            return
        taken = [reader.taken for reader in leg.readers if reader.finish_reason is None]
        chunks = min([leg.read if leg.hop.output else leg.sent, *taken])
        if chunks > leg.credited:
            leg.credited = chunks
            leg.station.send(m.Credit(leg.key, chunks))

    def _send_due(self, leg: Leg) -> None:
        if leg.station and leg.flight.listening and (leg.covered() or leg.flight.seconds):
            leg.station.send(m.Due(leg.key, leg.flight.played(self._clock()), leg.covered()))

    def _stepped(self, station: Station, step: m.Stepped) -> None:
        legs = [self._legs[key] for key in step.keys if key in self._legs]
        share = step.seconds / len(step.keys)
        if any(leg.flight.listening for leg in legs):
            self.admission.stepped(station.name, share)
        for leg in legs:
            # A long upload yields to every listener, so its cost says nothing of how many fit.
            if not is_long_upload(leg.hop.output, leg.sent):
                leg.busy += share
                leg.cpu += step.cpu_seconds / len(step.keys)
        self.monitor.stepped(station, step, [leg.flight for leg in legs], self._clock())

    def _legs_at(self, stage: str) -> list[Leg]:
        legs = (leg for f in self.flights.values() if f.began_at is not None for leg in f.legs)
        return [leg for leg in legs if leg.hop.stage == stage and leg.finish_reason is None]

    def _why(self, stage: str) -> str:
        return next((str(s.error) for s in self.stations[stage]), f"stage {stage!r} is not running")

    def _gone(self, stage: str) -> bool:
        return all(station.state == "failed" for station in self.stations[stage])


def _send_feeds(leg: Leg, feeds: Iterable[m.Feed]) -> None:
    if leg.station:
        for feed in feeds:
            leg.station.send(m.Feed(leg.key, feed.seq, feed.payload, feed.finish_reason))
