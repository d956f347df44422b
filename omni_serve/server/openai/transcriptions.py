"""POST /v1/audio/transcriptions and /v1/audio/translations: an audio file as text or captions."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Request

from omni_serve.errors import InvalidRequest
from omni_serve.server.form import openapi, read_form
from omni_serve.server.middleware import check_key, check_origin
from omni_serve.server.respond import EVENT_STREAM, Reply, event
from omni_serve.server.schemas import TranscriptionRequest
from omni_serve.server.service import Service
from omni_serve.server.warnings import Warnings
from omni_serve.text.captions import segment_captions
from omni_serve.types.results import Segment, Transcript

OPENAPI = openapi(TranscriptionRequest)
_LISTS = ("timestamp_granularities", "languages", "keywords", "hotwords", "include")
_MEDIA_TYPES = {
    "json": "application/json",
    "verbose_json": "application/json",
    "text": "text/plain; charset=utf-8",
    "srt": "text/plain; charset=utf-8",
    "vtt": "text/vtt; charset=utf-8",
}


async def create_transcription(request: Request) -> Reply:
    """Transcribe `file`."""
    return await _reply(request, translate=False)


async def create_translation(request: Request) -> Reply:
    """Put what is said in `file` into English."""
    return await _reply(request, translate=True)


async def _reply(request: Request, translate: bool) -> Reply:
    service: Service = request.app.state.service
    check_key(request.headers.get("authorization", ""), service.options.api_key)
    check_origin(request.headers, service.options)
    limits = service.omni.pipeline.limits
    fields, _ = await read_form(request, limits, ["file"], _LISTS)
    if fields.get("chunking_strategy") == "auto":  # It is what the listener does.
        del fields["chunking_strategy"]
    body = TranscriptionRequest.checked(fields)
    job = _Transcription(body, service, request.scope["request_id"], translate)
    if body.stream:
        return Reply(job.events(), EVENT_STREAM, job.headers)
    return Reply(job.whole(), _MEDIA_TYPES[body.response_format], job.headers)


class _Transcription:
    def __init__(
        self, body: TranscriptionRequest, service: Service, id: str, translate: bool
    ) -> None:
        if body.stream and body.response_format not in ("json", "text"):
            raise InvalidRequest("stream needs response_format json or text", "stream")
        if body.timestamp_granularities and body.response_format != "verbose_json":
            message = "timestamp_granularities needs response_format verbose_json"
            raise InvalidRequest(message, "timestamp_granularities")
        self._body, self._omni, self._id = body, service.omni, id
        self._translate, self._words = translate, "word" in body.timestamp_granularities
        self.headers: dict[str, str] = {}
        self._warnings = Warnings(self.headers)
        self._warnings.add(body.unheeded())

    async def whole(self) -> AsyncGenerator[bytes, None]:
        heard = Transcript.join([piece async for piece in self._pieces()])
        match self._body.response_format:
            case "text":
                data = f"{heard.text}\n".encode()
            case "srt" | "vtt" as format:
                data = segment_captions(heard.segments, format).encode()
            case format:
                usage = {"type": "duration", "seconds": round(heard.seconds, 3)}
                details = self._details(heard) if format == "verbose_json" else {}
                data = msgspec.json.encode({"text": heard.text, **details, "usage": usage})
        self.headers["content-length"] = str(len(data))
        yield data

    async def events(self) -> AsyncGenerator[bytes, None]:
        text = ""
        async with aclosing(self._pieces()) as pieces:
            async for piece in pieces:
                for segment in piece.segments:
                    delta = segment.text if text else segment.text.lstrip()
                    text += delta
                    yield event({"type": "transcript.text.delta", "delta": delta})
        yield event({"type": "transcript.text.done", "text": text, "warnings": self._warnings.all})

    async def _pieces(self) -> AsyncGenerator[Transcript, None]:
        body = self._body
        async with self._omni.transcription(
            body.file,
            language=body.language,
            languages=body.languages,
            prompt=body.prompt,
            words=self._words,
            translate=self._translate,
            temperature=body.temperature,
            seed=body.seed,
            priority=body.priority,
            request_id=self._id,
        ) as stream:
            self.headers["x-omni-seed"] = str(stream.seed)
            async for delta in stream:
                self._warnings.add(delta.warnings)
                if delta.transcript:
                    yield delta.transcript

    def _details(self, heard: Transcript) -> dict[str, Any]:
        spoken = heard.language_name or heard.language or ""
        words = [{"word": w.text, "start": w.start, "end": w.end} for w in heard.words]
        return {
            "task": "translate" if self._translate else "transcribe",
            "language": "english" if self._translate else spoken,
            "duration": round(heard.seconds, 3),
            "segments": [_segment(number, each) for number, each in enumerate(heard.segments)],
            **({"words": words} if self._words else {}),
        }


def _segment(number: int, segment: Segment) -> dict[str, Any]:
    fields = {name: value for name, value in vars(segment).items() if name != "words"}
    return {"id": number, "seek": round(segment.start * 100), **fields}
