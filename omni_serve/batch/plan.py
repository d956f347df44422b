"""What a run is to make: for each prompt, its options, its files' names and its fingerprint."""

import re
import sys
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any

from omni_serve.batch.fingerprint import Earlier, Recipe, digest, recipes
from omni_serve.batch.prompts import Prompt
from omni_serve.batch.settings import Settings
from omni_serve.config.schema import Pipeline
from omni_serve.text.tags import named_voices
from omni_serve.voices.request import VoiceRequest

_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Task:
    prompt: Prompt
    voice: VoiceRequest
    seed: int | None
    speed: float
    text_stem: str
    audio_stem: str
    format: str
    recipe: Recipe
    speaker: Any
    """What stands for the voice in a fingerprint."""

    @property
    def body(self) -> dict[str, Any]:
        return self.prompt.body if self.speed == 1 else self.prompt.body | {"speed": self.speed}

    @property
    def fingerprint(self) -> str:
        return self.recipe.fingerprint(self.body, self.speaker, self.seed)

    def made(self, record: dict[str, Any]) -> bool:
        """Whether this line of a manifest is of the result that it would give."""
        written, held = record.get("fingerprint"), self.recipe.pronunciations(text_of(record))
        if written == self.fingerprint:
            return record.get("pronunciations", {}) == held
        if "spoken_text" in record:  # so no earlier release wrote it
            return False
        if str(written).startswith("2-"):
            earlier = self.recipe.earlier_of_format_2(self.body, self.speaker, self.seed)
        else:
            earlier = self.recipe.earlier_of_format_1(self.body, self.voice, self.seed)
        return written in (earlier[:1] if held else earlier)

    def file(self, suffix: str) -> str:
        return f"{self.text_stem if suffix == 'txt' else self.audio_stem}.{suffix}"

    @property
    def files(self) -> list[str]:
        """Every name that is this prompt's, whichever of them the flags ask for."""
        return [self.file(suffix) for suffix in ("txt", self.format, "srt", "vtt")]


def text_of(record: dict[str, Any]) -> str:
    return str(record.get("text") or "")


def plan(
    prompts: list[Prompt], settings: Settings, pipeline: Pipeline, earlier: Earlier = lambda: None
) -> list[Task]:
    stems = {p.index: (f"{p.index:05d}", f"output_{p.index}") for p in prompts if p.id is None}
    taken = {stem for pair in stems.values() for stem in pair}
    tasks = []
    voice_of = cache(lambda name, own: _voice(settings, name, own))
    recipe_of = recipes(settings, pipeline, earlier)
    mapped = {name.lower(): own or pipeline.default_voice for name, own in pipeline.voices.items()}
    for prompt in prompts:
        voice = voice_of(prompt.voice, prompt.manner)
        seed = settings.seed if prompt.seed is None else prompt.seed
        speed = prompt.speed or settings.speed
        if prompt.id is not None:
            stems[prompt.index] = (_stem(prompt.id, taken),) * 2
        names = (*stems[prompt.index], settings.format)
        recipe, speaker = recipe_of(voice)
        if settings.spoken_form and (tagged := named_voices(prompt.body.get("prompt", ""))):
            speaker = [speaker, [mapped.get(name.lower(), name) for name in tagged]]
        tasks.append(Task(prompt, voice, seed, speed, *names, recipe, speaker))
    return tasks


def _voice(settings: Settings, name: str | None, own: VoiceRequest | None) -> VoiceRequest:
    """A prompt's own keys win over the flags. --ref-text is of --voice's recording alone."""
    flags = {"name": settings.voice} if name is None else {"name": name, "ref_text": None}
    keys = own.model_dump(exclude_unset=True) if own else {}
    return settings.manner.model_copy(update=flags | keys)


def _stem(id: str, taken: set[str]) -> str:
    """The id itself where every file system can hold it apart; else what is safe, and a hash."""
    safe = "".join(c if c in "-_. " or unicodedata.category(c)[0] in "LMN" else "_" for c in id)
    encoding = sys.getfilesystemencoding()
    stem = safe.encode(encoding, "ignore")[:150].decode(encoding, "ignore").strip(".- ")
    if _WINDOWS_DEVICE.match(stem):
        stem = f"_{stem}"
    if stem != id:
        stem = f"{stem or 'id'}-{digest(id)[:8]}"
    while _folded(stem) in taken:
        stem = f"{stem}-{digest(id)[:8]}"
    taken.add(_folded(stem))
    return stem


def _folded(stem: str) -> str:
    return unicodedata.normalize("NFD", stem).casefold()
