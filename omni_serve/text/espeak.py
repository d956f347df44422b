"""Turns a piece of speech into phonemes and timed words, for the talkers that use espeak."""

import functools
import re
import unicodedata
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from omni_serve.text.alignment import WordSpan, align
from omni_serve.text.ipa import as_espeak, begins_with_vowel
from omni_serve.text.scripts import without_foreign_letters

_UNSAFE = re.compile(r"[\x00-\x1f]|(?<=\[)(?=\[)")
"""espeak stops at a NUL, takes \\x01 for a command, and reads [[this]] as phonemes."""
_CONTEXT_WORD = "bob"
_CONTEXT_WORD_WITH_VOWEL = "ob"
_STRESS_AND_LENGTH = "ˈˌː"


@dataclass(frozen=True)
class Sounds:
    """The input of one run of a talker's model."""

    ids: list[int]
    """The phoneme ids. There are none if there is nothing to say."""
    words: list[WordSpan]
    """Each written word, with its first and one-past-last index in `ids`."""
    warnings: list[str]

    def word_times(self, times: Sequence[float]) -> list[list[str | float]]:
        """Return a payload's `words`, given the times when each id begins and the last one ends."""
        return [[word, times[start], times[end]] for word, start, end in self.words]


class Pronouncer:
    """Phonemizes text for one voice, and finds the written words among the phonemes.

    Args:
        espeak: Gives a text's phonemes, as a string or a list.
        dialect: espeak's name for the language, such as "en-us".
        known: The phonemes that the voice has.
        respell: Turns espeak's way of writing sounds into the voice's.
    """

    def __init__(
        self,
        espeak: Callable[[str], Sequence[str]],
        dialect: str,
        known: Container[str],
        respell: Callable[[str], Sequence[str]] = str,
    ) -> None:
        self._espeak = espeak
        self._language = dialect.partition("-")[0]
        self._known = known
        self._respell = respell
        self._word_phonemes = functools.lru_cache(20_000)(self._phonemize_word)
        espeak("ready")  # It loads its data now, and not during someone's first sentence.

    def say(
        self, text: str, words: list[list[str]], directed: list[list[str]] | None = None
    ) -> tuple[list[str], list[WordSpan], list[str]]:
        """Return the phonemes, the words' spans in their characters, and any warnings.

        `directed` is a payload's `phonemes`: for each word, text and IPA by turns.
        """
        parts = _join_words(directed) if directed else [text]
        ipas = parts[1::2]
        ipa_sounds = {ipa: self._respell(as_espeak(ipa, self._language)) for ipa in ipas}

        phonemes: list[str] = []
        foreign_letters = ""
        for index, run in enumerate(parts[::2]):
            sayable_run, letters = without_foreign_letters(run, self._language)
            foreign_letters += letters
            next_ipa = ipa_sounds[ipas[index]] if index < len(ipas) else None
            phonemes += self._phonemize_between_ipa(sayable_run, index > 0, next_ipa)
            phonemes += next_ipa or ()

        warnings = self._warnings(text, foreign_letters, phonemes)
        phonemes = [phoneme for phoneme in phonemes if phoneme in self._known]
        return phonemes, self._align(words, directed, ipa_sounds, phonemes), warnings

    def _phonemize(self, text: str) -> Sequence[str]:
        return self._espeak(_UNSAFE.sub(" ", text))

    def _phonemize_word(self, word: str) -> str:
        return "".join(self._phonemize(word))

    def _phonemize_between_ipa(
        self, text: str, follows_ipa: bool, next_ipa: Sequence[str] | None
    ) -> list[str]:
        """Phonemize a run of text that may have IPA before it or after it.

        espeak is shown a word in the place of each IPA, whose phonemes are then cut off again.
        Without it, an "a" at the end of the run would be the name of the letter.
        """
        if not follows_ipa and next_ipa is None and not any(map(str.isalnum, text)):
            return []
        begins_with_word = text[:1].isalnum()
        padded = text
        if follows_ipa and begins_with_word:
            padded = f"{_CONTEXT_WORD} {text}"
        elif follows_ipa:
            padded = _CONTEXT_WORD + text
        if next_ipa is not None and begins_with_vowel("".join(next_ipa)):
            padded += f" {_CONTEXT_WORD_WITH_VOWEL}"
        elif next_ipa is not None:
            padded += f" {_CONTEXT_WORD}"
        phonemes = list(self._phonemize(padded))

        if next_ipa is not None:
            while phonemes and phonemes.pop() != " ":
                pass
            if phonemes and text and not text[-1].isalnum():
                phonemes.append(" ")
        if follows_ipa:
            num_to_cut = _count_sounds(self._word_phonemes(_CONTEXT_WORD))
            while phonemes and num_to_cut > 0:
                num_to_cut -= _count_sounds(phonemes.pop(0))
        if begins_with_word and phonemes[:1] == [" "]:
            del phonemes[0]
        return phonemes

    def _warnings(self, text: str, foreign_letters: str, phonemes: list[str]) -> list[str]:
        warnings = []
        if foreign_letters:
            warnings.append(f"the voice cannot say {foreign_letters!r}")
        symbols = sorted({char for char in text if _is_symbol(char)})
        silent_symbols = "".join(symbol for symbol in symbols if not self._word_phonemes(symbol))
        if silent_symbols:
            warnings.append(f"the voice cannot say {silent_symbols!r}")
        unknown = "".join(sorted({phoneme for phoneme in phonemes if phoneme not in self._known}))
        if unknown:
            warnings.append(f"the voice lacks the sounds {unknown!r} in {text!r}")
        return warnings

    def _align(
        self,
        words: list[list[str]],
        directed: list[list[str]] | None,
        ipa_sounds: dict[str, Sequence[str]],
        phonemes: list[str],
    ) -> list[WordSpan]:
        # `align` phonemizes word by word. Each IPA is given to it as a word that no text can hold.
        ipa_keys = {ipa: f"\0{number}" for number, ipa in enumerate(ipa_sounds)}
        sounds_by_key = {ipa_keys[ipa]: "".join(sounds) for ipa, sounds in ipa_sounds.items()}
        if directed:
            words_with_keys = []
            for (written, _), word_parts in zip(words, directed, strict=True):
                spoken = list(word_parts)
                spoken[1::2] = [ipa_keys[ipa] for ipa in word_parts[1::2]]
                words_with_keys.append([written, " ".join(spoken)])
            words = words_with_keys

        def phonemize_word(word: str) -> str:
            return sounds_by_key.get(word) or self._word_phonemes(word)

        return align(words, ["".join(phonemes)], phonemize_word)


def _join_words(words: list[list[str]]) -> list[str]:
    """Join words that are each text and IPA by turns into one sentence of that form."""
    parts = [""]
    for text, *ipa_and_text in filter(any, words):
        if parts != [""]:
            parts[-1] += " "
        parts[-1] += text
        parts += ipa_and_text
    return parts


def _count_sounds(phonemes: str) -> int:
    return sum(1 for sign in phonemes if sign not in _STRESS_AND_LENGTH)


def _is_symbol(char: str) -> bool:
    return not char.isascii() and unicodedata.category(char) in ("Sm", "Sc", "So", "No", "Nl")
