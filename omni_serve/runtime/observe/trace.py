"""A timeline in Chrome's trace format: a track per stage process, and a group per request."""

import json
import logging
import os
from collections.abc import Sequence
from typing import Any

from omni_serve.errors import ConfigError
from omni_serve.runtime.request_state import RequestState, Station

log = logging.getLogger("omni_serve")

_STAGES = 1


class Trace:
    """Written as it goes. The format allows a missing last bracket, so it survives a crash."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._file = open(path, "wb", buffering=0)  # noqa: SIM115 (closed by `close`)
        except OSError as error:
            raise ConfigError(f"cannot write the trace to {path}: {error.strerror}") from error
        self._named: set[int] = set()
        self._write("[" + json.dumps(_label("process_name", _STAGES, 0, "stages")))

    def step(
        self, station: Station, flights: Sequence[RequestState], start: float, end: float
    ) -> None:
        track, ids = station.slot + 1, [flight.request.id for flight in flights]
        events = [_span(_STAGES, track, f"batch of {len(ids)}", start, end, requests=ids)]
        if track not in self._named:
            self._named.add(track)
            events.append(_label("thread_name", _STAGES, track, station.name))
        events += [_span(_STAGES + f.order, track, station.name, start, end) for f in flights]
        self._add(events)

    def request(self, flight: RequestState, outcome: str, now: float) -> None:
        group, start = _STAGES + flight.order, flight.arrived_at
        events = [
            _label("process_name", group, 0, flight.request.id),
            _span(group, 0, outcome, start, now, audio=flight.seconds, stalls=flight.stalls),
        ]
        if flight.first_audio_at is not None:
            events.append(_span(group, 0, "until first audio", start, flight.first_audio_at))
        self._add(events)

    def close(self) -> None:
        self._write("]\n")
        self._file.close()

    def _add(self, events: list[dict[str, Any]]) -> None:
        self._write("".join(",\n" + json.dumps(event) for event in events))

    def _write(self, text: str) -> None:
        if self._file.closed:
            return
        try:
            self._file.write(text.encode())
        except OSError as error:
            log.error("the trace stops here: cannot write %s: %s", self._file.name, error.strerror)
            self._file.close()


def _span(pid: int, tid: int, name: str, start: float, end: float, **args: Any) -> dict[str, Any]:
    begin = round(start * 1e6)
    times = {"ts": begin, "dur": round(end * 1e6) - begin}
    return {"ph": "X", "pid": pid, "tid": tid, "name": name, **times, "args": args}


def _label(kind: str, pid: int, tid: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "pid": pid, "tid": tid, "name": kind, "args": {"name": name}}
