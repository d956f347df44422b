"""What a run is to make: for each prompt, its options, its recipe and the names of its files."""

import re
import sys
import unicodedata
from dataclasses import dataclass
from functools import cache
from typing import Any

from omni_serve.batch.manifest import Record, ResultKeys, short_digest
from omni_serve.batch.prompts import BatchPrompt
from omni_serve.batch.recipe import Recipe, RecipeBuilder
from omni_serve.batch.settings import RunSettings
from omni_serve.config.schema import Pipeline
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest

_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_MAX_STEM_BYTES = 150


@dataclass(frozen=True, slots=True)
class BatchItem:
    """A prompt, with everything that is settled about its result before any model loads."""

    prompt: BatchPrompt
    key: str
    """Finds the prompt's result in a folder, wherever the prompt has moved in its file."""
    voice: VoiceRequest
    seed: int | None
    """None: any seed will do."""
    speed: float
    recipe: Recipe
    text_stem: str
    audio_stem: str

    @property
    def body(self) -> dict[str, Any]:
        """The prompt as `AsyncOmni.stream` takes it."""
        if self.speed == 1:
            return self.prompt.body
        return self.prompt.body | {"speed": self.speed}

    @property
    def fingerprint(self) -> str:
        return f"3-{short_digest([self.prompt.content, self.recipe.as_json(), self.seed])}"

    @property
    def name(self) -> str:
        """What lists call the prompt, and what `--redo` takes for it."""
        return self.prompt.id or self.audio_stem

    def file_name(self, suffix: str) -> str:
        if suffix == "txt":
            return f"{self.text_stem}.txt"
        return f"{self.audio_stem}.{suffix}"

    def is_met_by(self, record: Record) -> bool:
        """Whether the recorded take is one that this item could give."""
        if record["error"] is not None or record["prompt"] != self.prompt.content:
            return False
        if not self.accepts_seed_of(record):
            return False
        return self.recipe.is_met_by(record, self.prompt.parsed or record["text"])

    def accepts_seed_of(self, record: Record) -> bool:
        """A take that `--verify` or `--redo` made stands for the seed that was asked for."""
        return self.seed is None or self.seed % 2**63 in (record["seed"], record.get("asked_seed"))


def plan(
    prompts: list[BatchPrompt], settings: RunSettings, pipeline: Pipeline, registry: VoiceRegistry
) -> list[BatchItem]:
    recipes = RecipeBuilder(pipeline, registry, settings)
    keys = ResultKeys()
    stems = _stems(prompts)

    @cache
    def voice_of(own: VoiceRequest | None) -> VoiceRequest:
        return _merged_voice(settings.voice, own)

    items = []
    for prompt in prompts:
        voice = voice_of(prompt.voice)
        speed = prompt.speed or settings.speed
        seed = prompt.seed
        if seed is None:
            seed = settings.seed
        tagged_voices = []
        if settings.spoken_form:
            tagged_voices = prompt.tagged_voices
        text_stem, audio_stem = stems[prompt.index]
        item = BatchItem(
            prompt=prompt,
            key=keys.next(prompt.id, prompt.content),
            voice=voice,
            seed=seed,
            speed=speed,
            recipe=recipes.recipe(prompt.options, voice, tagged_voices, speed),
            text_stem=text_stem,
            audio_stem=audio_stem,
        )
        items.append(item)
    return items


def _merged_voice(default: VoiceRequest, own: VoiceRequest | None) -> VoiceRequest:
    """A prompt's own keys win over the run's. The run's transcript fits only its own recording."""
    if own is None:
        return default
    changes = own.model_dump(exclude_unset=True)
    if own.name is not None:
        changes.setdefault("ref_text", None)
    return default.model_copy(update=changes)


def _stems(prompts: list[BatchPrompt]) -> dict[int, tuple[str, str]]:
    """For each prompt's index, the stems of its text file and of its audio and caption files."""
    stems = {}
    taken: set[str] = set()
    for prompt in prompts:
        if prompt.id is None:
            stems[prompt.index] = (f"{prompt.index:05d}", f"output_{prompt.index}")
            taken.update(stems[prompt.index])
    for prompt in prompts:
        if prompt.id is not None:
            stem = _stem_for_id(prompt.id, taken)
            stems[prompt.index] = (stem, stem)
            taken.add(fold_file_name(stem))
    return stems


def _stem_for_id(id: str, taken: set[str]) -> str:
    """The id itself where any file system can keep it apart, or else its safe part and a hash."""
    encoding = sys.getfilesystemencoding()
    safe = "".join(map(_safe_character, id)).encode(encoding, "ignore")
    stem = safe[:_MAX_STEM_BYTES].decode(encoding, "ignore").strip(".- ")
    if _WINDOWS_DEVICE.match(stem):
        stem = f"_{stem}"
    if stem != id:
        stem = f"{stem or 'id'}-{short_digest(id)[:8]}"
    while fold_file_name(stem) in taken:
        stem = f"{stem}-{short_digest(id)[:8]}"
    return stem


def _safe_character(character: str) -> str:
    is_letter_or_digit = unicodedata.category(character)[0] in "LMN"
    if is_letter_or_digit or character in "-_. ":
        return character
    return "_"


def fold_file_name(name: str) -> str:
    """The same for all the names that macOS or Windows would take for one file."""
    return unicodedata.normalize("NFD", name).casefold()
