"""The events of the input audio buffer: from appended audio to the user's turns."""

import asyncio
from typing import Protocol

import numpy as np

from omni_serve.server.realtime import microphone
from omni_serve.server.realtime.conversation import Item, Part
from omni_serve.server.realtime.events import Refused, new_id
from omni_serve.server.realtime.history import History
from omni_serve.server.realtime.items import audio_bytes, too_long
from omni_serve.server.realtime.outbox import Outbox
from omni_serve.server.realtime.partials import Partials
from omni_serve.server.realtime.settings import SemanticVad, ServerVad, Settings
from omni_serve.server.realtime.speculation import HeadStart
from omni_serve.server.realtime.turns import FRAME_MS, Mark, TurnDetector, silence_needed
from omni_serve.server.service import Service
from omni_serve.vad import smart_turn
from omni_serve.vad.silero import LiveVad

IDLE_MS = 10_000
"""Turn detection keeps this much audio without speech, for padding or a commit by the client."""
HEAD_START_MS = 60_000
"""A longer turn gets no head start: each of its pauses would have all of it transcribed again."""
REPLY_MS = 500
"""So far into a pause, the models are left to the head start."""


class Conversant(Protocol):
    """What the ears need of their session."""

    settings: Settings

    @property
    def answering(self) -> bool: ...

    def interrupt(self) -> None: ...

    def answer(self, head_start: HeadStart | None = None) -> None: ...

    def report(self, error: Exception) -> None: ...


