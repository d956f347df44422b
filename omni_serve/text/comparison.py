"""Compares a transcript with the text that should have been said, and finds the real differences.

An ASR model misspells names, joins and splits words, and writes numbers in its own way. None of
that changes a stretch's length or its letters by much, so those two decide what is a fault.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import regex
from rapidfuzz import fuzz
from rapidfuzz.distance import Indel, Levenshtein

from omni_serve.text.frontend import TextFrontend, spoken_form
from omni_serve.text.spans import ParsedText
from omni_serve.types.results import Segment
from omni_serve.types.verdict import Fault, FaultKind

MIN_RUN_WORDS = 2
MIN_RUN_LETTERS = 7
"""A run of missing or added words has at least so many words, and so many letters."""
MANY_LETTERS = 16
"""No spelling explains a difference of so many letters, however the words were divided."""
MIN_SURE_WORDS = 3
"""So many words are a fault however short they are."""
MIN_ENDING_LETTERS = 4
"""At the very end, a single missing word of this length is a fault too."""
MAX_SPELLING_LIKENESS = 0.35
MAX_SOUND_LIKENESS = 0.55
"""Words that are more alike than this, in either way, were misheard and not replaced."""
MIN_MISHEARD_LIKENESS = 0.7
"""A whole gap that sounds this alike was misheard, however its words were divided."""
MAX_CHANCE_LETTERS = 5
"""Between two differences, a match this short may be chance, as of one "the" with another."""
LETTERS_PER_DIGIT = 10
"""Where it is not known how a number was read, a digit may stand for so many letters."""
_MAX_MISHEARD_NEIGHBOURS = 2
_MIN_REPEAT_PERCENT = 57

_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]\p{{M}}*|[\w'’--{_UNSPACED}]+", regex.VERSION1)
_UNSPACED_LETTER = regex.compile(rf"[{_UNSPACED}]")
_NOT_A_LETTER = regex.compile(r"[^\p{L}\p{N}\p{Mc}]")
_ALIKE_LETTERS = str.maketrans("cqgzxdbv", "kkksstpf", "aehiouwy")
_DOUBLED = regex.compile(r"(.)\1+")


@dataclass(frozen=True, slots=True)
class _Token:
    """A word in spoken form, or one character of a script that is written without spaces."""

    text: str
    letters: str
    """The text without case, accents or punctuation."""
    has_digits: bool
    """Whether it is part of something that was written with digits."""
    is_number: bool
    is_name: bool
    start: float = 0.0
    end: float = 0.0

    @property
    def is_unspaced(self) -> bool:
        return bool(_UNSPACED_LETTER.match(self.text))


@dataclass(frozen=True)
class Difference:
    """A fault, with the range of the expected words at which it stands."""

    fault: Fault
    first_word: int
    end_word: int

    @property
    def adds_words(self) -> bool:
        """Whether most of what was heard is extra, and stands for no word of the text."""
        return len(self.fault.heard) > 2 * len(self.fault.expected)

    def is_near(self, other: "Difference") -> bool:
        """Whether the two may be one fault. A repeat can be placed at either of its ends."""
        reach = 2 + len(self.fault.heard.split())
        return (
            self.first_word <= other.end_word + reach and other.first_word <= self.end_word + reach
        )


def compare(spoken_text: str, segments: Sequence[Segment], language: str) -> list[Difference]:
    """Return the runs of missing, repeated and invented words in a transcript's segments."""
    expected = _tokens(spoken_text, language)
    heard = [token for segment in segments for token in _timed_tokens(segment, language)]
    differences = []
    for wanted, got in _gaps(expected, heard):
        kind = _fault_kind(expected, heard, wanted, got)
        if kind is None:
            continue
        start, end = _times(heard, got)
        fault = Fault(kind, _joined(expected[wanted]), _joined(heard[got]), start, end)
        differences.append(Difference(fault, wanted.start, wanted.stop))
    return differences


def names_in(spoken_text: str, language: str) -> list[str]:
    """Return the words that look like names, each once."""
    tokens = _tokens(spoken_text, language)
    return list(dict.fromkeys(token.text for token in tokens if token.is_name))


