"""Turns a recording's samples into segments, and recovers from the ways that Whisper goes wrong.

Nothing here runs the model. Each method is a generator that yields the model calls that it needs
next, and is resumed once they are done. That lets the batcher join many requests' calls.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from omni_serve.models.whisper import alignment, pauses
from omni_serve.models.whisper.decoding import (
    Hypothesis,
    TimedPhrase,
    WhisperVocabulary,
    has_repetition,
    letters,
    repetition_confirmed,
)
from omni_serve.models.whisper.model import AudioWindow, DecoderCall, DecoderState, WhisperBackend
from omni_serve.models.whisper.pauses import FRAME, FRAMES_PER_SECOND, RATE
from omni_serve.types.results import Segment, Word

MARGIN_FRAMES = 50
"""The frames of padding that are encoded with the audio."""
NO_SPEECH_THRESHOLD = 0.6
RETRY_TEMPERATURES = (0.4, 0.8)

# Thresholds for the mean log probability of a hypothesis's tokens.
ECHO_LOGPROB = -0.8
"""Below this, a repeat of the text before is dropped. Speech that is really repeated is above."""
UNSURE_LOGPROB = -1.0
"""Below this, text is dropped if there is another reason to doubt it. A correct word on its own
can come near this."""
LOST_LOGPROB = -1.5
"""Below this, a short window is transcribed again with all 30 s encoded."""

# Log odds for another language than the one so far.
SWITCH_LANGUAGE_ODDS = 4.5
"""90 to 1 overturns the language so far."""
SUSPECT_LANGUAGE_ODDS = 2.5
"""12 to 1 is a reason to transcribe that part on its own."""

MIN_SAMPLES_TO_HALVE = 2 * RATE
"""If its text repeats, audio that is longer than this is transcribed again in halves."""
MAX_SAMPLES_TO_RETRY = 8 * RATE
"""Audio that is longer than this is halved at once, without a retry as a whole."""
MAX_FRAMES_PER_TOKEN = 22
"""More voiced frames per token than this means that words are missing. Ordinary speech has 13."""
MIN_ECHO_LETTERS = 8
"""Fewer letters are a word or two, which people do repeat, and of which Whisper is never sure."""
MIN_SOUND_FRAMES = 3
"""A window with fewer frames of sound counts as silent."""
MAX_SCRAP_FRAMES = 10
"""A run of voice this short, beyond a pause, is the edge of the phrase before or after."""
CUT_SEARCH_FRAMES = 15
"""Where text stops short, the quietest point this near to its end begins the next window."""
MAX_UNTRANSCRIBED_FRAMES = 50
MAX_UNTRANSCRIBED_FRAMES_IF_OPEN = 15
"""With more voice than this after its last timestamp, a text has stopped short. The limit is lower
if Whisper opened a phrase and left it, which is its way to say that more follows."""

# A recording's windows are decoded together, so that they share each reading of the weights.
MAX_PARALLEL_WINDOWS = 6
MAX_PARALLEL_BYTES = 512 << 20


@dataclass(eq=False)
class VoiceSearch:
    """Audio in which Silero is to find the voice. That uses one core, so several run at once."""

    samples: np.ndarray
    voiced_frames: np.ndarray = field(default_factory=lambda: np.empty(0, np.intp))
    done: bool = False

    def run(self) -> None:
        self.voiced_frames = pauses.voiced_frames(self.samples)
        self.done = True


_Result = TypeVar("_Result")
ModelCall: TypeAlias = VoiceSearch | AudioWindow | DecoderCall
"""Work for the models. Yielding an `AudioWindow` asks for it to be encoded."""
Work: TypeAlias = Generator[list[ModelCall], None, _Result]


@dataclass
class PartialTranscript:
    """The text of a stretch of a recording."""

    end: int
    """The sample up to which the recording is transcribed."""
    language: str | None
    """The language of the last segment, or else the language so far."""
    segments: list[Segment] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    first_language: str | None = None

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    def extend(self, part: "PartialTranscript") -> None:
        self.segments += part.segments
        self.warnings += part.warnings
        self.language = part.language
        self.first_language = self.first_language or part.first_language

    def add_segment(self, segment: Segment, language: str) -> None:
        self.segments.append(segment)
        self.language = language
        self.first_language = self.first_language or language

    def drop_echo_of(self, previous_text: str) -> None:
        """Leaves out an unsure repeat of the text before: what Whisper makes up, it says again."""
        while self.segments and self.segments[0].avg_logprob < ECHO_LOGPROB:
            echo = letters(self.segments[0].text)
            if len(echo) < MIN_ECHO_LETTERS or not letters(previous_text).endswith(echo):
                return
            dropped = self.segments.pop(0)
            self.warn_of_missing_words(dropped.start)

    def warn_of_missing_words(self, start_seconds: float) -> None:
        """One warning stands for all that went wrong from `start_seconds` on."""
        where = f"between {start_seconds:.0f} and {self.end / RATE:.0f} s"
        self.warnings = [f"the listener lost its way {where}; words may be missing"]


class _Speech(NamedTuple):
    """The audio of one window, with what is known of it before the model is asked."""

    samples: np.ndarray
    offset: int
    """The recording's sample at which the window starts."""
    sound_frames: np.ndarray
    voiced_frames: np.ndarray


