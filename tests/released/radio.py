"""A stage of one's own: it makes any voice sound like an old radio."""

from collections.abc import Iterator

import numpy as np
from pydantic import Field

from omni_serve.config.schema import Section
from omni_serve.engines import Context, Engine, Job, Output, Setup, processor
from omni_serve.payload import Chunk, Payload, per_request


@processor(needs=["audio", "sample_rate"], gives=["samples", "rate"])
def vocoder2radio(chunk: Chunk, context: Context) -> Iterator[Payload]:
    if chunk.payload:  # the last chunk may only say that the stream is over
        yield {"samples": chunk["audio"], "rate": chunk["sample_rate"]}


class Radio(Engine):
    class Args(Section):
        hiss: float = Field(0.01, ge=0)

    inputs = ("samples", "rate")
    outputs = {"audio": per_request(), "sample_rate": per_request()}
    settings = frozenset()

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.hiss = self.Args(**setup.stage.engine_args).hiss
        self.random: dict[str, np.random.Generator] = {}
        self.waiting: dict[str, Payload] = {}
        self.ended: set[str] = set()

    def open(self, job: Job) -> None:
        self.random[job.request.id] = np.random.default_rng(job.request.seed)

    def add(self, id: str, payload: Payload) -> None:
        self.waiting[id] = payload  # no more is added while the request is ready

    def end(self, id: str) -> None:
        self.ended.add(id)

    def ready(self, id: str) -> bool:
        return id in self.waiting or id in self.ended

    def step(self, ids: list[str]) -> Output:
        taken = {id: self.waiting.pop(id) for id in ids if id in self.waiting}
        audio = []
        for id, payload in taken.items():
            noise = self.random[id].standard_normal(len(payload["samples"]), np.float32)
            audio.append(np.clip(3 * payload["samples"] + self.hiss * noise, -0.5, 0.5))
        fields = {"audio": audio, "sample_rate": [payload["rate"] for payload in taken.values()]}
        return Output(list(taken), fields, finished={id: "stop" for id in ids if id in self.ended})

    def drop(self, id: str) -> None:
        self.random.pop(id, None)
        self.waiting.pop(id, None)
        self.ended.discard(id)
