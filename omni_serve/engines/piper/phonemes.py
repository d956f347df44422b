"""Text to a Piper voice's phoneme ids, with where each written word lies among them."""

import functools
import re
import unicodedata
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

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


@dataclass(frozen=True)
class Sounds:
    ids: list[int]
    """Empty if there is nothing to say."""
    words: list[tuple[str, int, int]]
    """Each written word, with its first and one-past-last index in `ids`."""
    warnings: list[str]


class Phonemizer:
    def __init__(self, settings: dict[str, Any]) -> None:
        from piper import PiperConfig, PiperVoice

        self.config = PiperConfig.from_dict(settings)
        self._voice = PiperVoice(session=None, config=self.config)
        self._language = self.config.espeak_voice.partition("-")[0]
        self._word = functools.lru_cache(20_000)(lambda word: "".join(self._phonemes(word)))
        self._phonemes("ready")  # loads espeak's data now, not during someone's first sentence

    def sounds(self, text: str, words: list[list[str]]) -> Sounds:
        text, foreign = without_foreign_letters(text, self._language)
        id_map = self.config.phoneme_id_map
        phonemes = self._phonemes(text) if any(map(str.isalnum, text)) else []
        unknown = "".join(sorted({phoneme for phoneme in phonemes if phoneme not in id_map}))
        phonemes = [phoneme for phoneme in phonemes if phoneme in id_map]
        warnings = [f"the voice cannot say {foreign!r}"] if foreign else []
        warnings += [f"the voice lacks the sounds {unknown!r} in {text!r}"] if unknown else []
        if not phonemes:
            return Sounds([], [(written, 0, 0) for written, _ in words if written], warnings)
        # Piper puts a pad after the start mark and after every phoneme.
        starts = list(accumulate((len(id_map[p]) + 1 for p in phonemes), initial=2))
        at = [start for start, p in zip(starts, phonemes, strict=False) for _ in p] + starts[-1:]
        spans = align(words, ["".join(phonemes)], self._word) if words else []
        ids = self._voice.phonemes_to_ids(phonemes)
        return Sounds(ids, [(word, at[a], at[b]) for word, a, b in spans], warnings)

    def _phonemes(self, text: str) -> list[str]:
        sentences = self._voice.phonemize(_UNSAFE.sub(" ", text))
        return [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]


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
