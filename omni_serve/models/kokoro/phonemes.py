"""Turns text into Kokoro's phoneme ids, and finds each written word among them."""

import re
from collections.abc import Iterator
from functools import partial

from omni_serve.text.espeak import Pronouncer, Sounds

MAX_PHONEMES = 400
"""The most phonemes in one run. The model takes 510, but rushes near its limit."""

# These tables turn espeak's IPA into Kokoro's symbols, and are applied in order. Kokoro has one
# symbol for each English diphthong and affricate.
_ANY_LANGUAGE = {"c\u0327": "ç", "-": ""}
_ENGLISH = _ANY_LANGUAGE | {
    "eɪ": "A",
    "aɪ": "I",
    "aʊ": "W",
    "ɔɪ": "Y",
    "dʒ": "ʤ",
    "tʃ": "ʧ",
    "n\u0329": "ᵊn",
    "ɚ": "əɹ",
    "r": "ɹ",
    "x": "k",
    "ɬ": "l",
    "ʲ": "",
}
_AMERICAN = _ENGLISH | {"oʊ": "O", "oː": "ɔ", "ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ː": "", "ɾ": "T", "ʔ": "t"}
_BRITISH = _ENGLISH | {"əʊ": "Q", "eə": "ɛː", "iə": "ɪə"}
_SYMBOLS_BY_DIALECT = {"en-us": _AMERICAN, "en": _BRITISH}

_PRONOUN_I = re.compile(r"(?<!\S)I(?=(?:m|l|d|v)?\b)")
_UP_TO_LAST_CLAUSE = re.compile(r".{100,}[,.;:!?] ")
_UP_TO_LAST_SPACE = re.compile(r".+ ")


class KokoroPhonemizer:
    def __init__(self, vocabulary: dict[str, int]) -> None:
        from piper.phonemize_espeak import EspeakPhonemizer

        self._espeak = EspeakPhonemizer()
        self._vocabulary = vocabulary
        self._pronouncers: dict[str, Pronouncer] = {}

    def sounds(
        self,
        text: str,
        words: list[list[str]],
        dialect: str,
        directed: list[list[str]] | None = None,
    ) -> list[Sounds]:
        """Return the sentence in parts that the model can take, which is usually one.

        `words` and `directed` are a payload's fields `words` and `phonemes`.
        """
        phonemes, spans, warnings = self._pronouncer(dialect).say(text, words, directed)
        parts = []
        for start, end in _split("".join(phonemes)):
            ids = [self._vocabulary[symbol] for symbol in phonemes[start:end]]
            own_spans = [
                (word, word_start - start, min(word_end, end) - start)
                for word, word_start, word_end in spans
                if word_start < end or end == len(phonemes)
            ]
            parts.append(Sounds(ids, own_spans, warnings))
            spans = spans[len(own_spans) :]
            warnings = []
        return parts

    def _pronouncer(self, dialect: str) -> Pronouncer:
        if dialect not in self._pronouncers:
            phonemize = partial(self._phonemize, dialect)
            respell = partial(_to_kokoro_symbols, dialect)
            self._pronouncers[dialect] = Pronouncer(phonemize, dialect, self._vocabulary, respell)
        return self._pronouncers[dialect]

    def _phonemize(self, dialect: str, text: str) -> str:
        sentences = self._espeak.phonemize(dialect, text)
        ipa = " ".join("".join(sentence) for sentence in sentences)
        phonemes = " ".join(_to_kokoro_symbols(dialect, ipa).split())
        # espeak leaves the pronoun "I" unstressed, and then the model swallows it.
        return _PRONOUN_I.sub("ˌI", phonemes)


def _to_kokoro_symbols(dialect: str, phonemes: str) -> str:
    for ipa, symbol in _SYMBOLS_BY_DIALECT.get(dialect, _ANY_LANGUAGE).items():
        phonemes = phonemes.replace(ipa, symbol)
    return phonemes


def _split(phonemes: str) -> Iterator[tuple[int, int]]:
    """The bounds of parts of at most MAX_PHONEMES, cut after a clause, or else after a word."""
    start = 0
    while len(phonemes) - start > MAX_PHONEMES:
        window = phonemes[start : start + MAX_PHONEMES]
        match = _UP_TO_LAST_CLAUSE.match(window) or _UP_TO_LAST_SPACE.match(window)
        length = match.end() if match else MAX_PHONEMES
        yield start, start + length
        start += length
    yield start, len(phonemes)
