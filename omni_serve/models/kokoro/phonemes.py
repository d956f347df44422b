"""Turns text into Kokoro's phoneme ids, and finds each written word among them."""

import re
from collections.abc import Iterator
from functools import cache, partial

from omni_serve.text.espeak import Pronouncer, Sounds

MAX_PHONEMES = 400
"""The most phonemes in one run. The model takes 510, but rushes near its limit."""

_VOWEL = "[AIOQWYaeiouæɐɑɒɔəɛɜɪʊʌᵻ]"
_WORD_END = r"(?![^\s,.;:!?])"

# These tables turn espeak's IPA into the symbols that Kokoro was trained on, which are those of its
# makers' front end, misaki. The keys are patterns, and are applied in order. misaki has one symbol
# for a pair of signs wherever espeak counts the pair as one sound, which depends on the language.
_ANY_LANGUAGE = {"c\u0327": "ç", "-": ""}
_AFFRICATES = _ANY_LANGUAGE | {"dʒ": "ʤ", "tʃ": "ʧ"}
_DIPHTHONGS = {"eɪ": "A", "aɪ": "I", "aʊ": "W", "ɔɪ": "Y"}
_ENGLISH = (
    _AFFRICATES
    | _DIPHTHONGS
    | {
        "n\u0329": "ᵊn",
        "r": "ɹ",
        # espeak writes the r again before a vowel.
        "ɚɹ?": "əɹ",
        "x": "k",
        "ɬ": "l",
        "ʲ": "",
        # misaki keeps ɐ for "a", "an" and "am", and ᵻ for the endings -ed and -es.
        rf"(?<!\S)ɐ(?![nm]?{_WORD_END})|(?<=\S)ɐ": "ə",
        rf"ᵻ(?![dz]{_WORD_END})": "ə",
        # The weak vowel of "apple" and "kitchen" has a symbol of its own.
        rf"(?<=[^\sˈˌ][bdfkpstvzðɡɾʃʒʤʧθ])ə(?=[ln](?:[dstz]|ts|li)?{_WORD_END})": "ᵊ",
        rf"(?<=[^\sˈˌ][mn])ə(?=l(?:[dz]|i)?{_WORD_END})": "ᵊ",
    }
)
_AMERICAN = _ENGLISH | {
    "oʊ": "O",
    "oː": "ɔ",
    "ɜːɹ?": "ɜɹ",
    "ɪə": "iə",
    "ː": "",
    "ɾ": "T",
    "ʔ": "t",
}
_BRITISH = _ENGLISH | {"əʊ": "Q", "eə": "ɛː", "iə": "ɪə"}
_MERGED = _AFFRICATES | _DIPHTHONGS | {"oʊ": "O", "əʊ": "Q"}
_SPANISH = _MERGED | {f"ts(?!{_WORD_END})": "ʦ"}
# Our espeak is newer than misaki's, and writes some sounds of these two languages differently.
_ITALIAN = _AFFRICATES | {
    "ts": "ʦ",
    "dz": "ʣ",
    "ss": "S",
    "ʲ": "",
    rf"(?<!{_VOWEL})(?<!r)ɾ|ɾ(?![ˈˌ]?{_VOWEL})": "r",
}
_PORTUGUESE = (
    _AFFRICATES
    | _DIPHTHONGS
    | {
        "ts": "ʦ",
        "ʲ": "",
        "oʊ": "ow",
        rf"ɐ(?=s?{_WORD_END})": "æ",
        rf"(?<!{_VOWEL})(?<!\u0303)ɪ(?=s?{_WORD_END})": "y",
        rf"(?<=\u0303)n(?![ˈˌ]?{_VOWEL})": "ŋ",
        "e\u0303ŋ": "Aŋ",
        "i\u0303ŋ": "iŋ",
        f"(?<=[bdfkptvɡ])ɾ|ɾ{_WORD_END}": "r",
        "ɾ(?=[bdfklmnpstvzɡʃʒʤʧ])": "ɾə",
    }
)
_SYMBOLS_BY_DIALECT = {
    "en-us": _AMERICAN,
    "en": _BRITISH,
    "es": _SPANISH,
    "fr": _MERGED,
    "hi": _MERGED,
    "it": _ITALIAN,
    "pt-br": _PORTUGUESE,
}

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
            phonemize = partial(self.phonemize, dialect)
            respell = partial(_to_kokoro_symbols, dialect)
            self._pronouncers[dialect] = Pronouncer(phonemize, dialect, self._vocabulary, respell)
        return self._pronouncers[dialect]

    def phonemize(self, dialect: str, text: str) -> str:
        """Return the text in Kokoro's symbols."""
        sentences = self._espeak.phonemize(dialect, text)
        ipa = " ".join("".join(sentence) for sentence in sentences)
        phonemes = " ".join(_to_kokoro_symbols(dialect, ipa).split())
        # espeak leaves the pronoun "I" unstressed, and then the model swallows it.
        return _PRONOUN_I.sub("ˌI", phonemes)


def _to_kokoro_symbols(dialect: str, phonemes: str) -> str:
    for pattern, symbols in _substitutions(dialect):
        phonemes = pattern.sub(symbols, phonemes)
    return phonemes


@cache
def _substitutions(dialect: str) -> list[tuple[re.Pattern[str], str]]:
    table = _SYMBOLS_BY_DIALECT.get(dialect, _ANY_LANGUAGE)
    return [(re.compile(pattern), symbols) for pattern, symbols in table.items()]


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
