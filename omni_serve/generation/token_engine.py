"""`omni_serve.TokenEngine`: a talker that is a language model, on the shared generation core."""

from abc import abstractmethod
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn

import numpy as np
from pydantic import Field, model_validator

from omni_serve.config.schema import Section
from omni_serve.engines.base import Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation import loader
from omni_serve.generation.backend import GenerationRequest, SampledToken
from omni_serve.generation.backend_engine import BackendEngine
from omni_serve.generation.loop import Loop
from omni_serve.generation.runner import UNLIMITED, ForwardFunction, FunctionRunner
from omni_serve.generation.sampling import override
from omni_serve.generation.slots import SlotLayout
from omni_serve.generation.torch.args import PrefixCacheArgs, TalkerArgs
from omni_serve.generation.vllm.launch import VllmArgs
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder, load_text_tokenizer
from omni_serve.payload import Payload
from omni_serve.types.request import Request
from omni_serve.types.results import SPEECH_CUT_WARNING

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_NO_STOP = "sampling.stop: this engine reads no text to stop at"


class TokenEngineArgs(PrefixCacheArgs, TalkerArgs):
    """The `engine_args` that every `TokenEngine` has, unless it declares a schema without them."""

    backend: Literal["auto", "vllm"] = Field(
        default="auto",
        description="`vllm` runs the model on vLLM. `auto` runs it on the int8 kernels or on "
        "torch, as `dtype` and `devices` decide.",
    )
    vllm: VllmArgs | None = Field(
        default=None, description="With `backend: vllm`, the arguments for vLLM."
    )

    @model_validator(mode="after")
    def _refuse_unused_vllm_arguments(self) -> "TokenEngineArgs":
        if self.vllm is not None and self.backend != "vllm":
            raise ValueError("vllm has no effect without backend: vllm")
        return self


@dataclass(frozen=True)
class StageCheckpoint:
    """Stands for the stage's model where no torch model is built: in int8, and on vLLM."""

    name_or_path: str

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"with dtype: int8 or backend: vllm, the inherited load() builds no torch model, so "
            f"its result has name_or_path but no {name}"
        )


@dataclass
class _TokenRequest:
    """One request. It holds one input at a time, and the tokens written for that input."""

    sent: deque[int]
    """The tokens delivered before a crash that have not been matched to their input yet."""
    num_inputs: int = 0
    payload: Payload = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    max_tokens: int = 0
    input_ended: bool = False
    finish_reason: str = "stop"


