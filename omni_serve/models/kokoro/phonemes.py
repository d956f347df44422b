"""Text to Kokoro's phoneme ids, with where each written word lies among them."""

import re
from collections.abc import Iterator
from functools import cache, partial

from omni_serve.text.espeak import Pronouncer, Sounds

MAX_PHONEMES = 400
"""The model takes 510, but rushes near its limit."""

# Kokoro's vocabulary has one symbol for each English diphthong and affricate.
_ENGLISH = {"eɪ": "A", "aɪ": "I", "aʊ": "W", "ɔɪ": "Y", "dʒ": "ʤ", "tʃ": "ʧ", "n\u0329": "ᵊn"}
_ENGLISH |= {"ɚ": "əɹ", "r": "ɹ", "x": "k", "ɬ": "l", "ʲ": ""}
_SPELLINGS = {
    "en-us": _ENGLISH
    | {"oʊ": "O", "oː": "ɔ", "ɜːɹ": "ɜɹ", "ɜː": "ɜɹ", "ː": "", "ɾ": "T", "ʔ": "t"},
    "en": _ENGLISH | {"əʊ": "Q", "eə": "ɛː", "iə": "ɪə"},
}


class Phonemizer:
    def __init__(self, vocabulary: dict[str, int]) -> None:
        from piper.phonemize_espeak import EspeakPhonemizer

        self._espeak = EspeakPhonemizer()
        self._vocabulary = vocabulary
        self._pronouncer = cache(
            lambda dialect: Pronouncer(
                partial(self._phonemes, dialect), dialect, vocabulary, partial(_respelt, dialect)
            )
        )

    def sounds(
        self,
        text: str,
        words: list[list[str]],
        dialect: str,
        directed: list[list[str]] | None = None,
    ) -> list[Sounds]:
        """One item, unless the text is too long for the model."""
        phonemes, spans, warnings = self._pronouncer(dialect).say(text, words, directed)
        parts: list[Sounds] = []
        for start, end in _parts("".join(phonemes)):
            own = [span for span in spans if span[1] < end or end == len(phonemes)]
            spans = spans[len(own) :]
            ids = [self._vocabulary[symbol] for symbol in phonemes[start:end]]
            within = [(word, a - start, min(b, end) - start) for word, a, b in own]
            parts.append(Sounds(ids, within, [] if parts else warnings))
        return parts

    def _phonemes(self, dialect: str, text: str) -> str:
        phonemes = _respelt(dialect, " ".join(map("".join, self._espeak.phonemize(dialect, text))))
        # espeak leaves the pronoun "I" unstressed, and then the model swallows it.
        return re.sub(r"(?<!\S)I(?=(?:m|l|d|v)?\b)", "ˌI", " ".join(phonemes.split()))


def _respelt(dialect: str, phonemes: str) -> str:
    for theirs, ours in {"c\u0327": "ç", "-": "", **_SPELLINGS.get(dialect, {})}.items():
        phonemes = phonemes.replace(theirs, ours)
    return phonemes


def _parts(phonemes: str) -> Iterator[tuple[int, int]]:
    start = 0
    while len(phonemes) - start > MAX_PHONEMES:
        window = phonemes[start : start + MAX_PHONEMES]
        cut = re.match(r".{100,}[,.;:!?] ", window) or re.match(r".+ ", window)
        end = start + (cut.end() if cut else MAX_PHONEMES)
        yield start, end
        start = end
    yield start, len(phonemes)
