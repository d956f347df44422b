"""The keys of a pipeline's YAML file. The manual's reference is made from their descriptions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator


class Section(BaseModel):
    """A mapping in the YAML file. It refuses unknown keys, converts no types, and cannot change."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


def _string_to_list(value: object) -> object:
    """Accept a single string where a list of strings is expected."""
    if isinstance(value, str):
        return [value]
    return value


def _to_string(value: object) -> object:
    """Accept a number or a list where text is expected, as in `devices: [0, 1]`."""
    if isinstance(value, list):
        return ",".join(str(item) for item in value)
    if type(value) is int:
        return str(value)
    return value


Count = Annotated[int, Field(ge=1)]
Seconds = Annotated[float, Field(gt=0)]
Devices = Annotated[
    str,
    BeforeValidator(_to_string),
    Field(pattern=r"^(auto|cpu|mps|(cuda:)?\d+(, ?(cuda:)?\d+)*)$"),
]
_NonEmptyString = Annotated[str, Field(min_length=1)]


class Sampling(Section):
    """How a stage chooses its tokens. A request can override these for the thinker."""

    temperature: float = Field(
        default=1.0,
        ge=0,
        description="How random the choice of each token is. 0 always takes the likeliest token.",
    )
    top_p: float = Field(
        default=1.0,
        gt=0,
        le=1,
        description="Only the likeliest tokens whose probabilities add up to this value can be "
        "chosen. 1 keeps every token.",
    )
    top_k: int = Field(
        default=0,
        ge=0,
        description="Only this many of the likeliest tokens can be chosen. 0 keeps every token.",
    )
    repetition_penalty: float = Field(
        default=1.0,
        gt=0,
        description="A value above 1 makes tokens that the model has already seen less likely.",
    )
    frequency_penalty: float = Field(
        default=0.0,
        ge=-2,
        le=2,
        description="This value, from -2 to 2, is taken off a token's score for each time that the "
        "reply has had the token; the prompt does not count. Qwen's talkers refuse it.",
    )
    presence_penalty: float = Field(
        default=0.0,
        ge=-2,
        le=2,
        description="This value, from -2 to 2, is taken off a token's score once if the reply has "
        "had the token; the prompt does not count. Qwen's talkers refuse it.",
    )
    max_tokens: Count = Field(
        default=4096,
        description="The most tokens in a reply, including its reasoning; a talker counts frames "
        "of audio. A reply that reaches this limit, or the end of the model's context, is cut and "
        "has the `finish_reason` `length`.",
    )
    stop: Annotated[list[_NonEmptyString], BeforeValidator(_string_to_list)] = Field(
        default=[],
        description="A string, or a list of strings, at which the reply ends. The string itself is "
        "left out of the reply.",
    )
    seed: int | None = Field(
        default=None,
        ge=0,
        lt=2**63,
        description="The seed of requests that bring none; if it is unset, each draws its own. A "
        "request has one seed for all stages, which is that of the first stage that sets it.",
    )

    @property
    def counts_tokens(self) -> bool:
        """Whether a token's score depends on how often the reply has had that token."""
        return bool(self.frequency_penalty or self.presence_penalty)


class Input(Section):
    """Where a stage's input comes from."""

    source: str | None = Field(
        default=None,
        alias="from",
        description="The name of the stage that feeds this one. If it is unset, the stage gets the "
        "request's own prompt.",
    )
    processor: str | None = Field(
        default=None,
        description="A function that turns the source's chunks into this engine's input, given as "
        "`module:function` or `file.py:function`.",
    )
    processor_args: dict[str, Any] = Field(
        default={},
        description="The processor's own options. `omni-serve check` prints them all, with their "
        "defaults.",
    )


