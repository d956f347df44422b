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

from omni_serve.cli.prompts import Prompt
from omni_serve.engines import BUILT_IN
from omni_serve.runtime.routes import Branch, Routes
from omni_serve.runtime.voices import Voices
from omni_serve.types.schema import Pipeline, Stage

# Changing these after a crash, say to fit in memory, must not throw finished work away.
_SPEED_ONLY = {"replicas", "max_batch_size", "max_batch_tokens", "devices", "threads", "resources"}
_SPEED_ONLY |= {"replica_devices"}
_SPEED_ONLY_ARGS = {"graphs", "cache_share"}
_Format = Callable[[dict[str, Any], str | None, int | None], str]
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


@dataclass(frozen=True, slots=True)
class Task:
    prompt: Prompt
    voice: str | None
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
    for prompt in prompts:
        voice = settings.voice if prompt.voice is None else prompt.voice
        seed = settings.seed if prompt.seed is None else prompt.seed
        if prompt.id is not None:
            stems[prompt.index] = (_stem(prompt.id, taken),) * 2
        fingerprints = tuple(format(prompt.body, voice, seed) for format in formats)
        tasks.append(Task(prompt, voice, seed, *stems[prompt.index], fingerprints))
    return tasks


def _format_2(settings: Settings, pipeline: Pipeline) -> _Format:
    """Only the stages that make a result count, so another branch may come or change."""
    routes, flags = Routes(pipeline), _flags(settings)
    locate = cache(Voices(pipeline, routes.branches).locate)

    @cache
    def shared(branch: Branch | None) -> str:
        return _digest([_stages(pipeline, stages_for(branch, settings, routes)), flags])

    def fingerprint(body: dict[str, Any], voice: str | None, seed: int | None) -> str:
        branch, speaker = locate(voice)
        return f"2-{_digest([shared(branch), body, speaker, seed])}"

    return fingerprint


def _format_1(settings: Settings, pipeline: Pipeline) -> _Format:
    shared = _digest([_stages(pipeline, pipeline.stages), _flags(settings)])
    return lambda body, voice, seed: _digest(
        [shared, body, pipeline.voices.get(voice or "", voice) or pipeline.voice, seed]
    )


def stages_for(branch: Branch | None, settings: Settings, routes: Routes) -> set[str]:
    """Those that a prompt passes through. Until its `branch` is known, it may be any."""
    hears = routes.transcribes_prompts and any(part["type"] == "audio" for part in settings.media)
    outputs = ["audio"] if settings.verbatim else settings.modalities
    used = set()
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
    return asdict(settings) | {"voice": None, "seed": None}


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
