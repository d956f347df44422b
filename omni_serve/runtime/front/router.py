"""The orchestrator's logic: moves each request's chunks between stages and ends it exactly once.

It does no I/O and decodes no payload. Messages come in through `handle` and leave through stations.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec

from omni_serve.errors import InvalidRequest, OmniError, Overloaded, StageError, Unavailable
from omni_serve.runtime import messages as m
from omni_serve.runtime.flight import Caller, Flight, Leg, Station
from omni_serve.runtime.front.admission import Admission
from omni_serve.runtime.observe.monitor import Monitor
from omni_serve.runtime.routes import CALLER_READS, Hop
from omni_serve.runtime.scheduler import is_long_upload
from omni_serve.types.request import Request
from omni_serve.types.schema import Pipeline

_REQUEST_FIELDS = msgspec.structs.fields(Request)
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
        self.flights: dict[str, Flight] = {}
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
    ) -> Flight:
        """Accept a request, or raise without keeping anything of it."""
        now = self._clock()
        flight = Flight(request, caller, next(self._numbers), now)
        flight.branch = next((hop.stage for hop in route if hop.output == "audio"), "")
        legs: dict[str | None, Leg] = {}
        for hop in route:
            leg = legs[hop.stage] = Leg(flight, hop, legs.get(hop.source))
            if leg.source:
                leg.source.readers.append(leg)
        flight.legs = list(legs.values())
        for seq, payload in enumerate(prompt):
            reason = "stop" if seq == len(prompt) - 1 else None
            flight.legs[0].inputs.append(m.Feed(0, seq, payload, reason))
        if request.verbatim:
            flight.size = max(1, sum(len(data) for payload in prompt for data in payload.values()))
        self._admit(flight, route)
        self.flights[request.id] = flight
        if flight.listening:
            self._let_in()
        else:
            self._begin(flight)
        return flight

    def read(self, flight: Flight, output: str) -> None:
        """The caller has taken one chunk."""
        flight.unread, flight.read_at = flight.unread - 1, self._clock()
        for leg in flight.legs:
            if leg.hop.output == output:
                leg.read += 1
                self._credit(leg)

    def end(
        self, flight: Flight, finish_reason: str | None = None, error: OmniError | None = None
    ) -> None:
        """The only way out for a request. With neither reason nor error, it is cancelled."""
        if self.flights.get(flight.request.id) is not flight:
            return
        del self.flights[flight.request.id]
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
        self._let_in()
        for flight in self.admission.overdue(now):
            self.end(flight, error=self.admission.refusal(flight))
            self.monitor.refused.inc()

    def handle(
        self, station: Station, message: m.Emit | m.Took | m.Failed | m.Working | m.Stepped
    ) -> None:
        if isinstance(message, m.Working):
            self._working[station.slot] = message.key
        elif isinstance(message, m.Stepped):
            self._stepped(station, message)
        elif (leg := self._legs.get(message.key)) is None:
            return  # it ended while the message was on its way
        elif isinstance(message, m.Emit):
            self._emitted(leg, message)
        elif isinstance(message, m.Took):
            leg.taken = max(leg.taken, message.chunks)
            self._credit(leg.source)
        else:
            self._detach(leg)
            if message.in_batch and _can_resume(leg):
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
            elif not _can_resume(leg) or self._gone(station.name):
                self.end(leg.flight, error=StageError(str(station.error)))
            else:
                self._place(leg)
        return guilty

    def _admit(self, flight: Flight, route: Sequence[Hop]) -> None:
        _check_sendable(flight.request)
        if flight.request.id in self.flights:
            raise InvalidRequest(f"request {flight.request.id} is already running", "request_id")
        for hop in route:
            if self._gone(hop.stage):
                raise Unavailable(self._why(hop.stage))
        limit = self._pipeline.limits.max_requests
        if len(self.flights) >= limit:
            raise Overloaded(f"{limit} requests are running already (limits.max_requests)")
        if flight.listening:
            self.admission.enter(flight, flight.arrived_at)

    def _let_in(self) -> None:
        if self._letting_in:  # a queue that fails as it begins would recurse through `end`
            return
        self._letting_in = True
        try:
            while flight := self.admission.next(self._clock()):
                self._begin(flight)
        finally:
            self._letting_in = False

    def _begin(self, flight: Flight) -> None:
        flight.began_at = flight.served_at = self._clock()
        for leg in flight.legs:
            if self._gone(leg.hop.stage):
                self.end(flight, error=StageError(self._why(leg.hop.stage)))
                return
            self._place(leg)

    def _place(self, leg: Leg) -> None:
        """Open a new attempt at the least loaded replica. If none is ready, `arrived` will."""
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
        opened.alone = leg.alone
        station.send(opened)
        self._send_due(leg)
        for feed in leg.inputs:
            station.send(m.Feed(key, feed.seq, feed.payload, feed.finish_reason))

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
        _record(leg, emit)
        if output := leg.hop.output:
            if output == "audio" and emit.seconds:
                flight.play(emit.seconds, now)
                if flight.listening and flight.seconds - leg.measured > MEASURE_EVERY_SECONDS:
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
                self.end(flight, _finish_reason(flight))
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


def _check_sendable(request: Request) -> None:
    """A message that cannot be written or read breaks a stage's connection for every request."""
    for field in _REQUEST_FIELDS:
        try:
            data = msgspec.msgpack.encode(getattr(request, field.name))
            msgspec.msgpack.decode(data, type=field.type)
        except (msgspec.MsgspecError, TypeError, OverflowError, UnicodeError) as error:
            name = "request_id" if field.name == "id" else field.name
            raise InvalidRequest(f"{name}: {error}", name) from None


def _can_resume(leg: Leg) -> bool:
    return leg.sent == 0 or leg.hop.resume != "never"


def _record(leg: Leg, emit: m.Emit) -> None:
    """Keep what a new attempt would need to go on after this chunk, and no more."""
    leg.sent, leg.seconds = leg.sent + 1, leg.seconds + emit.seconds
    leg.finish_reason, leg.strikes, leg.alone = emit.finish_reason, 0, False
    if emit.finish_reason is not None or not _can_resume(leg):
        leg.inputs.clear()
        return
    if emit.rest is not None:
        leg.marks.clear()
        while leg.inputs and leg.inputs[0].seq < emit.rest:
            feed = leg.inputs.popleft()
            if feed.finish_reason is not None:  # a new attempt must still learn of the end
                leg.inputs.append(m.Feed(0, feed.seq, {}, feed.finish_reason))
                break
    leg.marks.append(emit.mark)


def _finish_reason(flight: Flight) -> str:
    reasons = [leg.finish_reason for leg in flight.legs if leg.finish_reason not in (None, "stop")]
    return "length" if "length" in reasons else str(reasons[0]) if reasons else "stop"
