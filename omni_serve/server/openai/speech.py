"""POST /v1/audio/speech: text read aloud word for word."""

import asyncio
import math
import os
from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from tempfile import SpooledTemporaryFile
from typing import IO, Any

from fastapi import Request

from omni_serve.audio.encode import FORMATS
from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import log
from omni_serve.server.openai.voice_fields import voice_of
from omni_serve.server.respond import EVENT_STREAM, Reply, event
from omni_serve.server.schemas import SpeechRequest
from omni_serve.server.service import Service
from omni_serve.server.sound import Sound
from omni_serve.server.warnings import Warnings
from omni_serve.types.results import Word
from omni_serve.voices.request import VoiceRequest

_PIECE_BYTES = 1 << 16
_SECONDS_PER_TOKEN = 0.05


async def create_speech(body: SpeechRequest, request: Request) -> Reply:
    """Read `input` aloud."""
    service: Service = request.app.state.service
    speech = Speech(body, await voice_of(body, service), service, request.scope["request_id"])
    if body.stream_format == "sse":
        return Reply(speech.events(), EVENT_STREAM, speech.headers)
    if body.word_timings:
        raise InvalidRequest('word_timings needs stream_format "sse"', "word_timings")
    # The headers of these two state a length, which programs that open the saved file believe.
    whole = body.response_format in ("wav", "flac") and not (body.stream or body.stream_format)
    media_type = FORMATS[body.response_format].media_type
    return Reply(speech.whole() if whole else speech.streamed(), media_type, speech.headers)


class Speech:
    def __init__(self, body: SpeechRequest, voice: VoiceRequest, service: Service, id: str) -> None:
        self._body = body
        self._omni = service.omni
        self._id = id
        self._voice = voice
        self._finish_reason = "stop"
        self.seconds, self.seed = 0.0, body.seed
        self.headers: dict[str, str] = {}
        self.warnings = Warnings(self.headers)
        self.warnings.add(body.unheeded())
        if body.lang_code and not voice.language:
            self.warnings.add(["lang_code has no effect: this model's voice sets the language"])

    async def streamed(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.encoded()) as pieces:
            async for data, _ in pieces:
                yield data

    async def whole(self) -> AsyncGenerator[bytes, None]:
        # Hours of audio go to disk.
        with SpooledTemporaryFile(max_size=4 << 20) as file:
            async for _ in self.encoded(file):
                pass
            self.headers["content-length"] = str(file.seek(0, os.SEEK_END))
            self.headers["x-omni-finish-reason"] = self._finish_reason
            file.seek(0)
            while data := await asyncio.to_thread(file.read, _PIECE_BYTES):
                yield data

    async def events(self) -> AsyncGenerator[bytes, None]:
        timed = False
        async with aclosing(self.encoded()) as pieces:
            async for data, words in pieces:
                delta: dict[str, Any] = {
                    "type": "speech.audio.delta",
                    "audio": b64encode(data).decode(),
                }
                if words and self._body.word_timings:
                    timed = True
                    delta["words"] = [
                        {
                            "word": word.text,
                            "start": round(word.start, 3),
                            "end": round(word.end, 3),
                        }
                        for word in words
                    ]
                if data or "words" in delta:
                    yield event(delta)
        if self._body.word_timings and not timed:
            self.warnings.add(["the pipeline gave no word timings"])
        yield event({"type": "speech.audio.done", **self.summary()})

    def summary(self) -> dict[str, Any]:
        taken, given = len(self._body.input), math.ceil(self.seconds / _SECONDS_PER_TOKEN)
        return {
            "usage": {"input_tokens": taken, "output_tokens": given, "total_tokens": taken + given},
            "finish_reason": self._finish_reason,
            "warnings": self.warnings.all,
        }

    async def encoded(
        self, file: IO[bytes] | None = None
    ) -> AsyncGenerator[tuple[bytes, list[Word]], None]:
        body = self._body
        with closing(
            Sound(body.response_format, body.sample_rate, file, body.volume_multiplier)
        ) as sound:
            try:
                stream = self._omni.stream(
                    body.input,
                    verbatim=True,
                    modalities=("audio",),
                    voice=self._voice,
                    seed=body.seed,
                    priority=body.priority,
                    speed=body.speed,
                    spoken_form=body.spoken_form,
                    **body.direction(),
                    request_id=self._id,
                )
                async with stream:
                    self.seed = stream.seed
                    self.headers["x-omni-seed"] = str(stream.seed)
                    async for delta in stream:
                        self.warnings.add(delta.warnings)
                        data = b"" if delta.audio is None else await sound.feed(delta.audio)
                        yield data, delta.words
            except InvalidRequest as error:
                if error.param in (None, "prompt", "messages", "text"):
                    error.param = "input"
                raise
            if stream.finish_reason == "length":
                self._finish_reason = "length"
                self.warnings.add(["the speech was cut at the model's token limit"])
            yield await sound.finish(), []
            self.seconds = sound.seconds
        if self.warnings.all:
            # Their text may quote the input.
            log.warning(
                "%s had %d warnings, finish_reason %s",
                *(self._id, len(self.warnings.all), self._finish_reason),
            )
