"""The input audio buffer, which turns the audio that a client appends into the user's turns.

Every time in this module is in milliseconds of the session's audio, counted from its first sample.
No clock is read, so a recording has the same turns however fast it is sent.
"""

import asyncio
from dataclasses import dataclass
from typing import Protocol

import av
import numpy as np

from omni_serve.audio import encode, g711
from omni_serve.config.schema import Limits
from omni_serve.errors import InvalidRequest
from omni_serve.server.parsing import from_base64
from omni_serve.server.realtime.conversation import (
    Conversation,
    ConversationItem,
    ItemPart,
    TranscriptionTask,
)
from omni_serve.server.realtime.events import AudioFormat, Outbox, RealtimeError, new_id
from omni_serve.server.realtime.response import SpeculativeResponse
from omni_serve.server.realtime.settings import SemanticVad, SessionSettings, TurnDetection
from omni_serve.server.realtime.transcription import (
    InputTranscriber,
    PartialTranscriber,
    TranscriptionEvents,
)
from omni_serve.server.realtime.turn_detection import (
    FRAME_MS,
    TurnDetector,
    TurnEvent,
    semantic_silence_ms,
)
from omni_serve.server.service import Service
from omni_serve.vad import silero, smart_turn
from omni_serve.vad.silero import LiveVad

SAMPLE_RATE = silero.RATE
"""Input audio is kept as 16-bit samples at 16 kHz, which is what VAD and ASR models take."""
_BYTES_PER_MS = 2 * SAMPLE_RATE // 1000
_WAV_HEADER_BYTES = 44
_MIN_COMMIT_MS = 95
"""OpenAI's minimum is 100 ms. Ours is a little less, since the resampler holds samples back."""
_MAX_IDLE_MS = 10_000
"""Between turns, the buffer keeps this much audio for prefix padding or for a client's commit."""
_MAX_SPECULATIVE_TURN_MS = 60_000
"""A longer turn gets no speculation, since each pause would have all of it transcribed again."""
_PARTIALS_HOLD_MS = 500
"""Partial transcription stops for this much of a pause, to leave the cores to the reply."""
_TRANSCRIPT_WAIT_SECONDS = 1.0
"""How long `semantic_vad` waits for a transcript. The session reads no events meanwhile."""


class TurnHandler(Protocol):
    """The part of `RealtimeSession` that the buffer calls. The methods are documented there."""

    settings: SessionSettings

    @property
    def is_responding(self) -> bool: ...

    def interrupt(self) -> None: ...

    def respond_to_turn(self, speculative: SpeculativeResponse | None = None) -> None: ...

    def send_error(self, error: Exception) -> None: ...


@dataclass
class UserTurn:
    """The turn that is being spoken, and the work on it that has begun before its end."""

    item_id: str
    """The id that its item will have. Events name it before the item exists."""
    paused_at_ms: int = 0
    """Where its latest pause was detected. If the turn ends in that pause, its audio ends here."""
    partials: PartialTranscriber | None = None
    speculative_transcription: TranscriptionTask | None = None
    speculative_response: SpeculativeResponse | None = None

    def cancel_speculation(self) -> None:
        if self.speculative_response:
            self.speculative_response.cancel()
        if self.speculative_transcription:
            self.speculative_transcription.cancel()
        self.speculative_response = None
        self.speculative_transcription = None

    def cancel_partials(self) -> None:
        if self.partials:
            self.partials.cancel_window()

    async def transcript_so_far(self) -> str | None:
        """Return the speculative transcription's text, if there is one and it is ready soon."""
        task = self.speculative_transcription
        if task is None:
            return None
        await asyncio.wait([task], timeout=_TRANSCRIPT_WAIT_SECONDS)
        if not task.done() or task.exception():
            return None
        return task.result().text

    def take_transcription(self) -> TranscriptionTask | None:
        """Hand over the speculative transcription, unless it has failed and deserves a new try."""
        task = self.speculative_transcription
        self.speculative_transcription = None
        if task and task.done() and task.exception():
            return None
        return task


