"""What a run is to make: for each prompt, its options, its files' names and its fingerprint."""

import hashlib
import json
import re
import sys
import unicodedata
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from omni_serve.cli.prompts import Prompt
from omni_serve.types.schema import Pipeline

# Changing these after a crash, say to fit in memory, must not throw finished work away.
_SPEED_ONLY = {"replicas", "max_batch_size", "max_batch_tokens", "devices", "threads", "resources"}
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
    fingerprint: str

    def file(self, suffix: str) -> str:
        return f"{self.text_stem if suffix == 'txt' else self.audio_stem}.{suffix}"

    @property
    def files(self) -> list[str]:
        """Every name that is this prompt's, whichever of them the flags ask for."""
        return [self.file(suffix) for suffix in ("txt", "wav", "srt", "vtt")]


def plan(prompts: list[Prompt], settings: Settings, pipeline: Pipeline) -> list[Task]:
    stages = {
        name: stage.model_dump(exclude=_SPEED_ONLY, exclude_defaults=True)
        for name, stage in pipeline.stages.items()
    }
    shared = _digest([stages, asdict(settings) | {"voice": None, "seed": None}])
    stems = {p.index: (f"{p.index:05d}", f"output_{p.index}") for p in prompts if p.id is None}
    taken = {stem for pair in stems.values() for stem in pair}
    tasks = []
    for prompt in prompts:
        voice = settings.voice if prompt.voice is None else prompt.voice
        seed = settings.seed if prompt.seed is None else prompt.seed
        speaker = pipeline.voices.get(voice or "", voice) or pipeline.voice
        if prompt.id is not None:
            stems[prompt.index] = (_stem(prompt.id, taken),) * 2
        fingerprint = _digest([shared, prompt.body, speaker, seed])
        tasks.append(Task(prompt, voice, seed, *stems[prompt.index], fingerprint))
    return tasks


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
