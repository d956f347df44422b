"""Substitutions that remember which written word each spoken word came from."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from omni_serve.text import formulas
from omni_serve.text.spans import Inline, MarkedWord

Replacement = str | Callable[[re.Match[str]], str | None]
"""A template, or a function that may decline a match by returning None."""
Rule = tuple[re.Pattern[str], Replacement]
NUMERIC = "(?#numeric)"
"""Marks a pattern that needs a number. Most sentences have none, and are spared those rules."""

_NUMBER = re.compile(r"[\d¼-¾⅐-⅞]")
_WITHOUT_FORMULA_MARKS = str.maketrans("", "", formulas.OPEN + formulas.CLOSE)


class Edit(NamedTuple):
    start: int
    end: int
    replacement: Inline


class AlignedWord(NamedTuple):
    written: list[Inline]
    spoken: list[Inline]


class _PlacedWord(NamedTuple):
    start: int
    end: int
    word: MarkedWord


class AlignedText:
    """A sentence that is being rewritten, with the written word that each character came from.

    Its words are separated by single spaces. A marked word stands in `text` as its placeholder,
    which rules can see as context but cannot change.
    """

    def __init__(self, spans: Sequence[Inline]) -> None:
        self.text = ""
        self._marked: list[_PlacedWord] = []
        for span in spans:
            start = len(self.text)
            self.text += _as_text(span)
            if isinstance(span, MarkedWord):
                self._marked.append(_PlacedWord(start, len(self.text), span))

        self._written: list[list[Inline]] = []
        self._owners: list[int] = []
        """For each character of `text`, the index of its word in `_written`."""
        for index, match in enumerate(re.finditer(r"\s*(\S+)\s*", self.text)):
            self._written.append(self._spans_between(*match.span(1)))
            self._owners += [index] * len(match[0])

    def words(self) -> list[AlignedWord]:
        """Return each written word with what has become of it."""
        words = [AlignedWord(written, []) for written in self._written]
        for match in re.finditer(r"\S+", self.text):
            spoken = words[self._owners[match.start()]].spoken
            if spoken:
                spoken.append(" ")
            spoken += self._spans_between(*match.span())
        return words

    def apply(self, rules: Iterable[Rule]) -> None:
        """Apply each rule in turn to the whole text."""
        has_number = _NUMBER.search(self.text) is not None
        for pattern, replacement in rules:
            if (has_number or NUMERIC not in pattern.pattern) and pattern.search(self.text):
                self.edit(self._edits_by(pattern, replacement))
                has_number = _NUMBER.search(self.text) is not None

    def touches_marked_word(self, start: int, end: int) -> bool:
        return any(placed.start < end and start < placed.end for placed in self._marked)

    def edit(self, edits: Iterable[Edit]) -> None:
        """Make `edits`, which are in order and overlap neither each other nor a marked word."""
        text = ""
        owners: list[int] = []
        marked: list[_PlacedWord] = []
        copied = 0
        for start, end, replacement in edits:
            marked += self._marked_between(copied, start, moved_to=len(text))
            text += self.text[copied:start]
            owners += self._owners[copied:start]

            # "B12" becomes two words, not "Btwelve".
            said = _as_text(replacement)
            if self.text[start - 1 : start].isalnum() and said[:1].isalnum():
                said = " " + said
            if isinstance(replacement, MarkedWord):
                word_end = len(text) + len(said)
                word_start = word_end - len(replacement.placeholder)
                marked.append(_PlacedWord(word_start, word_end, replacement))
            if self.text[end : end + 1].isalnum():
                said += " "
            text += said
            owners += _share_out(said, self._owners[start], self._owners[end - 1])
            copied = end

        self._marked = marked + self._marked_between(copied, len(self.text), moved_to=len(text))
        self.text = text + self.text[copied:]
        self._owners = owners + self._owners[copied:]

    def _edits_by(self, pattern: re.Pattern[str], replacement: Replacement) -> Iterator[Edit]:
        for match in self._matches(pattern):
            said = match.expand(replacement) if isinstance(replacement, str) else replacement(match)
            if said is not None:
                yield Edit(match.start(), match.end(), said)

    def _matches(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        """Yield the pattern's matches in the text between marked words."""
        match = pattern.search(self.text)
        for placed in self._marked:
            while match and match.start() < placed.start:
                if match.end() > placed.start:  # A shorter match may stop before the marked word.
                    match = pattern.search(self.text, match.start(), placed.start)
                if match:
                    yield match
                    match = pattern.search(self.text, max(match.end(), match.start() + 1))
                else:
                    match = pattern.search(self.text, placed.end)
            if match and match.start() < placed.end:
                match = pattern.search(self.text, placed.end)
        if match:
            yield from pattern.finditer(self.text, match.start())

    def _marked_between(self, start: int, end: int, moved_to: int) -> list[_PlacedWord]:
        """Return the marked words in a stretch of the text, once it has moved to a new offset."""
        shift = moved_to - start
        return [
            _PlacedWord(placed.start + shift, placed.end + shift, placed.word)
            for placed in self._marked
            if start <= placed.start < end
        ]

    def _spans_between(self, start: int, end: int) -> list[Inline]:
        spans: list[Inline] = []
        for placed in self._marked:
            if start <= placed.start < end:
                spans.append(self.text[start : placed.start].translate(_WITHOUT_FORMULA_MARKS))
                spans.append(placed.word)
                start = placed.end
        spans.append(self.text[start:end].translate(_WITHOUT_FORMULA_MARKS))
        return spans


def _as_text(span: Inline) -> str:
    if isinstance(span, MarkedWord):
        return span.placeholder
    return span


def _share_out(said: str, first_owner: int, last_owner: int) -> list[int]:
    """Give each character of `said` an owner: later owners get a word each, the first the rest."""
    words = re.findall(r"\s*\S+\s*|\s+", said)
    surplus = max(0, len(words) - (last_owner - first_owner + 1))
    owners: list[int] = []
    for index, word in enumerate(words):
        owners += [first_owner + max(0, index - surplus)] * len(word)
    return owners
