"""From IPA as dictionaries and Kokoro's users write it to IPA as the voices were trained on it."""

import re
import unicodedata

_VOWELS = "aeiouyæøœɐɑɒɔɘəɚɛɜɞɤɨɪɯɵɶʉʊʌʏᵻ"
_SIGNS = {"g": "ɡ", "'": "ˈ", ":": "ː", "ʤ": "dʒ", "ʧ": "tʃ", "ɝ": "ɜː", "ᵊ": "ə", "ɫ": "l"}
_SIGNS |= dict.fromkeys("./()[]‿\u035c\u0361\u032f", "")  # syllables, ties and glides
_KOKOROS = {"A": "eɪ", "I": "aɪ", "O": "oʊ", "Q": "əʊ", "T": "ɾ", "W": "aʊ", "Y": "ɔɪ"}
_TABLE = str.maketrans(_SIGNS | _KOKOROS)
_EARLY_STRESS = re.compile(f"([ˈˌ])([^{_VOWELS}ˈˌ ]+)(?=[{_VOWELS}])")


def as_espeak(ipa: str, language: str) -> str:
    """espeak marks stress before the vowel, not before the syllable."""
    ipa = " ".join(unicodedata.normalize("NFD", ipa).translate(_TABLE).split())
    return _EARLY_STRESS.sub(r"\2\1", ipa.replace("r", "ɹ") if language == "en" else ipa)


def begins_with_vowel(ipa: str) -> bool:
    return re.match(f"[ˈˌ]?[{_VOWELS}AIOQWY]", ipa) is not None
