"""What each format's reader gives: a document's blocks of text, free of its markup."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from omni_serve.errors import ConfigError

MAX_TEXT_BYTES = 16 << 20
MAX_MARKUP_BYTES = 64 << 20
"""The limit on the XHTML or XML inside an EPUB or a docx file."""
MAX_BLOCKS = 100_000

ORNAMENT = re.compile(r"[\s*#~=_+•·§¶◊⁂—–\u25a0-\u27bf-]+")
"""A line that marks a change of scene."""
_INVISIBLE = re.compile("[\u00ad\u200b\u2060\ufeff]")


@dataclass(slots=True)
class TextBlock:
    text: str
    """Its text, with "\\n" between a poem's lines. It is empty for a change of scene."""
    level: int = 0
    """From 1 to 6 for a heading, and 0 for any other block."""
    chapter: str | None = None
    """The title of the chapter that begins here."""


@dataclass
class SourceDocument:
    """A file while it is read: its blocks so far, and what has been left out."""

    path: Path
    title: str | None = None
    author: str | None = None
    language: str | None = None
    cover: bytes | None = None
    blocks: list[TextBlock] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """How many of each kind of thing are not read."""

    def add(self, text: str, level: int = 0) -> None:
        """Append a block with its white space tidied, unless it is blank."""
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", text))
        lines = (" ".join(line.split()) for line in text.split("\n"))
        text = "\n".join(line for line in lines if line)
        if ORNAMENT.fullmatch(text):
            self.blocks.append(TextBlock(""))
        elif text:
            self.blocks.append(TextBlock(text, level))
        if len(self.blocks) > MAX_BLOCKS:
            raise ConfigError(f"{self.path} has more than the limit of {MAX_BLOCKS} paragraphs")

    def without(self, pattern: re.Pattern[str], kind: str, text: str) -> str:
        """Return `text` less the pattern's matches, which are counted as skipped."""
        text, count = pattern.subn("", text)
        self.skipped[kind] += count
        return text

    def check_size(self, size: int, limit: int) -> None:
        if size > limit:
            raise ConfigError(
                f"{self.path} has more than the limit of {limit >> 20} MiB of text. Split it"
            )
