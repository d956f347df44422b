"""Wyoming's speech recognition: a recording arrives in chunks, and its transcript goes back."""

import io
import wave
from typing import Annotated, Literal

import msgspec
from wyoming.asr import Transcript
from wyoming.event import Event

from omni_serve.errors import InvalidRequest, Overloaded
from omni_serve.server.service import Service
from omni_serve.server.wyoming.connection import WyomingConnection, validate

MAX_FULL_RECORDINGS = 8
"""All connections together may hold this many times `limits.max_media_bytes` of audio."""
_WAV_HEADER_BYTES = 44


class _TranscribeOptions(msgspec.Struct):
    language: str | None = None
    transcript_names: list[str] | None = None
    transcript_terms: list[str] | None = None


class _PcmFormat(msgspec.Struct):
    channels: Annotated[int, msgspec.Meta(ge=1, le=8)]
    width: Literal[1, 2, 3, 4]
    rate: Annotated[int, msgspec.Meta(ge=1_000, le=384_000)]


class AsrHandler:
    """Transcribes the recordings of all connections, and bounds the audio that they hold."""

    def __init__(self, service: Service) -> None:
        self._omni = service.omni
        self._limits = service.omni.pipeline.limits
        self._bytes_by_request: dict[str, int] = {}

    async def transcribe(
        self, first_event: Event, connection: WyomingConnection, request_id: str
    ) -> None:
        """Answer one request. It begins with the optional `transcribe` event, or with its audio."""
        if not self._omni.pipeline.tasks.transcribe:
            raise InvalidRequest("this pipeline has no listener; --config voice has one")
        options = _TranscribeOptions()
        if first_event.type == "transcribe":
            options = validate(first_event.data, _TranscribeOptions, first_event.type)
        # Whisper keeps the end of a long prompt, so the names, which matter more, come last.
        prompt_words = [*(options.transcript_terms or ()), *(options.transcript_names or ())]

        reply = Transcript("")
        try:
            wav = await self._read_recording(first_event, connection, request_id)
            connection.answer_pings_meanwhile()
            if wav is not None:
                transcript = await self._omni.transcribe(
                    wav,
                    language=options.language,
                    prompt=", ".join(prompt_words),
                    request_id=request_id,
                )
                reply = Transcript(transcript.text, language=transcript.language)
        finally:
            self._bytes_by_request.pop(request_id, None)
        await connection.write(reply)

    async def _read_recording(
        self, event: Event, connection: WyomingConnection, request_id: str
    ) -> bytes | None:
        """Return the audio from `event` up to `audio-stop` as a wav file, or None if empty."""
        pcm = bytearray()
        pcm_format = None
        while event.type != "audio-stop":
            if event.type == "audio-chunk":
                chunk_format = validate(event.data, _PcmFormat, event.type)
                if pcm_format is not None and chunk_format != pcm_format:
                    raise InvalidRequest("the audio's rate, width or channels changed")
                pcm_format = chunk_format
                pcm += event.payload or b""
                self._bytes_by_request[request_id] = len(pcm)
                self._check_limits(len(pcm), pcm_format)
            event = await connection.read()
        if pcm_format is None or not pcm:
            return None

        file = io.BytesIO()
        with wave.open(file, "wb") as writer:
            writer.setnchannels(pcm_format.channels)
            writer.setsampwidth(pcm_format.width)
            writer.setframerate(pcm_format.rate)
            writer.writeframes(pcm)
        return file.getvalue()

    def _check_limits(self, num_bytes: int, pcm_format: _PcmFormat) -> None:
        max_bytes = self._limits.max_media_bytes
        if num_bytes + _WAV_HEADER_BYTES > max_bytes:
            raise InvalidRequest(f"the audio passes {max_bytes} bytes (limits.max_media_bytes)")
        max_seconds = self._limits.max_media_seconds
        bytes_per_second = pcm_format.rate * pcm_format.width * pcm_format.channels
        if num_bytes > max_seconds * bytes_per_second:
            raise InvalidRequest(f"the audio passes {max_seconds:g} s (limits.max_media_seconds)")
        if sum(self._bytes_by_request.values()) > MAX_FULL_RECORDINGS * max_bytes:
            raise Overloaded("the server holds as much audio as it may (limits.max_media_bytes)")
