"""What each format's reader gives: a document's blocks of text, free of its markup."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Literal, TypeAlias

from omni_serve.errors import ConfigError

MAX_TEXT_BYTES = 16 << 20
MAX_MARKUP_BYTES = 64 << 20
"""The limit on the XHTML or XML inside an EPUB or a docx file."""
MAX_BLOCKS = 100_000
MAX_LINES = 1_000_000
MAX_HTML_TAGS = 2_000_000
MAX_XML_TAGS = 4_000_000
"""Word writes many more tags for the same text, and its file is never held as one tree."""

ORNAMENT = re.compile(r"[\s*#~=_+•·§¶◊⁂—–\u25a0-\u27bf-]+")
"""A line that marks a change of scene."""
_STOP = re.compile(r"[.!?…。！？।؟][\"'”’»“«)\]_*」]*$|[\"”」]$")
"""The end of a sentence, at the end of a line."""
OPENING_QUOTES = "\"'“‘«„¿¡"
WRAP = "\ufdd0"
"""Follows a hyphen at the end of a line, until the whole document can show if it is the word's."""
_INVISIBLE = re.compile("\u00ad\\s*|[\u200b\u2060\ufeff]")
_LAST_WORD = re.compile(r"(\w+)\W*$")

BlockRole: TypeAlias = Literal["prose", "item", "quotation", "verse", "initial"]
"""An item is a list's item or a table's row. An initial is a drop cap's letter."""


@dataclass(slots=True)
class TextBlock:
    text: str
    """Its text, with "\\n" between a poem's lines. It is empty for a change of scene."""
    level: int = 0
    """From 1 to 6 for a heading, and 0 for any other block."""
    chapter: str | None = None
    """The title of the chapter that begins here."""
    role: BlockRole = "prose"
    group: int = 0
    """Blocks that the markup puts side by side in one element, such as a stanza, share this."""
    has_gap: bool = False
    """Whether an equation or code was left out of it, or just before it."""
    note_marks: tuple[str, ...] = ()
    """The raised marks, such as "1", that were taken out of it and that link to nothing."""
    opening_mark: str = ""
    """The raised mark with which it began, as a note or a numbered verse does."""


@dataclass
class SourceDocument:
    """A file while it is read: its blocks so far, and what has been left out."""

    path: Path
    obeys_tags: bool = True
    """False if the text will be read as written, so that a reader must add no tags to it."""
    title: str | None = None
    author: str | None = None
    language: str | None = None
    cover: bytes | None = None
    is_web_page: bool = False
    blocks: list[TextBlock] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    """How many of each kind of thing are not read."""

    def add(self, block: TextBlock) -> None:
        """Append a block with its white space tidied, unless it is blank."""
        text = unicodedata.normalize("NFC", _INVISIBLE.sub("", block.text))
        lines = (" ".join(line.split()) for line in text.split("\n"))
        block.text = "\n".join(line for line in lines if line)
        if ORNAMENT.fullmatch(block.text):
            self.blocks.append(TextBlock(""))
        elif block.text:
            self.blocks.append(block)
        self.check_count(len(self.blocks), MAX_BLOCKS, "paragraphs")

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

    def check_count(self, count: int, limit: int, things: str) -> None:
        if count > limit:
            raise ConfigError(f"{self.path} has more than the limit of {limit} {things}. Split it")

    def check_paragraphs(self, paragraphs: Iterable[object]) -> None:
        """Refuse the document before it is parsed, if a quick scan finds too many paragraphs."""
        count = sum(1 for _ in islice(paragraphs, MAX_BLOCKS + 1))
        self.check_count(count, MAX_BLOCKS, "paragraphs")


def ends_sentence(text: str) -> bool:
    return bool(_STOP.search(text[-10:]))


def is_prose(text: str) -> bool:
    """Whether text reads as sentences, and not as a title, a name, an address or a label."""
    if len(text) > 200:
        return True
    last_word = _LAST_WORD.search(text[-40:])
    if not last_word or not ends_sentence(text) or last_word[1][-1].isdigit():
        return False
    if text[-1] in "。！？」":
        return True
    words = text.split()
    num_lower_case = sum(1 for word in words if word == word.lower() and word[0].isalpha())
    return len(words) > 2 and 2 * num_lower_case >= len(words)
