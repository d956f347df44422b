"""Turns IPA as dictionaries and Kokoro's users write it into the IPA that the voices learnt."""

import re
import unicodedata

_VOWELS = "aeiouyæøœɐɑɒɔɘəɚɛɜɞɤɨɪɯɵɶʉʊʌʏᵻ"
_SIGNS = {"g": "ɡ", "'": "ˈ", ":": "ː", "ʤ": "dʒ", "ʧ": "tʃ", "ɝ": "ɜː", "ᵊ": "ə", "ɫ": "l"}
_SIGNS |= dict.fromkeys("./()[]‿\u035c\u0361\u032f", "")  # syllables, ties and glides
_KOKORO_CAPITALS = {"A": "eɪ", "I": "aɪ", "O": "oʊ", "Q": "əʊ", "T": "ɾ", "W": "aʊ", "Y": "ɔɪ"}
_TABLE = str.maketrans(_SIGNS | _KOKORO_CAPITALS)
_EARLY_STRESS = re.compile(f"([ˈˌ])([^{_VOWELS}ˈˌ ]+)(?=[{_VOWELS}])")


def as_espeak(ipa: str, language: str) -> str:
    """Return `ipa` in espeak's signs, with each stress before its vowel, not its syllable."""
    ipa = " ".join(unicodedata.normalize("NFD", ipa).translate(_TABLE).split())
    if language == "en":
        ipa = ipa.replace("r", "ɹ")
    return _EARLY_STRESS.sub(r"\2\1", ipa)


def begins_with_vowel(ipa: str) -> bool:
    return re.match(f"[ˈˌ]?[{_VOWELS}AIOQWY]", ipa) is not None
