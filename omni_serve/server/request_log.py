"""The log line of each request. It holds none of a client's words, since any may be private."""

import logging
import re
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from itertools import takewhile

from omni_serve.config.schema import Limits
from omni_serve.server.schemas import Body

log = logging.getLogger("omni_serve.server")


@dataclass
class LogEntry:
    """What is known so far about one request or connection."""

    client: str = "-"
    voice: str | None = None
    """The voice's name, if it is one that the server offers."""
    reason: str | None = None
    """Why the request failed, from `reason_of`."""


_current_entry: ContextVar[LogEntry] = ContextVar("log_entry")


def begin(client_address: tuple[str, int] | None) -> LogEntry:
    """Start an entry, which is `current` in this task and in the tasks that it starts."""
    entry = LogEntry()
    if client_address:
        entry.client = client_address[0]
    _current_entry.set(entry)
    return entry


def current() -> LogEntry:
    return _current_entry.get(LogEntry())


def write(
    summary: str,
    began: float | None = None,
    voice: str | None = None,
    reason: str | None = None,
    level: int = logging.INFO,
) -> None:
    """Log one line about the current client. `began` is a time from `time.monotonic`."""
    line = summary
    if began is not None:
        line += f" in {1000 * (time.monotonic() - began):.0f} ms"
    line += f" client={current().client}"
    if voice:
        line += f" voice={voice!r}"
    if reason:
        line += f" reason={reason!r}"
    log.log(level, "%s", line)


def reason_of(code: str, param: str | None, message: str) -> str:
    """Summarise an error by its code, the field to blame and the limits that its message names."""
    words = [code]
    if param:
        # A client can make up a field's name, so the path is cut at the first that is not ours.
        keys = re.sub(r"\[\d{1,6}\]", "", param).split(".")
        known_keys = takewhile(lambda key: key in _known_field_names(), keys)
        words.append(".".join(known_keys) or "(unknown field)")
    for name in Limits.model_fields:
        if f"limits.{name}" in message:
            words.append(f"limits.{name}")
    return " ".join(words)


@cache
def _known_field_names() -> frozenset[str]:
    def names_in(model: type[Body]) -> Iterator[str]:
        yield from model.field_names()
        for subclass in model.__subclasses__():
            yield from names_in(subclass)

    return frozenset(names_in(Body))