class Ears:
    def __init__(
        self, service: Service, session: Conversant, history: History, outbox: Outbox
    ) -> None:
        self._service, self._session = service, session
        self._history, self._outbox = history, outbox
        self._longest = microphone.longest_ms(service.omni.pipeline.limits)
        self._buffer = microphone.Buffer()
        self._decoder = microphone.Decoder(session.settings.audio.input.format)
        self._detection: tuple[LiveVad, TurnDetector] | None = None
        self._item_id: str | None = None
        """Of the turn that is being spoken."""
        self._paused_at = 0
        self._head_start: HeadStart | None = None
        self._partials: Partials | None = None

    def retune(self) -> None:
        """The session's settings have changed."""
        settings = self._session.settings
        self._drop_head_start()
        if self._partials and not settings.wants_partials:
            self._partials.cancel()
        if self._decoder.format != settings.audio.input.format:
            self._decoder = microphone.Decoder(settings.audio.input.format)
        if bool(settings.vad) != bool(self._detection):
            self._detection = None
            self._end_turn()

    async def append(self, audio: str) -> None:
        data, vad = await audio_bytes(audio, "audio", self._service), self._session.settings.vad
        buffer, second = self._buffer, self._decoder.bytes_per_second
        if vad is None and buffer.end - buffer.start + 1000 * len(data) / second > self._longest:
            raise too_long(self._service, "audio")
        if vad:
            room = self._longest - FRAME_MS - vad.prefix_padding_ms
            self._detection = self._detection or (LiveVad(), TurnDetector(room, buffer.end))
            self._detection[1].longest_ms = room  # The padding may have changed.
        elif self._item_id is None:
            self._item_id = new_id("item")
        for at in range(0, len(data), second):
            likelihoods = await asyncio.to_thread(self._take, data[at : at + second])
            if vad and self._detection:
                detector, asks = self._detection[1], isinstance(vad, SemanticVad)
                for speech in likelihoods:
                    for mark in detector.step(speech, vad.threshold, vad.silence_duration_ms, asks):
                        if mark.kind == "ask" and isinstance(vad, SemanticVad):
                            detector.verdict_ms = await self._judge(mark.ms, vad)
                        else:
                            self._follow(mark, vad, latest=at + second >= len(data))
                if self._item_id is None:
                    buffer.drop_before(buffer.end - min(IDLE_MS, self._longest))
            await self._outbox.room()
        self._overhear()

    def commit(self) -> None:
        # A little under OpenAI's 100 ms, since the resampler holds some samples back.
        if (length := self._buffer.end - self._buffer.start) < 95:
            message = f"the input audio buffer has {length} ms of audio; a turn needs 100 ms"
            raise Refused("input_audio_buffer_commit_empty", message)
        self._commit(self._buffer.wav_until(self._buffer.end), None)
        self._restart()

    def clear(self) -> None:
        self._restart()
        self._decoder = microphone.Decoder(self._decoder.format)  # It may hold half a sample.
        self._outbox.put("input_audio_buffer.cleared")

    def close(self) -> None:
        self._drop_head_start()
        if self._partials:
            self._partials.cancel()

    def _drop_head_start(self) -> None:
        head_start, self._head_start = self._head_start, None
        if head_start:
            head_start.discard()

    def _take(self, data: bytes) -> list[float]:
        samples = self._decoder.feed(data)
        self._buffer.add(samples)
        return self._detection[0].feed(samples) if self._detection else []

    def _overhear(self) -> None:
        settings = self._session.settings
        quiet = self._detection[1].quiet_ms if self._detection else 0
        if self._item_id and settings.wants_partials and not 0 < quiet < REPLY_MS:
            self._partials = self._partials or Partials(self._history, self._buffer, self._item_id)
            self._partials.keep_up(settings)

    async def _judge(self, ms: int, vad: SemanticVad) -> int:
        """Later audio waits, so where a turn ends does not depend on how fast its audio comes."""
        pcm = self._buffer.between(ms - smart_turn.HEARD_MS, ms)
        finished = await self._service.turn_model.finished(np.frombuffer(pcm, "<i2"))
        text = await self._head_start.text() if self._head_start else None
        return silence_needed(vad.level, finished, text)

    def _end_turn(self) -> None:
        self.close()
        self._item_id = self._partials = None

    def _restart(self) -> None:
        self._end_turn()
        self._buffer.drop_before(self._buffer.end)
        if self._detection:
            self._detection[1].forget()

    def _follow(self, mark: Mark, vad: ServerVad | SemanticVad, latest: bool) -> None:
        """`latest`: the mark is in the last second of the audio that has come."""
        session, buffer = self._session, self._buffer
        if mark.kind == "start":
            buffer.drop_before(mark.ms - vad.prefix_padding_ms)
            self._item_id = new_id("item")
            self._outbox.put(
                "input_audio_buffer.speech_started",
                audio_start_ms=buffer.start,
                item_id=self._item_id,
            )
            if vad.interrupt_response:
                session.interrupt()
        elif mark.kind == "pause":
            self.close()  # A partial transcript must not delay the reply.
            self._paused_at = mark.ms
            worthwhile = latest and mark.ms - buffer.start <= HEAD_START_MS
            if self._service.speculates_transcripts and self._item_id and worthwhile:
                will_answer = vad.create_response and not session.answering
                self._head_start = HeadStart(
                    *(self._service, self._history, session.settings),
                    *(self._item_id, buffer.wav_until(mark.ms)),
                    answer=will_answer and self._service.speculates_replies,
                )
        elif mark.kind == "resume":
            self._drop_head_start()
        else:
            self._outbox.put(
                "input_audio_buffer.speech_stopped", audio_end_ms=mark.ms, item_id=self._item_id
            )
            wav = buffer.wav_until(self._paused_at)
            buffer.drop_before(mark.ms)
            try:
                self._commit(wav, self._head_start)
            except Refused as error:
                session.report(error)  # The rest of the appended audio is still to be heard.
            else:
                if vad.create_response:
                    session.answer(self._head_start)
                    self._head_start = None
            self._end_turn()

    def _commit(self, wav: bytes, head_start: HeadStart | None) -> None:
        history, settings = self._history, self._session.settings
        item = Item(self._item_id or new_id("item"), role="user")
        item.parts = [Part("input_audio", data=wav)]
        history.add(item, settings)
        self._outbox.put(
            "input_audio_buffer.committed",
            item_id=item.id,
            previous_item_id=history.conversation.before(item),
        )
        history.announce(item, "added", "done")
        begun = head_start.transcription() if head_start else None
        history.listen(item, settings, begun, self._partials.captions if self._partials else None)
