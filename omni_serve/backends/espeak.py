"""What the talkers that pronounce with espeak share: the text it may see, and their result."""

import functools
import re
import unicodedata
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from omni_serve.text.alignment import align

_UNSAFE = re.compile(r"[\x00-\x1f]|(?<=\[)(?=\[)")
"""espeak stops at a NUL, takes \\x01 for a command, and reads [[this]] as phonemes."""
_ALWAYS_READ = ("LATIN", "GREEK", "MODIFIER", "MICRO", "OHM", "FEMININE", "MASCULINE")
_SCRIPTS = {
    "ARABIC": "ar fa ur ku",
    "ARMENIAN": "hy",
    "BENGALI": "bn",
    "CJK": "zh cmn ja",
    "CYRILLIC": "ru uk bg sr kk mk be",
    "DEVANAGARI": "hi ne mr",
    "GEORGIAN": "ka",
    "HANGUL": "ko",
    "HEBREW": "he",
    "HIRAGANA": "ja",
    "KATAKANA": "ja",
    "MALAYALAM": "ml",
    "TAMIL": "ta",
    "TELUGU": "te",
    "THAI": "th",
}

Spans = list[tuple[str, int, int]]


@dataclass(frozen=True)
class Sounds:
    ids: list[int]
    """Empty if there is nothing to say."""
    words: Spans
    """Each written word, with its first and one-past-last index in `ids`."""
    warnings: list[str]

    def timed(self, times: Sequence[float]) -> list[list[str | float]]:
        """The `words` field, given when each id begins and the last one ends."""
        return [[word, times[a], times[b]] for word, a, b in self.words]


class Pronouncer:
    """`espeak` gives a text's phonemes, as a string or a list. The voice has those `known`."""

    def __init__(
        self, espeak: Callable[[str], Sequence[str]], dialect: str, known: Container[str]
    ) -> None:
        self._phonemes = lambda text: espeak(_UNSAFE.sub(" ", text))
        self._word = functools.lru_cache(20_000)(lambda word: "".join(self._phonemes(word)))
        self._language, self._known = dialect.partition("-")[0], known
        espeak("ready")  # loads its data now, not during someone's first sentence

    def say(self, text: str, words: list[list[str]]) -> tuple[list[str], Spans, list[str]]:
        """The phonemes, the words' spans in their characters, and what had to be left out."""
        text, foreign = without_foreign_letters(text, self._language)
        phonemes = self._phonemes(text) if any(map(str.isalnum, text)) else []
        warnings = [f"the voice cannot say {foreign!r}"] if foreign else []
        symbols = sorted({char for char in text if _is_symbol(char)})
        if silent := "".join(symbol for symbol in symbols if not self._word(symbol)):
            warnings.append(f"the voice cannot say {silent!r}")
        if unknown := "".join(sorted({p for p in phonemes if p not in self._known})):
            warnings.append(f"the voice lacks the sounds {unknown!r} in {text!r}")
        kept = [phoneme for phoneme in phonemes if phoneme in self._known]
        return kept, align(words, ["".join(kept)], self._word), warnings


def _is_symbol(char: str) -> bool:
    return not char.isascii() and unicodedata.category(char) in ("Sm", "Sc", "So", "No", "Nl")


def without_foreign_letters(text: str, language: str) -> tuple[str, str]:
    """The text less the letters of scripts that the language does not use, and those letters.

    espeak would name each of them ("Chinese letter, Chinese letter") or pass over it unheard.
    """
    own = [script for script, languages in _SCRIPTS.items() if language in languages.split()]
    readable = (*_ALWAYS_READ, *own)

    def is_foreign(letter: str) -> bool:
        name = unicodedata.name(unicodedata.normalize("NFKC", letter)[0], "")
        return letter.isalpha() and not name.startswith(readable)

    foreign = "" if text.isascii() else "".join(filter(is_foreign, text))
    return text.translate(dict.fromkeys(map(ord, foreign), " ")), foreign
