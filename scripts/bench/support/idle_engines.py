"""Engines that do nothing, so that what is measured through them is the runtime."""

from collections import deque
from typing import Any

import numpy as np

from omni_serve.engines import Engine, Job, Output
from omni_serve.payload import Payload, per_request, shared

CHUNK_SECONDS = 0.5


class Relay(Engine):
    """Does nothing: it passes on each word, one a step."""

    outputs = {"text": per_request()}

    def __init__(self, setup: Any) -> None:
        self.waiting: dict[str, deque[str]] = {}
        self.ended: set[str] = set()

    def open(self, job: Job) -> None:
        self.waiting[job.request.id] = deque()

    def add(self, id: str, payload: Payload) -> None:
        self.waiting[id] += (payload.get("text") or payload["messages"][0]["content"]).split()

    def end(self, id: str) -> None:
        self.ended.add(id)

    def ready(self, id: str) -> bool:
        return bool(self.waiting[id]) or id in self.ended

    def step(self, ids: list[str]) -> Output:
        words = {id: self.waiting[id].popleft() for id in ids if self.waiting[id]}
        finished = {id: "stop" for id in ids if id in self.ended and not self.waiting[id]}
        return Output(list(words), self.fields(list(words.values())), finished=finished)

    def fields(self, words: list[str]) -> dict[str, Any]:
        return {"text": words}

    def drop(self, id: str) -> None:
        del self.waiting[id]
        self.ended.discard(id)


class Hum(Relay):
    """A constant for each word: half a second of it, or one sample for the word `tick`."""

    outputs = {"audio": per_request(), "sample_rate": shared()}

    def fields(self, words: list[str]) -> dict[str, Any]:
        sizes = [1 if word == "tick" else int(CHUNK_SECONDS * 24_000) for word in words]
        return {"audio": [np.full(n, 0.1, np.float32) for n in sizes], "sample_rate": 24_000}