class InputAudioBuffer:
    """Collects a session's audio, and commits each turn to the conversation.

    With turn detection, the server finds each turn's end, and asks the session for a response.
    Without it, the client calls for both, with `input_audio_buffer.commit` and `response.create`.
    """

    def __init__(
        self,
        service: Service,
        session: TurnHandler,
        conversation: Conversation,
        transcriber: InputTranscriber,
        outbox: Outbox,
    ) -> None:
        self._service = service
        self._session = session
        self._conversation = conversation
        self._transcriber = transcriber
        self._outbox = outbox
        self._max_audio_ms = max_audio_ms(service.omni.pipeline.limits)
        self._decoder = PcmDecoder(session.settings.audio.input.format)
        self._pcm = PcmBuffer()
        # These two exist only while turn detection is on, from its first audio.
        self._vad: LiveVad | None = None
        self._turn_detector: TurnDetector | None = None
        self._turn: UserTurn | None = None

    async def append(self, audio_base64: str) -> None:
        """Handle `input_audio_buffer.append`."""
        data = await read_audio_field(audio_base64, "audio", self._service)
        turn_detection = self._session.settings.turn_detection
        if turn_detection:
            await self._append_and_detect_turns(data, turn_detection)
        else:
            await self._append_to_manual_turn(data)
        self._advance_partial_transcription()

    def commit(self) -> None:
        """Handle `input_audio_buffer.commit`: all of the buffered audio becomes a turn."""
        duration_ms = self._pcm.duration_ms
        if duration_ms < _MIN_COMMIT_MS:
            message = f"the input audio buffer has {duration_ms} ms of audio; a turn needs 100 ms"
            raise RealtimeError("input_audio_buffer_commit_empty", message)
        turn = self._turn or UserTurn(new_id("item"))
        # A speculative transcription would lack the audio that has come since the pause.
        turn.cancel_speculation()
        self._commit_turn(turn, self._pcm.wav(self._pcm.start_ms, self._pcm.end_ms))
        self._reset()

    def clear(self) -> None:
        """Handle `input_audio_buffer.clear`."""
        self._reset()
        self._decoder = PcmDecoder(self._decoder.format)  # The old one may hold half a sample.
        self._outbox.put("input_audio_buffer.cleared")

    def on_settings_changed(self) -> None:
        settings = self._session.settings
        if self._turn:
            self._turn.cancel_speculation()
            if not settings.wants_partial_transcripts:
                self._turn.cancel_partials()
        if self._decoder.format != settings.audio.input.format:
            self._decoder = PcmDecoder(settings.audio.input.format)
        was_detecting = self._turn_detector is not None
        will_detect = settings.turn_detection is not None
        if will_detect != was_detecting:
            self._vad = None
            self._turn_detector = None
            self._forget_turn()

    def close(self) -> None:
        self._forget_turn()

    async def _append_to_manual_turn(self, data: bytes) -> None:
        new_ms = 1000 * len(data) / self._decoder.format.bytes_per_second
        if self._pcm.duration_ms + new_ms > self._max_audio_ms:
            raise audio_too_long(self._service.omni.pipeline.limits, "audio")
        if self._turn is None:
            self._turn = UserTurn(new_id("item"))
        for chunk in self._split_into_seconds(data):
            await asyncio.to_thread(self._decode_and_score, chunk)
            await self._outbox.wait_for_room()

    async def _append_and_detect_turns(self, data: bytes, detection: TurnDetection) -> None:
        max_turn_ms = self._max_audio_ms - FRAME_MS - detection.prefix_padding_ms
        if self._turn_detector is None:
            self._vad = LiveVad()
            self._turn_detector = TurnDetector(max_turn_ms, now_ms=self._pcm.end_ms)
        detector = self._turn_detector
        detector.max_turn_ms = max_turn_ms  # An update may have changed the padding.
        semantic = isinstance(detection, SemanticVad)

        chunks = self._split_into_seconds(data)
        for index, chunk in enumerate(chunks):
            is_last_chunk = index == len(chunks) - 1
            probabilities = await asyncio.to_thread(self._decode_and_score, chunk)
            for probability in probabilities:
                turn_events = detector.step(
                    probability, detection.threshold, detection.silence_duration_ms, semantic
                )
                for turn_event in turn_events:
                    await self._on_turn_event(turn_event, detection, is_last_chunk)
            if self._turn is None:
                keep_ms = min(_MAX_IDLE_MS, self._max_audio_ms)
                self._pcm.drop_before(self._pcm.end_ms - keep_ms)
            await self._outbox.wait_for_room()

    def _split_into_seconds(self, data: bytes) -> list[memoryview]:
        """Split an append, which may hold minutes, so that other sessions get the threads too."""
        size = self._decoder.format.bytes_per_second
        view = memoryview(data)
        return [view[start : start + size] for start in range(0, len(data), size)]

    def _decode_and_score(self, chunk: memoryview) -> list[float]:
        """Buffer some audio, and return the probability of speech in each of its new frames."""
        samples = self._decoder.feed(bytes(chunk))
        self._pcm.append(samples)
        if self._vad is None:
            return []
        return self._vad.feed(samples)

    async def _on_turn_event(
        self, event: TurnEvent, detection: TurnDetection, is_last_chunk: bool
    ) -> None:
        if event.kind == "start":
            self._on_speech_started(event.ms, detection)
            return
        turn = self._turn
        assert turn is not None  # The detector's other events come only within a turn.
        match event.kind:
            case "pause":
                turn.paused_at_ms = event.ms
                turn.cancel_partials()  # A partial transcript must not delay the reply.
                # If more audio is here already, it shows at once whether the turn is over, so
                # starting early would gain nothing.
                if is_last_chunk:
                    self._speculate(turn, detection)
            case "semantic_check":
                await self._judge_pause(turn, event.ms, detection)
            case "resume":
                turn.cancel_speculation()
            case "stop":
                self._on_speech_stopped(turn, event.ms, detection)

    def _on_speech_started(self, start_ms: int, detection: TurnDetection) -> None:
        self._pcm.drop_before(start_ms - detection.prefix_padding_ms)
        self._turn = UserTurn(new_id("item"))
        self._outbox.put(
            "input_audio_buffer.speech_started",
            audio_start_ms=self._pcm.start_ms,
            item_id=self._turn.item_id,
        )
        if detection.interrupt_response:
            self._session.interrupt()

    def _speculate(self, turn: UserTurn, detection: TurnDetection) -> None:
        """Start to transcribe the turn and to answer it, in case this pause is its end."""
        service = self._service
        settings = self._session.settings
        turn_ms = turn.paused_at_ms - self._pcm.start_ms
        if not service.speculates_transcripts or turn_ms > _MAX_SPECULATIVE_TURN_MS:
            return
        wav = self._pcm.wav(self._pcm.start_ms, turn.paused_at_ms)
        turn.speculative_transcription = self._transcriber.start(wav, turn.item_id, settings)

        will_respond = detection.create_response and not self._session.is_responding
        if will_respond and service.speculates_replies:
            item = _audio_message(turn.item_id, wav)
            turn.speculative_response = SpeculativeResponse(
                service, self._conversation, settings, item, turn.speculative_transcription
            )

    async def _judge_pause(self, turn: UserTurn, now_ms: int, detection: TurnDetection) -> None:
        """Decide how long this pause may last, from how finished the turn sounds and reads.

        Later audio waits for the answer, so that the turn's end does not depend on timing.
        """
        assert isinstance(detection, SemanticVad) and self._turn_detector is not None
        pcm = self._pcm.read(now_ms - smart_turn.WINDOW_MS, now_ms)
        probability = await self._service.turn_model.finished_probability(np.frombuffer(pcm, "<i2"))
        transcript = await turn.transcript_so_far()
        silence_ms = semantic_silence_ms(detection.effective_eagerness, probability, transcript)
        self._turn_detector.end_pause_after(silence_ms)

    def _on_speech_stopped(self, turn: UserTurn, end_ms: int, detection: TurnDetection) -> None:
        self._outbox.put(
            "input_audio_buffer.speech_stopped", audio_end_ms=end_ms, item_id=turn.item_id
        )
        # The turn ends where its pause began, so it has the very audio that speculation was given.
        wav = self._pcm.wav(self._pcm.start_ms, turn.paused_at_ms)
        self._pcm.drop_before(end_ms)
        if turn.speculative_response:
            turn.speculative_response.on_turn_ended()
        try:
            self._commit_turn(turn, wav)
        except RealtimeError as error:
            self._session.send_error(error)  # Raising would lose the rest of the appended audio.
        else:
            if detection.create_response:
                self._session.respond_to_turn(turn.speculative_response)
                turn.speculative_response = None  # The session has used it or cancelled it.
        self._forget_turn()

    def _commit_turn(self, turn: UserTurn, wav: bytes) -> None:
        """Add the turn to the conversation as a user's message, and have it transcribed."""
        settings = self._session.settings
        item = _audio_message(turn.item_id, wav)
        self._conversation.insert(item, may_drop=settings.may_drop_items)
        self._outbox.put(
            "input_audio_buffer.committed",
            item_id=item.id,
            previous_item_id=self._conversation.previous_item_id(item),
        )
        self._conversation.send_added(item)
        self._conversation.send_done(item)
        self._transcriber.transcribe_item(item, settings, turn.take_transcription(), turn.partials)

    def _advance_partial_transcription(self) -> None:
        turn = self._turn
        settings = self._session.settings
        if turn is None or not settings.wants_partial_transcripts:
            return
        if self._turn_detector and 0 < self._turn_detector.silence_ms < _PARTIALS_HOLD_MS:
            return
        if turn.partials is None:
            events = TranscriptionEvents(self._outbox, turn.item_id)
            turn.partials = PartialTranscriber(
                self._transcriber, events, self._pcm.wav, self._pcm.start_ms
            )
        turn.partials.advance(self._pcm.end_ms, settings)

    def _forget_turn(self) -> None:
        if self._turn:
            self._turn.cancel_speculation()
            self._turn.cancel_partials()
        self._turn = None

    def _reset(self) -> None:
        self._forget_turn()
        self._pcm.drop_before(self._pcm.end_ms)
        if self._turn_detector:
            self._turn_detector.reset()


