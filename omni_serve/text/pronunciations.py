"""Finds the words and phrases that have an entry in a table of pronunciations."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

MAX_GROWTH = 2_000
"""The characters that pronunciations may add to one segment."""
_PHRASE_START = re.compile(r"(?<!\w)\S")
_PHRASE_END = re.compile(r"(?<=\S)(?!\w)")
_IPA = re.compile(r"\s*/([^/]+)/\s*")


@dataclass(frozen=True)
class PronunciationMatch:
    start: int
    end: int
    key: str
    """The table's key, whose letter case may differ from the text's."""
    said: str
    """The table's value: other words, or `/IPA/`."""

    @property
    def ipa(self) -> str | None:
        """What stands between the slashes, if the value is IPA."""
        match = _IPA.fullmatch(self.said)
        if match is None:
            return None
        return match[1]


class PronunciationTable:
    """No pattern is compiled for a table, so each request can afford to bring its own."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._entries = entries
        lengths = defaultdict(set)
        for key in entries:
            lengths[key[:1].lower()].add(len(key))
        self._key_lengths = {
            initial: sorted(found, reverse=True) for initial, found in lengths.items()
        }
        """The lengths of the keys that begin with each letter, longest first."""

    def find(self, text: str, warn: Callable[[str], None]) -> Iterator[PronunciationMatch]:
        """Yield the whole words and phrases of `text` that have an entry, the longest at a place.

        A key without capitals matches any case.
        """
        if not self._entries:
            return
        phrase_ends = {end.start() for end in _PHRASE_END.finditer(text)}
        matched_until = 0
        growth = 0
        for first_char in _PHRASE_START.finditer(text):
            if first_char.start() < matched_until:
                continue
            match = self._longest_at(text, first_char.start(), phrase_ends)
            if match is None:
                continue
            matched_until = match.end
            growth += len(match.said) - (match.end - match.start)
            if growth > MAX_GROWTH:
                warn(f"pronunciations may add only {MAX_GROWTH} characters to a sentence")
            else:
                yield match

    def _longest_at(self, text: str, start: int, ends: set[int]) -> PronunciationMatch | None:
        for length in self._key_lengths.get(text[start].lower(), ()):
            end = start + length
            if end not in ends:
                continue
            phrase = text[start:end]
            for key in (phrase, phrase.lower()):
                if key in self._entries:
                    return PronunciationMatch(start, end, key, self._entries[key])
        return None
