"""Text that repeats itself, whatever its timestamps, capitals and punctuation."""

import re
from difflib import SequenceMatcher

_REPEAT = re.compile(r"(.{12,}?)\1+|(.{3,}?)\2{2,}")
"""A phrase twice in a row, or a word three times."""
_CHANCE = 3
"""So many letters in a row are alike in any two texts."""


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def repeats(text: str) -> bool:
    return bool(_REPEAT.search(letters(text)))


def confirmed(text: str, second_hearing: str) -> bool:
    """Whether all that `text` repeats is there again, but for a misheard word."""
    text, found = letters(text), set[int]()
    matcher = SequenceMatcher(None, text, letters(second_hearing), autojunk=False)
    for start, _, size in matcher.get_matching_blocks():
        found.update(range(start, start + size) if size > _CHANCE else ())
    spans = [range(*repeat.span()) for repeat in _REPEAT.finditer(text)]
    return all(len(found.intersection(span)) > 0.75 * len(span) for span in spans)
