"""What has been heard of a stretch of audio."""

from dataclasses import dataclass, field

from omni_serve.models.whisper.pauses import RATE
from omni_serve.models.whisper.repeats import letters
from omni_serve.types.results import Segment

ECHO = -0.8
"""A mean log probability. Clear speech that is said again stays above it."""
_ECHO_LETTERS = 8
"""Fewer are a word or two, which people do repeat, and of which Whisper is never sure."""


@dataclass
class Heard:
    until: int
    """The sample up to which the recording is transcribed."""
    language: str | None
    """That of the last segment, or else the language so far."""
    segments: list[Segment] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    first_language: str | None = None

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    def add(self, part: "Heard") -> None:
        self.segments += part.segments
        self.warnings += part.warnings
        self.language = part.language
        self.first_language = self.first_language or part.first_language

    def follow(self, said: str) -> None:
        """Leaves out an unsure echo of `said`: what Whisper makes up, it makes up again."""
        while self.segments and (first := self.segments[0]).avg_logprob < ECHO:
            echo = letters(first.text)
            if len(echo) < _ECHO_LETTERS or not letters(said).endswith(echo):
                return
            self.lost(self.segments.pop(0).start)

    def lost(self, start: float) -> None:
        """One warning stands for all that went wrong from second `start` on."""
        where = f"between {start:.0f} and {self.until / RATE:.0f} s"
        self.warnings = [f"the listener lost its way {where}; words may be missing"]
