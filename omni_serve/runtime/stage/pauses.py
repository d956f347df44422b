"""Pauses that the runtime makes, for engines that know nothing of them.

A processor asks for one with the payload `{"text": "", "pause": seconds}`. Unless the engine lists
`pause` among its inputs, the worker keeps that payload from it, and waits until the engine has made
all that it can of the input before. It then sends the pause in a chunk of its own. Every later
stage waits likewise, and the one that gives audio turns the pause into silence.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from omni_serve.engines import Engine
from omni_serve.payload import Payload

PAUSE_MARK = b"pause"
"""The mark of a pause's chunk. It is neither a row of checksums nor an encoded value."""
_MAX_CHUNK_SECONDS = 1.0


@dataclass
class PendingPause:
    """A pause that waits for the engine to finish the input before it."""

    seconds: float
    announced: bool = False
    """Whether the engine's `before_pause` has been called."""


def split_pause(seconds: float) -> Iterator[PendingPause]:
    """Yield a pause in short pieces, so that flow control bounds the memory of its silence."""
    count = math.ceil(seconds / _MAX_CHUNK_SECONDS)
    for _ in range(count):
        yield PendingPause(seconds / count)


def is_pause_for_runtime(payload: Payload, engine: Engine) -> bool:
    """Whether a processor's payload is only a pause, which `engine` would not make itself."""
    if "pause" in engine.inputs or "pause" in engine.optional_inputs:
        return False
    text = payload.get("text")
    return "pause" in payload and isinstance(text, str) and not text


def is_idle(engine: Engine, id: str) -> bool:
    """Whether the engine can make no more of a request until it gets more input."""
    return engine.hungry(id) and not engine.ready(id) and not engine.waits_for_room(id)


def silence(seconds: float, sample_rate: float) -> Payload:
    return {"audio": np.zeros(round(seconds * sample_rate), np.float32), "sample_rate": sample_rate}
