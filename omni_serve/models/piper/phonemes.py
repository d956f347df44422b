"""Turns text into a Piper voice's phoneme ids, and finds each written word among them."""

from collections.abc import Iterator
from typing import Any

from omni_serve.text.espeak import Pronouncer, Sounds

MAX_IDS = 1200
"""The most ids in one run of the model, whose cost grows with their square. No sentence of words
has so many, but one of symbols may."""
_MIN_PART_IDS = 100
_START_IDS = 2
"""Piper opens a sentence with a start mark and a pad, and puts a pad after every phoneme."""


class PiperPhonemizer:
    def __init__(self, voice_config: dict[str, Any]) -> None:
        from piper import PiperConfig, PiperVoice

        self.config = PiperConfig.from_dict(voice_config)
        self._voice = PiperVoice(session=None, config=self.config)
        self._id_map = self.config.phoneme_id_map
        self._pronouncer = Pronouncer(self._phonemize, self.config.espeak_voice, self._id_map)

    def sounds(
        self, text: str, words: list[list[str]], directed: list[list[str]] | None = None
    ) -> Sounds:
        """`words` and `directed` are a payload's fields `words` and `phonemes`."""
        if directed and self.config.phoneme_type != "espeak":
            phonemes, spans, warnings = self._pronouncer.say(text, words)
            warnings.append("this voice does not take IPA, so the written word was read")
        else:
            phonemes, spans, warnings = self._pronouncer.say(text, words, directed)
        if not phonemes:
            return Sounds([], spans, warnings)

        # The spans count the phonemes' characters, and must count ids.
        id_offsets = []
        offset = _START_IDS
        for phoneme in phonemes:
            id_offsets += [offset] * len(phoneme)
            offset += len(self._id_map[phoneme]) + 1
        id_offsets.append(offset)
        spans = [(word, id_offsets[start], id_offsets[end]) for word, start, end in spans]
        return Sounds(self._voice.phonemes_to_ids(phonemes), spans, warnings)

    def split(self, sounds: Sounds) -> Iterator[Sounds]:
        """Cut a sentence into parts of at most MAX_IDS ids, each with the start and end marks."""
        ids = sounds.ids
        if len(ids) <= MAX_IDS:
            yield sounds
            return
        words = sounds.words
        warnings = sounds.warnings
        end_mark = len(ids) - 1
        start = _START_IDS
        while start < end_mark:
            end = self._end_of_part(ids, start)
            shift = start - _START_IDS
            spans = [
                (word, word_start - shift, min(word_end, end) - shift)
                for word, word_start, word_end in words
                if word_start < end or end == end_mark
            ]
            yield Sounds([*ids[:_START_IDS], *ids[start:end], ids[end_mark]], spans, warnings)
            words = words[len(spans) :]
            warnings = []
            start = end

    def _end_of_part(self, ids: list[int], start: int) -> int:
        """A part ends after its last space, if that leaves it long enough."""
        end_mark = len(ids) - 1
        # This leaves room for the marks, and is even, so that a phoneme stays with its pad.
        limit = start + MAX_IDS - 4
        if limit >= end_mark:
            return end_mark
        space = self._id_map[" "][0]
        for end in range(limit, start + _MIN_PART_IDS, -2):
            if ids[end - 2] == space:
                return end
        return limit

    def _phonemize(self, text: str) -> list[str]:
        if self.config.phoneme_type == "text":
            # Most such voices know only small letters.
            text = "".join(char if char in self._id_map else char.lower() for char in text)
        phonemes = []
        for sentence in self._voice.phonemize(text):
            phonemes += [" ", *sentence]
        return phonemes[1:]
