"""The `whisper` engine's declarations.

The front process imports this module and has no use for the kernels, so the model is in `batcher`.
"""

from collections.abc import Mapping
from typing import ClassVar

import pydantic

from omni_serve.config.schema import Section
from omni_serve.engines.base import Abilities, Engine, Job, Output, Setup
from omni_serve.errors import InvalidRequest
from omni_serve.payload import Field, Payload, per_request
from omni_serve.types.prompt import CHAT_OPTIONS


class WhisperArgs(Section):
    language: str | None = pydantic.Field(
        default=None,
        description="The language of requests that name none. If it is unset, the language is "
        "detected in each recording.",
    )
    short_windows: bool = pydantic.Field(
        default=True,
        description="Whether only the audio and one second more are encoded, beside padding that "
        "was encoded once. `false` encodes all 30 s of every window, as Whisper was trained, at "
        "many times the cost.",
    )


class Whisper(Engine):
    """Transcribes a `file`, or the audio in `messages`, which the last chunk hands on as text."""

    outputs: ClassVar[Mapping[str, Field]] = {
        "segments": per_request(),
        "transcribed_seconds": per_request("sometimes"),
        "damage": per_request("sometimes"),
        **dict.fromkeys(
            ("language", "language_name", "seconds", "warnings", "messages", *CHAT_OPTIONS),
            per_request("sometimes"),
        ),
    }
    Args = WhisperArgs
    settings = frozenset({"model", "devices", "dtype"})
    dtypes = (*Engine.dtypes, "int8")
    default_model = "openai/whisper-base"
    resume = "marks"

    def __init__(self, setup: Setup) -> None:
        from omni_serve.models.whisper.batcher import WhisperBatcher

        super().__init__(setup)
        args = WhisperArgs.model_validate(setup.stage.engine_args)
        model = setup.stage.model or self.default_model
        self._batcher = WhisperBatcher(setup, model, args.language, args.short_windows)
        languages = self._batcher.vocabulary.languages
        options = {"likely_language", "words"}
        if len(languages) > 1:
            options.add("translate")
        self.abilities = Abilities(
            hears=languages, hearing_options=frozenset(options), opens_files=True
        )
        self.device = self._batcher.device
        self.dtype = self._batcher.dtype
        self._jobs: dict[str, Job] = {}

    def open(self, job: Job) -> None:
        self._jobs[job.request.id] = job

    def add(self, id: str, payload: Payload) -> None:
        self._batcher.add_request(self._jobs[id], payload)

    def end(self, id: str) -> None:
        if not self.ready(id):
            raise InvalidRequest("the request has no audio")

    def ready(self, id: str) -> bool:
        return id in self._batcher.requests

    def select(self, ids: list[str], threads: int) -> list[str]:
        return self._batcher.select(ids, threads)

    def step(self, ids: list[str]) -> Output:
        return self._batcher.step(ids)

    def drop(self, id: str) -> None:
        self._jobs.pop(id, None)
        request = self._batcher.requests.pop(id, None)
        if request:
            request.close()
