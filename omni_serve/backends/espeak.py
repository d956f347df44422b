"""What the talkers that pronounce with espeak share: the text it may see, and their result."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Sounds:
    ids: list[int]
    """Empty if there is nothing to say."""
    words: list[tuple[str, int, int]]
    """Each written word, with its first and one-past-last index in `ids`."""
    warnings: list[str]


def harmless(text: str) -> str:
    return _UNSAFE.sub(" ", text)


def warnings_about(text: str, foreign: str, unknown: Iterable[str]) -> list[str]:
    """Reports the letters and the phonemes that were left out of the speech."""
    sounds = "".join(sorted(unknown))
    warnings = [f"the voice cannot say {foreign!r}"] if foreign else []
    return warnings + ([f"the voice lacks the sounds {sounds!r} in {text!r}"] if sounds else [])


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
