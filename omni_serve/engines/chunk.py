"""`ChunkEngine`: the base for a model that turns each input into outputs with one function."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from cachetools import LRUCache

from omni_serve.engines.base import Engine, Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest, PayloadError
from omni_serve.payload import Payload
from omni_serve.types.request import Request

MAX_VOICES = 32
"""How many loaded voices are kept, to bound the memory. The default voice is always among them."""
VOICE_LOADER_THREADS = 2
"""With two, one slow download does not hold up every other new voice."""

T = TypeVar("T")
_ChunkGenerator = Generator[Payload | None, None, Payload | None]


class _Mark(NamedTuple):
    """Where to resume after a chunk. It travels as a plain sequence."""

    first_kept_index: int
    """The first input that the router keeps, and so gives to a new process."""
    input_index: int
    num_chunks: int
    """How many chunks of that input have been sent."""
    state_before_input: dict[str, Any]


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
class _TaskProgress:
    """How far a request has got. It holds one input at a time, and the rest waits upstream."""

    task: Task
    voice: Future[Any] | None
    first_kept_index: int
    """The index of the first input that the router would give a new process."""
    num_added: int
    """The index that the next input will have."""
    state_before_input: dict[str, Any]
    payload: Payload | None = None
    generator: _ChunkGenerator | None = None
    """The running call of `process` or `finish`."""
    num_chunks: int = 0
    """How many chunks that call has made."""
    input_ended: bool = False
    tagged_voice: str | None = None
    """The voice that the input names in place of the request's own."""


