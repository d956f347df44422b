"""What the rules of every language are written with: word tables and tests of context."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise

from omni_serve.text.rewrite import Rule

Match = re.Match[str]

DASH = r"(?: ?[-–] ?|[—~])"
"""Matches the dash of a range, as in "3-5", "3 – 5" and "3~5"."""
ROMAN_NUMERAL = (
    r"(?=[IVXLCDM])"
    r"M{0,3}"  # thousands
    r"(?:C[MD]|D?C{0,3})"  # hundreds
    r"(?:X[CL]|L?X{0,3})"  # tens
    r"(?:I[XV]|V?I{0,3})"  # ones
    r"(?<=[IVXLCDM])"  # Each part may be empty, but not all of them.
)

_ROMAN_VALUES = {"I": 1, "V": 5, "X": 10, "L": 50, "C": 100, "D": 500, "M": 1000}
_CONTEXT_CHARS = 40
"""A rule looks this far to each side, so that a match costs no more in a long sentence."""


def rule(pattern: str) -> Callable[[Callable[[Match], str | None]], Rule]:
    """Makes a rule of a function that returns the words for a match, or None to leave it alone."""

    def decorate(replace: Callable[[Match], str | None]) -> Rule:
        return re.compile(pattern), replace

    return decorate


def substitution(pattern: str, template: str) -> Rule:
    """Makes a rule that replaces every match with `template`, as `re.sub` would."""
    return re.compile(pattern), template


def table(text: str) -> dict[str, str]:
    """Parses a word table such as "kg kgs=kilogram, g=gram", in which keys may share a value."""
    values = {}
    for entry in text.split(","):
        keys, value = entry.split("=")
        for key in keys.split():
            values[key] = " ".join(value.split())
    return values


def any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that matches any of `texts` literally, and prefers the longest."""
    longest_first = sorted(texts, key=len, reverse=True)
    if not longest_first:
        return "(?!)"
    return f"(?:{'|'.join(map(re.escape, longest_first))})"


def preceded_by(match: Match, pattern: str) -> bool:
    """Returns whether the text just before the match ends with `pattern`."""
    end = match.start()
    anchored = re.compile(rf"(?:{pattern})\Z")
    return anchored.search(match.string, end - _CONTEXT_CHARS, end) is not None


def followed_by(match: Match, pattern: str) -> bool:
    """Returns whether the text just after the match begins with `pattern`."""
    after = match.string[match.end() : match.end() + _CONTEXT_CHARS]
    return re.match(pattern, after) is not None


def full_stop(match: Match) -> str:
    """Returns "." if the match took a full stop that also ends the sentence, and otherwise ""."""
    if match[0].endswith(".") and followed_by(match, r"[\"'”’)]*\Z"):
        return "."
    return ""


def roman_value(numeral: str) -> int:
    """Returns the value of a Roman numeral in capitals."""
    values = [_ROMAN_VALUES[letter] for letter in numeral]
    total = 0
    for value, next_value in pairwise([*values, 0]):
        if value < next_value:
            total -= value
        else:
            total += value
    return total
