"""The Engine protocol: a model behind a few calls. It knows nothing of processes or of HTTP."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from omni_serve.config.schema import Limits, Section, Stage
from omni_serve.errors import ConfigError, InvalidRequest, PayloadError
from omni_serve.payload import Field, Payload
from omni_serve.types.catalog import CatalogVoice
from omni_serve.types.request import Request


@dataclass(frozen=True)
class Setup:
    """What an engine is built from."""

    name: str
    stage: Stage
    threads: int = 1
    """The most cores that a step will ever be given."""
    voice: str | None = None
    """The pipeline's default voice, to load before the first request."""
    limits: Limits = field(default_factory=Limits)
    wake: Callable[[], None] = lambda: None
    """Call it, from any thread, when `ready` turns true because of work done outside `step`."""
    has_newcomer: Callable[[], bool] = lambda: False
    """Whether a new live request waits for this step to end. A long `step` may call it."""
    followers: tuple[Stage, ...] = ()
    """The stages that read this one's output."""
    sources: tuple[Stage, ...] = ()
    """The stages whose output reaches this one, the nearest first."""
    share_gpus: Callable[[dict[str, int]], dict[str, int]] = lambda costs: costs
    """Waits until the other stages have loaded, and it is this one's turn to size its KV cache.

    It takes the bytes that one position costs on each GPU, by the GPU's UUID. It returns their sums
    over this stage and the stages whose turn is still to come.
    """


@dataclass(frozen=True)
class Abilities:
    """What a loaded engine offers to callers."""

    prompts: frozenset[str] = frozenset()
    """For a first stage: the prompt keys and the media (`image`, `audio`, `video`) it takes."""
    voices: tuple[str, ...] = ()
    """The names of the voices on offer. The first speaks a request that names none."""
    open_voices: bool = False
    """Whether the engine can load voices beyond those listed, by name or path."""
    voice_kinds: frozenset[str] = frozenset()
    """The kinds of voice that the engine takes: `recording`, `description`, `embedding`.

    They arrive as `request.voice_value`, a `Voice` with `samples` at 24 kHz, their `digest`,
    `transcript`, `description` and `language`.
    """
    languages: tuple[str, ...] = ()
    """The values of a voice's `language` that the engine takes, in lower case: "english"."""
    pronounces: tuple[str, ...] = ()
    """Like `languages`, for an engine in which the language chooses only the phonemes."""
    blends: bool = False
    """Whether the engine takes a blend of its voices as a name, such as `one(2)+other`."""
    hears: tuple[str, ...] = ()
    """For an ASR engine: the codes of the languages that it knows, such as "de"."""
    needs_voice: bool = False
    """Whether the model has no voice of its own, so a request must bring one of `voice_kinds`."""
    why_no_cloning: str | None = None
    """Why a model that is made to clone cannot do so here. It completes "this model ..."."""
    takes_phonemes: bool = False
    """Whether the engine reads the field `phonemes`, in which a cascade gives words' IPA.

    For each of `words` it alternates text to say with IPA, as in `[["Hi"], ["", "liː", "."]]`.
    """
    changes_voice: bool = False
    """Whether the engine changes voice for an input that has the field `voice`."""
    hearing_options: frozenset[str] = frozenset()
    """For an ASR engine: which of `likely_language`, `words` and `translate` it honours.

    They arrive in the payload beside `file`, and the others are refused. With `words`, each segment
    has `words`, a list of dicts with `text`, `start` and `end`.
    """
    opens_files: bool = False
    """For an ASR engine: whether it takes a `shared_file` in place of the bytes in `file`."""
    remote: bool = False
    """Whether the model runs on someone else's server, which is sent no work that may be wasted."""


@dataclass(frozen=True)
class Job:
    """One request, as one stage runs it."""

    request: Request
    wanted: frozenset[str]
    """The output fields that anyone will read. The others need not be computed."""
    sent: Sequence[Any] = ()
    """With `resume = "marks"`: the marks of the chunks that an earlier attempt delivered."""
    warn: Callable[[str], None] = lambda warning: None
    """Adds to the result's `warnings`, as a processor's `Context.warn` does."""


