"""Which scripts (writing systems) a voice can say, and the refusal of text that it mostly cannot.

espeak reads Latin letters in every language. It names each letter of a script that the language
does not use ("Chinese letter, Chinese letter"), or passes over it unheard.
"""

import re
import unicodedata
from collections import Counter
from functools import lru_cache

import regex

from omni_serve.errors import InvalidRequest

_LANGUAGES_BY_SCRIPT = {
    "Arabic": "ar fa ku ps sd ug ur",
    "Armenian": "hy hyw",
    "Bengali": "bn as bpy",
    "Cherokee": "chr",
    "Cyrillic": "ru uk be bg kk mk sr ab ba bs crh cv kaa ky mn nog tt uz",
    "Devanagari": "hi mr ne kok",
    "Ethiopic": "am ti",
    "Georgian": "ka",
    "Greek": "el grc",
    "Gujarati": "gu",
    "Gurmukhi": "pa",
    "Han": "zh ja cmn hak yue",
    "Hangul": "ko",
    "Hebrew": "he",
    "Hiragana": "ja",
    "Kannada": "kn",
    "Katakana": "ja",
    "Malayalam": "ml",
    "Myanmar": "my shn",
    "Oriya": "or",
    "Sinhala": "si",
    "Tamil": "ta",
    "Telugu": "te",
    "Thai": "th",
}
"""Every language of espeak's that is written in another script than Latin."""
_EXAMPLE_VOICES = {
    "Cyrillic": "ru_RU-irina-medium",
    "Devanagari": "ne_NP-google-medium",
    "Georgian": "ka_GE-natia-medium",
    "Greek": "el_GR-rapunzelina-low",
    "Han": "zh_CN-huayan-medium",
}

_HAN_LETTER = r"[\p{L}&&\p{scx=Han}]"
_OTHER_LETTER = r"[\p{L}--\p{scx=Latin}--\p{scx=Common}--\p{scx=Han}]"
_NON_LATIN_WORD = regex.compile(
    rf"{_HAN_LETTER}+|{_OTHER_LETTER}[{_OTHER_LETTER}\p{{M}}]*", regex.VERSION1
)
_LATIN_WORD = regex.compile(r"\p{Latin}[\p{Latin}\p{M}'’]*")
_LETTERS_PER_WORD = {"Han": 2, "Hiragana": 3, "Katakana": 4, "Thai": 4}
"""For the scripts that are written without spaces."""

_STREAM_FOREIGN_WORDS = 30
_STREAM_FOREIGN_PER_SAYABLE = 10
"""A stream is refused before its end once it has had 30 words that the voice cannot say, and 10
more for each word that it can. Less than that may be a quotation."""


def can_say(language: str, script: str) -> bool:
    return script == "Latin" or language in _LANGUAGES_BY_SCRIPT.get(script, "").split()


def count_words_by_script(text: str) -> Counter[str]:
    counts = _count_words(_non_latin_words(text))
    counts["Latin"] = len(_LATIN_WORD.findall(text))
    return counts


def main_script(counts: Counter[str]) -> str | None:
    """Return the script that has the most words, or None if there are no words."""
    if counts.total() == 0:
        return None
    return counts.most_common(1)[0][0]


def without_foreign_letters(text: str, language: str) -> tuple[str, str]:
    """Return the text less the letters that the language's voices cannot say, and those letters."""
    foreign = _foreign_words(text, language)
    letters = "".join(foreign)
    return text.translate(dict.fromkeys(map(ord, letters), " ")), letters


class ScriptCheck:
    """Counts the words of one text, to refuse it if its voices cannot say most of them."""

    def __init__(self, is_stream: bool) -> None:
        self._is_stream = is_stream
        self._num_words = 0
        self._foreign: Counter[str] = Counter()
        self._language = ""
        """The language of the last voice that met words which it cannot say."""

    @property
    def is_mostly_foreign(self) -> bool:
        return 2 * self._foreign.total() > self._num_words

    def add(self, written: str, spoken: str, language: str) -> None:
        """Count one segment. Raise `InvalidRequest` if a stream is by now plainly foreign.

        All words are counted as `written`, since a number spelt out would outweigh its sentence.
        The foreign ones are counted as `spoken`, since an alias or IPA may have replaced them.
        """
        self._num_words += count_words_by_script(written).total()
        foreign = _foreign_words(spoken, language)
        if not foreign:
            return
        self._foreign += _count_words(foreign)
        self._language = language
        num_foreign = self._foreign.total()
        num_sayable = max(0, self._num_words - num_foreign)
        limit = _STREAM_FOREIGN_WORDS + _STREAM_FOREIGN_PER_SAYABLE * num_sayable
        if self._is_stream and num_foreign >= limit:
            raise self._refusal()

    def finish(self) -> None:
        """Raise `InvalidRequest` if most of the whole text cannot be said."""
        if self.is_mostly_foreign:
            raise self._refusal()

    def _refusal(self) -> InvalidRequest:
        script = self._foreign.most_common(1)[0][0]
        message = (
            f"most of the text is in the {script} script, which a voice of the language "
            f"{self._language!r} cannot say. "
        )
        languages = _LANGUAGES_BY_SCRIPT.get(script, "").split()[:7]
        if not languages:
            message += "No voice of this model can: write it in Latin letters, or use another model"
        else:
            message += f"Set voice to one for the text's language ({', '.join(languages)}). "
            message += "The name of a Piper voice begins with its language"
        if script in _EXAMPLE_VOICES:
            message += f", as in {_EXAMPLE_VOICES[script]}"
        return InvalidRequest(message, "input")


def _non_latin_words(text: str) -> list[str]:
    if text.isascii():
        return []
    return _NON_LATIN_WORD.findall(text)


def _foreign_words(text: str, language: str) -> list[str]:
    words = [word for word in _non_latin_words(text) if not can_say(language, _script_of(word[0]))]
    # Greek letters are also symbols, as in "2π" and "5 μm", and then their names are right.
    greek = [word for word in words if _script_of(word[0]) == "Greek"]
    if any(len(word) > 3 or not unicodedata.is_normalized("NFD", word) for word in greek):
        return words
    return [word for word in words if word not in greek]


def _count_words(non_latin_words: list[str]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for word in non_latin_words:
        script = _script_of(word[0])
        letters_per_word = _LETTERS_PER_WORD.get(script, len(word))
        counts[script] += max(1, len(word) // letters_per_word)
    return counts


@lru_cache(maxsize=4096)
def _script_of(letter: str) -> str:
    """Return the script's name, which is the first word of the letter's name in Unicode."""
    name = unicodedata.name(unicodedata.normalize("NFKC", letter)[0], "Unknown")
    first_word = re.split("[ -]", name)[0]
    if first_word in ("CJK", "IDEOGRAPHIC"):
        return "Han"
    return first_word.title()
