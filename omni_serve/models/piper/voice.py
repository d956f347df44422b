"""Finds a Piper voice's files and reads its settings."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from omni_serve.errors import ConfigError
from omni_serve.loading import hub

DEFAULT = "en_US-ljspeech-medium"
_NAME = re.compile(r"(([a-z]{2,3})_[A-Z]{2})-(\w+)-(\w+)")
_PHONEMES = ("espeak", "text", "hebrew")


@dataclass(frozen=True)
class VoiceFiles:
    graph: Path
    settings: dict[str, Any]
    speaker: dict[str, np.ndarray]
    """The graph input that chooses the speaker, if the voice has several."""


def find(source: str, voice: str) -> VoiceFiles:
    """`voice` is a name in the folder or hub repository `source`, or a path; then `#speaker`."""
    name, speaker = _split(voice)
    if graph := _local(source, name):
        settings_file = graph.with_name(graph.name + ".json")
        for path in (graph, settings_file):
            if not os.path.isfile(path):
                raise ConfigError(f"the voice's file {path} does not exist")
    elif parts := _NAME.fullmatch(name):
        locale, language, dataset, quality = parts.groups()
        stem = f"{language}/{locale}/{dataset}/{quality}/{name}.onnx"
        settings_file = hub.fetch(source, stem + ".json")
    else:
        raise ConfigError(
            f"{name!r} is no Piper voice: give a name like {DEFAULT} or an .onnx file"
        )
    with hub.reading(settings_file):
        settings = json.loads(settings_file.read_bytes())
        _check_phonemes(name, settings.get("phoneme_type", "espeak"))
        chosen = _speaker(settings, name, speaker)
    return VoiceFiles(graph or hub.fetch(source, stem), settings, chosen)


def check(source: str, voice: str) -> None:
    """As `find`, short of any download."""
    name = _split(voice)[0]
    if (
        _local(source, name)
        or not _NAME.fullmatch(name)
        or os.path.isdir(Path(source).expanduser())
    ):
        find(source, voice)


def is_piper(source: str, voice: str) -> bool:
    name = _split(voice)[0]
    return bool(_NAME.fullmatch(name) or _local(source, name))


def language(source: str, voice: str) -> str | None:
    """Known without a download: from the name, or else from the settings on disk."""
    name = _split(voice)[0]
    if parts := _NAME.fullmatch(name):
        return parts[2]
    if _local(source, name) is None:
        return None
    return find(source, voice).settings["espeak"]["voice"].partition("-")[0]


def _split(voice: str) -> tuple[str, str]:
    name, _, speaker = voice.rpartition("#")
    return (name, speaker) if name and not voice.endswith(".onnx") else (voice, "")


def _local(source: str, name: str) -> Path | None:
    """A name may be anything that a caller sent. `os.path` raises for none, unlike `Path`."""
    if name.endswith(".onnx"):
        return Path(os.path.expanduser(name))
    beside = Path(source).expanduser() / f"{name}.onnx"
    return beside if os.path.isfile(beside) else None


def _check_phonemes(name: str, kind: str) -> None:
    """piper-tts has more kinds, which need other packages, or a model that it downloads itself."""
    if kind not in _PHONEMES:
        known = ", ".join(_PHONEMES)
        raise ConfigError(f"the voice {name} has phonemes of type {kind!r}; only {known} are read")


def _speaker(settings: dict[str, Any], name: str, speaker: str) -> dict[str, np.ndarray]:
    count, named = settings.get("num_speakers", 1), settings.get("speaker_id_map", {})
    if speaker:
        number = named.get(speaker, int(speaker) if speaker.isdecimal() else count)
    else:
        number = settings.get("default_speaker_id", 0) if count > 1 else 0
    if number >= count:
        known = ", ".join(list(named)[:20]) or f"0 to {count - 1}"
        raise ConfigError(f"the voice {name} has no speaker {speaker or number!r}, only {known}")
    return {"sid": np.array([number], np.int64)} if count > 1 else {}
