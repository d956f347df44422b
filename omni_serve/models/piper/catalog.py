"""Lists the Piper voices of a folder or a hub repository, without downloading any of them."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path

from omni_serve.errors import ConfigError
from omni_serve.loading import hub
from omni_serve.models.piper import published
from omni_serve.models.piper import voice as voices
from omni_serve.types.catalog import CatalogVoice

log = logging.getLogger("omni_serve")

REPOSITORY = "rhasspy/piper-voices"
_INDEX_FILE = "voices.json"
_QUALITIES = ("medium", "high", "low")
"""In the order of preference. A high voice takes several times the CPU of a medium one."""
_FIRST_CHOICES = (voices.DEFAULT, "de_DE-thorsten-medium", "pt_BR-faber-medium")


def list_voices(source: str, download: bool) -> list[CatalogVoice]:
    """The voices of `source`, with the best of each language first."""
    folder = Path(source).expanduser()
    if os.path.isdir(folder):
        speakers = _speakers_in_folder(folder, with_index=download)
    else:
        speakers = _speakers_in_repository(source, download)
    catalog = [_describe(source, name, count) for name, count in speakers.items()]
    return sorted(catalog, key=_rank)


def _speakers_in_folder(folder: Path, with_index: bool) -> dict[str, int]:
    """A partial clone of the repository has an index of more voices than it can load."""
    speakers = {}
    if with_index and (folder / _INDEX_FILE).is_file():
        speakers = _read_index(folder / _INDEX_FILE)
    for graph in (*folder.glob("*.onnx"), *folder.glob("*/*/*/*/*.onnx")):
        try:
            config = voices.find(str(folder), graph.stem).config
        except ConfigError as error:
            log.info("%s is not listed: %s", graph, error)
        else:
            speakers[graph.stem] = config.get("num_speakers", 1)
    return speakers


def _speakers_in_repository(source: str, download: bool) -> dict[str, int]:
    if download:
        try:
            return _read_index(hub.fetch(source, _INDEX_FILE))
        except ConfigError as error:
            log.info("%s", error)
            log.warning("%s gives no list of its voices now, so only known ones are listed", source)
    if hub.split(source)[0] == REPOSITORY:
        return published.speakers_by_name()
    return {}


def _read_index(path: Path) -> dict[str, int]:
    with hub.reading(path):
        index = json.loads(path.read_bytes())
        return {name: int(entry.get("num_speakers", 1)) for name, entry in index.items()}


def _describe(source: str, name: str, num_speakers: int) -> CatalogVoice:
    languages: tuple[str, ...] = ()
    with suppress(ConfigError):  # A request for this voice will get the cause.
        languages = tuple(filter(None, [voices.language(source, name)]))
    supported = name not in published.UNSUPPORTED
    return CatalogVoice(name, languages, voices.region(name), num_speakers, supported=supported)


def _rank(voice: CatalogVoice) -> tuple[bool, bool, int, bool, str]:
    """A voice with one speaker has had far more of that speaker's speech to learn from."""
    quality = voice.id.rpartition("-")[2]
    quality_rank = len(_QUALITIES)
    if quality in _QUALITIES:
        quality_rank = _QUALITIES.index(quality)
    is_abroad = (voice.region or "").lower() != voice.language
    return voice.id not in _FIRST_CHOICES, voice.num_speakers > 1, quality_rank, is_abroad, voice.id
