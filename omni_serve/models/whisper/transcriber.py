"""One recording from samples to segments, as a generator that asks for the model's work.

It yields what it needs next, so that the engine can do the same work for many at once.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from omni_serve.models.whisper import pauses
from omni_serve.models.whisper.network import Network, Reading, Window
from omni_serve.models.whisper.pauses import FRAME, RATE
from omni_serve.models.whisper.tokens import Draft, Phrase, Vocabulary
from omni_serve.types.results import Segment

MARGIN = 50
"""Frames of padding that are encoded with the audio."""
NO_SPEECH = 0.6
UNSURE, LOST = -1.0, -1.5
"""Mean log probabilities of a draft's tokens. A lone word that is right comes near the first."""
SLOWEST = 22
"""Frames of voice a token. Ordinary speech has about 13."""
RETRY_TEMPERATURES = (0.4, 0.8)


@dataclass
class Feed:
    """Tokens for the decoder. The answer is the logits after the last."""

    reading: Reading
    tokens: list[int]


@dataclass
class Heard:
    """The recording is transcribed up to sample `until`."""

    until: int
    segments: list[Segment]
    warnings: list[str]

    def add(self, part: "Heard") -> None:
        self.segments += part.segments
        self.warnings += part.warnings


Need = Window | Feed
"""A window is handed back once it is encoded."""


