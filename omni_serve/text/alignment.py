"""Finds the written words in a sentence's phonemes."""

from collections.abc import Callable, Sequence
from itertools import product

WordSpan = tuple[str, int, int]
"""A written word, with its first and one-past-last offset."""

_NOT_SOUNDS = frozenset('ˈˌː ,.;:!?¡¿—…"“”()')
_ANCHOR_SOUNDS = 3
"""This many equal sounds in a row show that two sequences agree again."""
_WINDOW_SOUNDS = 32
_SKIPS = sorted(product(range(24), repeat=2), key=lambda skip: sum(skip) + abs(skip[0] - skip[1]))
"""How many sounds to pass over in each of two sequences, the fewest and most even first."""


def align(
    words: Sequence[Sequence[str]], phoneme_groups: list[str], phonemize: Callable[[str], str]
) -> list[WordSpan]:
    """Return each written word with its span in `" ".join(phoneme_groups)`.

    `words` are pairs of written and spoken form. espeak joins some words ("of the") and splits
    others, so each spoken word is phonemized alone and those sounds are matched with the
    sentence's. `phonemize` is called once a word: cache it. A silent word gets an empty span.
    """
    sentence = " ".join(phoneme_groups)
    sound_offsets = [offset for offset, sign in enumerate(sentence) if sign not in _NOT_SOUNDS]
    word_sounds = [_only_sounds("".join(map(phonemize, spoken.split()))) for _, spoken in words]
    in_sentence = _map_offsets("".join(word_sounds), _only_sounds(sentence))

    spans = []
    num_sounds = 0
    first_sound = 0
    end = 0
    for (written, _), sounds in zip(words, word_sounds, strict=True):
        num_sounds += len(sounds)
        end_sound = in_sentence[num_sounds]
        start = end
        if first_sound < end_sound:
            start = sound_offsets[first_sound]
            if start > end and sentence[start - 1] in "ˈˌ":  # The stress is the word's too.
                start -= 1
            end = sound_offsets[end_sound - 1] + 1
            if sentence[end : end + 1] == "ː":
                end += 1
        first_sound = end_sound
        if written:  # It is empty in the later parts of a word that is too long for one piece.
            spans.append((written, start, end))
    return spans


def _only_sounds(phonemes: str) -> str:
    return "".join(sign for sign in phonemes if sign not in _NOT_SOUNDS)


def _map_offsets(source: str, target: str) -> list[int]:
    """For each offset into `source`, and for its end, return the matching offset into `target`."""
    offsets: list[int] = []
    target_offset = 0
    while len(offsets) < len(source):
        source_offset = len(offsets)
        source_step = target_step = 1
        if source[source_offset] != target[target_offset : target_offset + 1]:
            source_step, target_step = _skip_to_agreement(
                source[source_offset : source_offset + _WINDOW_SOUNDS],
                target[target_offset : target_offset + _WINDOW_SOUNDS],
            )
        for step in range(source_step):
            offsets.append(target_offset + step * target_step // source_step)
        target_offset += target_step
    return [*offsets, len(target)]


def _skip_to_agreement(source: str, target: str) -> tuple[int, int]:
    """Return the smallest skips after which the two agree.

    The longest match, which a diff would take, goes astray in repetitive text.
    """
    for source_skip, target_skip in _SKIPS:
        if source_skip <= len(source) and target_skip <= len(target):
            source_anchor = source[source_skip : source_skip + _ANCHOR_SOUNDS]
            if source_anchor == target[target_skip : target_skip + _ANCHOR_SOUNDS]:
                return source_skip, target_skip
    return 1, min(1, len(target))
