"""POST /v1/audio/speech: text read aloud word for word."""

import math
import os
from base64 import b64encode
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import IO, Any

from fastapi import Request

from omni_serve.audio.encode import FORMATS
from omni_serve.client.stream import Stream
from omni_serve.errors import InvalidRequest
from omni_serve.server.encoding import (
    AsyncEncoder,
    encode_stream,
    read_pieces,
    spooled_file,
    word_to_json,
)
from omni_serve.server.openai.voice_fields import voice_request_of
from omni_serve.server.request_log import log
from omni_serve.server.respond import EVENT_STREAM, PipelineResponse, sse_event
from omni_serve.server.schemas import SpeechRequest
from omni_serve.server.service import Service
from omni_serve.server.warnings import Warnings
from omni_serve.text.spans import ParsedText
from omni_serve.types.results import SPEECH_CUT_WARNING, Word
from omni_serve.voices.request import VoiceRequest

_SECONDS_PER_TOKEN = 0.05
"""How much audio counts as one output token in `usage`."""


async def create_speech(body: SpeechRequest, request: Request) -> PipelineResponse:
    """Read `input` aloud."""
    service: Service = request.app.state.service
    voice = await voice_request_of(body, service)
    speech = SpeechJob(body, voice, service, request.scope["request_id"])
    if body.stream_format == "sse":
        return PipelineResponse(speech.events(), EVENT_STREAM, speech.headers)
    if body.word_timings:
        raise InvalidRequest('word_timings needs stream_format "sse"', "word_timings")

    media_type = FORMATS[body.response_format].media_type
    # The headers of these two formats state a length, which programs that open the file believe.
    states_length = body.response_format in ("wav", "flac")
    if states_length and not (body.stream or body.stream_format):
        return PipelineResponse(speech.whole(), media_type, speech.headers)
    return PipelineResponse(speech.streamed(), media_type, speech.headers)


class SpeechJob:
    """One speech request, on its own route, in a batch or on the speech WebSocket.

    `encoded` runs it. `streamed`, `whole` and `events` are its three forms as an HTTP body.
    """

    def __init__(
        self,
        body: SpeechRequest,
        voice: VoiceRequest,
        service: Service,
        request_id: str,
        parsed: ParsedText | None = None,
    ) -> None:
        """`parsed` holds the spans of `body.input`, if the caller has parsed it already."""
        self.seed = body.seed
        """The seed that was asked for, or once the request has started, the one that it uses."""
        self.seconds = 0.0
        """The duration of the audio, once it is complete."""
        self.headers: dict[str, str] = {}
        self.warnings = Warnings(self.headers)
        self._body = body
        self._parsed = parsed
        self._voice = voice
        self._omni = service.omni
        self._request_id = request_id
        self._finish_reason = "stop"

        self.warnings.add(body.ignored_field_warnings())
        if body.lang_code and not voice.language:
            self.warnings.add(["lang_code has no effect: this model's voice sets the language"])

    async def streamed(self) -> AsyncGenerator[bytes, None]:
        """Yield the audio as it is made."""
        async with aclosing(self.encoded()) as pieces:
            async for audio, _ in pieces:
                yield audio

    async def whole(self) -> AsyncGenerator[bytes, None]:
        """Yield the audio file once it is complete, with its true length in its header."""
        with spooled_file() as file:
            await self.write_to(file)
            self.headers["content-length"] = str(file.seek(0, os.SEEK_END))
            self.headers["x-omni-finish-reason"] = self._finish_reason
            async for piece in read_pieces(file):
                yield piece

    async def events(self) -> AsyncGenerator[bytes, None]:
        """Yield `speech.audio.delta` events and then `speech.audio.done`."""
        sent_words = False
        async with aclosing(self.encoded()) as pieces:
            async for audio, words in pieces:
                event: dict[str, Any] = {
                    "type": "speech.audio.delta",
                    "audio": b64encode(audio).decode(),
                }
                if words and self._body.word_timings:
                    event["words"] = [word_to_json(word) for word in words]
                    sent_words = True
                if audio or "words" in event:
                    yield sse_event(event)
        if self._body.word_timings and not sent_words:
            self.warnings.add(["the pipeline gave no word timings"])
        yield sse_event({"type": "speech.audio.done", **self.summary()})

    async def write_to(self, file: IO[bytes]) -> None:
        """Run the request, and write its audio to a seekable file."""
        async for _ in self.encoded(file):
            pass

    def summary(self) -> dict[str, Any]:
        """Return the usage, the finish reason and the warnings of the finished request."""
        input_tokens = len(self._body.input)
        output_tokens = math.ceil(self.seconds / _SECONDS_PER_TOKEN)
        usage = {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        }
        return {"usage": usage, "finish_reason": self._finish_reason, "warnings": self.warnings.all}

    async def encoded(
        self, file: IO[bytes] | None = None
    ) -> AsyncGenerator[tuple[bytes, list[Word]], None]:
        """Run the request, and yield pieces of encoded audio, each with its timed words.

        With a `file`, the audio goes there and the pieces are empty.
        """
        body = self._body
        encoder = AsyncEncoder(body.response_format, body.sample_rate, file, body.volume_multiplier)
        try:
            stream = self._start()
            self.seed = stream.seed
            self.headers["x-omni-seed"] = str(stream.seed)
            async with aclosing(encode_stream(stream, encoder, self.warnings)) as encoded_deltas:
                async for encoded in encoded_deltas:
                    if encoded.last and stream.finish_reason == "length":
                        self._finish_reason = "length"
                        self.warnings.add([SPEECH_CUT_WARNING])
                    yield encoded.audio, encoded.delta.words
        except InvalidRequest as error:
            if error.param in (None, "prompt", "messages", "text"):
                error.param = "input"
            raise
        self.seconds = encoder.seconds
        log_warning_count(self._request_id, self.warnings, self._finish_reason)

    def _start(self) -> Stream:
        body = self._body
        return self._omni.stream(
            body.input,
            parsed=self._parsed,
            verbatim=True,
            modalities=("audio",),
            voice=self._voice,
            seed=body.seed,
            talker_sampling=body.talker_sampling.sampling_overrides(),
            priority=body.priority,
            speed=body.speed,
            spoken_form=body.spoken_form,
            request_id=self._request_id,
            **body.reading_arguments(),
        )


def log_warning_count(request_id: str, warnings: Warnings, finish_reason: str | None) -> None:
    """Log that speech had warnings or ended early. The warnings' text may quote the input."""
    if warnings.all or finish_reason != "stop":
        count = len(warnings.all)
        log.warning("%s had %d warnings, finish_reason %s", request_id, count, finish_reason)
