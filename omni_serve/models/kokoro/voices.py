"""Kokoro's voices: tables of style vectors, alone or blended."""

import re
from pathlib import Path

import numpy as np

from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.loading import hub

DEFAULT = "af_heart"
_STYLES = (510, 256)
"""A voice has a style vector for each length of sentence."""
_LARGEST_STYLE = 20
"""Far above any voice's numbers."""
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
"""The same, by the names with which a request makes a voice speak another."""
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
_PART = re.compile(r"\s*([\w-]+)\s*(?:\((\d{1,6}(?:\.\d*)?|\.\d+)\))?\s*")
_CONVENTIONAL = re.compile(r"([a-z])[fm]_")


class Voices:
    """The `.bin` files in `folder`, or else under `voices/` in the model's folder or repository."""

    def __init__(self, model: str, folder: str | None, stage: str = "talker") -> None:
        self._model, self._stage = model, stage
        self._folder, names = _shelf(model, folder)
        if not names:
            raise ConfigError(f"there are no voices (.bin files) in {self._folder}")
        self._known = names
        self.names = tuple(name for name in names if _PART.fullmatch(name) and _dialect(name))

    def styles(self, voice: str) -> np.ndarray:
        """`voice` is a name, or a blend such as `af_bella(2)+af_sky`."""
        self.check(voice)
        parts = _parts(voice)
        tables = [self._read(name) for name, _ in parts]
        return np.average(tables, axis=0, weights=[w for _, w in parts]).astype(np.float32)

    def check(self, voice: str) -> None:
        for name, _ in _parts(voice):
            if name not in self._known:
                raise ConfigError(f"unknown voice {name!r}; Kokoro has {', '.join(self.names)}")

    def _read(self, name: str) -> np.ndarray:
        if self._folder:
            path = self._folder / f"{name}.bin"
        else:
            try:
                path = hub.fetch(self._model, f"voices/{name}.bin")
            except ConfigError as error:
                advice = f"A folder of voices alone goes in {self._stage}.engine_args.voices"
                raise ConfigError(f"{error}. {advice}") from error
        with hub.reading(path):
            return np.fromfile(path, "<f4").reshape(_STYLES)


def from_bytes(data: bytes) -> np.ndarray:
    """A `.bin` file that a request brings."""
    if len(data) == 4 * np.prod(_STYLES):
        styles = np.frombuffer(data, "<f4").reshape(_STYLES)
        if (np.abs(styles) < _LARGEST_STYLE).all():
            return styles
    shape = " by ".join(map(str, _STYLES))
    raise InvalidRequest(f"the file is no Kokoro voice, which is {shape} small float32", "voice")


def is_kokoro(model: str, folder: str | None, voice: str) -> bool:
    """A misspelt name in Kokoro's style counts, since Kokoro can best say what is wrong with it."""
    first = _PART.fullmatch(voice.partition("+")[0])
    name = first[1] if first else ""
    return bool(re.fullmatch(r"[a-z][fm]_[a-z]+", name)) or name in _shelf(model, folder)[1]


def dialect(voice: str) -> str:
    """A blend speaks as its first voice does."""
    name = _parts(voice)[0][0]
    if found := _dialect(name):
        return found
    raise ConfigError(f"the voice {name} needs a phonemizer for its language, which espeak lacks")


def _shelf(model: str, folder: str | None) -> tuple[Path | None, list[str]]:
    """The folder of voices, if they are on disk, and their names."""
    if not folder and not Path(model).expanduser().is_dir():
        return None, [f"{k}_{name}" for k, names in _PUBLISHED.items() for name in names.split()]
    path = Path(folder or Path(model, "voices")).expanduser()
    return path, sorted(file.stem for file in path.glob("*.bin"))


def _dialect(name: str) -> str | None:
    prefix = _CONVENTIONAL.match(name)
    return _DIALECTS.get(prefix[1]) if prefix else "en-us"


def _parts(voice: str) -> list[tuple[str, float]]:
    matches = [_PART.fullmatch(part) for part in voice.split("+")]
    parts = [(match[1], float(match[2] or 1)) for match in matches if match]
    if len(parts) < len(matches) or not any(weight for _, weight in parts):
        raise ConfigError(
            f"{voice!r} is neither a voice's name nor a blend like af_bella(2)+af_sky"
        )
    return parts
