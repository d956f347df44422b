"""POST /v1/audio/transcriptions and /v1/audio/translations: an audio file as text or captions."""

from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from io import IOBase
from typing import Any, Literal

import msgspec
from fastapi import Request
from pydantic import ConfigDict, Field
from starlette.types import Receive, Scope, Send

from omni_serve.client.recordings import Recording
from omni_serve.errors import InvalidRequest
from omni_serve.server.middleware import check_key, check_origin
from omni_serve.server.request_body import form_openapi, read_form
from omni_serve.server.respond import EVENT_STREAM, PipelineResponse, sse_event
from omni_serve.server.schemas import Body, IgnoredField, Languages, List
from omni_serve.server.service import Service
from omni_serve.server.warnings import Warnings
from omni_serve.text.captions import segment_captions
from omni_serve.types.results import Segment, Transcript

_LIST_FIELDS = ("timestamp_granularities", "languages", "keywords", "hotwords", "include")
_MEDIA_TYPES = {
    "json": "application/json",
    "verbose_json": "application/json",
    "text": "text/plain; charset=utf-8",
    "srt": "text/plain; charset=utf-8",
    "vtt": "text/vtt; charset=utf-8",
}


class TranscriptionRequest(Body):
    """The form of both routes."""

    # A form's values all come as text, so numbers and booleans have to be converted.
    model_config = ConfigDict(strict=False)

    file: bytes
    model: str = Field(default="", description="Any name: the server has one pipeline.")
    language: str | None = None
    languages: Languages = []
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: float = Field(default=0.0, ge=0, le=1)
    timestamp_granularities: List[Literal["segment", "word"]] = []
    stream: bool = False
    seed: int | None = None
    priority: Literal["live", "batch"] = "live"

    chunking_strategy: IgnoredField = None
    hotwords: IgnoredField = None
    include: IgnoredField = None
    keywords: IgnoredField = None
    vad_filter: IgnoredField = None


OPENAPI = form_openapi(TranscriptionRequest)


async def create_transcription(request: Request) -> PipelineResponse:
    """Transcribe `file`."""
    return await _respond(request, translate=False)


async def create_translation(request: Request) -> PipelineResponse:
    """Put what is said in `file` into English."""
    return await _respond(request, translate=True)


async def _respond(request: Request, translate: bool) -> PipelineResponse:
    service: Service = request.app.state.service
    check_key(request.headers.get("authorization", ""), service.options.api_key)
    check_origin(request.headers, service.options)
    async with AsyncExitStack() as upload:
        body, recording = await _read_request(request, service, upload)
        job = _TranscriptionJob(body, recording, service, request.scope["request_id"], translate)
        if body.stream:
            return _UploadResponse(job.events(), EVENT_STREAM, job.headers, upload.pop_all())
        media_type = _MEDIA_TYPES[body.response_format]
        return _UploadResponse(job.whole(), media_type, job.headers, upload.pop_all())


class _UploadResponse(PipelineResponse):
    """Deletes the upload once the response has been sent, or its client has left."""

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str,
        headers: dict[str, str],
        upload: AsyncExitStack,
    ) -> None:
        super().__init__(pieces, media_type, headers)
        self._upload = upload

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with self._upload:
            await super().__call__(scope, receive, send)


async def _read_request(
    request: Request, service: Service, keep_open: AsyncExitStack
) -> tuple[TranscriptionRequest, Recording]:
    limits = service.omni.pipeline.limits
    fields, _ = await read_form(request, limits, ["file"], _LIST_FIELDS, keep_open)
    recording = fields.get("file", b"")
    if isinstance(recording, IOBase):
        fields["file"] = b""  # The schema knows only bytes.
    if fields.get("chunking_strategy") == "auto":
        del fields["chunking_strategy"]  # The ASR stage does just that, so it needs no warning.
    body = TranscriptionRequest.checked(fields)
    if body.stream and body.response_format not in ("json", "text"):
        raise InvalidRequest("stream needs response_format json or text", "stream")
    if body.timestamp_granularities and body.response_format != "verbose_json":
        message = "timestamp_granularities needs response_format verbose_json"
        raise InvalidRequest(message, "timestamp_granularities")
    return body, recording


class _TranscriptionJob:
    """One request. Either `whole` or `events` runs it and yields the response's body."""

    def __init__(
        self,
        body: TranscriptionRequest,
        recording: Recording,
        service: Service,
        request_id: str,
        translate: bool,
    ) -> None:
        self.headers: dict[str, str] = {}
        self._body = body
        self._recording = recording
        self._omni = service.omni
        self._request_id = request_id
        self._translate = translate
        self._times_words = "word" in body.timestamp_granularities
        if body.response_format in ("srt", "vtt"):  # A long phrase is cut at a word's time.
            self._times_words = self._omni.times_words and not translate
        self._warnings = Warnings(self.headers)
        self._warnings.add(body.ignored_field_warnings())

    async def whole(self) -> AsyncGenerator[bytes, None]:
        transcript = Transcript.join([piece async for piece in self._pieces()])
        data = self._format(transcript)
        self.headers["content-length"] = str(len(data))
        yield data

    async def events(self) -> AsyncGenerator[bytes, None]:
        text = ""
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                for segment in piece.segments:
                    delta = segment.text if text else segment.text.lstrip()
                    text += delta
                    yield sse_event({"type": "transcript.text.delta", "delta": delta})
        warnings = self._warnings.all
        yield sse_event({"type": "transcript.text.done", "text": text, "warnings": warnings})

    async def _pieces(self) -> AsyncGenerator[Transcript, None]:
        body = self._body
        stream = self._omni.transcription(
            self._recording,
            language=body.language,
            languages=body.languages,
            prompt=body.prompt,
            words=self._times_words,
            translate=self._translate,
            temperature=body.temperature,
            seed=body.seed,
            priority=body.priority,
            request_id=self._request_id,
        )
        async with stream:
            self.headers["x-omni-seed"] = str(stream.seed)
            async for delta in stream:
                self._warnings.add(delta.warnings)
                if delta.transcript:
                    yield delta.transcript

    def _format(self, transcript: Transcript) -> bytes:
        format = self._body.response_format
        if format == "text":
            return f"{transcript.text}\n".encode()
        if format == "srt" or format == "vtt":
            return segment_captions(transcript.segments, format).encode()
        reply: dict[str, Any] = {"text": transcript.text}
        if format == "verbose_json":
            reply |= self._verbose_fields(transcript)
        reply["usage"] = {"type": "duration", "seconds": round(transcript.seconds, 3)}
        if transcript.damage:
            reply["damage"] = transcript.damage
            reply["warnings"] = self._warnings.all
        return msgspec.json.encode(reply)

    def _verbose_fields(self, transcript: Transcript) -> dict[str, Any]:
        fields: dict[str, Any]
        if self._translate:
            fields = {"task": "translate", "language": "english"}
        else:
            language = transcript.language_name or transcript.language or ""
            fields = {"task": "transcribe", "language": language}
        fields["duration"] = round(transcript.seconds, 3)
        fields["segments"] = [
            _segment_fields(index, segment) for index, segment in enumerate(transcript.segments)
        ]
        if self._times_words:
            fields["words"] = [
                {"word": word.text, "start": word.start, "end": word.end}
                for word in transcript.words
            ]
        return fields


def _segment_fields(index: int, segment: Segment) -> dict[str, Any]:
    fields = {name: value for name, value in vars(segment).items() if name != "words"}
    return {"id": index, "seek": round(segment.start * 100), **fields}
