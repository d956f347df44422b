"""Cuts text that is to be read aloud into parts that a talker can speak in one go."""

import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from omni_serve.text.spans import Pause

_SENTENCE_END = re.compile(r"\n\s*|[.!?…][\"'”’)]*\s+|[。！？]+")
_CLAUSE_END = re.compile(r"[,;:]\s+|[，；：、]")
_WORD_END = re.compile(r"\s+")


@dataclass
class VerbatimPart:
    text: str
    pause_before: float = 0.0
    pause_after: float = 0.0
    """Both are in seconds. Only the first part can have a pause before it."""


def parts_with_pauses(
    stretches: Sequence[str | Pause], split_text: Callable[[str], list[str]]
) -> list[VerbatimPart]:
    """Split each stretch of text into parts, and attach each pause to the part beside it."""
    parts: list[VerbatimPart] = []
    leading_pause = 0.0
    for stretch in stretches:
        if not isinstance(stretch, Pause):
            if stretch.strip():
                parts += map(VerbatimPart, split_text(stretch))
        elif parts:
            parts[-1].pause_after += stretch.seconds
        else:
            leading_pause += stretch.seconds
    if parts:
        parts[0].pause_before = leading_pause
    return parts


def split(text: str, token_starts: Sequence[int], max_tokens: int) -> list[str]:
    """Return parts of at most about `max_tokens` tokens each, which add up to `text`.

    `token_starts` has the offset in `text` of each token. A part ends with a sentence if it can,
    otherwise with a clause, and otherwise with a word.
    """
    parts = []
    start = 0
    while start < len(text):
        first_token = max(0, bisect_right(token_starts, start) - 1)
        end = len(text)
        if first_token + max_tokens < len(token_starts):
            # Several tokens can start at one character, and a part must not be empty.
            latest_end = max(token_starts[first_token + max_tokens], start + 1)
            end = _best_end(text, start, latest_end)
        parts.append(text[start:end])
        start = end
    return parts


def _best_end(text: str, start: int, latest_end: int) -> int:
    for pattern in (_SENTENCE_END, _CLAUSE_END, _WORD_END):
        matches = list(pattern.finditer(text, start + 1, latest_end))
        if matches:
            return matches[-1].end()
    return latest_end
