"""The base of every engine that generates: thinkers, token talkers and frame talkers."""

from abc import abstractmethod
from typing import Generic, TypeVar, cast

from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import Backend, Results

ResultT = TypeVar("ResultT")


class BackendEngine(Engine, Generic[ResultT]):
    """Steps a backend, and turns each token or frame that it gives into one chunk.

    A chunk's mark holds that token or frame, so that after a crash a new process goes on from
    exactly what was sent, in any precision.
    """

    settings = Engine.settings | {"max_batch_tokens"}
    resume = "marks"

    def __init__(self, setup: Setup, backend: Backend) -> None:
        super().__init__(setup)
        self.backend = backend
        self.device = self.device or backend.device
        self.dtype = self.dtype or backend.dtype
        self.jobs: dict[str, Job] = {}

    @abstractmethod
    def emit_result(self, id: str, result: ResultT, output: Output) -> None:
        """Add to `output` the chunk for what the backend gave one request."""

    @abstractmethod
    def finish_reason(self, id: str) -> str | None:
        """Why the request is over, or None while it goes on."""

    def open(self, job: Job) -> None:
        self.jobs[job.request.id] = job

    def ready(self, id: str) -> bool:
        return self.backend.ready(id) or self.finish_reason(id) is not None

    def waits_for_room(self, id: str) -> bool:
        return self.backend.waits_for_room(id)

    def select(self, ids: list[str], threads: int) -> list[str]:
        return self.backend.select(ids, threads)

    def step_backend(self, ids: list[str]) -> Results:
        """Step the backend. A subclass may first begin the sequences that are due."""
        return self.backend.step(ids)

    def step(self, ids: list[str]) -> Output:
        output = Output()
        for id, result in self.step_backend(ids).items():
            if isinstance(result, Exception):
                output.failed[id] = result
                continue
            try:
                self.emit_result(id, cast(ResultT, result), output)
            except InvalidRequest as error:
                output.failed[id] = error
        for id in ids:
            if id in output.failed:
                continue
            reason = self.finish_reason(id)
            if reason:
                output.finished[id] = reason
        return output

    def drop(self, id: str) -> None:
        self.jobs.pop(id, None)
        self.backend.drop(id)
