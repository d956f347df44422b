"""Input audio transcription: each turn's transcript, and partial ones while it is being spoken."""

import asyncio
import contextlib
import functools
import itertools
import re
from collections.abc import Callable
from typing import Any

from omni_serve.client.api import AsyncOmni, Priority
from omni_serve.errors import InvalidRequest, OmniError
from omni_serve.server.realtime.conversation import ConversationItem, ItemPart, TranscriptionTask
from omni_serve.server.realtime.events import Outbox, error_fields
from omni_serve.server.realtime.settings import SessionSettings, TranscriptionSettings
from omni_serve.types.results import Transcript

_MAX_LIVE_TURNS = 3
"""A turn that finds this many waiting was uploaded, not spoken, so it gets batch priority."""
_MIN_SPEECH_SECONDS_TO_SET_LANGUAGE = 1.5
"""The language that is detected in less speech is too often wrong to become the session's."""
_SURE_LOGPROB = -0.7
"""A session with no language yet takes a short turn's, if its tokens are on average this likely."""

WINDOW_MS = 6_000
"""A partial transcript covers no more audio, so that a turn's cost grows only with its length."""
_MIN_STEP_MS = 600
_MAX_STEP_MS = 1_000
"""The new audio that makes a partial transcript due grows from the minimum to this."""
_NUM_ANCHOR_WORDS = 6
"""This many of the last words sent are looked for in a hypothesis. A window may not hold more."""
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
"""Thai, Japanese and Chinese, in which each character counts as a word."""
_WORD = re.compile(
    rf"\W*+(?P<word>[{_UNSPACED_SCRIPTS}]|[^\s.,:;!?…。，、？！\"{_UNSPACED_SCRIPTS}]+)"
)
"""A word with the space and punctuation before it. What follows it is unsure until the next one."""

_request_numbers = itertools.count(1)
"""Clients choose the ids of their items, but the ids of requests must differ across sessions."""


class InputTranscriber:
    """Transcribes one session's turns with the pipeline's ASR stage, and sends the events."""

    def __init__(self, omni: AsyncOmni, outbox: Outbox) -> None:
        self._omni = omni
        self._outbox = outbox
        self._pending: set[TranscriptionTask] = set()
        """The unfinished transcriptions of items that are in the conversation."""
        self._one_at_a_time = asyncio.Lock()
        """Keeps transcripts in order, and a burst of turns from filling the pipeline."""
        self._last_language: str | None = None

    def start(
        self, wav: bytes, item_id: str, settings: SessionSettings
    ) -> TranscriptionTask | None:
        """Start to transcribe some audio, without telling the client.

        The result is None if the pipeline has no ASR stage, in which case the thinker gets audio.
        """
        if "transcript" not in self._omni.outputs:
            return None
        # The request's id appears in logs and traces, which a client's free text must not enter.
        if not (item_id.isascii() and item_id.isidentifier()):
            item_id = "item"
        request_id = f"{item_id}-{next(_request_numbers)}"
        priority: Priority = "live" if len(self._pending) < _MAX_LIVE_TURNS else "batch"

        async def transcribe_in_order() -> Transcript:
            async with self._one_at_a_time:
                return await self._transcribe_turn(wav, settings, priority, request_id)

        task = asyncio.create_task(transcribe_in_order())
        task.add_done_callback(_mark_exception_retrieved)
        return task

    def transcribe_item(
        self,
        item: ConversationItem,
        settings: SessionSettings,
        already_started: TranscriptionTask | None = None,
        partials: "PartialTranscriber | None" = None,
    ) -> None:
        """Replace a new item's audio with its transcript, in the background, and send the events.

        A turn from the input audio buffer may come with a transcription that was started in its
        last pause, and with the `partials` that have sent its first words.
        """
        for content_index, part in enumerate(item.parts):
            if part.type != "input_audio" or not part.data:
                continue
            events = None
            if settings.audio.input.transcription is not None:
                events = TranscriptionEvents(self._outbox, item.id, content_index)

            task = already_started or self.start(part.data, item.id, settings)
            if task:
                part.transcription = task
                self._pending.add(task)
                task.add_done_callback(functools.partial(self._on_done, part, events, partials))
            elif events:
                error = InvalidRequest("this pipeline has no listening stage to transcribe with")
                events.send_failed(error_fields(error, item.id))

    async def transcribe_window(self, wav: bytes, settings: SessionSettings) -> str:
        """Return the words in a piece of an unfinished turn. Every live request goes before it."""
        request_id = f"partial-{next(_request_numbers)}"
        transcription = _transcription_settings(settings)
        transcript = await self._transcribe(wav, transcription, "batch", request_id)
        return transcript.text

    def close(self) -> None:
        for task in self._pending:
            task.cancel()

    async def _transcribe_turn(
        self, wav: bytes, settings: SessionSettings, priority: Priority, request_id: str
    ) -> Transcript:
        """Transcribe a whole turn. A short one keeps the session's language, however it sounds."""
        transcription = _transcription_settings(settings)
        transcript = await self._transcribe(wav, transcription, priority, request_id)
        language = self._last_language
        if language is None or not transcript.text or _is_long(transcript):
            return transcript
        if transcript.language == language or not transcription.allows_detected(language):
            return transcript
        pinned = transcription.model_copy(update={"language": language, "languages": None})
        return await self._transcribe(wav, pinned, priority, f"{request_id}-again")

    async def _transcribe(
        self, wav: bytes, transcription: TranscriptionSettings, priority: Priority, request_id: str
    ) -> Transcript:
        omni = self._omni
        options = transcription.model_dump(exclude={"model"}, exclude_none=True)
        asr_abilities = omni.voice_registry.stage_abilities(omni.pipeline.tasks.transcribe)
        if "likely_language" in asr_abilities.hearing_options:
            options["likely_language"] = self._last_language
        return await omni.transcribe(wav, **options, priority=priority, request_id=request_id)

    def _on_done(
        self,
        part: ItemPart,
        events: "TranscriptionEvents | None",
        partials: "PartialTranscriber | None",
        task: TranscriptionTask,
    ) -> None:
        """Put a transcription's outcome into its part. `events` is None if none are wanted."""
        self._pending.remove(task)
        part.transcription = None
        part.data = None
        if task.cancelled():
            message = "the item was deleted before it was transcribed"
            part.transcription_error = InvalidRequest(message)
            return
        try:
            transcript = task.result()
        except Exception as error:
            fields = error_fields(error, "a transcription")
            # Later responses quote the error to the client, so it must hold nothing internal.
            part.transcription_error = error
            if not isinstance(error, OmniError):
                part.transcription_error = OmniError(fields["message"])
            if events:
                events.send_failed(fields)
            return

        part.text = transcript.text
        has_no_language = self._last_language is None
        if _is_long(transcript) or (has_no_language and _is_sure(transcript)):
            self._last_language = transcript.language
        if events:
            last_delta = transcript.text
            if partials:
                last_delta = partials.final_delta(transcript.text)
            events.send_delta(last_delta)
            events.send_completed(transcript)


