"""The asynchronous Python API, on which the command line and the HTTP server are built."""

import numbers
import os
import secrets
from collections.abc import AsyncIterable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import pydantic
from msgspec import to_builtins
from msgspec.structs import replace

from omni_serve.client.recordings import Recording, recording_fields
from omni_serve.client.stream import Stream
from omni_serve.client.streaming_input import StreamingInput, text_payloads
from omni_serve.client.warm_up import SAMPLE_TEXT, warm_up_branch
from omni_serve.config.schema import Pipeline, Sampling
from omni_serve.errors import ConfigError, InvalidRequest, Overloaded, PayloadError, Unavailable
from omni_serve.models.qwen3_tts.task_type import check_task_type
from omni_serve.payload import Payload, codec
from omni_serve.pipeline.loader import load_pipeline
from omni_serve.pipeline.routes import Branch, Hop, Routes
from omni_serve.pipeline.tasks import with_spare_asr, with_tasks
from omni_serve.runtime.front.orchestrator import Orchestrator
from omni_serve.runtime.observe.activity import Activity
from omni_serve.runtime.request_state import HEALTHY_STATES
from omni_serve.text.parser import voices_outside_blocks
from omni_serve.text.spans import ParsedText
from omni_serve.types import prompt as prompts
from omni_serve.types.prompt import Prompt
from omni_serve.types.request import Request
from omni_serve.types.results import Result, Transcript
from omni_serve.types.verdict import Verdict
from omni_serve.types.voice import Voice
from omni_serve.version import VERSION
from omni_serve.voices.loader import VoiceLoader
from omni_serve.voices.registry import ResolvedVoice, VoiceRegistry
from omni_serve.voices.request import GivenVoice, VoiceRequest, parse_voice
from omni_serve.voices.uploads import VoiceUploads

Priority = Literal["live", "batch"]
AllowVoiceTags = bool | Literal["listed", "presets"] | None
"""Whether tags in the text may change the voice. With "listed", only to the voices on offer, and
with "presets" only to those of them that are not stored, or back to the request's own.

None, the default, allows what True does, except that `[word](/plain/)` stays a link and is not IPA.
"""


@dataclass(frozen=True)
class _RoutedPrompt:
    """A checked prompt, and the stages that it will pass through."""

    route: list[Hop]
    payloads: list[Payload] | StreamingInput
    """The input of the route's first stage."""
    echo: str = ""
    """Verbatim text that the caller wants back as output, though no stage will return it."""
    warnings: tuple[str, ...] = ()
    """What the caller is told about parts of the prompt that the route cannot honour."""


