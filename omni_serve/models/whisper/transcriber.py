"""One window from samples to segments, and all that is done where Whisper goes wrong."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np

from omni_serve.models.whisper import alignment, pauses
from omni_serve.models.whisper.heard import Heard
from omni_serve.models.whisper.network import Network, Reading, Window
from omni_serve.models.whisper.pauses import FRAME, RATE
from omni_serve.models.whisper.repeats import confirmed, letters, repeats
from omni_serve.models.whisper.tokens import Draft, Phrase, Vocabulary
from omni_serve.types.results import Segment, Word

MARGIN = 50
"""Frames of padding that are encoded with the audio."""
NO_SPEECH = 0.6
UNSURE, LOST = -1.0, -1.5
"""Mean log probabilities of a draft's tokens. A lone word that is right comes near the first."""
SLOWEST = 22
"""Frames of voice a token. Ordinary speech has about 13."""
RETRY_TEMPERATURES = (0.4, 0.8)
STRONG, SUSPECT = 4.5, 2.5
"""Log odds for another language: 90 to 1 overturn the one so far, and 12 to 1 earn a check."""
DIVISIBLE, LONG = 2 * RATE, 8 * RATE
"""If its text repeats, more audio than the first is heard in halves. Past the second, at once."""


@dataclass(eq=False)
class Feed:
    """Tokens for the decoder. The answer is the logits after the last."""

    reading: Reading
    tokens: list[int]


T = TypeVar("T")
Need = Window | Feed
"""A window is answered, with None, once it is encoded."""
Work: TypeAlias = Generator[list[Need], Any, T]


