"""The Python API. The command line and the HTTP server are built on it."""

import numbers
import os
import secrets
from collections.abc import AsyncIterable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from msgspec.structs import replace

from omni_serve.client.casting import Allowance, Casting
from omni_serve.client.library import Library
from omni_serve.client.recordings import Listener
from omni_serve.client.stream import Stream
from omni_serve.client.warm_up import TEXT, voice_for, warm_up
from omni_serve.client.writing import Writing, cut
from omni_serve.config.schema import Pipeline, Sampling
from omni_serve.engines import Abilities
from omni_serve.errors import ConfigError, InvalidRequest, Overloaded, PayloadError, Unavailable
from omni_serve.payload import Payload, codec
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.routes import Hop, Routes
from omni_serve.pipeline.tasks import with_tasks
from omni_serve.runtime.front.admission import Admission
from omni_serve.runtime.front.orchestrator import Orchestrator
from omni_serve.runtime.observe.activity import Activity
from omni_serve.types import prompt as prompts
from omni_serve.types.prompt import Prompt
from omni_serve.types.request import Request
from omni_serve.types.results import Transcript
from omni_serve.types.voice import Voice
from omni_serve.voices.check import leave_out_impossible
from omni_serve.voices.registry import ResolvedVoice, VoiceRegistry
from omni_serve.voices.request import GivenVoice, parse


