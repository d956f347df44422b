"""What a request tells the stages about its voice, beyond a name."""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass

import msgspec
import numpy as np

from omni_serve.errors import InvalidRequest

MAX_BLENDED_VOICES = 8
_BLEND_PART = re.compile(r"\s*([\w-]{1,100})\s*(\([\d.]{1,12}\))?\s*")

OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)

LANGUAGE_CODES = {
    "chinese": "zh",
    "dutch": "nl",
    "english": "en",
    "french": "fr",
    "german": "de",
    "hindi": "hi",
    "italian": "it",
    "japanese": "ja",
    "korean": "ko",
    "portuguese": "pt",
    "russian": "ru",
    "spanish": "es",
}
_LANGUAGE_NAMES = {code: name for name, code in LANGUAGE_CODES.items()} | {
    "en-gb": "british english",
    "en-us": "american english",
}


def find_language(language: str, known: Collection[str]) -> str | None:
    """The one of an engine's `known` languages that a name, or a code such as `pt-BR`, means."""
    if language.lower() in known:
        return language
    tag = language.lower().replace("_", "-")
    for code in (tag, tag.partition("-")[0]):
        for name in (code, _LANGUAGE_NAMES.get(code)):
            if name in known:
                return name
    return None


class Voice(msgspec.Struct, frozen=True, kw_only=True):
    """A voice that is given by a recording, a description or an embedding, and its options."""

    recording: bytes | None = None
    """Speech to clone, checked and decoded: mono little-endian float32 at `SAMPLE_RATE`."""
    transcript: str | None = None
    """What the recording says. Without it, only the speaker's embedding is cloned."""
    x_vector_only: bool = False
    """Clone the speaker's embedding alone, even if there is a transcript."""
    description: str | None = None
    """The voice in words, or the style in which a named voice speaks."""
    embedding: bytes | None = None
    """A voice file in the engine's own form, such as Kokoro's .bin. The engine checks it."""
    language: str | None = None
    """One of the engine's `Abilities.languages`, in any case. With None the model detects it."""
    whole_text: bool | None = None
    """Whether each part of the text is read whole before it is spoken. The engine has a default."""
    max_frames: int | None = None
    """The most codec frames for each part of the text."""

    @property
    def samples(self) -> np.ndarray:
        """The recording as an array, which is empty if there is no recording."""
        return np.frombuffer(self.recording or b"", "<f4")

    @property
    def digest(self) -> bytes:
        """A hash of the recording, as the key for a cache of what is derived from it."""
        return hashlib.sha256(self.recording or b"").digest()


@dataclass(frozen=True)
class BlendPart:
    """One voice of a blend such as `af_bella(2)+af_sky`."""

    name: str
    weight: str
    """The weight as it was written, with its brackets. It is empty if there was none."""


def parse_blend(blend: str) -> list[BlendPart] | None:
    """The parts of a blend, or None if the text is no blend or has too many parts."""
    if blend.count("+") >= MAX_BLENDED_VOICES:
        return None
    parts = []
    for written in blend.split("+"):
        match = _BLEND_PART.fullmatch(written)
        if match is None:
            return None
        parts.append(BlendPart(name=match[1], weight=match[2] or ""))
    return parts


class AllowedVoices(msgspec.Struct, frozen=True, kw_only=True):
    """The voices that the tags in a request's text may change to."""

    voices: dict[str, str | None]
    """The engine's name for each voice on offer, by its name in lower case.

    The request's own recording or file has the empty string. A voice that needs a request of its
    own, such as another model's, has None.
    """
    blends: bool = False
    """Whether a tag may name a blend of `voices`."""
    open: bool = False
    """Whether any other name or path goes to the engine as it is."""

    def find(self, name: str) -> str:
        """The engine's name for the voice that a tag names. Raises InvalidRequest if unknown."""
        if name.lower() in self.voices:
            engine_name = self.voices[name.lower()]
            if engine_name is None:
                cause = "it is another model's, a recording or a file"
                raise InvalidRequest(f"a tag cannot change to the voice {name!r}: {cause}", "input")
            return engine_name
        blend = self._find_blend(name)
        if blend is not None:
            return blend
        if self.open:
            return name
        raise InvalidRequest(f"a tag names the unknown voice {name[:100]!r}", "input")

    def _find_blend(self, name: str) -> str | None:
        parts = parse_blend(name)
        if not self.blends or parts is None:
            return None
        terms = []
        for part in parts:
            engine_name = self.voices.get(part.name.lower())
            if not engine_name or "+" in engine_name:
                return None
            terms.append(engine_name + part.weight)
        return "+".join(terms)
