"""Finds the written words in a sentence's phonemes."""

from collections.abc import Callable, Sequence
from itertools import accumulate

_NOT_SOUNDS = frozenset('ˈˌː ,.;:!?¡¿—…"“”()')
_ANCHOR = 3
"""This many equal sounds in a row show that two spellings agree again."""
_SKIPS = sorted(
    ((a, b) for a in range(24) for b in range(24)),
    key=lambda skip: sum(skip) + abs(skip[0] - skip[1]),
)


def align(
    words: Sequence[Sequence[str]], phoneme_groups: list[str], phonemize: Callable[[str], str]
) -> list[tuple[str, int, int]]:
    """Each written word with its first and one-past-last offset into `" ".join(phoneme_groups)`.

    `words` are pairs of written and spoken form. espeak joins some words ("of the") and splits
    others, so each spoken word is phonemized alone and those sounds are matched with the
    sentence's. `phonemize` is called once a word: cache it. A silent word gets an empty span.
    """
    sentence = " ".join(phoneme_groups)
    offsets = [at for at, symbol in enumerate(sentence) if symbol not in _NOT_SOUNDS]
    alone = [
        "".join(s for word in spoken.split() for s in phonemize(word) if s not in _NOT_SOUNDS)
        for _, spoken in words
    ]
    places = _places("".join(alone), "".join(sentence[at] for at in offsets))
    bounds = [0, *(places[count] for count in accumulate(map(len, alone)))]
    spans = []
    end = 0
    for (written, _), first, last in zip(words, bounds, bounds[1:], strict=False):
        start = end
        if first < last:
            start, previous = offsets[first], end
            if start > previous and sentence[start - 1] in "ˈˌ":
                start -= 1
            end = offsets[last - 1] + 1
            end += sentence[end : end + 1] == "ː"
        if written:  # empty in the later parts of a word too long for one piece
            spans.append((written, start, end))
    return spans


def _places(ours: str, theirs: str) -> list[int]:
    """For each offset into `ours`, and for its end, the corresponding offset into `theirs`."""
    places: list[int] = []
    there = 0
    while (here := len(places)) < len(ours):
        if ours[here] == theirs[there : there + 1]:
            a = b = 1
        else:
            a, b = _until_they_agree(ours[here : here + 32], theirs[there : there + 32])
        places += (there + step * b // a for step in range(a))
        there += b
    return [*places, len(theirs)]


def _until_they_agree(ours: str, theirs: str) -> tuple[int, int]:
    """The nearest way back. The longest match, as in a diff, goes astray in repetitive text."""
    for a, b in _SKIPS:
        if a <= len(ours) and b <= len(theirs) and ours[a : a + _ANCHOR] == theirs[b : b + _ANCHOR]:
            return a, b
    return 1, min(1, len(theirs))
