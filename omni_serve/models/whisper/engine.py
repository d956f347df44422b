"""The listener's declarations. The front process imports them, so the model is in `steps`."""

from collections.abc import Mapping
from typing import ClassVar

from omni_serve.config.schema import Section
from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import OPTIONS


class WhisperArgs(Section):
    language: str | None = None
    """Of requests that name none. None: detected in each recording."""
    short_windows: bool = True
    """False encodes all 30 s of every window, as Whisper was trained, at many times the cost."""


class Whisper(Engine):
    """It takes a `file`, or `messages`, which its last chunk hands on with text for their audio."""

    outputs: ClassVar[Mapping[str, Field]] = {
        "segments": per_request(),
        **dict.fromkeys(
            ("language", "language_name", "seconds", "warnings", "messages", *OPTIONS),
            per_request("sometimes"),
        ),
    }
    Args = WhisperArgs
    settings = frozenset({"model", "devices", "dtype"})
    dtypes = (*Engine.dtypes, "int8")
    default_model = "openai/whisper-base"
    resume = "marks"

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.whisper.steps import Steps

        super().__init__(setup)
        args = WhisperArgs.model_validate(setup.stage.engine_args)
        model = setup.stage.model or self.default_model
        self._steps = Steps(setup, model, args.language, args.short_windows)
        self.abilities = Abilities(hears=self._steps.languages, hearing_options=self._steps.options)
        self._jobs: dict[str, Job] = {}

    def open(self, job: Job) -> None:
        self._jobs[job.request.id] = job

    def add(self, id: str, payload: Payload) -> None:
        self._steps.begin(self._jobs[id], payload)

    def end(self, id: str) -> None:
        if not self.ready(id):
            raise InvalidRequest("the request has no audio")

    def ready(self, id: str) -> bool:
        return id in self._steps.tasks

    def select(self, ids: list[str], threads: int) -> list[str]:
        return self._steps.select(ids, threads)

    def step(self, ids: list[str]) -> Output:
        output = Output()
        for id, made in self._steps.step(ids).items():
            if isinstance(made, InvalidRequest):
                output.failed[id] = made
                continue
            output.emit(id, **made.payload)
            output.marks[id] = made.mark
            if made.last:
                output.finished[id] = "stop"
        return output

    def drop(self, id: str) -> None:
        self._jobs.pop(id, None)
        self._steps.tasks.pop(id, None)