class ChunkEngine(Engine):
    """An engine that needs only `load` and `process`. It schedules, and resumes after a crash.

    Its private names are mangled, so that a subclass is free to choose its own.
    """

    default_voice: str | None = None
    """The voice of a request that names none. The pipeline's own `voice` replaces it."""
    parallel: ClassVar[bool] = False
    """Whether `process` may run for several requests at once, each on a core of its own."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.args: Any = self.Args.model_validate(setup.stage.engine_args)
        self.default_voice = setup.voice or self.default_voice
        self.__voice_loader = ThreadPoolExecutor(VOICE_LOADER_THREADS, "voice")
        self.__step_pool = ThreadPoolExecutor(setup.threads, "step")
        self.__step_threads = 1
        self.__requests: dict[str, _TaskProgress] = {}
        self.__voices: LRUCache[str | None, Future[Any]] = LRUCache(MAX_VOICES)
        self.load()

        voices = self.abilities.voices
        if self.default_voice in voices:  # A request that names no voice is given the first.
            default_first = sorted(voices, key=lambda name: name != self.default_voice)
            self.abilities = replace(self.abilities, voices=tuple(default_first))
        default_voice = self.__start_loading(self.default_voice)
        if default_voice:
            default_voice.result()

    # What a subclass defines

    def load(self) -> None:
        """Load the model. `self.args` holds the checked `engine_args`."""

    def load_voice(self, name: str) -> Any:
        """Load a voice, or raise ConfigError. It runs on another thread, so no request waits."""

    @abstractmethod
    def process(self, payload: Payload, task: Task) -> Payload | Iterator[Payload | None] | None:
        """Return the chunk for one input, or yield one in each step and perhaps return the last.

        A chunk is a dict of the output fields and, where known, the `seconds` of speech that it
        stands for. None sends nothing. An exception fails this request alone.
        """

    def finish(self, task: Task) -> Payload | Iterator[Payload | None] | None:
        """Send what `task.state` still holds after the last input, in the way of `process`."""
        return None

    def cost(self, payload: Payload, task: Task) -> float:
        """With `parallel`, how much work the next step has to do for this input, in any unit."""
        return 0

    def voice_language(self, name: str) -> str | None:
        """A voice's language, such as "de", for the stage's processor. It may not be loaded yet."""
        return None

    # The Engine protocol

    def language(self, request: Request) -> str | None:
        name = request.voice or self.default_voice
        if not name:
            return None
        return _with_voice_errors(partial(self.voice_language, name))

    def open(self, job: Job) -> None:
        mark = _Mark(0, 0, 0, {})
        if job.sent:
            mark = _Mark(*job.sent[-1])
        state = deepcopy(mark.state_before_input)
        self.__requests[job.request.id] = _TaskProgress(
            task=Task(job.request, mark.input_index, skip=mark.num_chunks, state=state),
            voice=self.__start_loading(job.request.voice or self.default_voice),
            first_kept_index=mark.first_kept_index,
            num_added=mark.first_kept_index,
            state_before_input=mark.state_before_input,
        )

    def add(self, id: str, payload: Payload) -> None:
        progress = self.__requests[id]
        task = progress.task
        progress.num_added += 1
        if progress.num_added <= task.index:
            return  # An earlier attempt has completed this input.
        progress.payload = payload
        progress.generator = _as_generator(partial(self.process, payload, task))
        tagged_voice = payload.get("voice")
        if self.abilities.changes_voice and tagged_voice != progress.tagged_voice:
            progress.tagged_voice = tagged_voice
            name = tagged_voice or task.request.voice or self.default_voice
            progress.voice = self.__start_loading(name)

    def end(self, id: str) -> None:
        self.__requests[id].input_ended = True

    def hungry(self, id: str) -> bool:
        return self.__requests[id].generator is None

    def ready(self, id: str) -> bool:
        progress = self.__requests[id]
        has_work = progress.generator is not None or progress.input_ended
        return has_work and (progress.voice is None or progress.voice.done())

    def select(self, ids: list[str], threads: int) -> list[str]:
        """Take one request for each core, since a step lasts as long as its slowest request.

        If no request is live and the stage has every core already, take them all. The longest then
        go first, so that the cores finish together.
        """
        self.__step_threads = threads
        if not self.parallel:
            return ids[:1]
        has_live_request = any(other.task.request.live for other in self.__requests.values())
        if has_live_request or threads < self.setup.threads:
            return ids[:threads]
        return sorted(ids, key=self.__next_cost, reverse=True)

    def step(self, ids: list[str]) -> Output:
        """Advance each request by one chunk. A long step ends early if a live request arrives."""
        output = Output()
        chunks: dict[str, Payload | None] = {}
        unclaimed = iter(ids[1:])  # All the threads take their next request from this.

        def advance(id: str) -> None:
            progress = self.__requests[id]
            progress.task.threads = max(1, self.__step_threads // len(ids))
            try:
                chunks[id] = self.__advance(progress, output)
            except Exception as error:
                output.failed[id] = error

        def advance_unclaimed() -> None:
            for id in unclaimed:
                advance(id)

        num_threads = min(self.__step_threads, len(ids))
        helpers = [self.__step_pool.submit(advance_unclaimed) for _ in range(num_threads - 1)]
        advance(ids[0])
        if len(ids) > num_threads:
            while not self.setup.has_newcomer():
                next_id = next(unclaimed, None)
                if next_id is None:
                    break
                advance(next_id)
            list(unclaimed)  # Exhaust the iterator, so that no helper starts another request.
        for helper in helpers:
            helper.result()

        for id, chunk in chunks.items():
            if chunk is None:
                continue
            fields = dict(chunk)
            if "seconds" in fields:
                output.seconds[id] = fields.pop("seconds")
            output.emit(id, **fields)
        return output

    def drop(self, id: str) -> None:
        progress = self.__requests.pop(id, None)
        if progress and progress.generator:
            progress.generator.close()

    def __next_cost(self, id: str) -> float:
        progress = self.__requests[id]
        if not progress.payload:
            return 0
        return self.cost(progress.payload, progress.task)

    def __advance(self, progress: _TaskProgress, output: Output) -> Payload | None:
        """Run a request up to its next chunk, and return that chunk if it is to be sent."""
        task = progress.task
        id = task.request.id
        task.voice = None
        if progress.voice:
            task.voice = _with_voice_errors(progress.voice.result)
        if progress.generator is None:
            progress.generator = _as_generator(partial(self.finish, task))
        try:
            chunk = next(progress.generator)
            if chunk is not None:
                progress.num_chunks += 1
        except StopIteration as stop:
            chunk = stop.value
            was_finish = progress.payload is None
            if progress.input_ended and (was_finish or not self.__is_overridden("finish")):
                output.finished[id] = "stop"
            self.__complete_input(progress)

        if chunk is None:
            return None
        if not isinstance(chunk, dict):
            raise PayloadError(f"a chunk must be a dict of fields, not {type(chunk).__name__}")
        if task.skip:
            task.skip -= 1
            return None
        if progress.generator is None and not self.setup.stage.input.processor:
            # Between two inputs the state says everything, so the router may forget those so far.
            progress.first_kept_index = task.index
            output.resting.add(id)
        mark = _Mark(
            progress.first_kept_index, task.index, progress.num_chunks, progress.state_before_input
        )
        output.marks[id] = tuple(mark)
        return chunk

    def __complete_input(self, progress: _TaskProgress) -> None:
        progress.payload = None
        progress.generator = None
        progress.num_chunks = 0
        progress.task.index += 1
        # An unseeded model may have made fewer chunks than before the crash.
        progress.task.skip = 0
        if self.resume == "marks":
            progress.state_before_input = deepcopy(progress.task.state)

    def __start_loading(self, name: str | None) -> Future[Any] | None:
        """The voice's future, from the cache or newly started. One that failed is tried again."""
        if not name or not self.__is_overridden("load_voice"):
            return None
        self.__voices.get(self.default_voice)  # This counts as a use, so it is never evicted.
        voice = self.__voices.get(name)
        if voice is None or (voice.done() and voice.exception()):
            voice = self.__voice_loader.submit(self.load_voice, name)
            voice.add_done_callback(lambda _: self.setup.wake())
            self.__voices[name] = voice
        return voice

    def __is_overridden(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(ChunkEngine, method)


def _with_voice_errors(call: Callable[[], T]) -> T:
    """Report a voice that cannot be used as the request's fault, and not the configuration's."""
    try:
        return call()
    except ConfigError as error:
        raise InvalidRequest(str(error), "voice") from error


def _as_generator(call: Callable[[], Payload | Iterator[Payload | None] | None]) -> _ChunkGenerator:
    """Put off a call of `process` or `finish` until the first step, and treat both forms alike."""
    result = call()
    if not isinstance(result, Iterator):
        return result
    # Mypy takes a plain iterator to return nothing, but a generator may return its last chunk.
    return (yield from cast(_ChunkGenerator, result))
