"""The data that one stage sends to the next for one request."""

from dataclasses import dataclass
from typing import Any

from omni_serve.errors import PayloadError

Payload = dict[str, Any]
"""Maps field names to values. A tensor arrives as a read-only NumPy array, whatever was sent."""


@dataclass(frozen=True)
class Chunk:
    """One request's share of one step's output, as the next stage receives it."""

    payload: Payload
    """The payload is empty in a last chunk that only says that the stream is over."""
    last: bool = False
    finish_reason: str | None = None
    pause: float = 0.0
    """For a processor that `sees_pauses`: the seconds of a pause, in a chunk with no payload."""

    def __getitem__(self, field: str) -> Any:
        value = self.payload.get(field)
        if value is None:
            raise PayloadError(f"the chunk has no field {field!r}, only {sorted(self.payload)}")
        return value
