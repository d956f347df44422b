"""What Piper's talker and vocoder share: voices that load in the background, and threads."""

import json
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from omni_serve.backends import hub
from omni_serve.backends.memory import release_freed_memory
from omni_serve.backends.onnx import graph_store
from omni_serve.backends.onnx.engine import OnnxEngine
from omni_serve.backends.onnx.session import Sessions
from omni_serve.engines import Abilities, Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.models.piper import voice as voices
from omni_serve.payload import Payload
from omni_serve.types.request import Request

Model = TypeVar("Model")


def open_half(
    half: Literal["talker", "vocoder"], files: voices.VoiceFiles, threads: int
) -> tuple[Sessions, dict[str, Any]]:
    """One half of a voice's graph, and the facts that are kept in it."""

    def build() -> bytes:
        from omni_serve.models.piper.graph import VoiceGraph
        from omni_serve.models.piper.streaming import make_streaming

        graph = VoiceGraph(files.graph)
        return (graph.talker() if half == "talker" else make_streaming(graph)).SerializeToString()

    key = graph_store.key(half, [files.graph], Path(__file__).parent)
    sessions = Sessions(graph_store.remembered(key, build), threads)
    facts = sessions.using(1).get_modelmeta().custom_metadata_map
    return sessions, {name: json.loads(value) for name, value in facts.items()}


@dataclass
class Speech(Generic[Model]):
    """One request. It holds one sentence at a time; the rest waits upstream."""

    job: Job
    model: "Future[Model]"
    sentence: Payload | None = None
    ended: bool = False
    count: int = 0
    """The chunks made so far."""
    skip: int = 0
    """How many of the next chunks an earlier attempt has sent."""
    progress: Any = None


class PiperEngine(OnnxEngine, Generic[Model]):
    """On a CPU a padded batch is slower than its requests one by one, so a step runs each on a
    core of its own. That also makes a request's audio independent of its neighbours."""

    default_model = "rhasspy/piper-voices"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._default = setup.voice or voices.DEFAULT
        self._loader = ThreadPoolExecutor(2, "voice")
        self._pool = ThreadPoolExecutor(setup.threads, "step")
        self._threads = 1
        self.threads_each = 1
        """The cores for each request of this step: several if it has fewer requests than cores."""
        self._models: dict[str, Future[Model]] = {self._default: Future()}
        self._models[self._default].set_result(self._load(self._default))
        self.speeches: dict[str, Speech[Model]] = {}
        self.abilities = Abilities(voices=(self._default,), open_voices=True)

    @abstractmethod
    def load(self, files: voices.VoiceFiles, threads: int) -> Model: ...

    @abstractmethod
    def advance(self, speech: Speech[Model], model: Model) -> Payload | None:
        """Work on the sentence, and set it to None once it is done. Runs on any thread."""

    @abstractmethod
    def work(self, speech: Speech[Model]) -> int:
        """How much the next `advance` has to do, in any unit."""

    @abstractmethod
    def gather(self, output: Output, made: dict[str, Payload]) -> None:
        """Put what `advance` made into the step's output."""

    def language(self, request: Request) -> str | None:
        try:
            return voices.language(self.model, request.voice or self._default)
        except ConfigError as error:
            raise InvalidRequest(str(error), "voice") from error

    def open(self, job: Job) -> None:
        voice = job.request.voice or self._default
        model = self._models.get(voice)
        if model is None or (model.done() and model.exception()):
            model = self._models[voice] = self._loader.submit(self._load, voice)
            model.add_done_callback(lambda _: self.setup.wake())
        self.speeches[job.request.id] = Speech(job, model)

    def add(self, id: str, payload: Payload) -> None:
        self.speeches[id].sentence = payload

    def end(self, id: str) -> None:
        self.speeches[id].ended = True

    def hungry(self, id: str) -> bool:
        return self.speeches[id].sentence is None

    def ready(self, id: str) -> bool:
        speech = self.speeches[id]
        return (speech.sentence is not None or speech.ended) and speech.model.done()

    def select(self, ids: list[str], threads: int) -> list[str]:
        """A step lasts as long as its slowest request, and keeps the cores that it began with.

        So it takes one request a core, unless no one is listening and it has every core already.
        Then the longest go first, so that the cores finish together.
        """
        self._threads = threads
        if threads < self.setup.threads or any(s.job.request.live for s in self.speeches.values()):
            return ids[:threads]
        return sorted(ids, key=lambda id: self.work(self.speeches[id]), reverse=True)

    def step(self, ids: list[str]) -> Output:
        output, made = Output(), {}

        def advance(id: str) -> None:
            speech = self.speeches[id]
            try:
                model = speech.model.result()
                if speech.sentence is not None and (payload := self.advance(speech, model)):
                    made[id] = payload
            except ConfigError as error:
                output.failed[id] = InvalidRequest(str(error), "voice")
            except Exception as error:
                output.failed[id] = error
            if speech.ended and speech.sentence is None:
                output.finished[id] = "stop"

        self.threads_each = max(1, self._threads // len(ids))
        self._in_parallel(advance, ids)
        output.ids = list(made)
        if made:
            self.gather(output, made)
        return output

    def drop(self, id: str) -> None:
        self.speeches.pop(id, None)

    def _in_parallel(self, work: Callable[[str], None], ids: list[str]) -> None:
        """It leaves the rest for a later step if a listener arrives."""
        remaining = iter(ids)

        def drain() -> None:
            for id in remaining:
                work(id)

        own = next(remaining)
        helpers = [self._pool.submit(drain) for _ in range(min(self._threads, len(ids)) - 1)]
        work(own)
        if len(ids) > self._threads:
            while not self.setup.has_newcomer() and (id := next(remaining, None)) is not None:
                work(id)
            list(remaining)
        for helper in helpers:
            helper.result()

    def _load(self, voice: str) -> Model:
        files = voices.find(self.model, voice)
        with hub.reading(files.graph):
            # Opening a session holds the GIL, so beside running requests open just the one.
            model = self.load(files, self.setup.threads if voice == self._default else 1)
        release_freed_memory()
        return model
