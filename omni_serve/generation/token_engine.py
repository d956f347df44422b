"""`omni_serve.TokenEngine`: a language model of one's own, on the shared loop."""

from abc import abstractmethod
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.engines.base import Job, Output, Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.backend import GenerationRequest, Sampled
from omni_serve.generation.backend_engine import BackendEngine
from omni_serve.generation.loop import Loop
from omni_serve.generation.runner import FunctionRunner, Runner
from omni_serve.generation.sampling import override
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import as_ids, checkpoint_folder
from omni_serve.payload import Payload
from omni_serve.types.request import Request

_NO_STOP = "sampling.stop: this engine reads no text to stop at"


@dataclass
class _Run:
    """One request. It holds one input at a time, and the tokens written for that."""

    sent: deque[int]
    inputs: int = 0
    payload: Payload = field(default_factory=dict)
    tokens: list[int] = field(default_factory=list)
    limit: int = 0
    ended: bool = False
    reason: str = "stop"


class TokenEngine(BackendEngine):
    takes_talker_sampling = True
    end_tokens: Collection[int] = ()
    """If `load` sets none, those of the model's generation config."""
    context_length = 2**31
    """The most positions that the model can take, if that is fewer than its config says."""

    def __init__(self, setup: Setup) -> None:
        if setup.stage.sampling.stop:
            raise ConfigError(f"{setup.name}.{_NO_STOP}")
        self.setup = setup
        self.args: Any = self.Args.model_validate(setup.stage.engine_args)
        model = self.load()
        runner: Runner
        loop: type[Loop]
        if hasattr(model, "generation_config"):
            from omni_serve.generation.torch.backend import TorchLoop
            from omni_serve.generation.torch.runner import runner_for, sizing

            runner, loop = runner_for(model, sizing(setup.stage)), TorchLoop
            self.end_tokens = self.end_tokens or as_ids(model.generation_config.eos_token_id)
        elif callable(model):
            runner, loop = FunctionRunner(model), Loop
        else:
            raise ConfigError(f"load must return a model or a function, not {type(model).__name__}")
        runner.context_length = min(runner.context_length, self.context_length)
        super().__init__(setup, loop(runner, setup.stage.max_batch_tokens))
        self._runs: dict[str, _Run] = {}

    def load(self) -> Any:
        """A transformers causal LM, by default the stage's, or a function for `FunctionRunner`."""
        from transformers import AutoModelForCausalLM

        from omni_serve.generation.torch.placement import Placement

        if (model := self.setup.stage.model or self.default_model) is None:
            raise ConfigError(f"{self.setup.name} needs a checkpoint: set `model`")
        with hub.reading(folder := checkpoint_folder(model)):
            return Placement.of(self.setup.stage).load(AutoModelForCausalLM, folder)

    @abstractmethod
    def prompt(self, payload: Payload, request: Request) -> list[int]:
        """The tokens that the model continues for one input. With none, it is passed over."""

    @abstractmethod
    def chunk(self, payload: Payload, tokens: list[int], last: bool) -> Payload:
        """The output fields for the newest of an input's `tokens`, and perhaps their `seconds`."""

    def open(self, job: Job) -> None:
        super().open(job)
        self._runs[job.request.id] = _Run(deque(job.sent))

    def add(self, id: str, payload: Payload) -> None:
        run, request, stage = self._runs[id], self.jobs[id].request, self.setup.stage
        own = request.sampling if stage.output == "text" else request.talker_sampling
        sampling = override(stage.sampling, own)
        if sampling.stop:
            raise InvalidRequest(_NO_STOP, "stop")
        if not (prompt := self.prompt(payload, request)):
            return
        self.source.check_tokens(prompt, "input")
        run.limit = min(sampling.max_tokens, self.source.room_after(len(prompt), "input"))
        run.inputs, run.payload, run.tokens = run.inputs + 1, payload, []
        while run.sent:
            if self._take(run, run.sent.popleft()):
                return
        seed = int(np.random.default_rng([request.seed, run.inputs]).integers(2**63))
        self.source.open(
            id, GenerationRequest(prompt, sampling, seed, run.limit, tuple(run.tokens))
        )

    def end(self, id: str) -> None:
        self._runs[id].ended = True

    def write(self, id: str, result: Sampled, output: Output) -> None:
        run = self._runs[id]
        if last := self._take(run, result.token):
            self.source.drop(id)
        fields = {**self.chunk(run.payload, run.tokens, last)}
        output.seconds[id], output.marks[id] = fields.pop("seconds", 0.0), result.token
        output.emit(id, **fields)

    def _take(self, run: _Run, token: int) -> bool:
        """Whether it is the input's last."""
        run.tokens.append(token)
        if cut := token not in self.end_tokens and len(run.tokens) >= run.limit:
            run.reason = "length"
        return cut or token in self.end_tokens

    def finish_reason(self, id: str) -> str | None:
        run = self._runs[id]
        return run.reason if run.ended and id not in self.source else None

    def drop(self, id: str) -> None:
        self._runs.pop(id, None)
        super().drop(id)
