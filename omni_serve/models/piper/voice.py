"""Finds a Piper voice's files and reads its configuration.

A voice is written as a name in a folder or hub repository, or as the path of an `.onnx` file.
Either may be followed by `#` and a speaker's name or number.
"""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.text.dialects import locale_of_dialect

DEFAULT = "en_US-ljspeech-medium"
_PUBLISHED_NAME = re.compile(
    r"(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<dataset>\w+)-(?P<quality>\w+)"
)
_PHONEME_TYPES = ("espeak", "text", "hebrew")
"""piper-tts has more types, which need other packages, or a model that it downloads itself."""
_MAX_LISTED_SPEAKERS = 20


@dataclass(frozen=True)
class VoiceFiles:
    graph: Path
    config: dict[str, Any]
    """The content of the voice's `.onnx.json` file."""
    speaker_input: dict[str, np.ndarray]
    """The graph input that chooses the speaker. It is empty if the voice has only one."""


def find(source: str, voice: str) -> VoiceFiles:
    """Return the files of `voice`, which are downloaded if `source` is a hub repository."""
    name, speaker = _split_speaker(voice)
    graph = _local_graph(source, name)
    if graph:
        config_file = _config_beside(graph)
        for path in (graph, config_file):
            if not os.path.isfile(path):
                raise ConfigError(f"the voice's file {path} does not exist")
    else:
        config_file = hub.fetch(source, _path_in_repository(name) + ".json")

    # The configuration is checked before the graph, which is far larger, is downloaded.
    with hub.reading(config_file):
        config = json.loads(config_file.read_bytes())
        _check_phoneme_type(config, name)
        speaker_input = _speaker_input(config, name, speaker)
    graph = graph or hub.fetch(source, _path_in_repository(name))
    return VoiceFiles(graph, config, speaker_input)


def check(source: str, voice: str) -> None:
    """Raise the ConfigError that `find` would, as far as can be told without a download."""
    name, _ = _split_speaker(voice)
    is_on_disk = _local_graph(source, name) or os.path.isdir(Path(source).expanduser())
    if is_on_disk or not _PUBLISHED_NAME.fullmatch(name):
        find(source, voice)


def local_files(source: str, voice: str) -> list[Path]:
    """The voice's graph and configuration, if they exist outside the hub's cache."""
    name, _ = _split_speaker(voice)
    graph = _local_graph(source, name)
    if graph is None and _PUBLISHED_NAME.fullmatch(name):
        graph = Path(source).expanduser() / _path_in_repository(name)
    if graph is None:
        return []
    return [path for path in (graph, _config_beside(graph)) if os.path.isfile(path)]


def is_piper(source: str, voice: str) -> bool:
    name, _ = _split_speaker(voice)
    return bool(_PUBLISHED_NAME.fullmatch(name) or _local_graph(source, name))


def language(source: str, voice: str) -> str | None:
    """The voice's language code, told without a download: from its name, or a local file."""
    tag = locale(source, voice)
    return tag and tag.partition("-")[0]


def locale(source: str, voice: str) -> str | None:
    """The voice's language with any region, such as "en-GB"."""
    name, _ = _split_speaker(voice)
    match = _PUBLISHED_NAME.fullmatch(name)
    if match:
        return match["locale"].replace("_", "-")
    if _local_graph(source, name) is None:
        return None
    files = find(source, voice)
    with hub.reading(_config_beside(files.graph)):
        return locale_of_dialect(files.config["espeak"]["voice"])


def region(name: str) -> str | None:
    """The country in a published voice's name, such as "BR"."""
    match = _PUBLISHED_NAME.fullmatch(name)
    if match:
        return match["locale"].partition("_")[2]
    return None


def _split_speaker(voice: str) -> tuple[str, str]:
    name, _, speaker = voice.rpartition("#")
    if not name or voice.endswith(".onnx"):
        return voice, ""
    return name, speaker


def _local_graph(source: str, name: str) -> Path | None:
    """The path that `name` is, or the file of that name directly in the folder `source`."""
    # A name may be anything that a caller sent, and unlike `Path`, `os.path` raises for none.
    if name.endswith(".onnx"):
        return Path(os.path.expanduser(name))
    path = Path(source).expanduser() / f"{name}.onnx"
    return path if os.path.isfile(path) else None


def _config_beside(graph: Path) -> Path:
    return graph.with_name(graph.name + ".json")


def _path_in_repository(name: str) -> str:
    match = _PUBLISHED_NAME.fullmatch(name)
    if not match:
        raise ConfigError(
            f"{name!r} is no Piper voice: give a name like {DEFAULT} or an .onnx file"
        )
    folder = "/".join(match.group("language", "locale", "dataset", "quality"))
    return f"{folder}/{name}.onnx"


def _check_phoneme_type(config: dict[str, Any], name: str) -> None:
    kind = config.get("phoneme_type", "espeak")
    if kind not in _PHONEME_TYPES:
        known = ", ".join(_PHONEME_TYPES)
        raise ConfigError(f"the voice {name} has phonemes of type {kind!r}; only {known} are read")


def _speaker_input(config: dict[str, Any], name: str, speaker: str) -> dict[str, np.ndarray]:
    num_speakers = config.get("num_speakers", 1)
    ids_by_name = config.get("speaker_id_map", {})
    speaker_id = None
    if not speaker:
        speaker_id = config.get("default_speaker_id", 0) if num_speakers > 1 else 0
    elif speaker in ids_by_name:
        speaker_id = ids_by_name[speaker]
    elif speaker.isdecimal():
        speaker_id = int(speaker)

    if speaker_id is None or speaker_id >= num_speakers:
        known = ", ".join(list(ids_by_name)[:_MAX_LISTED_SPEAKERS]) or f"0 to {num_speakers - 1}"
        asked = speaker or speaker_id
        label = os.path.basename(name)  # Wyoming's clients get this, and are shown no folder.
        raise ConfigError(f"the voice {label} has no speaker {asked!r}, only {known}")
    if num_speakers == 1:
        return {}
    return {"sid": np.array([speaker_id], np.int64)}