class Stage(Section):
    """One model in the pipeline, which runs in processes of its own."""

    engine: str = Field(
        description="The engine that runs the stage: a built-in name, `module:Class` or "
        "`file.py:Class`. Modules in the current folder are found."
    )
    model: str | None = Field(
        default=None,
        description="The model to load, as a Hugging Face id or a folder. If it is unset, the "
        "engine uses its own default.",
    )
    input: Input = Field(
        default=Input(),
        description="The stage that feeds this one, and the processor that converts its output.",
    )
    output: Literal["text", "audio", "transcript"] | None = Field(
        default=None,
        description="What this stage returns to the caller: `text`, `audio` or `transcript`. The "
        "stage with `transcript` is the pipeline's speech recogniser.",
    )
    replicas: Count = Field(
        default=1,
        description="How many processes run the stage. Each request goes to the least loaded one.",
    )
    sleep_after_seconds: Seconds | None = Field(
        default=None,
        description="A replica that has had no request for this long ends its process, which gives "
        "all its memory back. The next request waits while it loads again. If it is unset, the "
        "stage stays loaded.",
    )
    max_batch_size: Count = Field(
        default=8,
        description="The most requests in one step. No request waits for a batch to fill.",
    )
    max_batch_tokens: Count | None = Field(
        default=None,
        description="The most tokens in one step; a longer prompt is read over several steps. If "
        "it is unset, the engine chooses.",
    )
    devices: Devices = Field(
        default="auto",
        description='Where the stage runs: `cpu`, `mps`, or GPU numbers such as `"0,1"`. `auto` '
        "takes the first GPU, or the CPU if there is none.",
    )
    replica_devices: list[Devices] | None = Field(
        default=None,
        min_length=1,
        description='A list with the devices of each replica, such as `[0, 1]` or `["0,1", '
        '"2,3"]`, in place of `devices` and `replicas`. Under Ray, use `resources` instead.',
    )
    threads: Count | None = Field(
        default=None,
        description="A fixed number of CPU cores for the stage. If it is unset, the stage takes "
        "the cores that more urgent stages leave free.",
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16", "int8"] = Field(
        default="auto",
        description="The precision: `float32`, `bfloat16`, `float16` or `int8`, where the engine "
        "has it. `auto` is the fastest on this hardware, and `float32` gives the same result in "
        "any batch.",
    )
    env: dict[str, Annotated[str, BeforeValidator(_to_string)]] = Field(
        default={}, description="Environment variables to set in the stage's processes."
    )
    python: str | None = Field(
        default=None,
        description="The path of another Python interpreter to run the stage in, for an engine "
        "that needs an environment of its own.",
    )
    resources: dict[str, Annotated[float, Field(ge=0)]] = Field(
        default={},
        description="What Ray reserves for each replica: `CPU`, `GPU`, `memory`, or a custom "
        "resource.",
    )
    system_prompt: str | None = Field(
        default=None,
        description="The system message that a thinker uses when a request brings none.",
    )
    chat_template_kwargs: dict[str, JsonValue] | None = Field(
        default=None,
        description="Variables for a thinker's chat template, which a request's own override one "
        "by one. For example, `{enable_thinking: true}` lets a model reason before a spoken "
        "reply, which by default it does not.",
    )
    sampling: Sampling = Field(
        default=Sampling(),
        description="How the stage chooses its tokens, and how many it may write.",
    )
    engine_args: dict[str, Any] = Field(
        default={},
        description="The engine's own options. `omni-serve check` prints them all, with their "
        "defaults.",
    )


_GENERAL_LIMITS = {
    "max_transcription_bytes": ("max_media_bytes", "max_body_bytes"),
    "max_transcription_seconds": ("max_media_seconds",),
}


class Limits(Section):
    """Bounds on requests. A request beyond a limit is refused with a message that names it."""

    max_requests: Count = Field(
        default=512, description="The most requests that can be in flight at once."
    )
    max_wait_seconds: float = Field(
        default=10.0,
        ge=0,
        description="How long a live request may have to wait for its turn and its first audio. A "
        "request that would wait longer is refused as overload.",
    )
    max_text_chars: Count = Field(
        default=200_000,
        description="The most characters of text in one request. Tools, schemas, earlier calls and "
        "other keys count as their JSON, and token ids count by their number.",
    )
    max_messages: Count = Field(
        default=2_000,
        description="The most messages in one chat, and also the most media files in it.",
    )
    max_body_bytes: Count = Field(
        default=64 << 20, description="The largest HTTP request body, in bytes."
    )
    max_media_bytes: Count = Field(
        default=32 << 20, description="The largest image, audio or video in a prompt, in bytes."
    )
    max_media_seconds: Seconds = Field(
        default=1_800.0, description="The longest audio or video in a prompt, in seconds."
    )
    max_transcription_bytes: Count = Field(
        default=8 << 30,
        description="The largest file to transcribe, in bytes. An upload waits on disk, and those "
        "beyond `max_body_bytes` share this much room. If `max_media_bytes` or `max_body_bytes` is "
        "set, the lower of them is the default.",
    )
    max_transcription_seconds: Seconds = Field(
        default=43_200.0,
        description="The longest file to transcribe, in seconds. If `max_media_seconds` is set, "
        "that is the default.",
    )
    max_voice_bytes: Count = Field(
        default=10 << 20, description="The largest recording or other file of a voice, in bytes."
    )
    max_voices: Count = Field(
        default=1_000,
        description="The most voices in `voices_dir`. Further uploads are refused.",
    )
    max_json_depth: Count = Field(
        default=64, description="The most levels of nesting in a request body or a JSON schema."
    )
    slow_client_seconds: Seconds = Field(
        default=60.0,
        description="How long a client may go without sending any of its body or of a text that it "
        "is writing, or without reading any of its reply.",
    )

    @model_validator(mode="before")
    @classmethod
    def _follow_general_limits(cls, given: object) -> object:
        """Whoever has set a limit on all media or all bodies means transcriptions too."""
        if not isinstance(given, dict):
            return given
        defaults = {}
        for name, general_names in _GENERAL_LIMITS.items():
            values = [given.get(general) for general in general_names]
            numbers = [value for value in values if isinstance(value, int | float) and value > 0]
            if numbers:
                defaults[name] = min(numbers)
        return defaults | given

    def name(self, key: str) -> str:
        """How an error names a limit, along with the general limit whose value it has."""
        for general in _GENERAL_LIMITS.get(key, ()):
            if getattr(self, general) == getattr(self, key):
                return f"limits.{key}, which follows limits.{general}"
        return f"limits.{key}"


