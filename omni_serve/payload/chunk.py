"""One request's share of one step, as the next stage sees it."""

from dataclasses import dataclass
from typing import Any

from omni_serve.errors import PayloadError

Payload = dict[str, Any]
"""Field names to values. Tensors are read-only NumPy arrays, whatever they were at the sender."""


@dataclass(frozen=True)
class Chunk:
    payload: Payload
    """Empty in a last chunk that only says that the stream is over."""
    last: bool = False
    finish_reason: str | None = None

    def __getitem__(self, field: str) -> Any:
        value = self.payload.get(field)
        if value is None:
            raise PayloadError(f"the chunk has no field {field!r}, only {sorted(self.payload)}")
        return value
