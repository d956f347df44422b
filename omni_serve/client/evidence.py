"""Weighs transcripts of some speech, and its loudness over time, as evidence of faults."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from omni_serve.audio.envelope import Envelope
from omni_serve.text.comparison import Difference, compare, spoken_length
from omni_serve.types.results import Transcript, Word
from omni_serve.types.verdict import Fault

MAX_SILENCE_SECONDS = 2.0
"""The longest silence, beyond any pause that a tag asks for there."""
MAX_WORDLESS_SECONDS = 1.5
"""The longest sound in which no word is heard, such as babble after the last sentence."""
OVERLONG_SECONDS = 0.38
"""A word that lasts this much longer than its letters explain may hide a repeat."""
_MAX_SECONDS_PER_LETTER = 0.09
"""Even a slow voice is quicker. It bounds the rate that is estimated from very few words."""
_LETTERS_PER_WORD_GAP = 2
_NEAR_SECONDS = 1.5


@dataclass(frozen=True)
class OverlongWord:
    """A word of a transcript that has more sound, up to the next word, than it should."""

    index: int
    start: float
    end: float
    excess_seconds: float

    def is_near(self, fault: Fault) -> bool:
        return self.start < fault.end + _NEAR_SECONDS and fault.start < self.end + _NEAR_SECONDS


@dataclass(frozen=True)
class Hearing:
    """What one transcription of the whole speech suggests."""

    words: list[Word]
    differences: list[Difference]
    overlong: list[OverlongWord]

    @property
    def unexplained_seconds(self) -> float:
        return sum(word.excess_seconds for word in self.overlong)

    @property
    def wordless(self) -> list[OverlongWord]:
        return [word for word in self.overlong if word.excess_seconds > MAX_WORDLESS_SECONDS]

    @property
    def omissions(self) -> list[Fault]:
        """Words that were said and passed over make their neighbours overlong, with no repeat."""
        faults = [difference.fault for difference in self.differences]
        return [fault for fault in faults if fault.kind == "missing"]

    def confirms(self, difference: Difference) -> bool:
        if any(map(difference.is_near, self.differences)):
            return True
        # Words that this hearing passed over still took their time.
        is_overlong = any(word.is_near(difference.fault) for word in self.overlong)
        return difference.adds_words and is_overlong


def judge_transcript(
    spoken_text: str, language: str, envelope: Envelope, transcript: Transcript
) -> Hearing:
    words = transcript.words
    if not words:  # An ASR engine that times no words still times its phrases.
        words = [Word(segment.text, segment.start, segment.end) for segment in transcript.segments]
    differences = compare(spoken_text, transcript.segments, language)
    return Hearing(words, differences, _overlong_words(words, envelope, language))


def confirmed_faults(first: Hearing, second: Hearing) -> list[Fault]:
    """Where both hearings find a fault, the one that explains more of the sound describes it."""
    better, worse = sorted([first, second], key=lambda hearing: hearing.unexplained_seconds)
    confirmed = list(filter(worse.confirms, better.differences))
    for difference in filter(better.confirms, worse.differences):
        if not any(map(difference.is_near, better.differences)):
            confirmed.append(difference)
    faults = [difference.fault for difference in confirmed]
    for word in first.wordless:
        sound = Fault("invented", "", "", word.start, word.end)
        is_confirmed = any(again.is_near(sound) for again in second.wordless)
        if is_confirmed and not any(map(word.is_near, faults)):
            faults.append(sound)
    return faults


def word_edges(words: list[Word], envelope: Envelope) -> list[float]:
    """Times that share all of the audio out among the words."""
    return [0.0, *(word.start for word in words[1:]), envelope.seconds]


def _overlong_words(words: list[Word], envelope: Envelope, language: str) -> list[OverlongWord]:
    spans = list(pairwise(word_edges(words, envelope)))
    durations = np.array([envelope.audible_seconds(start, end) for start, end in spans])
    lengths = [spoken_length(word.text, language) + _LETTERS_PER_WORD_GAP for word in words]
    letters = np.array(lengths or [_LETTERS_PER_WORD_GAP])
    seconds_per_letter = min(float(np.median(durations / letters)), _MAX_SECONDS_PER_LETTER)
    excesses = (durations - letters * seconds_per_letter).tolist()
    return [
        OverlongWord(index, *spans[index], excess)
        for index, excess in enumerate(excesses)
        if excess > OVERLONG_SECONDS
    ]


def long_silences(
    envelope: Envelope, asked_pauses: Sequence[float], usual_pause: float
) -> list[Fault]:
    """Each pause that was asked for excuses one silence, the longest the longest."""
    unused_pauses = sorted(asked_pauses)
    faults = []
    for start, end in sorted(envelope.silences(), key=lambda run: run[0] - run[1]):
        excess = end - start - max(MAX_SILENCE_SECONDS, usual_pause + 1)
        if excess <= 0:
            break
        if unused_pauses and excess <= unused_pauses[-1]:
            unused_pauses.pop()
        else:
            faults.append(Fault("silence", "", "", start, end))
    return faults