def spoken_length(text: str, language: str) -> float:
    """Return about how many letters it takes to say a text, if its numbers are read at length."""
    num_digits = sum(map(str.isdigit, text))
    return max(_num_letters(_tokens(text, language)), LETTERS_PER_DIGIT * num_digits)


def _tokens(text: str, language: str) -> list[_Token]:
    tokens = []
    plain = ParsedText(spans=[text], is_markdown=False)
    for piece in TextFrontend(language).read(plain, last=True):
        for index, (written, spoken) in enumerate(piece.words):
            has_digits = any(map(str.isdigit, written))
            for word in _WORD.findall(spoken):
                letters = _folded(word)
                is_number = has_digits or letters in _number_words(language)
                # A sentence may begin with a name too, but seldom with a short one.
                min_name_letters = 4 if index == 0 else 2
                is_name = word[0].isupper() and len(word) >= min_name_letters
                if letters:
                    tokens.append(_Token(word, letters, has_digits, is_number, is_name))
    return tokens


@cache
def _number_words(language: str) -> frozenset[str]:
    """The words in which the language says numbers and amounts of money."""
    whole_numbers = map(str, [*range(100), *range(100, 1001, 100), 1_000_000])
    numbers = ", ".join([*whole_numbers, "1906", "1.5", "$1.01", "$2.50", "£2.50", "€2.50"])
    return frozenset(map(_folded, _WORD.findall(spoken_form(numbers, language))))


def _timed_tokens(segment: Segment, language: str) -> Iterator[_Token]:
    """Spread a segment's words evenly over its time."""
    tokens = _tokens(segment.text, language)
    for index, token in enumerate(tokens):
        seconds_each = (segment.end - segment.start) / len(tokens)
        start = segment.start + index * seconds_each
        yield replace(token, start=start, end=start + seconds_each)


def _folded(word: str) -> str:
    return _NOT_A_LETTER.sub("", unicodedata.normalize("NFKD", word.casefold()))


def _gaps(expected: list[_Token], heard: list[_Token]) -> list[tuple[slice, slice]]:
    """Return the stretches of the two that lie between the words that they have in common."""
    numbers: dict[str, int] = {}
    expected_ids = [numbers.setdefault(token.letters, len(numbers)) for token in expected]
    heard_ids = [numbers.setdefault(token.letters, len(numbers)) for token in heard]
    gaps: list[tuple[slice, slice]] = []
    for step in Indel.opcodes(expected_ids, heard_ids):
        if step.tag == "equal":
            continue
        wanted = slice(step.src_start, step.src_end)
        got = slice(step.dest_start, step.dest_end)
        if gaps and _num_letters(expected[gaps[-1][0].stop : wanted.start]) <= MAX_CHANCE_LETTERS:
            earlier_wanted, earlier_got = gaps.pop()
            wanted = slice(earlier_wanted.start, wanted.stop)
            got = slice(earlier_got.start, got.stop)
        gaps.append((wanted, got))
    return gaps


def _fault_kind(
    expected: list[_Token], heard: list[_Token], wanted: slice, got: slice
) -> FaultKind | None:
    """Return what is wrong in one gap, or None if mishearing explains it."""
    unsaid = expected[wanted]
    added = heard[got]
    if not unsaid and _is_exact_repeat(heard, got):
        return "repeated"
    # Whisper writes "1215" for "twelve fifteen", and its spoken form is then another.
    nearby = expected[max(0, wanted.start - 1) : wanted.stop + 1]
    is_spelt_out = any(token.has_digits for token in added) and not _num_digits(added)
    if is_spelt_out and any(token.is_number for token in nearby):
        unsaid = [token for token in unsaid if not token.is_number]
        added = [token for token in added if not token.is_number]

    is_at_end = wanted.stop == len(expected)
    stops_short = is_at_end and got.start == len(heard) > 0
    if stops_short and _num_letters(unsaid) >= MIN_ENDING_LETTERS:
        return "ending"
    if _is_longer_by_a_run(unsaid, added):
        if is_at_end:
            return "ending"
        return "missing"
    if _is_longer_by_a_run(added, unsaid):
        if _is_repeat(expected, wanted, added):
            return "repeated"
        return "invented"
    if _is_replaced(unsaid, added):
        return "invented"
    return None