@dataclass(frozen=True)
class Transcriber:
    network: Network
    vocabulary: Vocabulary
    short_windows: bool
    language: str | None
    """If None, it is detected as the recording goes."""
    among: tuple[str, ...]
    """The languages that detection chooses from. Empty: all."""
    prompt: str | None
    temperature: float
    seed: int
    translate: bool
    words: bool

    def hear(
        self, samples: np.ndarray, at: int, likely: str | None, cuts: Sequence[int] = ()
    ) -> Work[Heard]:
        """`likely` is the language so far. The parts between `cuts` are heard on their own."""
        whole = Heard(at + len(samples), likely)
        for start, end in pairwise([0, *cuts, len(samples)]):
            while start < end:
                heard = yield from self._window(samples[start:end], at + start, whole.language)
                heard.follow(whole.text)
                whole.add(heard)
                start = heard.until - at
        return whole

    def _window(self, samples: np.ndarray, at: int, likely: str | None) -> Work[Heard]:
        """It may stop short of the end."""
        heard = Heard(at + len(samples), likely)
        samples = samples - samples.mean()  # an offset would pass for the loudest sound
        sound = np.flatnonzero(pauses.sounding(samples))
        # Whisper finds words in any noise, so it is not asked unless there is a voice.
        if len(sound) < 3 or not len(voiced := pauses.voiced(samples)):
            return heard
        # Whisper misplaces, and at times skips, speech that follows a long silence.
        if sound[0] > MARGIN:
            return Heard(at + (int(sound[0]) - MARGIN // 2) * FRAME, likely)
        samples, frames = samples[: (sound[-1] + MARGIN) * FRAME], int(sound[-1])

        rows = len(samples) // FRAME + MARGIN if self.short_windows else self.network.rows
        window = self.network.window(samples, rows)
        yield [window]
        # One step finds the language, and begins the text in the one that is expected.
        expected = self.language or likely or "en"
        opening = self._opening(window, expected)
        stretches = [] if self.language else pauses.stretches(voiced)
        views = [window, *(window.only(*stretch) for stretch in stretches)]
        begun, first, *others = yield [
            opening,
            *(Feed(Reading(view), [self.vocabulary.start]) for view in views),
        ]
        language = self.language or self.vocabulary.spoken(first, self.among, likely, STRONG)
        if cuts := self._changes(samples, stretches, others, language):
            heard.add((yield from self.hear(samples, at, likely, cuts)))
            return heard
        if language != expected:
            (begun,) = yield [opening := self._opening(window, language)]
        draft = yield from self._draft(opening.reading, begun, frames, self.temperature)
        no_speech = self.vocabulary.no_speech(first)
        if no_speech > NO_SPEECH and (draft.logprob < UNSURE or _runs_on(draft, frames)):
            return heard

        if len(samples) <= LONG or not (draft.looped or repeats(draft.text)):
            draft = yield from self._best(draft, window, samples, language, frames)
        doubted = draft.looped or repeats(draft.text)
        if (doubted and len(samples) > DIVISIBLE) or _too_few_words(draft, voiced):
            # Whisper copies its own text. What it hears twice in separate parts was said twice.
            cut = pauses.quietest(samples, len(samples) // 3, 2 * len(samples) // 3)
            heard.add((yield from self.hear(samples, at, language, [cut])))
            if not confirmed(draft.text, heard.text) or (draft.looped and not repeats(heard.text)):
                heard.segments = [*filter(_is_sure, heard.segments)]
                heard.lost(at / RATE)
            return heard

        stop = _unheard_from(draft, voiced)
        if stop is not None:
            around = max(1, stop - 15) * FRAME, min(len(samples), (stop + 15) * FRAME)
            heard.until = at + pauses.quietest(samples, *around)
        elif draft.looped or draft.cut:
            heard.lost(at / RATE)
        phrases = [
            phrase
            for phrase in draft.phrases
            if phrase.start <= frames and (phrase.end is not None or stop is None)
        ]
        samples = samples[: heard.until - at]
        if self.words and any(phrase.tokens for phrase in phrases):
            yield from self._align(window, language, phrases, len(samples) // FRAME)
        for before, phrase in zip([None, *phrases], phrases, strict=False):
            # Beside a loud speaker Whisper passes over a faint one, whom it hears well alone.
            if before and len(_within(voiced, before.end, phrase.start)) > MARGIN:
                start, end = (int(frame or 0) * FRAME for frame in (before.end, phrase.start))
                heard.add((yield from self.hear(samples[start:end], at + start, language)))
            if letters(text := self.vocabulary.text(phrase.tokens)):
                span = _span(phrase, voiced, len(samples))
                sureness = draft.temperature, draft.logprob, draft.compression, no_speech
                words = self._words(phrase, language, span, sound, at) if self.words else []
                times = (_seconds(at + sample) for sample in span)
                segment = Segment(text, next(times), next(times), phrase.tokens, *sureness, words)
                heard.add(Heard(heard.until, language, [segment], [], language))
        return heard

    def _changes(
        self,
        samples: np.ndarray,
        stretches: list[tuple[int, int]],
        impressions: list[np.ndarray],
        language: str,
    ) -> list[int]:
        """Where the language seems to change. Whisper would translate one into the other."""
        spoken = []
        for logits in impressions:
            spoken.append(language := self.vocabulary.spoken(logits, self.among, language, SUSPECT))
        return [
            pauses.quietest(samples, end * FRAME, start * FRAME)
            for ((_, end), one), ((start, _), other) in pairwise(
                zip(stretches, spoken, strict=True)
            )
            if one != other
        ]

    def _opening(self, window: Window, language: str) -> Feed:
        vocabulary = self.vocabulary
        hint = vocabulary.hint(self.prompt, self.network.context // 2 - 5)
        task = vocabulary.task(language, self.translate)
        return Feed(Reading(window), [*hint, vocabulary.start, *task, vocabulary.time_zero])

    def _draft(
        self, reading: Reading, logits: np.ndarray, frames: int, temperature: float
    ) -> Work[Draft]:
        """`logits` are those after the opening."""
        # Retries draw the same numbers each time, so that at temperature 0 the seed has no say.
        seed = self.seed if self.temperature else 0
        limit = min(self.network.context // 2, 32 + frames)
        draft = Draft(self.vocabulary, frames, limit, temperature, seed)
        token = draft.write(logits)
        while not draft.over:
            token = draft.write(*(yield [Feed(reading, [token])]))
        return draft

    def _best(
        self, draft: Draft, window: Window, samples: np.ndarray, language: str, frames: int
    ) -> Work[Draft]:
        """Tries a bad draft again: with the whole window, and then at higher temperatures."""

        def again(temperature: float) -> Work[Draft]:
            (logits,) = yield [opening := self._opening(window, language)]
            return (yield from self._draft(opening.reading, logits, frames, temperature))

        drafts, is_short = [draft], window.rows < self.network.rows
        if is_short and (_runs_on(draft, frames) or draft.logprob < LOST):
            yield [window := self.network.window(samples, self.network.rows)]
            drafts.append((yield from again(self.temperature)))
        for temperature in RETRY_TEMPERATURES:
            if temperature > self.temperature and all(_runs_on(d, frames) for d in drafts):
                drafts.append((yield from again(temperature)))
        return max(drafts, key=lambda draft: (not _runs_on(draft, frames), draft.logprob))

    def _align(
        self, window: Window, language: str, phrases: list[Phrase], frames: int
    ) -> Work[None]:
        """Reads the text once more, to give each phrase its `attention`."""
        vocabulary, looks = self.vocabulary, list[Any]()
        text = [token for phrase in phrases for token in phrase.tokens]
        tokens = [vocabulary.start, *vocabulary.task(language), vocabulary.no_times, *text]
        yield [Feed(Reading(window, looks=looks), tokens)]
        # It looks at a token's sound while it chooses that token: one place before it.
        rows = alignment.attention(looks, len(text) + 1, frames)
        for phrase in phrases:
            phrase.attention, rows = np.split(rows, [len(phrase.tokens)])

    def _words(
        self, phrase: Phrase, language: str, span: list[int], sound: np.ndarray, at: int
    ) -> list[Word]:
        first, last = (sample // FRAME for sample in span)
        edges = [first + start for start in alignment.starts(phrase.attention[:, first:last])]
        groups, words = self.vocabulary.words(phrase.tokens, language), []
        tokens = pairwise(accumulate(map(len, groups), initial=0))
        for group, (start, end) in zip(groups, tokens, strict=True):
            frames = alignment.trimmed(edges[start], [*edges, last][end], sound)
            times = (_seconds(at + frame * FRAME) for frame in frames)
            words.append(Word(self.vocabulary.text(group).strip(), *times))
        return words


def _seconds(sample: int) -> float:
    return round(sample / RATE, 2)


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


def _is_sure(segment: Segment) -> bool:
    return segment.avg_logprob > UNSURE and segment.no_speech_prob < NO_SPEECH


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


def _unheard_from(draft: Draft, voiced: np.ndarray) -> int | None:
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
    return stop if (voiced >= stop).sum() > enough else None