def _transcription_settings(settings: SessionSettings) -> TranscriptionSettings:
    return settings.audio.input.transcription or TranscriptionSettings()


def _is_long(transcript: Transcript) -> bool:
    """Count only the speech, since a turn that the client commits may be mostly silence."""
    speech_seconds = sum(segment.end - segment.start for segment in transcript.segments)
    return speech_seconds >= _MIN_SPEECH_SECONDS_TO_SET_LANGUAGE


def _is_sure(transcript: Transcript) -> bool:
    logprobs = [segment.avg_logprob for segment in transcript.segments]
    return bool(logprobs) and min(logprobs) > _SURE_LOGPROB


def _mark_exception_retrieved(task: TranscriptionTask) -> None:
    """Keep asyncio from logging the failure of a speculative transcription that nobody used."""
    if not task.cancelled():
        task.exception()


class TranscriptionEvents:
    """Sends the transcription events of one part of an item."""

    def __init__(self, outbox: Outbox, item_id: str, content_index: int = 0) -> None:
        self._outbox = outbox
        self._part_ids = {"item_id": item_id, "content_index": content_index}

    def send_delta(self, delta: str) -> None:
        if delta:
            event_type = "conversation.item.input_audio_transcription.delta"
            self._outbox.put(event_type, **self._part_ids, delta=delta)

    def send_completed(self, transcript: Transcript) -> None:
        fields: dict[str, Any] = {
            "transcript": transcript.text,
            "usage": {"type": "duration", "seconds": transcript.seconds},
        }
        if transcript.warnings:
            fields["warnings"] = transcript.warnings
        event_type = "conversation.item.input_audio_transcription.completed"
        self._outbox.put(event_type, **self._part_ids, **fields)

    def send_failed(self, error: dict[str, Any]) -> None:
        event_type = "conversation.item.input_audio_transcription.failed"
        self._outbox.put(event_type, **self._part_ids, error=error)


