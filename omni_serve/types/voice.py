"""A voice as a value: what a request says about its speech, beyond a name."""

import hashlib

import msgspec
import numpy as np

LANGUAGE_CODES = {
    "chinese": "zh",
    "english": "en",
    "french": "fr",
    "german": "de",
    "italian": "it",
    "japanese": "ja",
    "korean": "ko",
    "portuguese": "pt",
    "russian": "ru",
    "spanish": "es",
}


class Voice(msgspec.Struct, frozen=True, kw_only=True):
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
    """One of the engine's `Abilities.languages`, in any case. None or "auto": the model tells."""
    whole_text: bool | None = None
    """Whether each part of the text is read whole before it is spoken. None: the engine's way."""
    max_frames: int | None = None
    """The most codec frames for each part of the text."""

    @property
    def samples(self) -> np.ndarray:
        return np.frombuffer(self.recording or b"", "<f4")

    @property
    def digest(self) -> bytes:
        """Names the recording by its content, for a cache of what is derived from it."""
        return hashlib.sha256(self.recording or b"").digest()