class _FirstStep(NamedTuple):
    """What the decoder's first step tells of a window."""

    language: str
    language_cuts: list[int]
    """The samples where the language seems to change. If there are any, `prefill` is of no use."""
    prefill: DecoderCall
    no_speech_probability: float


class _WindowTask:
    """The transcription of one of the windows that a recording has under way."""

    def __init__(self, work: Work[PartialTranscript]) -> None:
        self._work = work
        self.calls: list[ModelCall] = []
        self.transcript: PartialTranscript | None = None
        self.advance()

    def advance(self) -> None:
        if self.transcript is not None:
            return
        try:
            self.calls = next(self._work)
        except StopIteration as finished:
            self.calls = []
            self.transcript = finished.value


@dataclass(frozen=True)
class WhisperTranscriber:
    """Transcribes with one request's options."""

    model: WhisperBackend
    vocabulary: WhisperVocabulary
    short_windows: bool
    language: str | None
    """If None, the language is detected as the recording goes."""
    candidate_languages: tuple[str, ...]
    """The languages that detection chooses from. If there are none, it chooses from all."""
    prompt: str | None
    temperature: float
    seed: int
    translate: bool
    word_times: bool

    def transcribe(
        self, pieces: Iterator[np.ndarray], offset: int, language: str | None, previous_text: str
    ) -> Iterator[list[ModelCall] | PartialTranscript]:
        """Yields model calls, and each window's transcript in order.

        `pieces` are the recording from the sample `offset` on. `language` and `previous_text` are
        those of what came before.
        """
        windows = _cut_into_windows(pieces, offset)
        tasks: deque[_WindowTask] = deque()
        # The first window goes alone, so its words come soon and tell the others their language.
        max_tasks = 1
        while True:
            window = None
            if len(tasks) < max_tasks:
                window = next(windows, None)
            if window is not None and len(window[0]) == 0:
                yield []
            elif window is not None:
                samples, window_offset = window
                tasks.append(_WindowTask(self._transcribe_parts(samples, window_offset, language)))
                if max_tasks > 1:
                    yield []  # Decoding a window's audio is enough work for one step.
            elif not tasks:
                return
            elif tasks[0].transcript is None:
                yield [call for task in tasks for call in task.calls]
                for task in tasks:
                    task.advance()
            else:
                transcript = tasks[0].transcript
                tasks.popleft()
                transcript.drop_echo_of(previous_text)
                yield transcript
                if transcript.segments:
                    language = transcript.language
                    previous_text = transcript.text
                    fit_in_memory = max(1, MAX_PARALLEL_BYTES // self.model.window_bytes)
                    max_tasks = min(MAX_PARALLEL_WINDOWS, fit_in_memory)

    def _transcribe_parts(
        self,
        samples: np.ndarray,
        offset: int,
        language_so_far: str | None,
        cuts: Sequence[int] = (),
    ) -> Work[PartialTranscript]:
        """Transcribes all of `samples`, and the parts between `cuts` each on its own."""
        whole = PartialTranscript(offset + len(samples), language_so_far)
        for start, end in pairwise([0, *cuts, len(samples)]):
            while start < end:
                part = yield from self._transcribe_window(
                    samples[start:end], offset + start, whole.language
                )
                part.drop_echo_of(whole.text)
                whole.extend(part)
                start = part.end - offset
        return whole

    def _transcribe_window(
        self, samples: np.ndarray, offset: int, language_so_far: str | None
    ) -> Work[PartialTranscript]:
        """Transcribes the start of `samples`. The result's `end` says how far it got."""
        transcript = PartialTranscript(offset + len(samples), language_so_far)
        speech = yield from _find_speech(samples, offset)
        if speech is None:  # Whisper finds words in any noise, so it is not asked.
            return transcript
        # Whisper misplaces, and at times skips, speech that follows a long silence.
        first_sound_frame = int(speech.sound_frames[0])
        if first_sound_frame > MARGIN_FRAMES:
            transcript.end = offset + (first_sound_frame - MARGIN_FRAMES // 2) * FRAME
            return transcript

        window = yield from self._encode(speech.samples)
        first_step = yield from self._first_step(window, speech, language_so_far)
        if first_step.language_cuts:
            parts = yield from self._transcribe_parts(
                speech.samples, offset, language_so_far, first_step.language_cuts
            )
            transcript.extend(parts)
        else:
            yield from self._add_text(transcript, window, speech, first_step)
        return transcript

    def _encode(self, samples: np.ndarray) -> Work[AudioWindow]:
        num_rows = self.model.max_rows
        if self.short_windows:
            num_rows = len(samples) // FRAME + MARGIN_FRAMES
        window = self.model.make_window(samples, num_rows)
        yield [window]
        return window

    def _first_step(
        self, window: AudioWindow, speech: _Speech, language_so_far: str | None
    ) -> Work[_FirstStep]:
        """Detects the language, and in the same pass begins the text in the one expected."""
        expected = self.language or language_so_far or "en"
        prefill = self._prefill(window, expected)
        probe = self._language_probe(window)
        spans = self._spans_to_probe(speech.voiced_frames)
        span_probes = [self._language_probe(self.model.masked(window, *span)) for span in spans]
        yield [prefill, probe, *span_probes]

        language = self.language or self.vocabulary.detect_language(
            probe.logits, self.candidate_languages, language_so_far, SWITCH_LANGUAGE_ODDS
        )
        cuts = self._language_changes(speech.samples, spans, span_probes, language)
        if language != expected and not cuts:
            prefill = self._prefill(window, language)
            yield [prefill]
        no_speech = self.vocabulary.no_speech_probability(probe.logits)
        return _FirstStep(language, cuts, prefill, no_speech)

    def _add_text(
        self,
        transcript: PartialTranscript,
        window: AudioWindow,
        speech: _Speech,
        first_step: _FirstStep,
    ) -> Work[None]:
        """Decodes a window that is in one language, and tries again if the text looks wrong."""
        language = first_step.language
        no_speech = first_step.no_speech_probability
        hypothesis = yield from self._decode(first_step.prefill, speech, self.temperature)
        unsure = hypothesis.avg_logprob < UNSURE_LOGPROB
        if no_speech > NO_SPEECH_THRESHOLD and (unsure or hypothesis.degenerate):
            return

        num_samples = len(speech.samples)
        if num_samples <= MAX_SAMPLES_TO_RETRY or not hypothesis.repetitive:
            hypothesis = yield from self._retry_if_bad(hypothesis, window, speech, language)
        repeats_and_can_halve = hypothesis.repetitive and num_samples > MIN_SAMPLES_TO_HALVE
        if repeats_and_can_halve or _has_too_few_words(hypothesis, speech.voiced_frames):
            yield from self._add_halves(transcript, hypothesis, speech, language)
        else:
            yield from self._add_phrases(
                transcript, hypothesis, window, speech, language, no_speech
            )

    def _add_halves(
        self, transcript: PartialTranscript, doubted: Hypothesis, speech: _Speech, language: str
    ) -> Work[None]:
        """Transcribes a window again in two halves, because its text repeats or is too short.

        Whisper tends to copy its own text. If the halves still repeat, the speaker really did.
        """
        samples = speech.samples
        cut = pauses.quietest_point(samples, len(samples) // 3, 2 * len(samples) // 3)
        halves = yield from self._transcribe_parts(samples, speech.offset, language, [cut])
        transcript.extend(halves)
        looped_in_error = doubted.looped and not has_repetition(transcript.text)
        if looped_in_error or not repetition_confirmed(doubted.text, transcript.text):
            transcript.segments = [segment for segment in transcript.segments if _is_sure(segment)]
            transcript.warn_of_missing_words(speech.offset / RATE)

    def _add_phrases(
        self,
        transcript: PartialTranscript,
        hypothesis: Hypothesis,
        window: AudioWindow,
        speech: _Speech,
        language: str,
        no_speech: float,
    ) -> Work[None]:
        """Adds an accepted hypothesis as segments. If it stops short, so does the transcript."""
        offset = speech.offset
        voiced = speech.voiced_frames
        phrases = [
            phrase for phrase in hypothesis.phrases if phrase.start <= speech.sound_frames[-1]
        ]
        stop = _frame_where_text_stops_short(hypothesis, voiced)
        if stop is not None:
            earliest = max(1, stop - CUT_SEARCH_FRAMES) * FRAME
            latest = min(len(speech.samples), (stop + CUT_SEARCH_FRAMES) * FRAME)
            transcript.end = offset + pauses.quietest_point(speech.samples, earliest, latest)
            phrases = [phrase for phrase in phrases if phrase.end is not None]
        elif hypothesis.looped or hypothesis.truncated:
            transcript.warn_of_missing_words(offset / RATE)
        samples = speech.samples[: transcript.end - offset]
        if self.word_times and any(phrase.tokens for phrase in phrases):
            yield from self._align(window, language, phrases, len(samples) // FRAME)

        gap_start = 0
        for phrase in phrases:
            # Beside a loud speaker Whisper passes over a faint one, whom it transcribes well alone.
            if len(_between(voiced, gap_start, phrase.start)) > MARGIN_FRAMES:
                gap = samples[gap_start * FRAME : phrase.start * FRAME]
                gap_offset = offset + gap_start * FRAME
                skipped = yield from self._transcribe_parts(gap, gap_offset, language)
                transcript.extend(skipped)
            if phrase.end is not None:  # Only the last phrase can lack an end.
                gap_start = phrase.end

            text = self.vocabulary.decode(phrase.tokens)
            if not letters(text):
                continue
            start, end = _voiced_extent(phrase, voiced, len(samples))
            words = []
            if self.word_times:
                words = self._time_words(phrase, language, start // FRAME, end // FRAME, speech)
            segment = Segment(
                text=text,
                start=_seconds(offset + start),
                end=_seconds(offset + end),
                tokens=phrase.tokens,
                temperature=hypothesis.temperature,
                avg_logprob=hypothesis.avg_logprob,
                compression_ratio=hypothesis.compression_ratio,
                no_speech_prob=no_speech,
                words=words,
            )
            transcript.add_segment(segment, language)

    def _spans_to_probe(self, voiced: np.ndarray) -> list[tuple[int, int]]:
        """Returns the runs of speech between which the language could change."""
        spans = pauses.speech_spans(voiced)
        if self.language or len(spans) < 2:
            return []
        return spans

    def _language_probe(self, window: AudioWindow) -> DecoderCall:
        return DecoderCall(DecoderState(window), [self.vocabulary.start_of_transcript])

    def _language_changes(
        self,
        samples: np.ndarray,
        spans: list[tuple[int, int]],
        probes: list[DecoderCall],
        language: str,
    ) -> list[int]:
        """Returns the samples where the language seems to change. Whisper would translate there."""
        cuts = []
        previous_end = None
        for (start, end), probe in zip(spans, probes, strict=True):
            detected = self.vocabulary.detect_language(
                probe.logits, self.candidate_languages, language, SUSPECT_LANGUAGE_ODDS
            )
            if previous_end is not None and detected != language:
                cuts.append(pauses.quietest_point(samples, previous_end * FRAME, start * FRAME))
            language = detected
            previous_end = end
        return cuts

    def _prefill(self, window: AudioWindow, language: str) -> DecoderCall:
        """Returns the call that feeds all the tokens before the text."""
        vocabulary = self.vocabulary
        tokens = [
            *vocabulary.prompt_tokens(self.prompt, self.model.max_tokens // 2 - 5),
            vocabulary.start_of_transcript,
            *vocabulary.task_tokens(language, self.translate),
            vocabulary.timestamp_begin,
        ]
        return DecoderCall(DecoderState(window), tokens)

    def _decode(
        self, prefill: DecoderCall, speech: _Speech, temperature: float
    ) -> Work[Hypothesis]:
        """Decodes to the end, from a prefill that is done."""
        # Retries draw the same numbers each time, so that at temperature 0 the seed has no say.
        seed = self.seed if self.temperature else 0
        last_sound_frame = int(speech.sound_frames[-1])
        max_tokens = min(self.model.max_tokens // 2, 32 + last_sound_frame)
        hypothesis = Hypothesis(self.vocabulary, last_sound_frame, max_tokens, temperature, seed)
        token = hypothesis.extend(prefill.logits)
        while not hypothesis.finished:
            call = DecoderCall(prefill.state, [token])
            yield [call]
            token = hypothesis.extend(call.logits)
        return hypothesis

    def _retry_if_bad(
        self, first: Hypothesis, window: AudioWindow, speech: _Speech, language: str
    ) -> Work[Hypothesis]:
        """Tries again with a whole window, and then at higher temperatures. Returns the best."""
        hypotheses = [first]

        def retry(window: AudioWindow, temperature: float) -> Work[None]:
            prefill = self._prefill(window, language)
            yield [prefill]
            hypothesis = yield from self._decode(prefill, speech, temperature)
            hypotheses.append(hypothesis)

        is_short = window.num_rows < self.model.max_rows
        if is_short and (first.degenerate or first.avg_logprob < LOST_LOGPROB):
            window = self.model.make_window(speech.samples, self.model.max_rows)
            yield [window]
            yield from retry(window, self.temperature)
        for temperature in RETRY_TEMPERATURES:
            if temperature > self.temperature and all(one.degenerate for one in hypotheses):
                yield from retry(window, temperature)
        return max(hypotheses, key=lambda one: (not one.degenerate, one.avg_logprob))

    def _align(
        self, window: AudioWindow, language: str, phrases: list[TimedPhrase], num_frames: int
    ) -> Work[None]:
        """Feeds the finished text once more, to give each phrase its `alignment`."""
        vocabulary = self.vocabulary
        text_tokens = [token for phrase in phrases for token in phrase.tokens]
        tokens = [
            vocabulary.start_of_transcript,
            *vocabulary.task_tokens(language),
            vocabulary.no_timestamps,
            *text_tokens,
        ]
        cross_attention: list[np.ndarray] = []
        yield [DecoderCall(DecoderState(window, cross_attention=cross_attention), tokens)]
        # The decoder attends to a token's sound while it chooses that token: one position earlier.
        matrix = alignment.alignment_matrix(cross_attention, len(text_tokens) + 1, num_frames)
        for phrase in phrases:
            phrase.alignment = matrix[: len(phrase.tokens)]
            matrix = matrix[len(phrase.tokens) :]

    def _time_words(
        self, phrase: TimedPhrase, language: str, first_frame: int, end_frame: int, speech: _Speech
    ) -> list[Word]:
        assert phrase.alignment is not None
        starts = alignment.token_starts(phrase.alignment[:, first_frame:end_frame])
        edges = [first_frame + start for start in starts] + [end_frame]
        words = []
        first_token = 0
        for tokens in self.vocabulary.split_words(phrase.tokens, language):
            end_token = first_token + len(tokens)
            start, end = alignment.trim_to_sound(
                edges[first_token], edges[end_token], speech.sound_frames
            )
            text = self.vocabulary.decode(tokens).strip()
            start_seconds = _seconds(speech.offset + start * FRAME)
            words.append(Word(text, start_seconds, _seconds(speech.offset + end * FRAME)))
            first_token = end_token
        return words


def _cut_into_windows(
    pieces: Iterator[np.ndarray], offset: int
) -> Iterator[tuple[np.ndarray, int]]:
    """Yields each window's samples and its offset, reading no more pieces than it needs.

    An empty piece says that the decoder has worked for a while in vain. It gives an empty window.
    """
    samples = np.zeros(0, np.float32)
    while True:
        while len(samples) <= pauses.MAX_WINDOW:
            piece = next(pieces, None)
            if piece is None:
                break
            if len(piece) == 0:
                yield piece, offset
            samples = np.concatenate([samples, piece])
        if len(samples) == 0:
            return
        length = pauses.window_length(samples, first=offset == 0)
        yield samples[:length], offset
        samples = samples[length:]
        offset += length


def _find_speech(samples: np.ndarray, offset: int) -> Work[_Speech | None]:
    """Returns a window's audio without the silence at its end, or None if it has no voice."""
    samples = pauses.without_clicks(samples)
    samples = samples - samples.mean()  # A DC offset would pass for the loudest sound.
    sound = pauses.sound_frames(samples)
    if len(sound) < MIN_SOUND_FRAMES:
        return None
    search = VoiceSearch(samples)
    yield [search]
    voiced = search.voiced_frames
    if len(voiced) == 0:
        return None
    return _Speech(samples[: (sound[-1] + MARGIN_FRAMES) * FRAME], offset, sound, voiced)


def _seconds(sample: int) -> float:
    return round(sample / RATE, 2)


def _between(frames: np.ndarray, start: int, end: int | None) -> np.ndarray:
    frames = frames[frames >= start]
    if end is None:
        return frames
    return frames[frames < end]


def _voiced_extent(phrase: TimedPhrase, voiced: np.ndarray, num_samples: int) -> tuple[int, int]:
    """Returns the samples at which a phrase's voice starts and ends.

    Whisper's own timestamps include the pauses around a phrase, and may pass the audio's end.
    """
    runs = pauses.split_at_gaps(_between(voiced, phrase.start, phrase.end), MARGIN_FRAMES // 2)
    long_runs = [run for run in runs if len(run) > MAX_SCRAP_FRAMES]
    frames = np.concatenate(long_runs or runs)
    if len(frames):
        start = int(frames[0]) * FRAME
        end = (int(frames[-1]) + 1) * FRAME
    else:
        start = phrase.start * FRAME
        end = phrase.end * FRAME if phrase.end else num_samples
    return min(start, num_samples), min(end, num_samples)


def _is_sure(segment: Segment) -> bool:
    return segment.avg_logprob > UNSURE_LOGPROB and segment.no_speech_prob < NO_SPEECH_THRESHOLD


def _has_too_few_words(hypothesis: Hypothesis, voiced: np.ndarray) -> bool:
    """Whisper may write one sentence for several, above all if they are alike."""
    if hypothesis.looped:
        return False
    for phrase in hypothesis.phrases:
        num_voiced = len(_between(voiced, phrase.start, phrase.end))
        if num_voiced > max(4 * FRAMES_PER_SECOND, MAX_FRAMES_PER_TOKEN * len(phrase.tokens)):
            return True
    return False


def _frame_where_text_stops_short(hypothesis: Hypothesis, voiced: np.ndarray) -> int | None:
    """Returns the frame after which there is speech that the hypothesis has no text for, if any."""
    ends = [phrase.end for phrase in hypothesis.phrases if phrase.end is not None]
    if not ends:
        return None
    last = hypothesis.phrases[-1]
    is_open = last.end is None
    if is_open and last.tokens and not (hypothesis.truncated or hypothesis.looped):
        return None  # The last phrase runs to the end of the window.
    max_voiced_left = MAX_UNTRANSCRIBED_FRAMES
    if is_open and ends[-1] >= MARGIN_FRAMES:
        max_voiced_left = MAX_UNTRANSCRIBED_FRAMES_IF_OPEN
    stop = max(ends[-1], MARGIN_FRAMES // 2)  # Every window must make some progress.
    if (voiced >= stop).sum() > max_voiced_left:
        return stop
    return None
