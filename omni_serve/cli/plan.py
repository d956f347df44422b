"""What a run is to make: for each prompt, its options, its files' names and its fingerprint."""

import hashlib
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from functools import cache
from typing import Any, Literal

import msgspec

from omni_serve.cli.prompts import Prompt
from omni_serve.engines import BUILT_IN
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.runtime.routes import Routes
from omni_serve.runtime.voices import Choice, Voices
from omni_serve.types.schema import Pipeline, Stage
from omni_serve.types.voice import Voice
from omni_serve.voices.spec import Source, Spec

# Changing these after a crash, say to fit in memory, must not throw finished work away.
_SPEED_ONLY = {"replicas", "max_batch_size", "max_batch_tokens", "devices", "threads", "resources"}
_SPEED_ONLY |= {"replica_devices"}
_SPEED_ONLY_ARGS = {"graphs", "cache_share"}
_Format = Callable[[dict[str, Any], Spec, int | None], str]
"""From a prompt, its voice and its seed to its fingerprint."""
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Settings:
    """The flags that change what is written."""

    modalities: tuple[str, ...]
    voice: str | None = None
    seed: int | None = None
    verbatim: bool = False
    spoken_form: bool = True
    captions: Literal["srt", "vtt"] | None = None
    media: list[dict[str, Any]] = field(default_factory=list)
    manner: Spec = field(default_factory=Spec)
    """What the flags say of the voice, beside its name."""


@dataclass(frozen=True, slots=True)
class Task:
    prompt: Prompt
    voice: Spec
    seed: int | None
    text_stem: str
    audio_stem: str
    fingerprints: tuple[str, ...]
    """The one to write, then what earlier releases wrote for the same result."""

    @property
    def fingerprint(self) -> str:
        return self.fingerprints[0]

    def file(self, suffix: str) -> str:
        return f"{self.text_stem if suffix == 'txt' else self.audio_stem}.{suffix}"

    @property
    def files(self) -> list[str]:
        """Every name that is this prompt's, whichever of them the flags ask for."""
        return [self.file(suffix) for suffix in ("txt", "wav", "srt", "vtt")]


def plan(
    prompts: list[Prompt], settings: Settings, pipeline: Pipeline, earlier: Pipeline | None = None
) -> list[Task]:
    """`earlier` is the pipeline as the release that wrote fingerprints of format 1 read it."""
    formats = [_format_2(settings, pipeline), *([_format_1(settings, earlier)] if earlier else [])]
    stems = {p.index: (f"{p.index:05d}", f"output_{p.index}") for p in prompts if p.id is None}
    taken = {stem for pair in stems.values() for stem in pair}
    tasks = []
    voice_of = cache(lambda name, own: _voice(settings, name, own))
    for prompt in prompts:
        voice = voice_of(prompt.voice, prompt.manner)
        seed = settings.seed if prompt.seed is None else prompt.seed
        if prompt.id is not None:
            stems[prompt.index] = (_stem(prompt.id, taken),) * 2
        fingerprints = tuple(format(prompt.body, voice, seed) for format in formats)
        tasks.append(Task(prompt, voice, seed, *stems[prompt.index], fingerprints))
    return tasks


def _voice(settings: Settings, name: str | None, own: Spec | None) -> Spec:
    """A prompt's own keys win over the flags. --ref-text is of --voice's recording alone."""
    flags = {"name": settings.voice} if name is None else {"name": name, "ref_text": None}
    keys = own.model_dump(exclude_unset=True) if own else {}
    return settings.manner.model_copy(update=flags | keys)


