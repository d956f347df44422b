"""What the English rules are written with: shared patterns, word tables and tests of context."""

import re
from collections.abc import Callable, Iterable

from omni_serve.text.rewrite import NUMERIC, Rule

Match = re.Match[str]

NUMBER = NUMERIC + (
    r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"  # "1,234" or "1234"
    r"(?:\.\d+)?"  # with any decimals
    r"|(?<![\w.])\.\d+)"  # or ".5"
)
START = NUMERIC + r"(?<!\w)(?<!\d[.,])"
"""Goes before a number, so that it does not match inside a word or another number."""
END = r"(?!\w|[.,]\d)"
"""Goes after a number, so that it does not match only the beginning of a word or a number."""
DASH = r"(?: ?[-–] ?|[—~])"
"""Matches the dash of a range, as in "3-5", "3 – 5" and "3~5"."""
ORDINAL_SUFFIX = r"(?:st|nd|rd|th)"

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