def _is_longer_by_a_run(longer: list[_Token], shorter: list[_Token]) -> bool:
    if not shorter and _num_words(longer) >= MIN_SURE_WORDS:
        return True
    more_words = _num_words(longer) - _num_words(shorter)
    more_letters = _num_letters(longer) - _num_letters(shorter)
    more_letters -= LETTERS_PER_DIGIT * _num_digits(shorter)
    if more_words >= MIN_RUN_WORDS and more_letters >= MIN_RUN_LETTERS:
        return True
    return _num_words(longer) > MIN_RUN_WORDS and more_letters >= MANY_LETTERS


def _is_replaced(unsaid: list[_Token], added: list[_Token]) -> bool:
    """Whether some words are quite other ones. A mishearing beside them must not hide that."""
    if _num_digits(unsaid) or _num_digits(added):
        return False
    if _sound_likeness(unsaid, added) >= MIN_MISHEARD_LIKENESS:
        return False
    for num_dropped in range(_MAX_MISHEARD_NEIGHBOURS + 1):
        if _are_unalike(unsaid[num_dropped:], added[num_dropped:]):
            return True
        if _are_unalike(unsaid[: -num_dropped or None], added[: -num_dropped or None]):
            return True
    return False


def _are_unalike(unsaid: list[_Token], added: list[_Token]) -> bool:
    if max(_num_words(unsaid), _num_words(added)) < MIN_SURE_WORDS:
        return False
    if _num_words([token for token in unsaid if not token.is_name]) < MIN_RUN_WORDS:
        return False
    spelling = Levenshtein.normalized_similarity(_letters(unsaid), _letters(added))
    return spelling < MAX_SPELLING_LIKENESS and _sound_likeness(unsaid, added) < MAX_SOUND_LIKENESS


def _sound_likeness(unsaid: list[_Token], added: list[_Token]) -> float:
    return Levenshtein.normalized_similarity(_rough_sound(unsaid), _rough_sound(added))


def _is_exact_repeat(heard: list[_Token], got: slice) -> bool:
    """Whether the added words are those beside them again, be they short words or numbers."""
    length = got.stop - got.start
    before = heard[max(0, got.start - length) : got.start]
    after = heard[got.stop : got.stop + length]
    # One amount that is written as two, as in "$49 and $9.9", repeats three words of its own.
    is_all_numbers = all(token.is_number for token in heard[got])
    is_a_run = _num_words(heard[got]) >= MIN_SURE_WORDS + is_all_numbers
    return is_a_run and _letters(heard[got]) in (_letters(before), _letters(after))


def _is_repeat(expected: list[_Token], wanted: slice, added: list[_Token]) -> bool:
    """Whether the added words are much like some that the text has at that place."""
    around = expected[max(0, wanted.start - len(added)) : wanted.stop + len(added)]
    return fuzz.partial_ratio(_letters(added), _letters(around)) >= _MIN_REPEAT_PERCENT


def _letters(tokens: list[_Token]) -> str:
    return "".join(token.letters for token in tokens)


def _rough_sound(tokens: list[_Token]) -> str:
    """A spelling with no Latin vowels, in which easily misheard consonants are one."""
    return _DOUBLED.sub(r"\1", _letters(tokens).translate(_ALIKE_LETTERS))


def _num_words(tokens: list[_Token]) -> float:
    """A character of Chinese is about half a word."""
    return len(tokens) - sum(token.is_unspaced for token in tokens) / 2


def _num_letters(tokens: list[_Token]) -> float:
    """A character of Chinese takes about as long to say as two letters."""
    return sum(len(token.letters) + token.is_unspaced for token in tokens)


def _num_digits(tokens: list[_Token]) -> int:
    return sum(map(str.isdigit, _letters(tokens)))


def _times(heard: list[_Token], got: slice) -> tuple[float, float]:
    if heard[got]:
        return round(heard[got.start].start, 2), round(heard[got.stop - 1].end, 2)
    moment = 0.0
    if got.start:
        moment = round(heard[got.start - 1].end, 2)
    return moment, moment


def _joined(tokens: list[_Token]) -> str:
    words = (token.text + " " * (not token.is_unspaced) for token in tokens)
    return "".join(words).strip()