def _format_2(settings: Settings, pipeline: Pipeline) -> _Format:
    """Only the stages that make a result count, so another branch may come or change."""
    routes, flags = Routes(pipeline), _flags(settings)
    voices = Voices(pipeline, routes.branches)

    @cache
    def content(source: Source, flagged: bool) -> str | None:
        try:
            return _stand_in(source.read(pipeline.limits.max_voice_bytes + 1))
        except InvalidRequest as error:
            if flagged:
                raise ConfigError(f"--voice: {error}") from None
            return None  # that prompt will fail, and say why

    @cache
    def of_voice(voice: Spec) -> tuple[str, Any]:
        choice, speaker = voices.resolve(voice), voices.locate(voice.name)[1]
        shared = _digest([_stages(pipeline, stages_for(choice, settings, routes)), flags])
        if choice.source is None and choice.value == Voice():
            return shared, speaker
        flagged = voice.name is not None and voice.name == settings.voice
        file = choice.source and content(choice.source, flagged)
        given = msgspec.structs.asdict(choice.value).items()
        return shared, [speaker, file, {k: v for k, v in given if v != getattr(Voice(), k)}]

    def fingerprint(body: dict[str, Any], voice: Spec, seed: int | None) -> str:
        shared, speaker = of_voice(voice)
        return f"2-{_digest([shared, body, speaker, seed])}"

    return fingerprint


def _format_1(settings: Settings, pipeline: Pipeline) -> _Format:
    shared = _digest([_stages(pipeline, pipeline.stages), _flags(settings)])

    def fingerprint(body: dict[str, Any], voice: Spec, seed: int | None) -> str:
        speaker = pipeline.voices.get(voice.name or "", voice.name) or pipeline.voice
        more = voice.model_dump(exclude={"name"}, exclude_defaults=True)
        return _digest([shared, body, [speaker, more] if more else speaker, seed])

    return fingerprint


def stages_for(choice: Choice, settings: Settings, routes: Routes) -> set[str]:
    """Those that a prompt passes through. Until its branch is known, it may be any."""
    branch, listener = choice.branch, routes.tasks.transcribe
    hears = routes.transcribes_prompts and any(part["type"] == "audio" for part in settings.media)
    outputs = ["audio"] if settings.verbatim else settings.modalities
    used = {listener} if listener and choice.untranscribed and "audio" in outputs else set()
    for one in [branch] if branch or not routes.branches else routes.branches:
        entry = one.speak if one and settings.verbatim else routes.tasks.chat
        used |= {hop.stage for hop in routes.route(outputs, None if hears else entry, one)}
    return used


def _stages(pipeline: Pipeline, names: Iterable[str]) -> dict[str, Any]:
    return {name: _stage(pipeline.stages[name]) for name in names}


def _stage(stage: Stage) -> dict[str, Any]:
    if stage.engine in BUILT_IN:
        args = {key: v for key, v in stage.engine_args.items() if key not in _SPEED_ONLY_ARGS}
        stage = stage.model_copy(update={"engine_args": args})
    return stage.model_dump(exclude=_SPEED_ONLY, exclude_defaults=True)


def _flags(settings: Settings) -> dict[str, Any]:
    """A later flag must be left out while it has its default, or every fingerprint changes."""
    flags = asdict(settings) | {"voice": None, "seed": None}
    del flags["manner"]  # it counts with each prompt's voice
    return flags


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=_stand_in)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _stand_in(value: Any) -> str:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else repr(value)


def _stem(id: str, taken: set[str]) -> str:
    """The id itself where every file system can hold it apart; else what is safe, and a hash."""
    safe = "".join(c if c in "-_. " or unicodedata.category(c)[0] in "LMN" else "_" for c in id)
    encoding = sys.getfilesystemencoding()
    stem = safe.encode(encoding, "ignore")[:150].decode(encoding, "ignore").strip(".- ")
    if _WINDOWS_DEVICE.match(stem):
        stem = f"_{stem}"
    if stem != id:
        stem = f"{stem or 'id'}-{_digest(id)[:8]}"
    while _folded(stem) in taken:
        stem = f"{stem}-{_digest(id)[:8]}"
    taken.add(_folded(stem))
    return stem


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFD", stem).casefold()