class Supervision(Section):
    """How stages that crash or hang are noticed and restarted."""

    max_restarts: int = Field(
        default=5,
        ge=0,
        description="How many times in a row a replica is restarted, with no work done in between, "
        "before it is given up.",
    )
    hang_seconds: Seconds = Field(
        default=10.0,
        description="A stage that neither answers nor uses the CPU for this long has hung, and is "
        "restarted.",
    )
    step_seconds: Seconds = Field(
        default=300.0,
        description="A stage that does not answer for this long has hung, however busy it looks. A "
        "request that has all its input and makes no progress for this long fails.",
    )
    restart_seconds: Seconds = Field(
        default=120.0,
        description="A live request fails once it has waited this long for a stage to come back, "
        "from a crash or from its sleep.",
    )
    drain_seconds: float = Field(
        default=30.0,
        ge=0,
        description="How long open calls and running requests may go on after the server receives "
        "SIGTERM. Whatever stops the server has to wait longer than this before it kills it.",
    )


class Tasks(Section):
    """The stage at which each kind of request enters. Those that are left out are inferred."""

    transcribe: str | None = Field(
        default=None,
        description="The stage that takes audio to transcribe. By default it is the one with "
        "`output: transcript`.",
    )
    chat: str | None = Field(
        default=None,
        description="The stage that takes a prompt to answer. By default it is the first stage, "
        "unless that one only reads text aloud.",
    )
    speak: Annotated[list[str], BeforeValidator(_string_to_list)] | None = Field(
        default=None,
        description="The stages that take text to read aloud, one for each branch. By default that "
        "is the stage that reads the thinker's `text`, or else the `chat` stage, as in Qwen-Omni.",
    )


class Pipeline(Section):
    """A whole YAML file, after the files that it `extends` have been merged into it.

    The loader has made its paths absolute, and put `stages` in the order in which data flows.
    """

    stages: dict[str, Stage] = Field(
        min_length=1,
        description="The pipeline's stages, by name. A name may have letters, digits, `_` and `-`.",
    )
    tasks: Tasks = Field(
        default=Tasks(),
        description="The stage at which each kind of request enters. Those that are left out are "
        "inferred from the stages.",
    )
    model: str | None = Field(
        default=None,
        description="The model of the stage with `output: text`, or else of the first stage; "
        "stages that use the same checkpoint follow it. If that stage also sets `model`, the later "
        "layer wins.",
    )
    voice: str | None = Field(
        default=None,
        description="The voice of requests that name none, which may also be a recording or a "
        "stored voice. If it is unset, the engine's first voice is used.",
    )
    voices: dict[str, str | None] = Field(
        default={},
        description="Names that clients may use, each mapped to an engine's voice, a recording or "
        "a stored voice. `null` stands for `voice`.",
    )
    voices_dir: str | None = Field(
        default=None,
        min_length=1,
        description="The folder of stored voices. `--voices-dir` also sets it.",
    )
    turn_model: _NonEmptyString | Literal[False] = Field(
        default="pipecat-ai/smart-turn-v3",
        description="The model with which Realtime's `semantic_vad` detects the end of a turn: a "
        "Hugging Face id, a folder or an `.onnx` file. `false` uses no model.",
    )
    launcher: Literal["local", "ray"] = Field(
        default="local",
        description="`local` runs the stages on this machine, and `ray` on a Ray cluster.",
    )
    ray_address: str | None = Field(
        default=None,
        description="The address of the Ray cluster. If it is unset, `$RAY_ADDRESS` is used, or "
        "else a cluster is started on this machine.",
    )
    scheduler: Literal["deadline", "fifo"] = Field(
        default="deadline",
        description="`deadline` first serves the request whose audio would run out soonest. `fifo` "
        "serves requests in order of arrival, and exists to measure what `deadline` gains.",
    )
    limits: Limits = Field(
        default=Limits(),
        description="Bounds on the number and size of requests. A request beyond one is refused.",
    )
    supervision: Supervision = Field(
        default=Supervision(),
        description="How stages that crash or hang are noticed and restarted.",
    )

    @property
    def default_voice(self) -> str | None:
        """The engine's own name for `voice`, which may be one of the names in `voices`."""
        if not self.voice:
            return self.voice
        return self.voices.get(self.voice, self.voice)

    def stages_with_output(self, output: str) -> list[str]:
        """Return the names of the stages that have this `output`."""
        return [name for name, stage in self.stages.items() if stage.output == output]

    def path_to(self, name: str) -> list[str]:
        """Return the stages that feed the stage `name`, first to last, and then `name` itself."""
        source = self.stages[name].input.source
        if not source:
            return [name]
        return [*self.path_to(source), name]