class AsyncOmni:
    """Runs a pipeline's stages in their own processes, for the length of an `async with` block."""

    def __init__(
        self,
        config: str | Path | Pipeline = "default",
        model: str | None = None,
        overrides: Mapping[str, Any] | None = None,
        *,
        trace: str | os.PathLike[str] | None = None,
        voices_dir: str | os.PathLike[str] | None = None,
        verify: bool = False,
    ) -> None:
        if not isinstance(config, Pipeline):
            config = load_pipeline(config, model=model, overrides=overrides)
        elif model or overrides:
            raise TypeError("model and overrides apply to a name or a path, not to a Pipeline")
        elif config.tasks.speak is None:  # It was built in Python, and not by the loader.
            config = with_tasks(config)
        if voices_dir is not None:
            folder = os.path.abspath(os.path.expanduser(voices_dir))
            config = config.model_copy(update={"voices_dir": folder})
        if verify:
            config = with_spare_asr(config)

        self.pipeline = config
        self._routes = Routes(config)
        self._trace = trace
        self._orchestrator: Orchestrator | None = None
        self._voice_loader = VoiceLoader(config.limits)
        self.outputs: frozenset[str] = self._routes.outputs
        """What the pipeline can give, of `text`, `audio` and `transcript`."""
        self.voice_registry = VoiceRegistry(config, self._routes.branches)
        """Lists and resolves voices. It can be used before the pipeline has started."""
        self.voice_uploads = VoiceUploads(self.voice_registry, self._load_voice, self._try_voice)
        """Adds voices to `voices_dir` and deletes them, while the pipeline runs."""

    # Starting and stopping

    async def start(self, stages: Collection[str] | None = None, *, warm_up: bool = True) -> None:
        """Start the named stages, or all of them.

        The warm-up measures what a live request costs. Batch requests have no need of it.
        """
        if self._orchestrator:
            return
        await self._start(self.pipeline.stages if stages is None else stages)
        if not warm_up:
            return
        self.voice_registry.warn_if_voiceless()
        try:
            await self._warm_up()
        except BaseException:
            await self.close()
            raise

    async def _start(self, stages: Collection[str]) -> None:
        """Start the stages. Only the default voice's branch must start; others may stay down."""
        registry = self.voice_registry
        branches = [branch for branch in self._routes.branches if branch.name in stages]
        required = registry.default_branch
        if required not in branches:
            required = next(iter(branches), None)
        optional = {
            stage for branch in branches if branch != required for stage in branch.exclusive_stages
        }

        registry.drop_unusable_voices(branches)
        orchestrator = Orchestrator(self.pipeline, stages, self._trace)
        try:
            await orchestrator.start(optional)
            registry.loaded = orchestrator.abilities()
            registry.drop_unusable_voices(branches)
            await self._check_configured_files()
            if len(branches) > 1 and registry.default_branch is None:
                known = ", ".join(self.voices)
                raise ConfigError(f"voice: no branch has {self.pipeline.voice!r}, only {known}")
        except BaseException:
            await orchestrator.close()
            raise
        self._orchestrator = orchestrator

    async def _check_configured_files(self) -> None:
        """Refuse to start if the YAML gives a running stage an unusable recording or embedding."""
        registry = self.voice_registry
        names = [name for name in self.pipeline.voices if name not in registry.dropped]
        for name in (None, *names):
            request = VoiceRequest(name=name)
            voice = registry.resolve(request)
            stages = (
                [voice.branch.name] if voice.branch else self.pipeline.stages_with_output("audio")
            )
            if voice.source is None or not all(stage in registry.loaded for stage in stages):
                continue
            try:
                await self._voice_loader.load(registry.validate(request), None, "voice")
            except InvalidRequest as error:
                key = f"voices.{name}" if name else "voice"
                cause = str(error).removeprefix("voice: ")
                raise ConfigError(f"{key}: {voice.label}: {cause}") from None

    async def _warm_up(self) -> None:
        orchestrator = self._running()
        replicas = orchestrator.replicas
        ready = {stage for stage, group in replicas.items() if group[0].state in HEALTHY_STATES}
        with orchestrator.warming_up() as admission:
            for branch in self._routes.branches:
                if ready.issuperset(branch.stages):
                    await warm_up_branch(branch, self.stream, self.voice_registry, admission)

    async def close(self) -> None:
        """Stop every stage. Requests that are still running fail with Unavailable."""
        orchestrator = self._orchestrator
        self._orchestrator = None
        if orchestrator:
            await orchestrator.close()

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    def _running(self) -> Orchestrator:
        if self._orchestrator is None:
            raise Unavailable("the pipeline is not running: use it in a `with` block")
        return self._orchestrator

    # What the pipeline offers, and how it is doing

    @property
    def prompts(self) -> frozenset[str]:
        """The prompt keys and the media that the pipeline takes."""
        if self._routes.transcribes_prompts:
            return self._thinker_prompts | {"audio"}
        return self._thinker_prompts

    @property
    def _thinker_prompts(self) -> frozenset[str]:
        return self.voice_registry.stage_abilities(self.pipeline.tasks.chat).prompts

    @property
    def voices(self) -> list[str]:
        """The names of the voices on offer: the YAML's, the engines' and the stored ones."""
        return self.voice_registry.names

    def health(self) -> dict[str, Any]:
        """The state of each stage's replicas, as `GET /health` returns it."""
        if self._orchestrator is None:
            return {"status": "stopped", "version": VERSION, "stages": []}
        return self._orchestrator.health()

    def metrics(self) -> bytes:
        """The metrics, in Prometheus's text format."""
        return self._running().metrics()

    def activity(self) -> Activity:
        """Recent steps and requests, which the playground draws. Its shape may change."""
        return self._running().monitor.activity

    # Answering and reading aloud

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
        priority: Priority = "live",
        speed: float = 1.0,
        spoken_form: bool = True,
        pronunciations: Mapping[str, str] | None = None,
        allow_voice_tags: AllowVoiceTags = None,
        parsed: ParsedText | None = None,
        request_id: str | None = None,
    ) -> Stream:
        """Start a request. A prompt's own `voice`, `seed`, `speed` and `pronunciations` win.

        With `verbatim`, the prompt may be the pieces of a text that is still being written.
        If it is one part of a longer text that has been parsed already, `parsed` is its spans.
        """
        self._running()
        if parsed and (isinstance(prompt, AsyncIterable) or not (verbatim and spoken_form)):
            raise InvalidRequest("parsed needs a whole text, verbatim and spoken_form", "parsed")
        fields = _prompt_fields(prompt, verbatim)
        outputs = self._checked_outputs(modalities, verbatim)
        resolved = self._checked_voice(fields.pop("voice", voice), speaks="audio" in outputs)
        thinker_sampling = _checked_sampling(sampling)
        if seed is None:
            seed = thinker_sampling.pop("seed", None)
        request = Request(
            id=request_id or _new_request_id(),
            seed=self._checked_seed(fields.pop("seed", seed)),
            live=_is_live(priority),
            verbatim=verbatim,
            in_pieces=isinstance(prompt, AsyncIterable),
            spoken="audio" in outputs,
            speed=prompts.checked_speed(fields.pop("speed", speed)),
            spoken_form=spoken_form,
            pronunciations=_pronunciations(pronunciations, fields.pop("pronunciations", None)),
            allows_plain_ipa=bool(allow_voice_tags),
            sampling=thinker_sampling,
            talker_sampling=self._checked_talker_sampling(talker_sampling, resolved.branch),
        )
        if isinstance(prompt, AsyncIterable):
            routed = self._route_pieces(prompt, outputs, resolved.branch)
        elif verbatim:
            routed = self._route_text(fields, parsed, outputs, resolved.branch)
        else:
            routed = self._route_chat(fields, outputs, resolved)
        whole_text = parsed or fields.get("prompt")
        request = self._allow_voice_tags(request, resolved, allow_voice_tags, whole_text)
        return self._submit(request, routed, resolved)

    def _checked_outputs(self, modalities: Collection[str] | None, verbatim: bool) -> set[str]:
        if self.outputs == {"transcript"}:
            raise InvalidRequest("this pipeline has only a listener: it only transcribes", "model")
        offered = set(self.outputs - {"transcript"})
        if verbatim:
            offered.add("text")
        if modalities is None:
            modalities = offered
        elif isinstance(modalities, str):
            modalities = [modalities]
        outputs = set(modalities)
        if not outputs or not outputs <= offered:
            message = f"this pipeline gives {sorted(offered)}, not {sorted(outputs)}"
            raise InvalidRequest(message, "modalities")
        if verbatim and "audio" not in outputs:
            raise InvalidRequest("verbatim reading needs audio among the outputs", "modalities")
        if not verbatim and not self.pipeline.tasks.chat:
            raise InvalidRequest("this pipeline has no thinker: it only reads verbatim", "verbatim")
        return outputs

    def _checked_voice(self, given: GivenVoice, *, speaks: bool) -> ResolvedVoice:
        request = parse_voice(given)
        voice = self.voice_registry.validate(request, speaks=speaks)
        if speaks and request.task_type:
            check_task_type(request.task_type, voice, self.voice_registry.abilities(voice.branch))
        return voice

    def _checked_seed(self, seed: object) -> int:
        """The caller's seed, or else the first that a stage is configured with, or a random one."""
        if seed is None:
            for stage in self.pipeline.stages.values():
                if stage.sampling.seed is not None:
                    return stage.sampling.seed
            return secrets.randbelow(2**31)
        if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
            raise InvalidRequest(f"seed must be an integer, not {seed!r}", "seed")
        return int(seed) % 2**63

    def _checked_talker_sampling(
        self, sampling: Mapping[str, Any] | None, branch: Branch | None
    ) -> dict[str, Any]:
        checked = _checked_sampling(sampling)
        if checked and not self.voice_registry.branch_samples(branch):
            raise InvalidRequest("this voice's talker does not sample", "talker_sampling")
        if "seed" in checked:
            raise InvalidRequest("a request has one seed for all stages", "talker_sampling")
        return checked

    def _route_chat(
        self, fields: Mapping[str, Any], outputs: set[str], voice: ResolvedVoice
    ) -> _RoutedPrompt:
        """A prompt for the thinker to answer. If it has audio, it enters at the ASR stage."""
        thinker = self.pipeline.tasks.chat
        if "audio" in outputs and voice.branch and thinker not in voice.branch.stages:
            message = f"the voice {voice.display_name!r} only reads text verbatim"
            raise InvalidRequest(message, "voice")
        has_asr = self._routes.transcribes_prompts
        limits = self.pipeline.limits
        payload, query = prompts.first_payload(fields, self._thinker_prompts, limits, has_asr)
        if has_asr and any(part.type == "audio" for part in query.media):
            route = self._routes.route(outputs | {"transcript"}, None, voice.branch)
        else:
            route = self._routes.route(outputs, thinker, voice.branch)
        return _RoutedPrompt(route, [payload])

    def _route_text(
        self,
        fields: Mapping[str, Any],
        parsed: ParsedText | None,
        outputs: set[str],
        branch: Branch | None,
    ) -> _RoutedPrompt:
        """A whole text to read aloud."""
        entry = self._reading_stage(branch)
        text = prompts.verbatim_text(fields, self.pipeline.limits)
        route = self._routes.route(["audio"], entry, branch)
        echo = text if "text" in outputs else ""
        if parsed and self._routes.reads_aloud(entry):
            return _RoutedPrompt(route, [{"text": text, "parsed": to_builtins(parsed)}], echo)

        warnings: tuple[str, ...] = ()
        if parsed and parsed.voices:
            warnings = (f"a change of voice was left out: the stage {entry!r} takes only text",)
        if entry == self.pipeline.tasks.chat:  # A thinker takes its text in one chunk.
            return _RoutedPrompt(route, [{"text": text}], echo, warnings)
        return _RoutedPrompt(route, text_payloads(text), echo, warnings)

    def _route_pieces(
        self, pieces: AsyncIterable[str], outputs: set[str], branch: Branch | None
    ) -> _RoutedPrompt:
        """A text to read aloud while it is still being written."""
        entry = self._reading_stage(branch)
        enters_at_thinker = entry == self.pipeline.tasks.chat  # It takes its text in one chunk.
        streaming_input = StreamingInput(
            pieces, self.pipeline.limits, whole=enters_at_thinker, echoes="text" in outputs
        )
        return _RoutedPrompt(self._routes.route(["audio"], entry, branch), streaming_input)

    def _reading_stage(self, branch: Branch | None) -> str:
        """The stage at which text to read aloud enters a branch."""
        cannot_read = "this pipeline cannot read text verbatim"
        if branch is None:
            raise InvalidRequest(cannot_read, "verbatim")
        if branch.reading_stage is None:
            cause = f"tasks.speak names no stage of the branch {' -> '.join(branch.stages)}"
            raise InvalidRequest(f"this voice cannot read text verbatim: {cause}", "verbatim")
        if branch.reading_stage == self.pipeline.tasks.chat and "text" not in self.prompts:
            raise InvalidRequest(cannot_read, "verbatim")
        return branch.reading_stage

    def _allow_voice_tags(
        self,
        request: Request,
        voice: ResolvedVoice,
        allow: AllowVoiceTags,
        text: str | ParsedText | None,
    ) -> Request:
        """Tell a request which voices its tags may name. `text` is the prompt, if it is whole."""
        if allow not in (None, False, True, "listed", "presets"):
            message = f"allow_voice_tags is True, False, 'listed' or 'presets', not {allow!r:.60}"
            raise InvalidRequest(message, "allow_voice_tags")
        if allow is False or not request.spoken or not request.spoken_form:
            return request
        if not self.voice_registry.abilities(voice.branch).changes_voice:
            return request
        # Only the caller's own text may name a path, and never what a thinker has written.
        is_trusted = request.verbatim and allow in (None, True)
        allowed = self.voice_registry.allowed_voices(
            voice, open=is_trusted, with_stored=allow != "presets"
        )
        if request.verbatim and text and not is_trusted:
            # Refuse an unknown voice now: once audio has left, it is too late for an HTTP status.
            names = text.voices if isinstance(text, ParsedText) else voices_outside_blocks(text)
            for name in names:
                allowed.find(name)
        return replace(request, allowed_voices=allowed)

    def _submit(
        self, request: Request, prompt: _RoutedPrompt, voice: ResolvedVoice | None = None
    ) -> Stream:
        """Hand a request to the router. If its voice has a file, the stages wait for that."""
        orchestrator = self._running()
        voice = voice or ResolvedVoice()
        request = replace(request, voice=voice.name)
        if voice.value != Voice():
            request = replace(request, voice_value=voice.value)
        load_voice = None
        if voice.source:
            param = "voice" if voice.label else "ref_audio"
            load_voice = partial(self._load_voice, voice, param, live=request.live)

        encoded = _encoded(prompt.payloads)
        router = orchestrator.router
        try:
            stream = Stream(router, request, prompt.route, encoded, prompt.echo, load_voice)
        except Overloaded:
            orchestrator.monitor.refused.inc()
            raise
        stream.voice = voice.display_name
        stream.warn(list(prompt.warnings))
        return stream

    async def _load_voice(self, voice: ResolvedVoice, param: str, *, live: bool = True) -> Voice:
        """Read a voice's file. If the ASR stage runs, it makes a recording's missing transcript."""
        transcribe = None
        if self.pipeline.tasks.transcribe in self.voice_registry.loaded:
            priority = "live" if live else "batch"
            transcribe = partial(self.transcribe, priority=priority, seed=0)
        return await self._voice_loader.load(voice, transcribe, param)

    async def _try_voice(self, voice: ResolvedVoice) -> None:
        """Begin to speak a short text, and raise whatever the engine has against the voice."""
        branch = voice.branch
        if branch is None or branch.reading_stage is None:
            raise InvalidRequest("this pipeline cannot read text, so it cannot try a voice")
        request = Request(id=_new_request_id(), verbatim=True)
        route = self._routes.route(["audio"], branch.reading_stage, branch)
        prompt = _RoutedPrompt(route, [{"text": SAMPLE_TEXT}])
        async with self._submit(request, prompt, voice) as stream:
            await anext(stream, None)

    # Verifying

    async def verify(
        self,
        speech: Result | bytes,
        text: str | None = None,
        *,
        language: str | None = None,
        speed: float = 1.0,
        parsed: ParsedText | None = None,
    ) -> Verdict:
        """Check a result's audio, or the bytes of an audio file, against what it should say.

        A result knows its own text and language. `speed` and `parsed` are those that it was made
        with. A pipeline that has no ASR stage must have been given `verify=True`.
        """
        from omni_serve.client.verification import Verifier  # It imports PyAV, which is slow.

        if "transcript" not in self.outputs:
            message = "this pipeline has no listener to hear the speech; verify=True adds one"
            raise InvalidRequest(message, "model")
        verifier = Verifier(self.pipeline, self.voice_registry, self.transcription)
        return await verifier.verify(speech, text, parsed, language, prompts.checked_speed(speed))

    # Transcribing

    async def transcribe(self, data: Recording, **options: Any) -> Transcript:
        """Transcribe an audio or video file. The options are those of `transcription`."""
        result = await self.transcription(data, **options).result()
        return result.transcript or Transcript.join([])

    @property
    def times_words(self) -> bool:
        """Whether the running ASR model can time each word that it transcribes."""
        asr = self.voice_registry.stage_abilities(self.pipeline.tasks.transcribe)
        return "words" in asr.hearing_options

    def transcription(
        self,
        data: Recording,
        *,
        language: str | None = None,
        languages: Collection[str] = (),
        likely_language: str | None = None,
        prompt: str | None = None,
        words: bool = False,
        translate: bool = False,
        temperature: float = 0.0,
        seed: int | None = None,
        priority: Priority = "live",
        request_id: str | None = None,
    ) -> Stream:
        """Start to transcribe a file. Each delta's `transcript` is the next part.

        Given a path or an open file in place of bytes, Whisper reads it a little at a time.
        """
        if "transcript" not in self.outputs:
            raise InvalidRequest(
                "this pipeline has no listener, so it cannot transcribe; --config voice has one",
                "model",
            )
        self._running()
        limits = self.pipeline.limits
        asr = self.voice_registry.stage_abilities(self.pipeline.stages_with_output("transcript")[0])
        options = {"likely_language": likely_language, "words": words, "translate": translate}
        opens_files = asr.opens_files and self.pipeline.launcher != "ray"
        payload = recording_fields(data, limits, opens_files)
        payload |= prompts.transcription_payload(language, prompt, temperature, limits)
        payload |= prompts.possible_languages(languages, payload, limits)
        payload |= prompts.asr_option_fields(options, asr.hearing_options, limits)
        request = Request(
            id=request_id or _new_request_id(),
            seed=self._checked_seed(seed),
            live=_is_live(priority),
        )
        return self._submit(request, _RoutedPrompt(self._routes.route(["transcript"]), [payload]))