class PartialTranscriber:
    """Sends one turn's words while it is being spoken, with whatever time the ASR stage has spare.

    About once a second it transcribes the last seconds of the turn. `read_wav` returns the audio
    between two times, which like `start_ms` are milliseconds in the session's audio.
    """

    def __init__(
        self,
        transcriber: InputTranscriber,
        events: TranscriptionEvents,
        read_wav: Callable[[int, int], bytes],
        start_ms: int,
    ) -> None:
        self._transcriber = transcriber
        self._events = events
        self._read_wav = read_wav
        self._agreement = LocalAgreement(start_ms)
        self._task: asyncio.Task[None] | None = None

    def advance(self, now_ms: int, settings: SessionSettings) -> None:
        """Start to transcribe the next window, if one is due and the one before it has ended."""
        if self._task and not self._task.done():
            return
        window = self._agreement.next_window(now_ms)
        if window:
            wav = self._read_wav(*window)
            self._task = asyncio.create_task(self._send_agreed_words(wav, settings))

    def cancel_window(self) -> None:
        """Abandon the window that is being transcribed. `advance` may still start another."""
        if self._task:
            self._task.cancel()

    def final_delta(self, transcript: str) -> str:
        """Return the end of the whole turn's transcript, which has not been sent as deltas."""
        return self._agreement.final_delta(transcript)

    async def _send_agreed_words(self, wav: bytes, settings: SessionSettings) -> None:
        # No word is lost to an error here. The whole turn is transcribed again when it ends, and
        # that reports the error if it lasts.
        with contextlib.suppress(OmniError):
            hypothesis = await self._transcriber.transcribe_window(wav, settings)
            self._events.send_delta(self._agreement.add_hypothesis(hypothesis))


class LocalAgreement:
    """Chooses which windows of a turn to transcribe, and which of their words to send.

    A hypothesis is the transcript of one window, and its last words often change in the next. A
    delta cannot be taken back, so a word is sent once two hypotheses in a row agree on it.
    """

    def __init__(self, start_ms: int) -> None:
        self._turn_start_ms = start_ms
        self._window_end_ms = start_ms
        self._sent_words: list[str] = []
        self._unconfirmed_words: list[str] = []
        """The words of the last hypothesis that follow those that were sent."""
        self._unconfirmed_start = 0
        """The index of the first of them in that hypothesis."""

    def next_window(self, now_ms: int) -> tuple[int, int] | None:
        """Return the start and the end of the next window, or None if too little audio is new."""
        covered_ms = self._window_end_ms - self._turn_start_ms
        step_ms = min(max(_MIN_STEP_MS, covered_ms // 4), _MAX_STEP_MS)
        if now_ms - self._window_end_ms < step_ms:
            return None
        # On a busy server the windows fall behind. They do not jump ahead, which would skip words.
        self._window_end_ms = min(now_ms, self._window_end_ms + 2 * _MAX_STEP_MS)
        start_ms = max(self._turn_start_ms, self._window_end_ms - WINDOW_MS)
        return start_ms, self._window_end_ms

    def add_hypothesis(self, hypothesis: str) -> str:
        """Take the transcript of the latest window, and return the delta to send, if any."""
        matches = list(_WORD.finditer(hypothesis.strip()))
        words = [match["word"].casefold() for match in matches]
        anchor = self._sent_words[-_NUM_ANCHOR_WORDS:]
        start = _find_end(anchor, words, expected=self._unconfirmed_start)

        end = start
        for earlier, later in zip(self._unconfirmed_words, words[start:], strict=False):
            if earlier != later:
                break
            end += 1

        delta = "".join(match.group() for match in matches[start:end])
        if delta and self._sent_words and start == 0:
            delta = f" {delta}"  # The first word of a hypothesis has no space before it.
        self._sent_words += words[start:end]
        self._unconfirmed_words = words[end:]
        self._unconfirmed_start = end
        return delta

    def final_delta(self, transcript: str) -> str:
        """Return what the whole turn's transcript has after the words that have been sent."""
        if not self._sent_words or not transcript:
            return transcript
        matches = list(_WORD.finditer(transcript))
        words = [match["word"].casefold() for match in matches]
        # A whole turn is longer than a window, so a short anchor could match in the wrong place.
        anchor = self._sent_words[-3 * _NUM_ANCHOR_WORDS :]
        num_sent = _find_end(anchor, words, expected=len(self._sent_words))
        if num_sent == 0:
            return f" {transcript}"
        return transcript[matches[num_sent - 1].end() :]


def _find_end(anchor: list[str], words: list[str], expected: int) -> int:
    """Return the index just after the run of `words` that has the least edit distance to `anchor`.

    The match is approximate, because ASR may spell the same speech differently each time. Of
    equally good places, the one nearest to the index `expected` wins.
    """
    # distances[end] is the least cost of matching the anchor so far to a run that ends at `end`.
    distances = [0] * (len(words) + 1)
    for anchor_word in anchor:
        previous = distances
        distances = [previous[0] + 1]
        for index, word in enumerate(words):
            substitution = previous[index] + int(word != anchor_word)
            deletion = previous[index + 1] + 1
            insertion = distances[index] + 1
            distances.append(min(substitution, deletion, insertion))
    return min(range(len(distances)), key=lambda end: (distances[end], abs(end - expected)))