@dataclass
class Output:
    """What one step made. A stepped request that has nothing to send yet is left out of `ids`."""

    ids: list[str] = field(default_factory=list)
    """The requests that have a chunk to send."""
    fields: dict[str, Any] = field(default_factory=dict)
    """The declared output fields, for the requests in `ids` and in their order."""
    rows: list[int] | None = None
    """How many rows of the per-token fields each request in `ids` owns."""
    finished: dict[str, str] = field(default_factory=dict)
    """Requests that are over, in `ids` or not, and why: "stop", "length" or "tool_calls"."""
    failed: dict[str, Exception] = field(default_factory=dict)
    """Requests that failed in this step, each with its error. The others in the batch go on."""
    seconds: dict[str, float] = field(default_factory=dict)
    """How much speech each chunk stands for, where known. It tells the scheduler who is ahead."""
    marks: dict[str, Any] = field(default_factory=dict)
    """With `resume = "marks"`: small plain data that lets a new process go on after this chunk."""
    resting: set[str] = field(default_factory=set)
    """Requests for which this chunk's mark replaces all earlier marks and all input added so far.

    The chunk is a checkpoint (`OutputChunk.checkpoint_seq`): the router forgets that input, and a
    resumed job gets only later input. It takes effect on stages without a processor.
    """
    emitted: bool = field(default=False, init=False)
    """Whether `emit` built the fields. Then each is a list with one item for each request."""

    def emit(self, id: str, /, **fields: object) -> None:
        """Add one request's chunk: its own value of each field. None leaves a field out."""
        if self.ids and not self.emitted:
            raise PayloadError("an Output is filled by emit or by ids and fields, not by both")
        for name in fields.keys() - self.fields.keys():
            self.fields[name] = [None] * len(self.ids)
        for name, column in self.fields.items():
            column.append(fields.get(name))
        self.ids.append(id)
        self.emitted = True


