"""One text on the speech WebSocket. Each of its segments is spoken by a request of its own."""

import io
from base64 import b64encode
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator
from starlette.websockets import WebSocketDisconnect

from omni_serve.client.streaming_input import TEXT_CHUNK_CHARS
from omni_serve.engines.reading import model_tags_of
from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import to_api_error
from omni_serve.server.openai.speech import SpeechJob
from omni_serve.server.schemas import EmbeddedSpeechRequest, only
from omni_serve.server.service import Service
from omni_serve.server.speech.cutting import UtteranceSegment, UtteranceSplitter
from omni_serve.server.throttle import LoopThrottle
from omni_serve.types.prompt import check_piece
from omni_serve.types.results import Word
from omni_serve.voices.request import VoiceRequest

ServerMessage = dict[str, Any] | bytes
"""A JSON message, or a binary frame of audio."""
SendMessage = Callable[[ServerMessage], Awaitable[None]]

_PCM_BYTES_PER_SAMPLE = 2


class SpeechSessionConfig(EmbeddedSpeechRequest):
    """The message `session.config`: a speech request's options, and the socket's own."""

    type: Literal["session.config"]
    input: Annotated[str, only("")] = ""
    split_granularity: Literal["none", "sentence", "clause"] = "none"
    stream_audio: bool = False
    word_timestamps: bool = False

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.stream_audio and "response_format" not in self.model_fields_set:
            self.response_format = "pcm"
        if self.word_timestamps and not (self.stream_audio and self.response_format == "pcm"):
            raise ValueError("word_timestamps needs stream_audio, and the response_format pcm")
        return self


def error_message(error: Exception, request_id: str) -> ServerMessage:
    return to_api_error(error, request_id).detail().model_dump() | {"type": "error"}


class SocketUtterance:
    """The text from a first `input.text` to `input.done`, and the messages that answer it."""

    def __init__(
        self,
        config: SpeechSessionConfig,
        voice: VoiceRequest,
        service: Service,
        session_id: str,
        index: int,
        send: SendMessage,
    ) -> None:
        self.audio_seconds = 0.0
        """The duration of the audio sent so far."""
        self._config = config
        self._voice = voice
        self._service = service
        self._session_id = session_id
        self._index = index
        self._send = send
        self._limits = service.omni.pipeline.limits
        self._splitter = UtteranceSplitter(
            service.omni.voice_registry.language_of(voice.name) or "en",
            spoken_form=config.spoken_form,
            allows_plain_ipa=bool(config.allow_voice_tags),
            at_clauses=config.split_granularity == "clause",
            model_tags=model_tags_of(service.omni.pipeline.stages.values()),
        )
        self._unsplit_pieces: list[str] = []
        self._num_chars = 0
        self._num_segments = 0
        self._is_over_limit = False
        self._seed = config.seed
        """The seed of every segment. Unless the client gave one, the first segment draws it."""

    async def add(self, text: str) -> None:
        """Speak the segments that `text` completes. Past the limit, raise once and say no more."""
        if self._is_over_limit or not text:
            return
        try:
            check_piece(text, self._num_chars, self._limits)
        except InvalidRequest:
            self._is_over_limit = True
            raise
        self._num_chars += len(text)
        if self._config.split_granularity == "none":
            self._unsplit_pieces.append(text)
            return
        pace = LoopThrottle()
        for start in range(0, len(text), TEXT_CHUNK_CHARS):
            for segment in self._splitter.feed(text[start : start + TEXT_CHUNK_CHARS]):
                await self._speak(segment)
            await pace.rest()

    async def finish(self) -> None:
        """Speak the rest, and send `session.done`."""
        if not self._is_over_limit:
            whole_text = "".join(self._unsplit_pieces)
            if whole_text.strip():
                await self._speak(UtteranceSegment(whole_text, whole_text))
            pace = LoopThrottle()  # After a block that never closed, the rest may be long.
            for segment in self._splitter.feed("", last=True):
                await self._speak(segment)
                await pace.rest()
        done = {"utterance_index": self._index, "total_sentences": self._num_segments}
        await self._send({"type": "session.done", **done})

    async def _speak(self, segment: UtteranceSegment) -> None:
        """Send a segment's `audio.start`, its audio or an error, and its `audio.done`."""
        config = self._config
        request_id = f"{self._session_id}-{self._index}-{self._num_segments}"
        indices = {"utterance_index": self._index, "sentence_index": self._num_segments}
        self._num_segments += 1
        await self._send(
            {
                "type": "audio.start",
                **indices,
                "sentence_text": segment.shown.strip(),
                "format": config.response_format,
                "sample_rate": config.sample_rate,
                "channels": 1,
            }
        )

        body = config.model_copy(update={"input": segment.input, "seed": self._seed})
        speech = SpeechJob(body, self._voice, self._service, request_id, segment.parsed)
        sender = _AudioSender(config, indices, self._send)
        failed = False
        try:
            if config.stream_audio:
                await sender.send_streamed(speech)
            else:
                await sender.send_file(speech, self._limits.max_body_bytes)
        except WebSocketDisconnect:
            raise
        except Exception as error:
            failed = True
            await self._send(error_message(error, request_id))
        self._seed = speech.seed
        self.audio_seconds += speech.seconds

        await self._send(
            {
                "type": "audio.done",
                **indices,
                "total_bytes": sender.num_bytes,
                "error": failed,
                "seed": speech.seed,
                **speech.summary(),
            }
        )


