"""Cuts text that is to be read aloud into parts that a talker can speak in one go."""

import re
from bisect import bisect_right
from collections.abc import Sequence

_BREAKS = [
    re.compile(pattern)
    for pattern in (r"\n\s*|[.!?…][\"'”’)]*\s+|[。！？]+", r"[,;:]\s+|[，；：、]", r"\s+")
]


def split(text: str, token_starts: Sequence[int], limit: int) -> list[str]:
    """Parts of about `limit` tokens at most, which add up to `text`.

    Each ends with a sentence if it can, else with a clause, else with a word.
    """
    parts, start = [], 0
    while (beyond := max(0, bisect_right(token_starts, start) - 1) + limit) < len(token_starts):
        end = max(token_starts[beyond], start + 1)
        for pattern in _BREAKS:
            if ends := [match.end() for match in pattern.finditer(text, start + 1, end)]:
                end = ends[-1]
                break
        parts.append(text[start:end])
        start = end
    return [*parts, text[start:]] if text[start:] else parts
