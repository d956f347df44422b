"""What Kokoro's talker and vocoder share."""

from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omni_serve.backends import hub
from omni_serve.backends.onnx.engine import OnnxEngine
from omni_serve.backends.onnx.session import open_session
from omni_serve.engines import Job, Output, Setup
from omni_serve.payload import Payload

SAMPLE_RATE = 24_000
FRAME = 600
"""Samples in one unit of the model's durations."""


@dataclass
class Speech:
    job: Job
    waiting: deque[Any] = field(default_factory=deque)
    ended: bool = False
    state: Any = None


class KokoroEngine(OnnxEngine):
    """The graph takes one sentence at a time, so a step gives all its cores to one request."""

    default_model = "onnx-community/Kokoro-82M-v1.0-ONNX"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.speeches: dict[str, Speech] = {}

    def load(self, half: Callable[[Path], bytes]) -> Any:
        path = hub.fetch(self.model, "onnx/model.onnx")
        with hub.reading(path):
            return open_session(half(path), self.setup.threads)

    @abstractmethod
    def advance(self, id: str, speech: Speech, output: Output) -> Payload:
        """The next chunk's fields. It takes from `speech.waiting` what it is done with."""

    def end(self, id: str) -> None:
        self.speeches[id].ended = True

    def hungry(self, id: str) -> bool:
        return not self.speeches[id].waiting

    def ready(self, id: str) -> bool:
        return bool(self.speeches[id].waiting) or self.speeches[id].ended

    def select(self, ids: list[str], threads: int) -> list[str]:
        return ids[:1]

    def step(self, ids: list[str]) -> Output:
        output, made = Output(), []
        for id in ids:
            speech = self.speeches[id]
            if speech.waiting:
                made.append(self.advance(id, speech, output))
                output.ids.append(id)
            if speech.ended and not speech.waiting:
                output.finished[id] = "stop"
        if made:
            output.fields = {name: [chunk.get(name) for chunk in made] for name in self.outputs}
        return output

    def drop(self, id: str) -> None:
        self.speeches.pop(id, None)