class AsyncOmni:
    """A pipeline's processes, from `async with` to its end."""

    def __init__(
        self,
        config: str | Path | Pipeline = "default",
        model: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        trace: str | os.PathLike[str] | None = None,
        voices_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(config, Pipeline):
            config = load_pipeline(config, model=model, overrides=overrides)
        elif model or overrides:
            raise TypeError("model and overrides apply to a name or a path, not to a Pipeline")
        elif config.tasks.speak is None:  # it did not come from the loader
            config = with_tasks(config)
        if voices_dir is not None:
            folder = os.path.abspath(os.path.expanduser(voices_dir))
            config = config.model_copy(update={"voices_dir": folder})
        self.pipeline = config
        self._routes, self._trace = Routes(config), trace
        self._orchestrator: Orchestrator | None = None
        self.voice_registry = VoiceRegistry(config, self._routes.branches)
        self._voices = self.voice_registry
        self._casting = Casting(self.voice_registry)
        self.library = Library(config, self.voice_registry, self._rehearse, self._listener)
        self.outputs: frozenset[str] = self._routes.outputs

    async def start(self, stages: Collection[str] | None = None, *, warm_up: bool = True) -> None:
        """Start the stages that are named, or all of them.

        The warm-up measures what a live request costs. Batch requests have no need of it.
        """
        if self._orchestrator:
            return
        await self._start(self.pipeline.stages if stages is None else stages)
        if not warm_up:
            return
        try:
            with self._running().rehearsal() as admission:
                await self._warm_up(admission)
        except BaseException:
            await self.close()
            raise

    async def _warm_up(self, admission: Admission) -> None:
        branches, replicas = self._routes.branches, self._running().replicas
        default = self.voice_registry.locate(None)[0]
        for branch in branches:
            if all(
                name in replicas and replicas[name][0].state == "ready" for name in branch.stages
            ):
                stream = partial(self.stream, voice=voice_for(branch, self.voice_registry))
                answers = branch == default and "messages" in self._takes
                await warm_up(stream, self.pipeline, branch, answers, admission)

    async def _start(self, stages: Collection[str]) -> None:
        """A branch that cannot start is left down, unless it is the only one or the default's."""
        branches = [branch for branch in self._routes.branches if branch.name in stages]
        default = self.voice_registry.locate(None)[0]
        main = default if default in branches else next(iter(branches), None)
        leave_out_impossible(self.voice_registry, self.pipeline, branches)
        orchestrator = Orchestrator(self.pipeline, stages, self._trace)
        try:
            await orchestrator.start({n for b in branches if b != main for n in b.own})
            self.voice_registry.loaded = orchestrator.abilities()
            leave_out_impossible(self.voice_registry, self.pipeline, branches)
            await self.library.check_configured()
            if len(branches) > 1 and self.voice_registry.locate(None)[0] is None:
                known = ", ".join(self.voices)
                raise ConfigError(f"voice: no branch has {self.pipeline.voice!r}, only {known}")
        except BaseException:
            await orchestrator.close()
            raise
        self._orchestrator = orchestrator

    async def close(self) -> None:
        orchestrator, self._orchestrator = self._orchestrator, None
        if orchestrator:
            await orchestrator.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    @property
    def prompts(self) -> frozenset[str]:
        """The prompt keys and the media that the pipeline takes."""
        return self._takes | {"audio"} if self._routes.transcribes_prompts else self._takes

    @property
    def _takes(self) -> frozenset[str]:
        return self.voice_registry.loaded.get(self.pipeline.tasks.chat or "", Abilities()).prompts

    @property
    def voices(self) -> list[str]:
        """The voices on offer: the YAML's names, what they stand for, the engines', the stored."""
        return self.voice_registry.names

    def health(self) -> dict[str, Any]:
        if self._orchestrator is None:
            return {"status": "stopped", "stages": []}
        return self._orchestrator.health()

    def metrics(self) -> bytes:
        return self._running().metrics()

    def activity(self) -> Activity:
        """Recent steps and requests, which the playground draws. Its shape may change."""
        return self._running().monitor.activity

    def stream(
        self,
        prompt: Prompt | AsyncIterable[str],
        *,
        voice: GivenVoice = None,
        seed: int | None = None,
        verbatim: bool = False,
        modalities: Collection[str] | None = None,
        sampling: Mapping[str, Any] | None = None,
        talker_sampling: Mapping[str, Any] | None = None,
        priority: Literal["live", "batch"] = "live",
        speed: float = 1.0,
        spoken_form: bool = True,
        pronunciations: Mapping[str, str] | None = None,
        allow_voice_tags: Allowance = None,
        request_id: str | None = None,
    ) -> Stream:
        """Start a request. A prompt's own `voice`, `seed`, `speed` and `pronunciations` win.

        With `verbatim`, it may be the pieces of a text that is still being written.
        """
        self._running()
        if isinstance(prompt, AsyncIterable) and not verbatim:
            raise InvalidRequest("text in pieces needs verbatim=True", "verbatim")
        fields = {} if isinstance(prompt, AsyncIterable) else prompts.as_fields(prompt)
        outputs = self._outputs(modalities, verbatim)
        overrides = _checked_sampling(sampling or {})
        seed = fields.pop("seed", overrides.pop("seed", None) if seed is None else seed)
        choice = self.voice_registry.choose(parse(fields.pop("voice", voice)), "audio" in outputs)
        branch, voice = choice.branch, choice.label or choice.name
        request = Request(
            id=request_id or _new_id(),
            seed=self._seed(seed),
            live=_is_live(priority),
            verbatim=verbatim,
            in_pieces=isinstance(prompt, AsyncIterable),
            spoken="audio" in outputs,
            speed=prompts.checked_speed(fields.pop("speed", speed)),
            spoken_form=spoken_form,
            pronunciations=prompts.checked_pronunciations(pronunciations)
            | prompts.checked_pronunciations(fields.pop("pronunciations", None)),
            sampling=overrides,
            talker_sampling=_checked_sampling(talker_sampling or {}),
        )
        if talker_sampling and not self.voice_registry.talker_samples(branch):
            raise InvalidRequest("this voice's talker does not sample", "talker_sampling")
        if "seed" in request.talker_sampling:
            raise InvalidRequest("a request has one seed for all stages", "talker_sampling")
        chat, echo, limits = self.pipeline.tasks.chat, "", self.pipeline.limits
        if not verbatim:
            if "audio" in outputs and branch and chat not in branch.stages:
                raise InvalidRequest(f"the voice {voice!r} only reads text verbatim", "voice")
            listener = self._routes.transcribes_prompts
            payload, query = prompts.first_payload(fields, self._takes, limits, listener)
            payloads: list[Payload] | Writing = [payload]
            if listener and any(part.type == "audio" for part in query.media):
                outputs.add("transcript")
            entry = None if "transcript" in outputs else chat
        else:
            entry = branch.speak if branch else None
            if branch and entry is None:
                cause = f"tasks.speak names no stage of the branch {' -> '.join(branch.stages)}"
                raise InvalidRequest(f"this voice cannot read text verbatim: {cause}", "verbatim")
            if entry is None or (entry == chat and "text" not in self.prompts):
                raise InvalidRequest("this pipeline cannot read text verbatim", "verbatim")
            if isinstance(prompt, AsyncIterable):
                payloads = Writing(prompt, limits, whole=entry == chat, echoes="text" in outputs)
            else:
                text = prompts.verbatim_text(fields, limits)
                payloads, echo = cut(text, whole=entry == chat), text if "text" in outputs else ""
            outputs = {"audio"}
        request = self._casting.allowed(request, choice, allow_voice_tags, fields.get("prompt"))
        route = self._routes.route(outputs, entry, branch)
        return self._begin(request, route, payloads, echo, choice)

    async def transcribe(self, data: bytes, **options: Any) -> Transcript:
        """What the listener hears in an audio file's bytes. Options: `transcription`."""
        result = await self.transcription(data, **options).result()
        return result.transcript or Transcript.join([])

    def transcription(
        self,
        data: bytes,
        *,
        language: str | None = None,
        languages: Collection[str] = (),
        likely_language: str | None = None,
        prompt: str | None = None,
        words: bool = False,
        translate: bool = False,
        temperature: float = 0.0,
        seed: int | None = None,
        priority: Literal["live", "batch"] = "live",
        request_id: str | None = None,
    ) -> Stream:
        """Start to transcribe. Each delta's `transcript` is the next piece."""
        if "transcript" not in self.outputs:
            raise InvalidRequest(
                "this pipeline has no listener, so it cannot transcribe; --config voice has one",
                "model",
            )
        self._running()
        limits, able = self.pipeline.limits, self.library.hearing_options
        payload = prompts.recording(data, language, prompt, temperature, limits)
        payload |= prompts.possible_languages(languages, payload, limits)
        options = {"likely_language": likely_language, "words": words, "translate": translate}
        payload |= prompts.hearing_options(options, able, limits)
        request = Request(
            id=request_id or _new_id(), seed=self._seed(seed), live=_is_live(priority)
        )
        return self._begin(request, self._routes.route(["transcript"]), [payload])

    def _listener(self, live: bool) -> Listener | None:
        if self.pipeline.tasks.transcribe not in self.voice_registry.loaded:
            return None
        return partial(self.transcribe, priority="live" if live else "batch", seed=0)

    def _rehearse(self, choice: ResolvedVoice) -> Stream:
        entry = choice.branch.speak if choice.branch else None
        if entry is None:
            raise InvalidRequest("this pipeline cannot read text, so it cannot try a voice")
        route = self._routes.route(["audio"], entry, choice.branch)
        return self._begin(
            Request(id=_new_id(), verbatim=True), route, [{"text": TEXT}], "", choice
        )

    def _begin(
        self,
        request: Request,
        route: list[Hop],
        payloads: list[Payload] | Writing,
        echo: str = "",
        choice: ResolvedVoice = ResolvedVoice(),  # noqa: B008 (it is frozen)
    ) -> Stream:
        orchestrator = self._running()
        value = None if choice.value == Voice() else choice.value
        request = replace(request, voice=choice.name, voice_value=value)
        later = partial(self.library.value, choice, request.live) if choice.source else None
        try:
            encoded = payloads if isinstance(payloads, Writing) else [*map(codec.encode, payloads)]
        except PayloadError as error:
            raise InvalidRequest(f"the prompt's {error}", "messages") from None
        try:
            stream = Stream(orchestrator.router, request, route, encoded, echo, later)
        except Overloaded:
            orchestrator.monitor.refused.inc()
            raise
        stream.voice = choice.label or choice.name
        return stream

    def _running(self) -> Orchestrator:
        if self._orchestrator is None:
            raise Unavailable("the pipeline is not running: use it in a `with` block")
        return self._orchestrator

    def _outputs(self, modalities: Collection[str] | None, verbatim: bool) -> set[str]:
        if self.outputs == {"transcript"}:
            raise InvalidRequest("this pipeline has only a listener: it only transcribes", "model")
        offered = (self.outputs | {"text"} if verbatim else self.outputs) - {"transcript"}
        if isinstance(modalities, str):
            modalities = [modalities]
        outputs = set(offered if modalities is None else modalities)
        if not outputs or not outputs <= offered:
            message = f"this pipeline gives {sorted(offered)}, not {sorted(outputs)}"
            raise InvalidRequest(message, "modalities")
        if verbatim and "audio" not in outputs:
            raise InvalidRequest("verbatim reading needs audio among the outputs", "modalities")
        if not verbatim and not self.pipeline.tasks.chat:
            raise InvalidRequest("this pipeline has no thinker: it only reads verbatim", "verbatim")
        return outputs

    def _seed(self, seed: Any) -> int:
        if seed is None:
            configured = (stage.sampling.seed for stage in self.pipeline.stages.values())
            return next((s for s in configured if s is not None), secrets.randbelow(2**31))
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise InvalidRequest(f"seed must be an integer, not {seed!r}", "seed")
        return int(seed) % 2**63


def _new_id() -> str:
    return f"req-{secrets.token_hex(6)}"


def _is_live(priority: str) -> bool:
    if priority not in ("live", "batch"):
        raise InvalidRequest(f"priority is 'live' or 'batch', not {priority!r}", "priority")
    return priority == "live"


def _checked_sampling(sampling: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return Sampling.model_validate(dict(sampling)).model_dump(exclude_unset=True)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        param = str(problem["loc"][0])
        raise InvalidRequest(f"{param}: {problem['msg']}", param) from None
