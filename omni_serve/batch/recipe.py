"""What shapes a result, in plain values, and whether a stored result still meets it.

A recipe's keys are the names that users know from flags and YAML, never those of our classes. Two
recipes are compared value by value, so a later release can add a setting, or treat a changed
default as it sees fit, without a copy of what this one shipped.
"""

import hashlib
import os
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel, JsonValue

from omni_serve.batch import own_code
from omni_serve.batch.manifest import Record, encode_json, file_digest, short_digest
from omni_serve.batch.settings import RunSettings, stages_for
from omni_serve.config.schema import Pipeline, Stage
from omni_serve.engines import BUILT_IN
from omni_serve.engines.processor import declaration_of
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading import disk_cache
from omni_serve.pipeline.plugins import load_engine, load_processor
from omni_serve.pipeline.routes import Routes
from omni_serve.text import pronunciations_in
from omni_serve.text.spans import ParsedText
from omni_serve.voices.registry import ResolvedVoice, VoiceRegistry
from omni_serve.voices.request import VoiceRequest

MAX_TOKENS = "sampling.max_tokens"
PRONUNCIATIONS = "processor_args.pronunciations"

# Changing these after a crash, say to fit in memory, must not make finished work look stale.
_SPEED_ONLY_ARGS = ("engine_args.graphs", "engine_args.cache_share", "engine_args.prefix_cache_gib")
_MODEL_SUFFIXES = (
    *(".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".npy", ".npz", ".h5", ".tflite"),
    *(".onnx", ".onnx_data", ".data", ".json", ".jinja", ".model", ".tiktoken"),
)
# People publish results folders, so what may be secret is recorded as a hash.
_SECRET_NAME = re.compile(r"key|token$|secret|passw|auth|header|^env$", re.IGNORECASE)


@dataclass(frozen=True)
class StageRecipe:
    """The settings of one stage that shape its output."""

    name: str
    values: dict[str, JsonValue]
    """Every setting by its dotted YAML key, with the defaults filled in."""
    defaults: frozenset[str]
    """The keys that are at their default. A record from before such a key existed still holds."""
    pronunciations: Mapping[str, str] | None
    """The stage's table, if the stage applies it to the very text that a result records."""

    def is_met_by(
        self, recorded: Mapping[str, Any], record: Record, text: str | ParsedText | None
    ) -> bool:
        for key, value in self.values.items():
            if key not in recorded:
                same = key in self.defaults
            elif recorded[key] == value:
                same = True
            elif key == MAX_TOKENS:
                same = _is_raised(recorded[key], value) and record["finish_reason"] != "length"
            elif key == PRONUNCIATIONS and self.pronunciations is not None and text:
                applied = pronunciations_in(text, self.pronunciations)
                same = applied == record.get("pronunciations", {}).get(self.name, {})
            else:
                same = False
            if not same:
                return False
        return True


def _is_raised(old_limit: JsonValue, new_limit: JsonValue) -> bool:
    return isinstance(old_limit, int) and isinstance(new_limit, int) and new_limit > old_limit


@dataclass(frozen=True)
class Recipe:
    """All that shapes the result of a prompt, beside the prompt itself and its seed."""

    request: dict[str, JsonValue]
    audio: dict[str, JsonValue] | None
    """The voice, the speed and the file format. None where no audio is made."""
    stages: dict[str, StageRecipe]
    """Only the stages that the prompt passes through, so another branch may come or change."""

    def as_json(self) -> dict[str, Any]:
        stages = {name: stage.values for name, stage in self.stages.items()}
        return {"request": self.request, "audio": self.audio, "stages": stages}

    def is_met_by(self, record: Record, text: str | ParsedText | None) -> bool:
        """Whether the recorded result, which says `text`, is one that this recipe could give.

        A result that has more, such as audio where only text is asked for, meets it too.
        """
        recorded = record["recipe"]
        if recorded is None or recorded["request"] != self.request:
            return False
        if self.audio is not None and recorded["audio"] != self.audio:
            return False
        return all(
            name in recorded["stages"] and stage.is_met_by(recorded["stages"][name], record, text)
            for name, stage in self.stages.items()
        )


class RecipeBuilder:
    """Works out recipes for one run, without loading a model. It reads each file only once."""

    def __init__(self, pipeline: Pipeline, registry: VoiceRegistry, settings: RunSettings) -> None:
        self._pipeline = pipeline
        self._registry = registry
        self._settings = settings
        self._routes = Routes(pipeline)
        self._media = [_media_digest(part) for part in settings.media]
        self._voice = cache(self._describe_voice)
        self._stages = cache(self._describe_stages)
        self._recipes: dict[Hashable, Recipe] = {}

    def recipe(
        self,
        options: dict[str, JsonValue],
        voice: VoiceRequest,
        tagged_voices: Sequence[str],
        speed: float,
    ) -> Recipe:
        """`options` are the prompt's own, and `tagged_voices` those that its text changes to."""
        key = (encode_json(options), voice, *tagged_voices, speed)
        if key in self._recipes:  # Most prompts of a file share one.
            return self._recipes[key]

        settings = self._settings
        request: dict[str, JsonValue] = {"verbatim": settings.verbatim, **options}
        if self._media:
            request["media"] = list(self._media)
        audio: dict[str, JsonValue] | None = None
        if settings.writes_audio:
            audio = {
                "voice": self._voice(voice),
                "speed": speed,
                "spoken_form": settings.spoken_form,
                "format": settings.format,
                "sample_rate": settings.sample_rate,
            }
        tagged = [self._tagged_voice(name) for name in tagged_voices]
        if audio and tagged:
            audio["tagged_voices"] = [self._voice(request) for request in tagged]
        self._recipes[key] = Recipe(request, audio, self._stages(voice, frozenset(tagged)))
        return self._recipes[key]

    def _tagged_voice(self, name: str) -> VoiceRequest:
        """A tag names a voice in any letter case."""
        spellings = (known for known in self._pipeline.voices if known.lower() == name.lower())
        return VoiceRequest(name=next(spellings, name))

    def _describe_voice(self, request: VoiceRequest) -> dict[str, JsonValue]:
        """What the voice stands for, so that giving it another name changes nothing."""
        described = self._describe_resolved(request, self._registry.resolve(request))
        stand_ins = self._registry.stand_ins(request)
        if stand_ins:
            described["stand_ins"] = [
                self._describe_resolved(VoiceRequest(), voice) for voice in stand_ins
            ]
        return described

    def _describe_resolved(
        self, request: VoiceRequest, voice: ResolvedVoice
    ) -> dict[str, JsonValue]:
        described: dict[str, JsonValue] = {
            "name": voice.name and _without_folder(voice.name),
            "file_sha256": self._voice_file_digest(request, voice),
            "ref_text": voice.value.transcript,
            "instructions": voice.value.description,
            "language": voice.value.language,
            "x_vector_only_mode": voice.value.x_vector_only or None,
            "non_streaming_mode": voice.value.whole_text,
            "max_new_tokens": voice.value.max_frames,
        }
        return {key: value for key, value in described.items() if value is not None}

    def _voice_file_digest(self, request: VoiceRequest, voice: ResolvedVoice) -> str | None:
        if voice.source is None:
            if voice.name and os.path.isfile(voice.name):  # The engine opens it itself.
                return _weights_digest(Path(voice.name))
            return None
        try:
            data = voice.source.read(self._pipeline.limits.max_voice_bytes + 1)
        except InvalidRequest as error:
            if request.name is not None and request.name == self._settings.voice.name:
                raise ConfigError(f"--voice: {error}") from None
            return None  # Only the prompts that name this voice will fail, and they say why.
        return hashlib.sha256(data).hexdigest()

    def _describe_stages(
        self, request: VoiceRequest, tagged: frozenset[VoiceRequest]
    ) -> dict[str, StageRecipe]:
        voice = self._registry.resolve(request)
        used = stages_for(voice, self._settings, self._routes)
        voice_names = {voice.name, *(self._registry.resolve(other).name for other in tagged)}
        return {
            name: self._describe_stage(name, voice_names)
            for name in self._pipeline.stages
            if name in used
        }

    def _describe_stage(self, name: str, voice_names: set[str | None]) -> StageRecipe:
        stage = self._pipeline.stages[name]
        settings = dict(_stage_settings(stage))
        if stage.engine in BUILT_IN:
            for key in _SPEED_ONLY_ARGS:
                settings.pop(key, None)
        values = {key: _publishable(key, setting.value) for key, setting in settings.items()}
        values["own_code"] = list(own_code.digests([stage]))
        values["local_weights"] = _local_weights_digest(stage, voice_names)

        pronunciations = None
        if PRONUNCIATIONS in values:
            table = stage.input.processor_args.get("pronunciations", {})
            values[PRONUNCIATIONS] = short_digest(values[PRONUNCIATIONS])  # It may be large.
            if self._reads_recorded_text(name) and self._settings.spoken_form:
                pronunciations = table
            elif self._reads_recorded_text(name):
                del values[PRONUNCIATIONS]  # None of them applies.
        defaults = frozenset(key for key, setting in settings.items() if setting.is_default)
        return StageRecipe(name, values, defaults, pronunciations)

    def _reads_recorded_text(self, name: str) -> bool:
        """Whether the stage reads aloud the text that a result records, as a cascade does."""
        if not self._routes.reads_aloud(name):
            return False
        if self._settings.verbatim:
            return name in (self._pipeline.tasks.speak or ())
        return self._pipeline.stages[name].input.source in self._pipeline.stages_with_output("text")


@dataclass(frozen=True)
class _Setting:
    value: JsonValue
    is_default: bool = False


def _stage_settings(stage: Stage) -> Iterator[tuple[str, _Setting]]:
    """The settings that can change the stage's output, by their dotted YAML keys."""
    engine = load_engine(stage.engine)
    yield "engine", _Setting(stage.engine)
    yield "from", _Setting(stage.input.source)
    yield "processor", _Setting(stage.input.processor)
    yield "output", _Setting(stage.output)
    yield "env", _Setting(dict(stage.env) or None)
    yield "python", _Setting(stage.python)
    for key in ("model", "dtype", "system_prompt", "chat_template_kwargs"):
        if key in engine.settings:
            yield key, _Setting(getattr(stage, key))
    if "sampling" in engine.settings:
        left_to_model = engine.sampling_from_model - stage.sampling.model_fields_set
        for key, setting in _section_settings("sampling", stage.sampling):
            if key.removeprefix("sampling.") in left_to_model:
                yield key, _Setting(None, is_default=True)
            elif key != "sampling.seed":  # A result records the seed that it had.
                yield key, setting
    yield from _section_settings("engine_args", engine.Args.model_validate(stage.engine_args))
    if stage.input.processor:
        schema = declaration_of(load_processor(stage.input.processor)).args
        args = schema.model_validate(stage.input.processor_args)
        yield from _section_settings("processor_args", args)


def _section_settings(prefix: str, section: BaseModel) -> Iterator[tuple[str, _Setting]]:
    changed = section.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    values = section.model_dump(mode="json", by_alias=True)
    if section.model_extra is not None:
        # A key that the schema only passes on has no default, so its removal must show too.
        passed_on = {key: values.pop(key) for key in section.model_extra}
        yield f"{prefix}.*", _Setting(passed_on, is_default=not passed_on)
    for key, value in values.items():
        yield f"{prefix}.{key}", _Setting(value, is_default=key not in changed)


def _publishable(key: str, value: JsonValue) -> JsonValue:
    """The value as a manifest may show it: with no secret, address or folder of this machine."""
    if not value or not isinstance(value, str | list | dict) or key == PRONUNCIATIONS:
        return value
    is_address = isinstance(value, str) and re.match(r"\w+://", value)
    if is_address or _SECRET_NAME.search(key):
        return f"sha256:{short_digest(value)}"
    if isinstance(value, list):
        return [_publishable(key, item) for item in value]
    if isinstance(value, dict):
        return {name: _publishable(name, item) for name, item in value.items()}
    return _without_folder(value)


def _without_folder(value: str) -> str:
    """Weights and code count by name and content, so that moving a project remakes nothing.

    Any other local path counts by a hash of the path.
    """
    if not os.path.isabs(value):
        return value
    path = re.sub(r"(?<=\.py):\w+$|#[^/]*$", "", value)  # `file.py:Class`, or `voice.onnx#speaker`
    if path.endswith((".py", *_MODEL_SUFFIXES)) or _model_files(Path(path)):
        return os.path.basename(value)
    return f"sha256:{short_digest(value)}"


def _local_weights_digest(stage: Stage, voice_names: set[str | None]) -> str | None:
    """A hash of the content of the weights that the stage loads from outside the hub's cache."""
    engine = load_engine(stage.engine)
    files: set[Path] = set()
    for voice_name in voice_names:
        voice_files = engine.voice_files(stage, voice_name)
        if voice_files is not None:
            files.update(voice_files)
            continue
        for value in (stage.model, *stage.engine_args.values()):
            if isinstance(value, str) and os.path.isabs(value):
                files.update(_model_files(Path(value)))
        if stage.model and os.path.isabs(stage.model) and os.path.isfile(stage.model):
            files.add(Path(stage.model))  # It is the model, whatever its suffix.
    if not files:
        return None
    return short_digest(sorted((file.name, _weights_digest(file)) for file in files))


def _model_files(path: Path) -> list[Path]:
    """The weights and settings at a path: one file, or those of a folder and its subfolders."""
    candidates = [path]
    if os.path.isdir(path):
        candidates = [*path.glob("[!.]*"), *path.glob("[!.]*/[!.]*")]
    return [file for file in candidates if file.suffix in _MODEL_SUFFIXES and os.path.isfile(file)]


def _weights_digest(path: Path) -> str:
    """Weights take long to read, so the disk cache keeps the hash until the file is written to."""
    try:
        key = disk_cache.key("sha256", [path])
        digest = disk_cache.get_or_build(
            key, lambda: file_digest(path).encode(), however_small=True
        )
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    return digest.decode()


def _media_digest(part: dict[str, Any]) -> str:
    return f"{part['type']}:{hashlib.sha256(part['data']).hexdigest()}"
