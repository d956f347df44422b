"""The keys of a pipeline's YAML file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue

Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0)]


class Section(BaseModel):
    """A mapping in the YAML: no unknown keys, no guessing of types, no change after loading."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _as_text(value: Any) -> Any:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value) if type(value) is int else value


class Sampling(Section):
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=0)
    """0 keeps every token."""
    repetition_penalty: float = Field(default=1.0, gt=0)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    max_tokens: Count = 256
    stop: Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)] = []
    seed: int | None = Field(default=None, ge=0, lt=2**63)
    """The seed of requests that bring none."""

    @property
    def counts_tokens(self) -> bool:
        """Whether a score depends on how often the reply, without its prompt, has had the token."""
        return bool(self.frequency_penalty or self.presence_penalty)


Devices = Annotated[
    str,
    BeforeValidator(_as_text),
    Field(pattern=r"^(auto|cpu|mps|(cuda:)?\d+(, ?(cuda:)?\d+)*)$"),
]


class Input(Section):
    source: str | None = Field(default=None, alias="from")
    """None: the request itself."""
    processor: str | None = None
    """`module:function`, or `file.py:function`. The loader makes the file's path absolute."""
    processor_args: dict[str, Any] = {}


class Stage(Section):
    engine: str
    """A built-in name, `module:Class`, or `file.py:Class`. The loader makes the path absolute."""
    model: str | None = None
    input: Input = Input()
    output: Literal["text", "audio", "transcript"] | None = None
    replicas: Count = 1
    max_batch_size: Count = 8
    max_batch_tokens: Count | None = None
    devices: Devices = "auto"
    replica_devices: list[Devices] | None = Field(default=None, min_length=1)
    """Each replica's own `devices`. The loader sets `replicas` from it."""
    threads: Count | None = None
    """None: as many cores as more urgent stages leave free."""
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = "auto"
    env: dict[str, Annotated[str, BeforeValidator(_as_text)]] = {}
    python: str | None = None
    """Another interpreter to run the stage in."""
    resources: dict[str, Annotated[float, Field(ge=0)]] = {}
    """What Ray reserves for each replica: CPU, GPU, memory, or a custom resource."""
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, JsonValue] | None = None
    """Variables for the chat template. A request's own win, one by one."""
    sampling: Sampling = Sampling()
    engine_args: dict[str, Any] = {}


class Limits(Section):
    max_requests: Count = 512
    max_wait_seconds: float = Field(default=10.0, ge=0)
    """A listener whose turn would not come in time for first audio by then is refused."""
    max_text_chars: Count = 200_000
    max_messages: Count = 2_000
    max_body_bytes: Count = 64 << 20
    max_media_bytes: Count = 32 << 20
    max_media_seconds: Seconds = 1_800.0
    max_voice_bytes: Count = 10 << 20
    max_voices: Count = 1_000
    """In `voices_dir`."""
    max_json_depth: Count = 64
    slow_client_seconds: Seconds = 60.0


class Supervision(Section):
    max_restarts: int = Field(default=5, ge=0)
    """Restarts in a row, with no work done between them, before a replica is given up."""
    hang_seconds: Seconds = 10.0
    """A stage that neither answers nor uses the CPU for this long has hung."""
    step_seconds: Seconds = 300.0
    """A stage that does not answer for this long has hung, however busy it looks."""
    restart_seconds: Seconds = 120.0
    """A live request fails once it has waited this long for a stage to come back."""
    drain_seconds: float = Field(default=30.0, ge=0)


class Tasks(Section):
    """The stage at which each kind of request enters. The loader infers those left out."""

    transcribe: str | None = None
    chat: str | None = None
    speak: Annotated[list[str], BeforeValidator(_as_list)] | None = None


class Pipeline(Section):
    stages: dict[str, Stage] = Field(min_length=1)
    """In the order of the data's flow, once loaded."""
    tasks: Tasks = Tasks()
    model: str | None = None
    voice: str | None = None
    """The default voice. None: the first that an engine offers."""
    voices: dict[str, str | None] = {}
    """Names that clients may use, each for an engine's voice. null stands for the default."""
    voices_dir: str | None = Field(default=None, min_length=1)
    """The folder of stored voices. The loader makes the path absolute."""
    turn_model: Annotated[str, Field(min_length=1)] | Literal[False] = "pipecat-ai/smart-turn-v3"
    """For Realtime's `semantic_vad`: a hub id, a folder or an ONNX file. False: none."""
    launcher: Literal["local", "ray"] = "local"
    ray_address: str | None = None
    """None: $RAY_ADDRESS, or else a cluster of its own on this machine."""
    scheduler: Literal["deadline", "fifo"] = "deadline"
    """fifo ignores the listeners' clocks. It exists to measure what they buy."""
    limits: Limits = Limits()
    supervision: Supervision = Supervision()

    @property
    def default_voice(self) -> str | None:
        """`voice` may be one of the names in `voices`; this is the engine's name for it."""
        return self.voice and self.voices.get(self.voice, self.voice)

    def giving(self, output: str) -> list[str]:
        return [name for name, stage in self.stages.items() if stage.output == output]

    def path_to(self, name: str) -> list[str]:
        """The stages that feed `name`, first to last, and then itself."""
        source = self.stages[name].input.source
        return [*self.path_to(source), name] if source else [name]
