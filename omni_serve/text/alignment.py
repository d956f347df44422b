"""Finds the written words in a sentence's phonemes."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher
from itertools import accumulate

_NOT_SOUNDS = frozenset('ˈˌː ,.;:!?¡¿—…"“”()')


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
    for _, a, a_end, b, b_end in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        places += (b + step * (b_end - b) // (a_end - a) for step in range(a_end - a))
    return [*places, len(theirs)]
