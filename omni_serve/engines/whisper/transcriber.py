"""One recording from samples to segments, as a generator that asks for the model's work.

It yields what it needs next, so that the engine can do the same work for many at once.
"""

from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from omni_serve.engines.whisper import pauses
from omni_serve.engines.whisper.network import Network, Reading, Window
from omni_serve.engines.whisper.pauses import FRAME, RATE
from omni_serve.engines.whisper.tokens import Draft, Vocabulary
from omni_serve.results import Segment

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


Need = Window | Feed
"""A window is handed back once it is encoded."""


@dataclass
class Transcriber:
    network: Network
    vocabulary: Vocabulary
    short_windows: bool
    language: str | None
    """If None, the first speech sets it."""
    prompt: str | None = None
    temperature: float = 0.0
    seed: int = 0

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
        detected, no_speech = self.vocabulary.first_impression(logits)
        language, frames = self.language or detected, int(sound[-1])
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
            return (yield from self._halves(samples, cut, at))

        stop = _unheard_from(draft, sound)
        segments = self._segments(draft, stop, sound, at, no_speech)
        if segments:
            self.language = language
        heard = Heard(nothing.until, segments, [])
        if stop is not None:
            around = max(1, stop - 15) * FRAME, min(len(samples), (stop + 15) * FRAME)
            heard.until = at + pauses.quietest(samples, *around)
        elif draft.looped or draft.cut:
            where = f"between {at / RATE:.0f} and {heard.until / RATE:.0f} s"
            heard.warnings.append(f"the listener lost its way {where}; words may be missing")
        return heard

    def _halves(self, samples: np.ndarray, cut: int, at: int) -> Generator[Need, Any, Heard]:
        whole = Heard(at, [], [])
        for end in (cut, len(samples)):
            while (start := whole.until - at) < end:
                heard = yield from self._window(samples[start:end], whole.until)
                whole.until = heard.until
                whole.segments += heard.segments
                whole.warnings += heard.warnings
        return whole

    def _draft(
        self, reading: Reading, language: str, frames: int, temperature: float
    ) -> Generator[Need, Any, Draft]:
        """`reading` may have been fed the start token."""
        vocabulary, half = self.vocabulary, self.network.context // 2
        hint, task = vocabulary.hint(self.prompt, half - 5), vocabulary.task(language)
        if hint or not task or not reading.length:
            reading, task = Reading(reading.window), [*hint, vocabulary.start, *task]
        # Retries draw the same numbers each time, so that at temperature 0 the seed has no say.
        seed = self.seed if self.temperature else 0
        draft = Draft(vocabulary, frames, min(half, 32 + frames), temperature, seed)
        feed = task
        while not draft.over:
            feed = [draft.write((yield Feed(reading, feed)))]
        return draft

    def _segments(
        self, draft: Draft, stop: int | None, sound: np.ndarray, at: int, no_speech: float
    ) -> list[Segment]:
        segments = []
        for phrase in draft.phrases:
            text = self.vocabulary.text(phrase.tokens)
            if (phrase.end is None and stop is not None) or not any(map(str.isalnum, text)):
                continue
            inside = sound[(sound >= phrase.start) & (sound < (phrase.end or sound[-1] + 1))]
            if phrase.start > sound[-1]:
                break
            # Whisper's times take in the silence around a phrase, and may pass the audio's end.
            frames = (inside[0], inside[-1] + 1) if len(inside) else (phrase.start, phrase.end)
            start, end = (round((at + int(frame or 0) * FRAME) / RATE, 2) for frame in frames)
            sureness = draft.temperature, draft.logprob, draft.compression, no_speech
            segments.append(Segment(text, start, end, phrase.tokens, *sureness))
        return segments


def _runs_on(draft: Draft, frames: int) -> bool:
    """Whether it repeats itself, and not because the speaker did: nobody talks that fast."""
    return draft.looped or (draft.compression > 2.4 and len(draft.text) > frames / 2)


def _too_few_words(draft: Draft, voiced: np.ndarray) -> bool:
    """Whisper may write one sentence for several, above all if they are alike."""
    for phrase in draft.phrases:
        frames = ((voiced >= phrase.start) & (voiced < (phrase.end or np.inf))).sum()
        if not draft.looped and frames > max(4 * RATE / FRAME, SLOWEST * len(phrase.tokens)):
            return True
    return False


def _unheard_from(draft: Draft, sound: np.ndarray) -> int | None:
    """The frame at which the draft stops short of the speech, if it does."""
    ends = [phrase.end for phrase in draft.phrases if phrase.end is not None]
    if not ends or ends[-1] < MARGIN:
        return None
    last = draft.phrases[-1]
    if last.end is None and last.tokens and not (draft.cut or draft.looped):
        return None  # its last phrase runs to the end
    # A phrase that it opened and left is its way to say that more follows.
    return ends[-1] if (sound >= ends[-1]).sum() > (15 if last.end is None else 50) else None
