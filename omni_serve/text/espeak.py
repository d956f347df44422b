"""What the talkers that pronounce with espeak share: the text it may see, and their result."""

import functools
import re
import unicodedata
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from omni_serve.text.alignment import align
from omni_serve.text.ipa import as_espeak, begins_with_vowel

_UNSAFE = re.compile(r"[\x00-\x1f]|(?<=\[)(?=\[)")
"""espeak stops at a NUL, takes \\x01 for a command, and reads [[this]] as phonemes."""
_MADE_UP = "bob"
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
    """`espeak` gives a text's phonemes, as a string or a list. The voice has those `known`.

    `respell` turns espeak's way of writing sounds into the voice's.
    """

    def __init__(
        self,
        espeak: Callable[[str], Sequence[str]],
        dialect: str,
        known: Container[str],
        respell: Callable[[str], Sequence[str]] = str,
    ) -> None:
        self._respell = respell
        self._phonemes = lambda text: espeak(_UNSAFE.sub(" ", text))
        self._word = functools.lru_cache(20_000)(lambda word: "".join(self._phonemes(word)))
        self._language, self._known = dialect.partition("-")[0], known
        espeak("ready")  # loads its data now, not during someone's first sentence

    def say(
        self, text: str, words: list[list[str]], directed: list[list[str]] | None = None
    ) -> tuple[list[str], Spans, list[str]]:
        """The phonemes, the words' spans in their characters, and what had to be left out.

        `directed` is a payload's `phonemes`: for each word, text and IPA by turns.
        """
        parts = _joined(directed) if directed else [text]
        runs = [without_foreign_letters(run, self._language) for run in parts[::2]]
        ipas, foreign = parts[1::2], "".join(letters for _, letters in runs)
        sounds = {ipa: self._respell(as_espeak(ipa, self._language)) for ipa in ipas}
        phonemes: list[str] = []
        for (run, _), before, after in zip(runs, ["", *ipas], [*ipas, ""], strict=True):
            phonemes += self._between(run, bool(before), sounds.get(after))
            phonemes += sounds.get(after, ())
        # To `align`, each IPA is a word whose sounds are known: one that no text can hold.
        keys = {ipa: f"\0{number}" for number, ipa in enumerate(sounds)}
        given = {keys[ipa]: "".join(own) for ipa, own in sounds.items()}
        if directed:
            said = (" ".join(keys[p] if at % 2 else p for at, p in enumerate(w)) for w in directed)
            words = [[written, own] for (written, _), own in zip(words, said, strict=True)]
        warnings = [f"the voice cannot say {foreign!r}"] if foreign else []
        symbols = sorted({char for char in text if _is_symbol(char)})
        if silent := "".join(symbol for symbol in symbols if not self._word(symbol)):
            warnings.append(f"the voice cannot say {silent!r}")
        if unknown := "".join(sorted({p for p in phonemes if p not in self._known})):
            warnings.append(f"the voice lacks the sounds {unknown!r} in {text!r}")
        kept = [phoneme for phoneme in phonemes if phoneme in self._known]
        spans = align(words, ["".join(kept)], lambda word: given.get(word) or self._word(word))
        return kept, spans, warnings

    def _between(self, text: str, follows_ipa: bool, ipa: Sequence[str] | None) -> list[str]:
        """espeak sees a made-up word for IPA on either side, or a last "a" would be the letter."""
        if not (follows_ipa or ipa is not None or any(map(str.isalnum, text))):
            return []
        before = _MADE_UP + " " * text[:1].isalnum() if follows_ipa else ""
        after = "" if ipa is None else " " + _MADE_UP[begins_with_vowel("".join(ipa)) :]
        phonemes = list(self._phonemes(before + text + after))
        while after and phonemes and phonemes.pop() != " ":
            pass
        if after and phonemes and text and not text[-1].isalnum():
            phonemes.append(" ")
        left = sum(sound not in "ˈˌː" for sound in self._word(_MADE_UP)) if before else 0
        while phonemes and left > 0:
            left -= sum(sound not in "ˈˌː" for sound in phonemes.pop(0))
        return phonemes[1:] if text[:1].isalnum() and phonemes[:1] == [" "] else phonemes


def _joined(words: list[list[str]]) -> list[str]:
    """Text and IPA by turns, of the whole sentence."""
    parts = [""]
    for first, *rest in filter(any, words):
        parts[-1] += " " * (parts != [""]) + first
        parts += rest
    return parts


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
