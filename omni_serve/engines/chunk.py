"""An engine for a model that turns each input into outputs: loading, and one function."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest, PayloadError
from omni_serve.payload import Payload
from omni_serve.types.request import Request

MAX_VOICES = 32
"""How many loaded voices are kept. The least recently used goes first."""


@dataclass
class Task:
    """One request, as `ChunkEngine.process` sees it."""

    request: Request
    index: int = 0
    """The number of this input among the request's, from 0."""
    skip: int = 0
    """After a crash: how many of the next chunks were sent already, and will be left out."""
    state: dict[str, Any] = field(default_factory=dict)
    """It lasts for the request. With `resume = "marks"` it must be small plain data."""
    voice: Any = None
    """What `load_voice` made of the request's voice, or of the one that this input changes to."""
    threads: int = 1
    """The cores that it may use in this step."""


@dataclass
class _Run:
    """It holds one input at a time; the rest waits upstream."""

    task: Task
    voice: Future[Any] | None
    first: int
    """The number of the first input that a new process would be given."""
    added: int
    saved: dict[str, Any]
    """The state before this input."""
    made: int = 0
    """The chunks made of this input."""
    payload: Payload | None = None
    chunks: Generator[Any, None, Any] | None = None
    ended: bool = False
    changed_to: str | None = None


