"""Finds the files of a Pocket TTS model, from one of its makers' names or a YAML in their format.

The front process asks it about voices, so it imports nothing heavy, and fetches only when asked.
"""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import pydantic
import yaml

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.loading.text_file import read_text
from omni_serve.models.pocket_tts import catalog
from omni_serve.models.pocket_tts.config import PocketConfig
from omni_serve.types.voice import LANGUAGE_CODES

log = logging.getLogger("omni_serve")

HOW_TO_GET_ACCESS = (
    f"Accept the terms at https://huggingface.co/{catalog.GATED_REPO}, set HF_TOKEN or run "
    "`hf auth login`, and start again"
)

_HUB_LOCATION = re.compile(r"hf://(?P<repo>[^/]+/[^/]+)/(?P<file>[^@]+)(?P<revision>@.+)?")


class HubFile(NamedTuple):
    model: str
    """The repository, with its `@revision` if it has one."""
    filename: str

    @classmethod
    def parse(cls, location: str) -> Self | None:
        """Read `hf://owner/name/file@revision`. Any other location is a local path."""
        match = _HUB_LOCATION.fullmatch(location)
        if match is None:
            return None
        return cls(match["repo"] + (match["revision"] or ""), match["file"])


class WeightsFile(NamedTuple):
    path: Path
    is_open: bool
    """Whether it is the variant without voice cloning."""


@dataclass(frozen=True)
class PocketCheckpoint:
    model: str
    config: PocketConfig

    @classmethod
    def read(cls, model: str) -> Self:
        """Only a YAML on the hub is downloaded by this."""
        if os.path.isdir(model):
            model = _model_meant_by(Path(model))
        if model in catalog.MODELS:
            return cls(model, catalog.MODELS[model])
        hub_file = HubFile.parse(model)
        if hub_file:
            return cls(model, _read_yaml(hub.fetch(*hub_file)))
        if os.path.isfile(model):
            return cls(model, _read_yaml(Path(model)))
        raise ConfigError(
            f"{model} is no Pocket TTS model. Name a YAML file in its makers' format, as a path or "
            f"as hf://owner/name/file.yaml, or one of: {', '.join(catalog.MODELS)}"
        )

    @property
    def language(self) -> str | None:
        """The code of the language that the name of the model or of its weights mentions."""
        weights = Path(self.config.weights_path)
        names = f"{Path(self.model).name} {weights.parent.name} {weights.name}"
        words = re.findall("[a-z]+", names.lower())
        return next((LANGUAGE_CODES[word] for word in words if word in LANGUAGE_CODES), None)

    def presets(self, voices_folder: str | None = None) -> dict[str, str]:
        """The location of each preset voice by its name, with the default voice first.

        A preset suits only the weights that made it. So it belongs to the released model with those
        weights, or lies in `embeddings` beside local weights, or in the user's `voices_folder`.
        """
        presets = {}
        weights = self.config.weights_path
        for name, released in catalog.MODELS.items():
            if weights in (released.weights_path, released.weights_path_without_voice_cloning):
                presets = {voice: catalog.preset_location(name, voice) for voice in catalog.PRESETS}
        if not HubFile.parse(weights):
            presets |= _voices_in(self._local_path(weights).parent / "embeddings")
        if voices_folder:
            if not os.path.isdir(os.path.expanduser(voices_folder)):
                raise ConfigError(f"engine_args.voices: there is no folder {voices_folder}")
            presets |= _voices_in(Path(voices_folder).expanduser())
        default = catalog.DEFAULT_PRESETS.get(self.language or "en")
        if default in presets:
            return {default: presets[default], **presets}
        return presets

    def fetch(self, location: str) -> Path:
        hub_file = HubFile.parse(location)
        if hub_file:
            return hub.fetch(*hub_file)
        if "://" in location:
            raise ConfigError(
                f"{self.model} names {location}. Only hf:// addresses are fetched, so download "
                "that file and name its path"
            )
        path = self._local_path(location)
        if not path.is_file():
            raise ConfigError(f"{self.model} names the file {location}, which does not exist")
        return path

    def fetch_weights(self) -> WeightsFile:
        """The weights that can clone, or the open ones if those cannot be had."""
        gated = self.config.weights_path
        fallback = self.config.weights_path_without_voice_cloning
        if fallback is None:
            return WeightsFile(self.fetch(gated), is_open=f"{catalog.OPEN_REPO}/" in gated)
        if not _was_refused_before(gated, fallback):
            try:
                return WeightsFile(self.fetch(gated), is_open=False)
            except ConfigError as error:
                log.warning("Pocket TTS goes on without voice cloning: %s", error)
        return WeightsFile(self.fetch(fallback), is_open=True)

    def local_files(self, *more_locations: str) -> list[Path]:
        """Those of the model's files, and of `more_locations`, that do not come from the hub."""
        locations = [
            self.config.weights_path,
            self.config.weights_path_without_voice_cloning,
            self.config.flow_lm.lookup_table.tokenizer_path,
            *more_locations,
        ]
        paths = [Path(self.model)]
        paths += [self._local_path(location) for location in locations if location]
        return [path for path in paths if os.path.isfile(path)]

    def _local_path(self, location: str) -> Path:
        """A relative path is beside the YAML, or else in the working folder."""
        path = Path(location).expanduser()
        beside_yaml = Path(self.model).parent / path
        if os.path.exists(beside_yaml):
            return beside_yaml
        return path


def _model_meant_by(folder: Path) -> str:
    """The folder's one YAML, or else the name that a pipeline took for this folder's."""
    if folder.name in catalog.MODELS and not (folder / "model.safetensors").exists():
        return folder.name
    yamls = [*folder.glob("*.yaml"), *folder.glob("*.yml")]
    if len(yamls) != 1:
        raise ConfigError(f"the folder {folder} has {len(yamls)} YAML files. Name the model's own")
    return str(yamls[0])


def _was_refused_before(gated: str, fallback: str) -> bool:
    """Without a token there is no use in asking again, which would slow every start."""
    gated_file = HubFile.parse(gated)
    open_file = HubFile.parse(fallback)
    if gated_file is None or open_file is None:
        return False
    if hub.is_cached(*gated_file) or not hub.is_cached(*open_file):
        return False
    from huggingface_hub import get_token

    return get_token() is None


def _voices_in(folder: Path) -> dict[str, str]:
    return {path.stem: str(path.absolute()) for path in sorted(folder.glob("[!.]*.safetensors"))}


def _read_yaml(path: Path) -> PocketConfig:
    if path.suffix.lower() not in (".yaml", ".yml"):
        raise ConfigError(f"{path} is no YAML file. A Pocket TTS model is named by its YAML")
    try:
        return PocketConfig.model_validate(yaml.safe_load(read_text(path)))
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"])) or "its top level"
        raise ConfigError(
            f"{path} does not describe a Pocket TTS model: {key}: {problem['msg']}"
        ) from None