class TokenEngine(BackendEngine[SampledToken]):
    """Continues each input's prompt with a language model, and makes one chunk of each token.

    A subclass writes `prompt` and `chunk`, and `load` if the model is not the stage's checkpoint.
    """

    Args: ClassVar[type[Section]] = TokenEngineArgs
    dtypes = (*BackendEngine.dtypes, "int8")
    takes_talker_sampling = True
    end_tokens: Collection[int] = ()
    """The ids that end an input. By default, those of the model's generation config."""
    context_length = UNLIMITED
    """The most positions that the model can take, if that is fewer than its config says."""
    slot_layout: SlotLayout | None = None
    """If it is set before `__init__`, each token is one of those that its slot allows."""

    def __init__(self, setup: Setup) -> None:
        if setup.stage.sampling.stop:
            raise ConfigError(f"{setup.name}.{_NO_STOP}")
        self.setup = setup
        self.args: Any = self.Args.model_validate(setup.stage.engine_args)
        self._runner_args = TokenEngineArgs()
        if isinstance(self.args, TokenEngineArgs):
            self._runner_args = self.args
        model = self._start(self.load())
        self.end_tokens = self.end_tokens or model.eos_ids
        backend = model.backend
        backend.context_length = min(backend.context_length, self.context_length)
        loader.warn_of_unused_args(backend, self._runner_args)
        super().__init__(setup, backend)
        self._requests: dict[str, _TokenRequest] = {}

    def load(self) -> "PreTrainedModel | ForwardFunction | StageCheckpoint":
        """Return a transformers causal LM or a forward function.

        This one gives the stage's `model`. A subclass that calls it gets a torch model, which it
        may change, unless the stage asks for int8 or vLLM.
        """
        is_overridden = type(self).load is not TokenEngine.load
        if is_overridden and not self._needs_checkpoint():
            return self._load_torch_model()
        return StageCheckpoint(self._folder)

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerBase":
        """The tokenizer of the stage's `model`, loaded at its first use. `load` may set another."""
        return load_text_tokenizer(self._folder)

    @abstractmethod
    def prompt(self, payload: Payload, request: Request) -> list[int]:
        """The tokens that the model continues for one input. An empty list skips the input."""

    @abstractmethod
    def chunk(self, payload: Payload, tokens: list[int], last: bool) -> Payload:
        """The output fields for the newest of an input's `tokens`, and perhaps their `seconds`."""

    def open(self, job: Job) -> None:
        super().open(job)
        self._requests[job.request.id] = _TokenRequest(deque(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        state = self._requests[id]
        request = self.jobs[id].request
        stage = self.setup.stage
        overrides = request.sampling if stage.output == "text" else request.talker_sampling
        sampling = override(stage.sampling, overrides)
        if sampling.stop:
            raise InvalidRequest(_NO_STOP, "stop")
        prompt = self.prompt(payload, request)
        if not prompt:
            return
        self.backend.check_tokens(prompt, "input")
        state.max_tokens = min(sampling.max_tokens, self.backend.room_after(len(prompt), "input"))
        state.num_inputs += 1
        state.payload = payload
        state.tokens = []
        while state.sent:
            if self._append(state, state.sent.popleft()):
                return
        seed = int(np.random.default_rng([request.seed, state.num_inputs]).integers(2**63))
        generation = GenerationRequest(
            prompt,
            sampling,
            seed,
            state.max_tokens,
            sent=tuple(state.tokens),
            live=request.live,
            stop_ids=self.end_tokens,
            slot_layout=self.slot_layout,
        )
        self.backend.open(id, generation)

    def end(self, id: str) -> None:
        self._requests[id].input_ended = True

    def hungry(self, id: str) -> bool:
        """The next input waits for this one's end, also while vLLM has no token ready."""
        return id not in self.backend and super().hungry(id)

    def emit_result(self, id: str, result: SampledToken, output: Output) -> None:
        state = self._requests[id]
        last = self._append(state, result.token)
        if last:
            self.backend.drop(id)
        if last and state.finish_reason == "length" and self.setup.stage.output != "text":
            self.jobs[id].warn(SPEECH_CUT_WARNING)
        fields = dict(self.chunk(state.payload, state.tokens, last))
        output.seconds[id] = fields.pop("seconds", 0.0)
        output.marks[id] = result.token
        output.emit(id, **fields)

    def finish_reason(self, id: str) -> str | None:
        state = self._requests[id]
        if state.input_ended and id not in self.backend:
            return state.finish_reason
        return None

    def drop(self, id: str) -> None:
        self._requests.pop(id, None)
        super().drop(id)

    def _append(self, state: _TokenRequest, token: int) -> bool:
        """Add a token to the current input's, and return whether it is the last."""
        state.tokens.append(token)
        if token in self.end_tokens:
            return True
        if len(state.tokens) >= state.max_tokens:
            state.finish_reason = "length"
            return True
        return False

    @cached_property
    def _folder(self) -> str:
        model = self.setup.stage.model or self.default_model
        if model is None:
            raise ConfigError(f"{self.setup.name} needs a checkpoint: set `model`")
        return checkpoint_folder(model)

    def _needs_checkpoint(self) -> bool:
        """Whether the stage asks for a runner that reads a checkpoint's files itself."""
        return self.setup.stage.dtype == "int8" or self._runner_args.backend == "vllm"

    def _load_torch_model(self) -> "PreTrainedModel":
        from transformers import AutoModelForCausalLM

        from omni_serve.generation.torch.placement import Placement

        with hub.reading(self._folder):
            return Placement.of(self.setup.stage).load(AutoModelForCausalLM, self._folder)

    def _run_on_torch(self, model: "PreTrainedModel") -> loader.LanguageModel:
        from omni_serve.generation.torch.slot_head import restrict_head

        if self.slot_layout is not None:
            restrict_head(model, self.slot_layout)
        args = self._runner_args
        return loader.run_on_torch(self.setup, model, args, args.prefix_cache_gib)

    def _start(
        self, model: "PreTrainedModel | ForwardFunction | StageCheckpoint"
    ) -> loader.LanguageModel:
        """Start a backend for what `load` returned."""
        setup = self.setup
        args = self._runner_args
        layout = self.slot_layout
        if isinstance(model, StageCheckpoint):
            load_vllm = None
            if args.backend == "vllm":
                vllm_args = args.vllm or VllmArgs()
                load_vllm = partial(loader.load_vllm, setup, self._folder, vllm_args, layout)
            load_int8 = partial(
                loader.load_int8, setup, self._folder, args.prefix_cache_gib, layout
            )
            with hub.reading(self._folder):
                return loader.choose_runner(
                    setup,
                    load_int8=load_int8,
                    load_torch=lambda: self._run_on_torch(self._load_torch_model()),
                    load_vllm=load_vllm,
                )
        if self._needs_checkpoint():
            raise ConfigError(
                f"{setup.name}: dtype int8 and backend vllm run the stage's checkpoint, but this "
                "engine's load() returns a model of its own"
            )
        if hasattr(model, "generation_config"):
            return self._run_on_torch(model)
        if callable(model):
            loop = Loop(FunctionRunner(model), setup.stage.max_batch_tokens)
            return loader.LanguageModel(loop, eos_ids=[])
        raise ConfigError(f"load must return a model or a function, not {type(model).__name__}")
