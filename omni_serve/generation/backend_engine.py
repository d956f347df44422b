"""An engine over a source of tokens. Each chunk is one token, and its mark is that token's id."""

from abc import abstractmethod
from typing import Any

from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.generation.backend import Backend, Results


class BackendEngine(Engine):
    settings = Engine.settings | {"max_batch_tokens"}
    resume = "marks"

    def __init__(self, setup: Setup, source: Backend) -> None:
        super().__init__(setup)
        self.source, self.device = source, source.device
        self.jobs: dict[str, Job] = {}

    @abstractmethod
    def write(self, id: str, result: Any, output: Output) -> None:
        """Take what the source gave for one request."""

    @abstractmethod
    def finish_reason(self, id: str) -> str | None: ...

    def open(self, job: Job) -> None:
        self.jobs[job.request.id] = job

    def ready(self, id: str) -> bool:
        return self.source.ready(id) or self.finish_reason(id) is not None

    def waits_for_room(self, id: str) -> bool:
        return self.source.waits_for_room(id)

    def select(self, ids: list[str], threads: int) -> list[str]:
        return self.source.select(ids, threads)

    def advance(self, ids: list[str]) -> Results:
        return self.source.step(ids)

    def step(self, ids: list[str]) -> Output:
        output = Output()
        for id, result in self.advance(ids).items():
            if isinstance(result, Exception):
                output.failed[id] = result
                continue
            try:
                self.write(id, result, output)
            except InvalidRequest as error:
                output.failed[id] = error
        for id in ids:
            if id not in output.failed and (reason := self.finish_reason(id)):
                output.finished[id] = reason
        return output

    def drop(self, id: str) -> None:
        self.jobs.pop(id, None)
        self.source.drop(id)