class ChunkEngine(Engine):
    """Its private names are mangled, so that a subclass is free to choose its own."""

    default_voice: str | None = None
    """For a request that names none. The pipeline's own `voice` replaces it."""
    parallel: ClassVar[bool] = False
    """Whether `process` may run for several requests at once, each on a core of its own."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.args: Any = self.Args.model_validate(setup.stage.engine_args)
        self.default_voice = setup.voice or self.default_voice
        self.__loader = ThreadPoolExecutor(2, "voice")
        self.__pool = ThreadPoolExecutor(setup.threads, "step")
        self.__threads = 1
        self.__runs: dict[str, _Run] = {}
        self.__voices: dict[str, Future[Any]] = {}
        self.load()
        if self.default_voice in (voices := self.abilities.voices):
            # A request that names no voice is given the first.
            first = sorted(voices, key=lambda name: name != self.default_voice)
            self.abilities = replace(self.abilities, voices=tuple(first))
        if loading := self.__loading(self.default_voice):
            loading.result()

    def load(self) -> None:
        """Load the model. `self.args` holds the checked `engine_args`."""

    def load_voice(self, name: str) -> Any:
        """Runs on another thread, so that no other request waits. ConfigError refuses the voice."""

    @abstractmethod
    def process(self, payload: Payload, task: Task) -> Payload | Iterator[Payload | None] | None:
        """Return the chunk for one input, or yield one a step and perhaps return the last.

        A chunk is a dict of the output fields and, where known, the `seconds` of speech that it
        stands for. None sends nothing. An exception fails this request alone.
        """

    def finish(self, task: Task) -> Payload | Iterator[Payload | None] | None:
        """Like `process`, after the last input: for what the state still holds."""
        return None

    def cost(self, payload: Payload, task: Task) -> float:
        """With `parallel`: how much the next step has to do for this input, in any unit."""
        return 0

    def voice_language(self, name: str) -> str | None:
        """Such as "de", for the stage's processor. It is asked before the voice has loaded."""
        return None

    def language(self, request: Request) -> str | None:
        name = request.voice or self.default_voice
        return _blaming_the_voice(self.voice_language, name) if name else None

    def open(self, job: Job) -> None:
        first, index, skip, state = job.sent[-1] if job.sent else (0, 0, 0, {})
        task = Task(job.request, index, skip, deepcopy(state))
        voice = self.__loading(job.request.voice or self.default_voice)
        self.__runs[job.request.id] = _Run(task, voice, first, first, state)

    def add(self, id: str, payload: Payload) -> None:
        run = self.__runs[id]
        run.added += 1
        if run.added > run.task.index:
            run.payload, run.chunks = payload, _chunks(self.process, payload, run.task)
            if self.abilities.changes_voice and payload.get("voice") != run.changed_to:
                name = run.changed_to = payload.get("voice")
                run.voice = self.__loading(name or run.task.request.voice or self.default_voice)

    def end(self, id: str) -> None:
        self.__runs[id].ended = True

    def hungry(self, id: str) -> bool:
        return self.__runs[id].chunks is None

    def ready(self, id: str) -> bool:
        run = self.__runs[id]
        return (run.chunks is not None or run.ended) and (run.voice is None or run.voice.done())

    def select(self, ids: list[str], threads: int) -> list[str]:
        """A step lasts as long as its slowest request, and keeps the cores that it began with.

        So it takes one request a core, unless no one is listening and it has every core already.
        Then the longest go first, so that the cores finish together.
        """
        self.__threads = threads
        if not self.parallel:
            return ids[:1]
        runs = self.__runs
        if threads < self.setup.threads or any(run.task.request.live for run in runs.values()):
            return ids[:threads]
        costs = {id: self.cost(r.payload, r.task) for id in ids if (r := runs[id]).payload}
        return sorted(ids, key=lambda id: -costs.get(id, 0))

    def step(self, ids: list[str]) -> Output:
        """It leaves the rest of a long step for later if a listener arrives."""
        output, remaining = Output(), iter(ids[1:])
        made: dict[str, Payload | None] = {}

        def advance(id: str) -> None:
            self.__runs[id].task.threads = max(1, self.__threads // len(ids))
            try:
                made[id] = self.__advance(self.__runs[id], output)
            except Exception as error:
                output.failed[id] = error

        cores = min(self.__threads, len(ids))
        helpers = [self.__pool.submit(list, map(advance, remaining)) for _ in range(cores - 1)]
        advance(ids[0])
        if len(ids) > cores:
            while not self.setup.has_newcomer() and (id := next(remaining, None)) is not None:
                advance(id)
            list(remaining)
        for helper in helpers:
            helper.result()
        for id, chunk in made.items():
            if chunk is not None:
                if "seconds" in chunk:
                    output.seconds[id] = chunk["seconds"]
                output.emit(id, **{name: chunk[name] for name in chunk if name != "seconds"})
        return output

    def drop(self, id: str) -> None:
        if (run := self.__runs.pop(id, None)) and run.chunks:
            run.chunks.close()

    def __advance(self, run: _Run, output: Output) -> Payload | None:
        task, id = run.task, run.task.request.id
        task.voice = run.voice and _blaming_the_voice(run.voice.result)
        run.chunks = run.chunks or _chunks(self.finish, task)
        try:
            chunk = next(run.chunks)
            run.made += chunk is not None
        except StopIteration as stop:
            chunk, task.skip = stop.value, 0  # an unseeded model may make fewer chunks this time
            if run.ended and (run.payload is None or not self.__defines("finish")):
                output.finished[id] = "stop"
            run.payload, run.chunks, run.made, task.index = None, None, 0, task.index + 1
            if self.resume == "marks":
                run.saved = deepcopy(task.state)
        if not isinstance(chunk, dict | None):
            raise PayloadError(f"a chunk must be a dict of fields, not {type(chunk).__name__}")
        if chunk is None or task.skip:
            task.skip -= chunk is not None
            return None
        if run.chunks is None and not self.setup.stage.input.processor:
            run.first = task.index
            output.resting.add(id)
        output.marks[id] = run.first, task.index, run.made, run.saved
        return chunk

    def __loading(self, name: str | None) -> Future[Any] | None:
        if not name or not self.__defines("load_voice"):
            return None
        voice = self.__voices.pop(name, None)
        if voice is None or (voice.done() and voice.exception()):
            voice = self.__loader.submit(self.load_voice, name)
            voice.add_done_callback(lambda _: self.setup.wake())
        self.__voices[name] = voice
        if len(self.__voices) > MAX_VOICES:
            del self.__voices[next(old for old in self.__voices if old != self.default_voice)]
        return voice

    def __defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(ChunkEngine, method)


def _blaming_the_voice(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except ConfigError as error:
        raise InvalidRequest(str(error), "voice") from error


def _chunks(function: Callable[..., Any], *args: Any) -> Generator[Any, None, Any]:
    made = function(*args)
    return (yield from made) if isinstance(made, Iterator) else made