@dataclass
class Transcriber:
    network: Network
    vocabulary: Vocabulary
    short_windows: bool
    language: str | None
    """If None, it is detected in each window."""
    prompt: str | None = None
    temperature: float = 0.0
    seed: int = 0
    among: tuple[str, ...] = ()
    """The languages that detection chooses from. Empty: all."""
    likely: str | None = None
    """The language so far, which only strong evidence overturns."""
    translate: bool = False

    def run(self, pieces: Iterator[np.ndarray], at: int) -> Generator[Need | Heard, Any, None]:
        """`pieces` are the recording from sample `at` on. No more than a window of it is held."""
        samples = np.zeros(0, np.float32)
        while True:
            while len(samples) <= pauses.LONGEST and (piece := next(pieces, None)) is not None:
                samples = np.concatenate([samples, piece])
            if not len(samples):
                return
            heard = yield from self._window(samples[: pauses.window_length(samples)], at)
            samples, at = samples[heard.until - at :], heard.until
            yield heard

    def _window(self, samples: np.ndarray, at: int) -> Generator[Need, Any, Heard]:
        nothing = Heard(at + len(samples), [], [])
        samples = samples - samples.mean()  # an offset would pass for the loudest sound
        sound = np.flatnonzero(pauses.sounding(samples))
        # Whisper finds words in any noise, so it is not asked unless there is a voice.
        if len(sound) < 3 or not len(voiced := pauses.voiced(samples)):
            return nothing
        # Whisper misplaces, and at times skips, speech that follows a long silence.
        if sound[0] > MARGIN:
            return Heard(at + (int(sound[0]) - MARGIN // 2) * FRAME, [], [])
        samples = samples[: (sound[-1] + MARGIN) * FRAME]

        rows = len(samples) // FRAME + MARGIN if self.short_windows else self.network.rows
        window = self.network.window(samples, rows)
        yield window
        reading = Reading(window)
        logits = yield Feed(reading, [self.vocabulary.start])
        language = self.language or self.vocabulary.spoken(logits, self.among, self.likely)
        no_speech, frames = self.vocabulary.no_speech(logits), int(sound[-1])
        draft = yield from self._draft(reading, language, frames, self.temperature)
        if no_speech > NO_SPEECH and (draft.logprob < UNSURE or _runs_on(draft, frames)):
            return nothing

        drafts = [draft]
        if window.bias is not None and (_runs_on(draft, frames) or draft.logprob < LOST):
            window = self.network.window(samples, self.network.rows)
            yield window
            again = self._draft(Reading(window), language, frames, self.temperature)
            drafts.append((yield from again))
        for temperature in RETRY_TEMPERATURES:
            if temperature > self.temperature and all(_runs_on(d, frames) for d in drafts):
                drafts.append(
                    (yield from self._draft(Reading(window), language, frames, temperature))
                )
        draft = max(drafts, key=lambda draft: (not _runs_on(draft, frames), draft.logprob))

        if _too_few_words(draft, voiced):
            cut = pauses.quietest(samples, len(samples) // 3, 2 * len(samples) // 3)
            return (yield from self._in_parts(samples, [0, cut, len(samples)], at))

        stop, heard = _unheard_from(draft, sound), Heard(nothing.until, [], [])
        if stop is not None:
            around = max(1, stop - 15) * FRAME, min(len(samples), (stop + 15) * FRAME)
            heard.until = at + pauses.quietest(samples, *around)
        elif draft.looped or draft.cut:
            where = f"between {at / RATE:.0f} and {heard.until / RATE:.0f} s"
            heard.warnings.append(f"the listener lost its way {where}; words may be missing")
        phrases = [
            phrase
            for phrase in draft.phrases
            if phrase.start <= sound[-1] and (phrase.end is not None or stop is None)
        ]
        samples = samples[: heard.until - at]
        for before, phrase in zip([None, *phrases], phrases, strict=False):
            # Beside a loud speaker Whisper passes over a faint one, whom it hears well alone.
            if before and len(_within(voiced, before.end, phrase.start)) > MARGIN:
                gap = [min(int(f or 0) * FRAME, len(samples)) for f in (before.end, phrase.start)]
                heard.add((yield from self._in_parts(samples, gap, at)))
            text = self.vocabulary.text(phrase.tokens)
            if any(map(str.isalnum, text)):
                start, end = (
                    round((at + t) / RATE, 2) for t in _span(phrase, voiced, len(samples))
                )
                sureness = draft.temperature, draft.logprob, draft.compression, no_speech
                heard.segments.append(Segment(text, start, end, phrase.tokens, *sureness))
                self.likely = language
        return heard

    def _in_parts(
        self, samples: np.ndarray, cuts: list[int], at: int
    ) -> Generator[Need, Any, Heard]:
        """Hear what lies between each cut and the next on its own."""
        whole = Heard(at + cuts[-1], [], [])
        for start, end in pairwise(cuts):
            while start < end:
                heard = yield from self._window(samples[start:end], at + start)
                whole.add(heard)
                start = heard.until - at
        return whole

    def _draft(
        self, reading: Reading, language: str, frames: int, temperature: float
    ) -> Generator[Need, Any, Draft]:
        """`reading` may have been fed the start token."""
        vocabulary, half = self.vocabulary, self.network.context // 2
        hint = vocabulary.hint(self.prompt, half - 5)
        task = vocabulary.task(language, self.translate)
        if hint or not task or not reading.length:
            reading, task = Reading(reading.window), [*hint, vocabulary.start, *task]
        # Retries draw the same numbers each time, so that at temperature 0 the seed has no say.
        seed = self.seed if self.temperature else 0
        draft = Draft(vocabulary, frames, min(half, 32 + frames), temperature, seed)
        feed = task
        while not draft.over:
            feed = [draft.write((yield Feed(reading, feed)))]
        return draft


def _within(frames: np.ndarray, start: int | None, end: int | None) -> np.ndarray:
    return frames[(frames >= start) & (frames < (np.inf if end is None else end))]


def _span(phrase: Phrase, voiced: np.ndarray, length: int) -> list[int]:
    """In samples. Whisper's own times take in the pauses around a phrase, and may pass the end."""
    inside = _within(voiced, phrase.start, phrase.end)
    # A scrap of voice beyond a pause is the edge of the phrase before or after.
    runs = np.split(inside, np.flatnonzero(np.diff(inside) > MARGIN // 2) + 1)
    inside = np.concatenate([run for run in runs if len(run) > 10] or runs)
    frames = (inside[0], inside[-1] + 1) if len(inside) else (phrase.start, phrase.end or length)
    return [min(int(frame) * FRAME, length) for frame in frames]


def _runs_on(draft: Draft, frames: int) -> bool:
    """Whether it repeats itself, and not because the speaker did: nobody talks that fast."""
    return draft.looped or (draft.compression > 2.4 and len(draft.text) > frames / 2)


def _too_few_words(draft: Draft, voiced: np.ndarray) -> bool:
    """Whisper may write one sentence for several, above all if they are alike."""
    for phrase in draft.phrases:
        frames = len(_within(voiced, phrase.start, phrase.end))
        if not draft.looped and frames > max(4 * RATE / FRAME, SLOWEST * len(phrase.tokens)):
            return True
    return False


def _unheard_from(draft: Draft, sound: np.ndarray) -> int | None:
    """The frame at which the draft stops short of the speech, if it does."""
    ends = [phrase.end for phrase in draft.phrases if phrase.end is not None]
    if not ends:
        return None
    last = draft.phrases[-1]
    if last.end is None and last.tokens and not (draft.cut or draft.looped):
        return None  # its last phrase runs to the end
    # A phrase that it opened and left is its way to say that more follows.
    enough = 15 if last.end is None and ends[-1] >= MARGIN else 50
    stop = max(ends[-1], MARGIN // 2)  # so that every window gets some way
    return stop if (sound >= stop).sum() > enough else None
