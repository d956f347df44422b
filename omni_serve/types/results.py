"""What a caller receives: deltas while a request runs, and their sum."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from omni_serve.types.media import Damage
from omni_serve.types.request import SAMPLE_RATE

SPEECH_CUT_WARNING = "the speech was cut at the model's token limit"
"""A stage and the server may both report this. They share the words, so a client sees it once."""


@dataclass(frozen=True)
class Word:
    """A word as it was written, and when it is heard, in seconds from the start of the audio."""

    text: str
    start: float
    end: float


@dataclass(frozen=True)
class SpokenPiece:
    """A sentence or a part of one, as a processor gave it to the talker."""

    text: str
    pronunciations: dict[str, str] = field(default_factory=dict)
    """The entries of the table of pronunciations that were applied since the piece before."""


@dataclass(frozen=True)
class Segment:
    """A phrase that the ASR model heard, with its times in seconds and how sure the model was."""

    text: str
    """The phrase, with a space before it in languages that separate their words so."""
    start: float
    end: float
    tokens: list[int] = field(default_factory=list)
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 1.0
    no_speech_prob: float = 0.0
    words: list[Word] = field(default_factory=list)
    """The timed words, if the request asked for them."""


@dataclass(frozen=True)
class Transcript:
    """What the ASR model heard in some audio."""

    segments: list[Segment]
    language: str | None
    """A code such as "en". None if none was given and there is no speech."""
    seconds: float
    """The length of the audio."""
    language_name: str | None = None
    """The language in full, such as "english"."""
    warnings: list[str] = field(default_factory=list)
    damage: list[Damage] = field(default_factory=list)
    """Where the file is damaged or cut short. Each place also has a warning."""
    transcribed_seconds: float = 0.0
    """How far into the audio the transcription has come."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def words(self) -> list[Word]:
        """The timed words, if the request asked for them."""
        return [word for segment in self.segments for word in segment.words]

    @classmethod
    def join(cls, pieces: Sequence["Transcript"]) -> "Transcript":
        """Put consecutive pieces together. The language is that of the first piece with one."""
        segments = [segment for piece in pieces for segment in piece.segments]
        seconds = max((piece.seconds for piece in pieces), default=0.0)
        first = next((piece for piece in pieces if piece.language), cls([], None, 0.0))
        warnings = [warning for piece in pieces for warning in piece.warnings]
        damage = [place for piece in pieces for place in piece.damage]
        done = max((piece.transcribed_seconds for piece in pieces), default=0.0)
        return cls(segments, first.language, seconds, first.language_name, warnings, damage, done)


@dataclass(frozen=True)
class Delta:
    """One piece of a reply. Text and audio come in separate deltas, each in its own order."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """Whole calls: `{"name": ..., "arguments": <JSON text>}`."""
    token_ids: list[int] = field(default_factory=list)
    audio: np.ndarray | None = None
    """Mono float32 at 24 kHz."""
    words: list[Word] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    transcript: Transcript | None = None
    """The next piece of what the ASR model heard in the prompt."""


@dataclass(frozen=True)
class Result:
    """A whole reply."""

    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    token_ids: list[int]
    audio: np.ndarray | None
    """Mono float32. None if no audio was asked for."""
    words: list[Word]
    warnings: list[str]
    finish_reason: str
    seed: int
    voice: str | None
    prompt_tokens: int
    sample_rate: int = SAMPLE_RATE
    transcript: Transcript | None = None
    """What the ASR model heard in the prompt's audio, one clip after another."""
    spoken_text: str | None = None
    """The words that the talker was given, in spoken form. None if no processor reported them."""
    pronunciations: dict[str, str] = field(default_factory=dict)
    """The entries of the pipeline's and the request's pronunciations that were applied."""
