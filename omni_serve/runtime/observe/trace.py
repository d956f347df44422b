"""Writes a timeline in Chrome's trace format, which Perfetto opens.

In that format's terms, the stages are one process with a thread for each replica, and each request
is a process of its own, with a thread for each replica that served it.
"""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omni_serve.errors import ConfigError
from omni_serve.runtime.request_state import ReplicaHandle, RequestState

log = logging.getLogger("omni_serve")

TraceEvent = dict[str, Any]

_STAGES_PID = 1


class Trace:
    """A trace file that is written as it goes. The format allows the last bracket to be missing, so
    the file survives a crash."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        """Begin the file. It replaces an earlier trace at `path`, but no other file."""
        header = "[" + json.dumps(_name_event("process_name", _STAGES_PID, 0, "stages"))
        try:
            _check_replaceable(Path(path), header.encode())
            self._file = open(path, "wb", buffering=0)  # noqa: SIM115 (closed by `close`)
        except OSError as error:
            raise ConfigError(f"cannot write the trace to {path}: {error.strerror}") from error
        self._named_threads: set[int] = set()
        self._write(header)

    def record_step(
        self, replica: ReplicaHandle, states: Sequence[RequestState], start: float, end: float
    ) -> None:
        thread = replica.slot + 1
        ids = [state.request.id for state in states]
        events = [
            _span_event(_STAGES_PID, thread, f"batch of {len(ids)}", start, end, requests=ids)
        ]
        if thread not in self._named_threads:
            self._named_threads.add(thread)
            events.append(_name_event("thread_name", _STAGES_PID, thread, replica.name))
        for state in states:
            events.append(_span_event(_pid_of(state), thread, replica.name, start, end))
        self._write_events(events)

    def record_end(self, state: RequestState, outcome: str, now: float) -> None:
        pid = _pid_of(state)
        start = state.arrived_at
        totals = {"audio": state.audio_seconds, "stalls": state.num_stalls}
        events = [
            _name_event("process_name", pid, 0, state.request.id),
            _span_event(pid, 0, outcome, start, now, **totals),
        ]
        if state.first_audio_at is not None:
            events.append(_span_event(pid, 0, "until first audio", start, state.first_audio_at))
        self._write_events(events)

    def close(self) -> None:
        self._write("]\n")
        self._file.close()

    def _write_events(self, events: list[TraceEvent]) -> None:
        self._write("".join(",\n" + json.dumps(event) for event in events))

    def _write(self, text: str) -> None:
        """Write, or give the trace up: a full disk must not fail the requests."""
        if self._file.closed:
            return
        try:
            self._file.write(text.encode())
        except OSError as error:
            log.error("the trace stops here: cannot write %s: %s", self._file.name, error.strerror)
            self._file.close()


def _check_replaceable(path: Path, header: bytes) -> None:
    """Refuse a file that holds anything but one of our traces, which all begin with `header`."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        beginning = file.read(len(header))
    if not header.startswith(beginning):
        raise ConfigError(
            f"cannot write the trace to {path}: that file is not an earlier trace. "
            "Choose another name, or remove it"
        )


def _pid_of(state: RequestState) -> int:
    return _STAGES_PID + state.arrival_order


def _span_event(
    pid: int, tid: int, name: str, start: float, end: float, **args: float | list[str]
) -> TraceEvent:
    start_microseconds = round(start * 1e6)
    return {
        "ph": "X",
        "pid": pid,
        "tid": tid,
        "name": name,
        "ts": start_microseconds,
        "dur": round(end * 1e6) - start_microseconds,
        "args": args,
    }


def _name_event(kind: str, pid: int, tid: int, name: str) -> TraceEvent:
    return {"ph": "M", "pid": pid, "tid": tid, "name": kind, "args": {"name": name}}
