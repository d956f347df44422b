"""One text on the speech WebSocket, cut into segments. Each is a request of its own."""

import io
from base64 import b64encode
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.websockets import WebSocketDisconnect

from omni_serve.client.writing import TEXT_CHUNK_CHARS
from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import explain
from omni_serve.server.openai.speech import Speech
from omni_serve.server.pace import Pace
from omni_serve.server.service import Service
from omni_serve.server.speech.bodies import Config
from omni_serve.server.speech.cutting import UtteranceSegment, UtteranceSplitter
from omni_serve.types.prompt import check_piece
from omni_serve.voices.request import VoiceRequest

Send = Callable[[dict[str, Any] | bytes], Awaitable[None]]


def error_message(error: Exception, id: str) -> dict[str, Any]:
    return {**explain(error, id).body()["error"], "type": "error"}


class Utterance:
    def __init__(
        self, config: Config, voice: VoiceRequest, service: Service, id: str, index: int, send: Send
    ) -> None:
        self._config, self._voice, self._service, self._send = config, voice, service, send
        self._id, self._index, self._limits = id, index, service.omni.pipeline.limits
        language = service.omni.library.language_of(voice.name) or "en"
        self._cutter = UtteranceSplitter(config, language)
        self._kept: list[str] = []
        self._chars = self._segments = 0
        self._refused = False
        self._seed = config.seed
        self.seconds = 0.0
        """Of the audio sent so far."""

    async def add(self, text: str) -> None:
        """Past the limit it raises once, and nothing more of it is spoken."""
        if self._refused:
            return
        try:
            check_piece(text, self._chars, self._limits)
        except InvalidRequest:
            self._refused = True
            raise
        self._chars += len(text)
        if self._config.split_granularity == "none":
            self._kept += [text] if text else []
            return
        pace = Pace()
        for at in range(0, len(text), TEXT_CHUNK_CHARS):
            for part in self._cutter.feed(text[at : at + TEXT_CHUNK_CHARS]):
                await self._say(part)
            await pace.rest()

    async def finish(self) -> None:
        if not self._refused:
            if (whole := "".join(self._kept)).strip():
                await self._say(UtteranceSegment(whole, whole))
            for part in self._cutter.feed("", last=True):
                await self._say(part)
        done = {"utterance_index": self._index, "total_sentences": self._segments}
        await self._send({"type": "session.done", **done})

    async def _say(self, part: UtteranceSegment) -> None:
        config, id = self._config, f"{self._id}-{self._index}-{self._segments}"
        where = {"utterance_index": self._index, "sentence_index": self._segments}
        self._segments += 1
        start = {"sentence_text": part.shown.strip(), "format": config.response_format}
        form = {"sample_rate": config.sample_rate, "channels": 1}
        await self._send({"type": "audio.start", **where, **start, **form})
        body = config.model_copy(update={"input": part.input, "seed": self._seed})
        speech, size, failed = Speech(body, self._voice, self._service, id), 0, False
        try:
            async with aclosing(self._frames(speech, where)) as frames:
                async for frame, length in frames:
                    size += length
                    await self._send(frame)
        except WebSocketDisconnect:
            raise
        except Exception as error:
            failed = True
            await self._send(error_message(error, id))
        self._seed, self.seconds = speech.seed, self.seconds + speech.seconds
        done = {"total_bytes": size, "error": failed, "seed": speech.seed, **speech.summary()}
        await self._send({"type": "audio.done", **where, **done})

    async def _frames(
        self, speech: Speech, where: dict[str, int]
    ) -> AsyncGenerator[tuple[dict[str, Any] | bytes, int], None]:
        """Each message, and the bytes of audio in it."""
        config, most = self._config, self._limits.max_body_bytes
        file = None if config.stream_audio else io.BytesIO()
        words, sent, number = [], 0, 0

        def chunk(data: bytes, timestamps: Any) -> dict[str, Any]:
            start, end = (round(500 * n / config.sample_rate) for n in (sent, sent + len(data)))
            return {
                "type": "audio.chunk",
                **where,
                "chunk_id": number,
                "chunk_start_ms": start,
                "chunk_end_ms": end,
                "sample_rate": config.sample_rate,
                "audio_b64": b64encode(data).decode(),
                "timestamps": timestamps,
            }

        async with aclosing(speech.encoded(file)) as pieces:
            async for data, heard in pieces:
                words += heard if config.word_timestamps else []
                if data:
                    yield chunk(data, None) if config.word_timestamps else data, len(data)
                    sent, number = sent + len(data), number + 1
                if file and file.tell() > most:
                    cause = f"the audio passes {most} bytes (limits.max_body_bytes)"
                    raise InvalidRequest(f"{cause}: set stream_audio or split_granularity")
        if file:
            yield (whole := file.getvalue()), len(whole)
        if config.word_timestamps:
            times = [
                {"word": w.text, "start_ms": round(w.start * 1000), "end_ms": round(w.end * 1000)}
                for w in words
            ]
            yield chunk(b"", times), 0