class _AudioSender:
    """Sends the audio of one segment, in the form that the session asked for."""

    def __init__(
        self, config: SpeechSessionConfig, indices: dict[str, int], send: SendMessage
    ) -> None:
        self.num_bytes = 0
        self._config = config
        self._indices = indices
        self._send = send
        self._num_chunks = 0

    async def send_file(self, speech: SpeechJob, max_bytes: int) -> None:
        file = io.BytesIO()
        async with aclosing(speech.encoded(file)) as pieces:
            async for _ in pieces:
                if file.tell() > max_bytes:
                    cause = f"the audio passes {max_bytes} bytes (limits.max_body_bytes)"
                    raise InvalidRequest(f"{cause}: set stream_audio or split_granularity")
        await self._send_audio(file.getvalue())

    async def send_streamed(self, speech: SpeechJob) -> None:
        words: list[Word] = []
        async with aclosing(speech.encoded()) as pieces:
            async for audio, new_words in pieces:
                if self._config.word_timestamps:
                    words += new_words
                if audio:
                    await self._send_audio(audio)
        if self._config.word_timestamps:
            await self._send(self._chunk_message(b"", [_timestamp(word) for word in words]))

    async def _send_audio(self, audio: bytes) -> None:
        if self._config.word_timestamps:
            await self._send(self._chunk_message(audio, None))
        else:
            await self._send(audio)
        self.num_bytes += len(audio)
        self._num_chunks += 1

    def _chunk_message(
        self, pcm: bytes, timestamps: list[dict[str, str | int]] | None
    ) -> ServerMessage:
        bytes_per_second = _PCM_BYTES_PER_SAMPLE * self._config.sample_rate
        return {
            "type": "audio.chunk",
            **self._indices,
            "chunk_id": self._num_chunks,
            "chunk_start_ms": round(1000 * self.num_bytes / bytes_per_second),
            "chunk_end_ms": round(1000 * (self.num_bytes + len(pcm)) / bytes_per_second),
            "sample_rate": self._config.sample_rate,
            "audio_b64": b64encode(pcm).decode(),
            "timestamps": timestamps,
        }


def _timestamp(word: Word) -> dict[str, str | int]:
    return {
        "word": word.text,
        "start_ms": round(word.start * 1000),
        "end_ms": round(word.end * 1000),
    }