class Engine(ABC):
    """A model that one stage runs, a step at a time, for many requests at once.

    The front process imports the class to read its declarations, and must not import torch. So
    import torch, and load the model, in `__init__`.

    For each request the stage loop calls `open`, then `add` for each input and `end` after the
    last, `step` whenever it is `ready` and its turn has come, and `drop` exactly once.
    """

    inputs: ClassVar[tuple[str, ...]] = ()
    """The fields it reads from its source or its processor. A first stage gets the prompt."""
    optional_inputs: ClassVar[tuple[str, ...]] = ()
    """Further fields that it is sent if its source has them."""
    outputs: ClassVar[Mapping[str, Field]] = {}
    """The fields that it writes, each with its declaration from `omni_serve.payload`."""
    Args: ClassVar[type[Section]] = Section
    """The schema of its `engine_args`."""
    settings: ClassVar[frozenset[str]] = frozenset({"model", "devices", "dtype", "sampling"})
    """Which of `model`, `devices`, `dtype`, `sampling`, `system_prompt`, `chat_template_kwargs` and
    `max_batch_tokens` it honours. The YAML may set no other."""
    sampling_from_model: ClassVar[frozenset[str]] = frozenset()
    """The keys of `sampling` whose default is the model's own, and not the schema's."""
    takes_talker_sampling: ClassVar[bool] = False
    """Whether it honours `Request.talker_sampling`."""
    dtypes: ClassVar[tuple[str, ...]] = ("auto", "float32", "bfloat16", "float16")
    """The values that the stage's `dtype` may have."""
    default_model: ClassVar[str | None] = None
    """The stage's `model` if the YAML names none."""
    model_from_source: ClassVar[bool] = False
    """Whether a stage that names no `model` uses that of the stage before it."""
    resume: ClassVar[Literal["replay", "marks", "never"]] = "replay"
    """How a request goes on in mid-stream after a crash. It always gets its input again.

    replay: it runs from the start; chunks already sent are checked to be the same and left out.
    marks: `Job.sent` says what was sent, and the engine emits only what follows.
    never: it fails.
    """

    abilities = Abilities()
    """What the engine offers to callers. It may be set on the class, or while loading."""
    device: str | None = None
    """What its steps run on, such as "cpu" or "cuda:0". With None, `devices` and torch decide."""
    dtype: str | None = None
    """The precision in which it computes, such as "bfloat16", for the log and `/health`."""

    def __init__(self, setup: Setup) -> None:
        """Load the model. Raise ConfigError for what the user can mend."""
        self.setup = setup

    @classmethod
    def declare(cls, stage: Stage) -> Mapping[str, Field]:
        """The output fields. Override it where they depend on the configuration."""
        return cls.outputs

    @classmethod
    def has_voice(cls, stage: Stage, voice: str) -> bool:
        """Whether `voice` is meant for this engine. It must load and download nothing."""
        return voice in cls.abilities.voices

    @classmethod  # noqa: B027 (most engines cannot tell)
    def check_voice(cls, stage: Stage, voice: str) -> None:
        """Raise ConfigError if `voice` cannot exist. It must load and download nothing."""

    @classmethod
    def language_of_voice(cls, stage: Stage, voice: str) -> str | None:
        """The language of `voice`, such as "de", for lists of voices. It must load nothing."""
        return None

    @classmethod
    def catalog(cls, stage: Stage, download: bool = False) -> list[CatalogVoice] | None:
        """Every voice that the engine can load by name, with the best of each language first.

        It must load no model, and may fetch a newer list only with `download`. None means that only
        the loaded engine can tell, by its `abilities`.
        """
        return None

    @classmethod
    def phonemizer(cls, stage: Stage, voice: str | None) -> Callable[[Payload], str] | None:
        """A function from one of the engine's inputs to the phonemes that `voice` would say.

        It must load no model. None means that the engine does not speak from phonemes.
        """
        return None

    @classmethod
    def voice_files(cls, stage: Stage, voice: str | None) -> list[Path] | None:
        """The local files that the engine loads to speak in `voice`. It must download nothing.

        `run --resume` makes a result again when one of them has changed. None stands for all the
        weights and settings in the local folders that the stage names.
        """
        return None

    def language(self, request: Request) -> str | None:
        """The language of the request's voice, such as "de", for the stage's processor."""
        return None

    def language_after_change(self, voice: str) -> str | None:
        """The language of a voice that a tag names. Raises InvalidRequest if it cannot exist."""
        try:
            self.check_voice(self.setup.stage, voice)
        except ConfigError as error:
            raise InvalidRequest(str(error), "voice") from error
        return self.language(Request(id="", voice=voice))

    @abstractmethod
    def open(self, job: Job) -> None:
        """Begin a request. Here and in `add`, raise InvalidRequest if the caller is at fault."""

    @abstractmethod
    def add(self, id: str, payload: Payload) -> None:
        """Take the next chunk of a request's input."""

    @abstractmethod
    def end(self, id: str) -> None:
        """No more input will come. The request must now become ready, to say that it finished."""

    def before_pause(self, id: str) -> None:  # noqa: B027 (most engines hold nothing back)
        """A pause follows the input so far, so an engine that holds some back must now use it.

        The runtime makes the pause as soon as the request is `hungry` and not `ready`.
        """

    @abstractmethod
    def ready(self, id: str) -> bool:
        """Whether a step would advance this request. It is called often, so keep it cheap."""

    def hungry(self, id: str) -> bool:
        """Whether to add more input now. Input that is left waiting slows the stage before."""
        return not (self.ready(id) or self.waits_for_room(id))

    def waits_for_room(self, id: str) -> bool:
        """Whether a request waits only for what others hold, such as KV cache, and is not stuck."""
        return False

    def select(self, ids: list[str], threads: int) -> list[str]:
        """Choose the next batch among `ids`, which are ready and most urgent first.

        Keep the first. `threads` is how many cores that step may use.
        """
        return ids

    @abstractmethod
    def step(self, ids: list[str]) -> Output:
        """Advance these requests a little. If it raises, each is dropped and retried alone."""

    @abstractmethod
    def drop(self, id: str) -> None:
        """Forget a request, even one whose `open` raised."""
