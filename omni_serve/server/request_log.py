"""A line for each request. It holds only our own words, since any of a client's may be private."""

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
class Entry:
    """What is known so far of one request or connection."""

    client: str = "-"
    voice: str | None = None
    """Only a name that is on offer."""
    reason: str | None = None


_entry: ContextVar[Entry] = ContextVar("entry")


def begin(address: tuple[str, int] | None) -> Entry:
    """For this task, and those that it starts."""
    _entry.set(entry := Entry(address[0] if address else "-"))
    return entry


def current() -> Entry:
    return _entry.get(Entry())


def write(
    what: str,
    began: float | None = None,
    voice: str | None = None,
    reason: str | None = None,
    level: int = logging.INFO,
) -> None:
    took = "" if began is None else f" in {1000 * (time.monotonic() - began):.0f} ms"
    facts = {"voice": voice, "reason": reason}
    known = "".join(f" {name}={value!r}" for name, value in facts.items() if value)
    log.log(level, "%s%s client=%s%s", what, took, current().client, known)


def reason_of(code: str, param: str | None, message: str) -> str:
    """The field and the limit that are to blame. A client can make up a field's name."""
    keys = re.sub(r"\[\d{1,6}\]", "", param or "").split(".")
    field = ".".join(takewhile(_field_names().__contains__, keys))
    limits = [f"limits.{name}" for name in Limits.model_fields if f"limits.{name}" in message]
    return " ".join(filter(None, [code, field or (param and "(unknown field)"), *limits]))


@cache
def _field_names() -> frozenset[str]:
    def names(model: type[Body]) -> Iterator[str]:
        yield from (field.alias or name for name, field in model.model_fields.items())
        for kind in model.__subclasses__():
            yield from names(kind)

    return frozenset(names(Body))
