"""Kokoro's voices. Each is a `.bin` file of style vectors, and several can be blended."""

import math
import os
import re
from pathlib import Path

import numpy as np

from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading import hub
from omni_serve.types.catalog import CatalogVoice, split_language_tag

DEFAULT = "af_heart"
_STYLES_SHAPE = (510, 256)
"""A voice has a style vector for each length of sentence."""
_STYLES_DTYPE = np.dtype("<f4")
_MAX_STYLE_VALUE = 20
"""This is far above the numbers of any real voice."""
_DIALECTS = {"a": "en-us", "b": "en", "e": "es", "f": "fr", "h": "hi", "i": "it", "p": "pt-br"}
"""espeak's name for what a voice speaks, by the voice's first letter. Its "en" is British."""
LANGUAGES = {
    "english": "en-us",
    "american english": "en-us",
    "british english": "en",
    "spanish": "es",
    "french": "fr",
    "hindi": "hi",
    "italian": "it",
    "portuguese": "pt-br",
}
"""espeak's dialects, by the names with which a request makes a voice speak another language."""
_PUBLISHED = {
    "af": "alloy aoede bella heart jessica kore nicole nova river sarah sky",
    "am": "adam echo eric fenrir liam michael onyx puck santa",
    "bf": "alice emma isabella lily",
    "bm": "daniel fable george lewis",
    "ef": "dora",
    "em": "alex santa",
    "ff": "siwis",
    "hf": "alpha beta",
    "hm": "omega psi",
    "if": "sara",
    "im": "nicola",
    "pf": "dora",
    "pm": "alex santa",
}
"""The voices of the hub repository, by their prefix. They are listed without the network."""
_BLEND_TERM = re.compile(r"\s*(?P<name>[\w-]+)\s*(?:\((?P<weight>\d{1,6}(?:\.\d*)?|\.\d+)\))?\s*")
_NAME_PREFIX = re.compile(r"(?P<language>[a-z])[fm]_")
_CONVENTIONAL_NAME = re.compile(r"[a-z][fm]_[a-z]+")


class KokoroVoices:
    """The `.bin` files in `folder`, or else under `voices/` in the model's folder or repository."""

    def __init__(self, model: str, folder: str | None, stage_name: str = "talker") -> None:
        self._model = model
        self._stage_name = stage_name
        self._folder = _local_folder(model, folder)
        self._all_names = _list_names(self._folder)
        if not self._all_names:
            raise ConfigError(f"there are no voices (.bin files) in {self._folder}")
        self.names = tuple(
            name for name in self._all_names if _BLEND_TERM.fullmatch(name) and _dialect_of(name)
        )
        """The voices that are offered: those that can be named, in a language that espeak has."""

    def catalog(self) -> list[CatalogVoice]:
        """The voices that are offered, with the default first."""
        catalog = []
        for name in sorted(self.names, key=lambda name: name != DEFAULT):
            language, region = split_language_tag(dialect(name))
            if language == "en":
                region = region or "GB"
            catalog.append(CatalogVoice(name, (language,), region))
        return catalog

    def styles(self, voice: str) -> np.ndarray:
        """`voice` is a name, or a blend such as `af_bella(2)+af_sky`."""
        self.check(voice)
        names, weights = zip(*_parse_blend(voice), strict=True)
        tables = [self._read(name) for name in names]
        return np.average(tables, axis=0, weights=weights).astype(np.float32)

    def check(self, voice: str) -> None:
        for name, _ in _parse_blend(voice):
            if name not in self._all_names:
                raise ConfigError(f"unknown voice {name!r}; Kokoro has {', '.join(self.names)}")

    def _read(self, name: str) -> np.ndarray:
        if self._folder:
            path = self._folder / f"{name}.bin"
        else:
            try:
                path = hub.fetch(self._model, f"voices/{name}.bin")
            except ConfigError as error:
                advice = f"A folder of voices alone goes in {self._stage_name}.engine_args.voices"
                raise ConfigError(f"{error}. {advice}") from error
        with hub.reading(path):
            styles = np.fromfile(path, _STYLES_DTYPE).reshape(_STYLES_SHAPE)
            if not np.isfinite(styles).all():
                raise ValueError("it holds numbers that are not finite")
        return styles


def from_bytes(data: bytes) -> np.ndarray:
    """Read the styles of a `.bin` file that a request brings."""
    if len(data) == _STYLES_DTYPE.itemsize * math.prod(_STYLES_SHAPE):
        styles = np.frombuffer(data, _STYLES_DTYPE).reshape(_STYLES_SHAPE)
        if (np.abs(styles) < _MAX_STYLE_VALUE).all():
            return styles
    shape = " by ".join(map(str, _STYLES_SHAPE))
    raise InvalidRequest(f"the file is no Kokoro voice, which is {shape} small float32", "voice")


def local_files(model: str, folder: str | None, voice: str) -> list[Path]:
    """The files of a voice or a blend that exist outside the hub's cache."""
    local_folder = _local_folder(model, folder)
    if local_folder is None:
        return []
    terms = [_BLEND_TERM.fullmatch(term) for term in voice.split("+")]
    paths = [local_folder / f"{term['name']}.bin" for term in terms if term]
    return [path for path in paths if os.path.isfile(path)]


def is_kokoro(model: str, folder: str | None, voice: str) -> bool:
    """A misspelt name in Kokoro's style counts, since Kokoro can best say what is wrong with it."""
    first_term = _BLEND_TERM.fullmatch(voice.partition("+")[0])
    if not first_term:
        return False
    name = first_term["name"]
    if _CONVENTIONAL_NAME.fullmatch(name):
        return True
    return name in _list_names(_local_folder(model, folder))


def dialect(voice: str) -> str:
    """espeak's name for the language of a voice. A blend speaks as its first voice does."""
    name, _ = _parse_blend(voice)[0]
    found = _dialect_of(name)
    if not found:
        raise ConfigError(
            f"the voice {name} needs a phonemizer for its language, which espeak lacks"
        )
    return found


def _local_folder(model: str, folder: str | None) -> Path | None:
    """The folder of the voices, or None if they are in a hub repository."""
    if folder:
        return Path(folder).expanduser()
    model_folder = Path(model).expanduser()
    if model_folder.is_dir():
        return model_folder / "voices"
    return None


def _list_names(local_folder: Path | None) -> list[str]:
    if local_folder:
        return sorted(file.stem for file in local_folder.glob("*.bin"))
    return [f"{prefix}_{name}" for prefix, names in _PUBLISHED.items() for name in names.split()]


def _dialect_of(name: str) -> str | None:
    """A voice that is not named in Kokoro's style speaks American English."""
    prefix = _NAME_PREFIX.match(name)
    if not prefix:
        return "en-us"
    return _DIALECTS.get(prefix["language"])


def _parse_blend(voice: str) -> list[tuple[str, float]]:
    """Each voice of a blend, with its weight. A plain name is a blend of one."""
    matches = [_BLEND_TERM.fullmatch(term) for term in voice.split("+")]
    terms = [(match["name"], float(match["weight"] or 1)) for match in matches if match]
    if len(terms) < len(matches) or not any(weight for _, weight in terms):
        raise ConfigError(
            f"{voice!r} is neither a voice's name nor a blend like af_bella(2)+af_sky"
        )
    return terms
