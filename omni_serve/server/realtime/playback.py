"""How much of a spoken reply the user has heard. Pure."""

import re
from dataclasses import dataclass, field

from omni_serve.types.results import Word

CHARS_PER_SECOND = 15.0
"""The pace that is assumed of a reply whose audio has no word times, and no end yet."""


@dataclass
class Playback:
    """Assumes a client that plays each delta as soon as it has played those before."""

    speed: float = 1.0
    dry_at: float = 0.0
    """When it will have played all that it was sent."""
    text: str = ""
    words: list[Word] = field(default_factory=list)
    seconds: float = 0.0
    whole: bool = False
    """The audio that was sent says all of the text."""

    def sent(self, seconds: float, now: float) -> None:
        self.dry_at = max(self.dry_at, now) + seconds
        self.seconds += seconds

    def position(self, now: float) -> float:
        return min(self.seconds, max(0.0, self.seconds - (self.dry_at - now)))

    def heard(self, seconds: float) -> str:
        """The text of the first `seconds` of audio."""
        seconds = min(seconds, self.seconds)
        if self.whole and seconds > self.seconds - 0.001:  # Clients count whole milliseconds.
            return self.text
        if self.words:
            return self._as_written([w.text for w in self.words if w.start + w.end < 2 * seconds])
        length = self.seconds
        if not self.whole:
            length = max(length, len(self.text) / CHARS_PER_SECOND / self.speed)
        end = int(len(self.text) * seconds / length) if seconds else 0
        # Back to the start of a word, in the scripts that have spaces between words.
        while 0 < end < len(self.text) and _IN_WORD.fullmatch(self.text, end - 1, end + 1):
            end -= 1
        return self.text[:end].rstrip()

    def _as_written(self, words: list[str]) -> str:
        end = 0
        for word in words:
            start = self.text.find(word, end)
            if start < 0 or any(map(str.isalnum, self.text[end:start])):
                return " ".join(words)  # Something was not read out, such as code or a link.
            end = start + len(word)
        return self.text[:end]


_IN_WORD = re.compile(r"[^\s\u0e00-\u0eff\u3000-\u9fff]{2}")