def _audio_message(item_id: str, wav: bytes) -> ConversationItem:
    return ConversationItem(item_id, role="user", parts=[ItemPart("input_audio", data=wav)])


class PcmDecoder:
    """Converts a client's audio to 16-bit samples at 16 kHz. It may arrive cut at any byte."""

    def __init__(self, format: AudioFormat) -> None:
        self.format = format
        self._half_sample = b""
        # FFmpeg's resampler holds back a millisecond. soxr holds back tens of them, which would
        # delay the end of every turn.
        self._resampler = av.AudioResampler("s16", "mono", SAMPLE_RATE)

    def feed(self, data: bytes) -> np.ndarray:
        if self.format.g711_law:
            samples = g711.expand(data, self.format.g711_law)
        else:
            data = self._half_sample + data
            samples = np.frombuffer(data, "<i2", count=len(data) // 2)
            self._half_sample = data[2 * len(samples) :]

        resampled = [np.zeros(0, "<i2")]
        if len(samples) > 0:
            frame = av.AudioFrame.from_ndarray(samples[None], format="s16", layout="mono")
            frame.sample_rate = self.format.sample_rate
            resampled += [output.to_ndarray()[0] for output in self._resampler.resample(frame)]
        return np.concatenate(resampled)


class PcmBuffer:
    """The latest stretch of a session's audio, from `start_ms` to `end_ms`."""

    def __init__(self) -> None:
        self.start_ms = 0
        self._data = bytearray()

    @property
    def duration_ms(self) -> int:
        return len(self._data) // _BYTES_PER_MS

    @property
    def end_ms(self) -> int:
        return self.start_ms + self.duration_ms

    def append(self, samples: np.ndarray) -> None:
        self._data += samples.tobytes()

    def drop_before(self, ms: int) -> None:
        new_start_ms = min(max(ms, self.start_ms), self.end_ms)
        del self._data[: self._offset(new_start_ms)]
        self.start_ms = new_start_ms

    def read(self, start_ms: int, end_ms: int) -> bytearray:
        """Return as many of the samples between two times as the buffer holds."""
        return self._data[self._offset(start_ms) : self._offset(end_ms)]

    def wav(self, start_ms: int, end_ms: int) -> bytes:
        """Return the audio between two times as a wav file."""
        return encode.wav(self.read(start_ms, end_ms), SAMPLE_RATE)

    def _offset(self, ms: int) -> int:
        return max(0, ms - self.start_ms) * _BYTES_PER_MS


async def read_audio_field(audio_base64: str, param: str, service: Service) -> bytes:
    """Return the bytes of the event's field `param`. Raise if the pipeline takes no audio."""
    if not service.takes_audio:
        raise InvalidRequest(
            "this pipeline does not take audio input: serve one that listens, as --config voice",
            param,
        )
    return await from_base64(audio_base64, param)


def max_audio_ms(limits: Limits) -> int:
    """Return the length of the longest audio that the pipeline takes as one file."""
    by_duration = int(limits.max_media_seconds * 1000)
    by_size = (limits.max_media_bytes - _WAV_HEADER_BYTES) // _BYTES_PER_MS
    return min(by_duration, by_size)


def audio_too_long(limits: Limits, param: str) -> RealtimeError:
    """Return the error for audio that is longer than `max_audio_ms`."""
    seconds = max_audio_ms(limits) / 1000
    names = "limits.max_media_seconds, limits.max_media_bytes"
    message = f"the audio would pass {seconds:g} seconds ({names})"
    return RealtimeError("audio_too_long", message, param)
