"""Text to a Piper voice's phoneme ids, with where each written word lies among them."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from omni_serve.text.espeak import Pronouncer, Sounds

MAX_IDS = 1200
"""No sentence of words has so many, but one of symbols may, and a run's cost is their square."""


class Phonemizer:
    def __init__(self, settings: dict[str, Any]) -> None:
        from piper import PiperConfig, PiperVoice

        config = self.config = PiperConfig.from_dict(settings)
        self._voice = PiperVoice(session=None, config=config)
        self._pronouncer = Pronouncer(self._espeak, config.espeak_voice, config.phoneme_id_map)

    def sounds(
        self, text: str, words: list[list[str]], directed: list[list[str]] | None = None
    ) -> Sounds:
        takes_ipa = self.config.phoneme_type == "espeak"
        phonemes, spans, warnings = self._pronouncer.say(
            text, words, directed if takes_ipa else None
        )
        if directed and not takes_ipa:
            warnings.append("this voice does not take IPA, so the written word was read")
        if not phonemes:
            return Sounds([], spans, warnings)
        # Piper puts a pad after the start mark and after every phoneme.
        sizes = (len(self.config.phoneme_id_map[phoneme]) + 1 for phoneme in phonemes)
        starts = list(accumulate(sizes, initial=2))
        at = [start for start, p in zip(starts, phonemes, strict=False) for _ in p] + starts[-1:]
        ids = self._voice.phonemes_to_ids(phonemes)
        return Sounds(ids, [(word, at[a], at[b]) for word, a, b in spans], warnings)

    def parts(self, sounds: Sounds) -> Iterator[Sounds]:
        """Itself, unless it is too long for one run. Each part gets the start and end marks."""
        ids, words, warnings, start = sounds.ids, sounds.words, sounds.warnings, 2
        if len(ids) <= MAX_IDS:
            yield sounds
            return
        space, last = self.config.phoneme_id_map[" "][0], len(ids) - 1
        while start < last:
            if (end := min(start + MAX_IDS - 4, last)) < last:
                end = next((at for at in range(end, start + 100, -2) if ids[at - 2] == space), end)
            own = [word for word in words if word[1] < end or end == last]
            spans = [(word, a - start + 2, min(b, end) - start + 2) for word, a, b in own]
            yield Sounds([*ids[:2], *ids[start:end], ids[-1]], spans, warnings)
            words, warnings, start = words[len(own) :], [], end

    def _espeak(self, text: str) -> list[str]:
        if self.config.phoneme_type == "text":  # most such voices know only small letters
            text = "".join(c if c in self.config.phoneme_id_map else c.lower() for c in text)
        sentences = self._voice.phonemize(text)
        return [phoneme for sentence in sentences for phoneme in (" ", *sentence)][1:]