def _new_request_id() -> str:
    return f"req-{secrets.token_hex(6)}"


def _prompt_fields(prompt: Prompt | AsyncIterable[str], verbatim: bool) -> dict[str, Any]:
    """The prompt as a dict. Text that is still being written has no fields yet."""
    if not isinstance(prompt, AsyncIterable):
        return prompts.as_fields(prompt)
    if not verbatim:
        raise InvalidRequest("text in pieces needs verbatim=True", "verbatim")
    return {}


def _is_live(priority: str) -> bool:
    if priority not in ("live", "batch"):
        raise InvalidRequest(f"priority is 'live' or 'batch', not {priority!r}", "priority")
    return priority == "live"


def _pronunciations(
    of_option: Mapping[str, str] | None, of_prompt: Mapping[str, str] | None
) -> dict[str, str]:
    return prompts.checked_pronunciations(of_option) | prompts.checked_pronunciations(of_prompt)


def _checked_sampling(sampling: Mapping[str, Any] | None) -> dict[str, Any]:
    if not sampling:
        return {}
    try:
        return Sampling.model_validate(dict(sampling)).model_dump(exclude_unset=True)
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        param = str(problem["loc"][0])
        raise InvalidRequest(f"{param}: {problem['msg']}", param) from None


def _encoded(payloads: list[Payload] | StreamingInput) -> list[dict[str, bytes]] | StreamingInput:
    if isinstance(payloads, StreamingInput):
        return payloads  # It encodes each piece as the piece comes.
    try:
        return [codec.encode(payload) for payload in payloads]
    except PayloadError as error:
        raise InvalidRequest(f"the prompt's {error}", "messages") from None
