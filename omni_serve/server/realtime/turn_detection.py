"""Decides where a user's turns start and stop, from the probability of speech in each frame.

This is the policy alone, with no model, clock or I/O. `InputAudioBuffer` feeds it, and acts on it.
"""

import math
import re
from typing import Literal, NamedTuple

FRAME_MS = 32
"""The length of audio for which voice activity detection (VAD) gives one probability."""
_START_FRAMES = 3
"""This many frames of speech in a row start a turn. A click is shorter."""
_PAUSE_FRAMES = 3
"""This many frames of silence are a pause, in which the turn may turn out to be over."""
_SEMANTIC_PAUSE_FRAMES = 2
"""With `semantic_vad`, a turn can end before its reply is ready, so a pause is reported sooner."""
_SEMANTIC_CHECK_FRAMES = 6
"""`semantic_vad` judges a pause after this many frames. Most gaps between words are shorter."""
_HYSTERESIS = 0.7
"""Silence begins only below this share of the threshold, so that a fading word is no pause."""
_SENTENCE_END = re.compile(r"(?<!\.)[.?!。？！؟।]\W{0,2}(?<!\.\.)$")
"""A mark that ends a sentence, and perhaps closing quotes. An ellipsis does not count."""


class SemanticSilences(NamedTuple):
    """The silence that ends a turn under `semantic_vad`, by how finished the turn seems."""

    finished_ms: int
    unsure_ms: int
    unfinished_ms: int


SILENCES_BY_EAGERNESS = {
    "high": SemanticSilences(224, 400, 1000),
    "medium": SemanticSilences(288, 700, 2000),
    "low": SemanticSilences(600, 1500, 4000),
}


def semantic_silence_ms(eagerness: str, finished_probability: float, transcript: str | None) -> int:
    """Return the silence that ends a turn, from the turn model's opinion and the turn's words.

    Either sign is often wrong alone: people pause in mid-sentence with a falling voice, and Whisper
    likes to close a sentence. Without a transcript, the turn model's opinion counts twice.
    """
    sounds_finished = finished_probability > 0.5
    reads_finished = sounds_finished
    if transcript:
        reads_finished = bool(_SENTENCE_END.search(transcript.strip()))

    silences = SILENCES_BY_EAGERNESS[eagerness]
    if sounds_finished and reads_finished:
        return silences.finished_ms
    if sounds_finished or reads_finished:
        return silences.unsure_ms
    return silences.unfinished_ms


class TurnEvent(NamedTuple):
    """A moment in a turn.

    A turn has a "start" and ends with a "pause" and a "stop". A pause after which the user speaks
    again is followed by a "resume" instead. With `semantic_vad`, a pause that lasts also has one
    "semantic_check", which the caller answers with `TurnDetector.end_pause_after`.
    """

    kind: Literal["start", "pause", "semantic_check", "resume", "stop"]
    ms: int
    """The time in the session's audio, counted from its first sample."""


class TurnDetector:
    """The state machine that turns one stream's speech probabilities into `TurnEvent`s."""

    def __init__(self, max_turn_ms: int, now_ms: int = 0) -> None:
        self.max_turn_ms = max_turn_ms
        """A turn of this length is stopped even in mid-speech, so that its audio stays bounded."""
        self._now_ms = now_ms
        self._start_ms: int | None = None
        self._num_speech_frames = 0
        self._num_silent_frames = 0
        self._is_paused = False
        self._pause_limit_ms: int | None = None

    def reset(self) -> None:
        """Forget the current turn. If the speech goes on, it starts another."""
        self._start_ms = None
        self._num_speech_frames = 0
        self._forget_silence()

    @property
    def silence_ms(self) -> int:
        """How long the user has now been silent within a turn."""
        return self._num_silent_frames * FRAME_MS

    def end_pause_after(self, silence_ms: int) -> None:
        """Stop the turn if the current pause reaches this length. Later pauses are not affected."""
        self._pause_limit_ms = silence_ms

    def step(
        self, probability: float, threshold: float, silence_duration_ms: int, semantic: bool = False
    ) -> list[TurnEvent]:
        """Take the next frame's probability of speech, and return what happens at that frame.

        The other arguments are the session's settings, which may change in the middle of a turn.
        """
        self._now_ms += FRAME_MS
        is_speech = probability >= threshold
        if self._start_ms is None:
            return self._step_between_turns(is_speech)

        events = []
        if is_speech:
            if self._is_paused:
                events.append(TurnEvent("resume", self._now_ms))
            self._forget_silence()
        elif self._num_silent_frames > 0 or probability < threshold * _HYSTERESIS:
            self._num_silent_frames += 1

        limit_ms = self._pause_limit_ms or silence_duration_ms
        is_silent_enough = self._num_silent_frames >= max(1, math.ceil(limit_ms / FRAME_MS))
        is_too_long = self._now_ms - self._start_ms >= self.max_turn_ms
        stops = is_silent_enough or is_too_long

        pause_frames = _SEMANTIC_PAUSE_FRAMES if semantic else _PAUSE_FRAMES
        if not self._is_paused and (stops or self._num_silent_frames >= pause_frames):
            self._is_paused = True
            events.append(TurnEvent("pause", self._now_ms))
        if stops:
            self.reset()
            events.append(TurnEvent("stop", self._now_ms))
        elif semantic and self._num_silent_frames == _SEMANTIC_CHECK_FRAMES:
            events.append(TurnEvent("semantic_check", self._now_ms))
        return events

    def _step_between_turns(self, is_speech: bool) -> list[TurnEvent]:
        if not is_speech:
            self._num_speech_frames = 0
            return []
        self._num_speech_frames += 1
        if self._num_speech_frames < _START_FRAMES:
            return []
        self._start_ms = self._now_ms - _START_FRAMES * FRAME_MS
        return [TurnEvent("start", self._start_ms)]

    def _forget_silence(self) -> None:
        self._num_silent_frames = 0
        self._is_paused = False
        self._pause_limit_ms = None
