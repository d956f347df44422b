"""Text to a Piper voice's phoneme ids, with where each written word lies among them."""

import functools
from itertools import accumulate
from typing import Any

from omni_serve.backends.espeak import Sounds, harmless, warnings_about, without_foreign_letters
from omni_serve.text.alignment import align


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
        warnings = warnings_about(text, foreign, set(phonemes) - id_map.keys())
        phonemes = [phoneme for phoneme in phonemes if phoneme in id_map]
        if not phonemes:
            return Sounds([], [(written, 0, 0) for written, _ in words if written], warnings)
        # Piper puts a pad after the start mark and after every phoneme.
        starts = list(accumulate((len(id_map[p]) + 1 for p in phonemes), initial=2))
        at = [start for start, p in zip(starts, phonemes, strict=False) for _ in p] + starts[-1:]
        spans = align(words, ["".join(phonemes)], self._word) if words else []
        ids = self._voice.phonemes_to_ids(phonemes)
        return Sounds(ids, [(word, at[a], at[b]) for word, a, b in spans], warnings)

    def _phonemes(self, text: str) -> list[str]:
        sentences = self._voice.phonemize(harmless(text))
        return [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]
