"""Gives misaki's phonemes for words. It runs in the peer's environment.

Standard input is a JSON object of words by espeak's dialect. Standard output has, for each dialect,
the phonemes of those words that misaki has one answer for.
"""

import json
import sys
from importlib import resources

LEXICONS = {"en-us": "us", "en": "gb"}


def from_lexicon(name: str, words: list[str]) -> dict[str, str]:
    lexicon: dict[str, str] = {}
    for grade in ("silver", "gold"):
        file = resources.files("misaki.data") / f"{name}_{grade}.json"
        lexicon |= json.loads(file.read_bytes())
    # An entry that is no string depends on the part of speech. misaki respells the flap and the
    # glottal stop after it has looked a word up.
    entries = {word: lexicon[word] for word in words if isinstance(lexicon.get(word), str)}
    return {word: entry.replace("ɾ", "T").replace("ʔ", "t") for word, entry in entries.items()}


def from_espeak(dialect: str, words: list[str]) -> dict[str, str]:
    from misaki.espeak import EspeakG2P

    phonemize = EspeakG2P("fr-fr" if dialect == "fr" else dialect)
    return {word: phonemize(word)[0] for word in words}


if __name__ == "__main__":
    phonemes = {}
    for dialect, words in json.load(sys.stdin).items():
        if dialect in LEXICONS:
            phonemes[dialect] = from_lexicon(LEXICONS[dialect], words)
        else:
            phonemes[dialect] = from_espeak(dialect, words)
    json.dump(phonemes, sys.stdout)
