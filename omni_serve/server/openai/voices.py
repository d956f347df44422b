"""The routes under /v1/audio/voices. A reply has the keys of both OpenAI's and vLLM-Omni's."""

import time
from typing import Annotated, Literal

from fastapi import Request
from pydantic import ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import ApiError
from omni_serve.server.middleware import check_key, check_origin
from omni_serve.server.request_body import form_openapi, read_form
from omni_serve.server.schemas import Body
from omni_serve.server.service import Service
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceText
from omni_serve.voices.store import StoredVoice, VoiceExists, VoiceKind, VoiceMetadata

_FIELD_OF_KIND: dict[VoiceKind, str] = {
    "recording": "audio_sample",
    "description": "prompt",
    "embedding": "voice_file",
    "alias": "voice",
}
"""The form field that gives each kind of voice. Its name is also the voice's `type`."""
_FILE_FIELDS = ["audio_sample", "voice_file"]
_ShortText = Annotated[str, Field(max_length=512)]


class NewVoice(Body):
    """The form that uploads a voice."""

    model_config = ConfigDict(strict=False)  # A form's values all come as text.

    name: str
    type: Literal["audio_sample", "prompt", "voice_file", "voice"] | None = None
    audio_sample: bytes | None = None
    consent: _ShortText | None = Field(default=None, description="Any text. A recording needs it.")
    ref_text: VoiceText | None = None
    prompt: VoiceText | None = Field(default=None, description="The voice, in words.")
    voice_file: bytes | None = Field(default=None, description="A Kokoro .bin file.")
    voice: _ShortText | None = Field(default=None, description="A blend, or voice_file's language.")
    speaker_description: VoiceText | None = Field(default=None, description="A note for people.")
    overwrite: bool = Field(default=False, description="Replace a stored voice of this name.")
    model: str = Field(default="", description="Any name: the server has one pipeline.")
    draft: SkipJsonSchema[bool] = False
    """The playground's own field, which is not public: only `confirm_draft` stores the voice."""

    def kind(self) -> VoiceKind:
        """The kind of voice that the form gives. Raises InvalidRequest if its fields disagree."""
        given = [k for k, field in _FIELD_OF_KIND.items() if getattr(self, field) not in (None, "")]
        # Beside a voice_file, `voice` only chooses the language.
        if len(given) != 1 and given != ["embedding", "alias"]:
            message = f"give exactly one of {', '.join(_FIELD_OF_KIND.values())}"
            raise InvalidRequest(message, self.type or "audio_sample")
        kind = given[0]
        if self.type not in (None, _FIELD_OF_KIND[kind]):
            raise InvalidRequest(f"type {self.type} needs the field {self.type}", "type")
        if kind == "recording" and not (self.consent or "").strip():
            message = "consent is missing: give any text that says the speaker has agreed"
            raise InvalidRequest(message, "consent")
        if kind != "recording" and self.ref_text:
            raise InvalidRequest("ref_text goes with audio_sample", "ref_text")
        return kind


OPENAPI = form_openapi(NewVoice)


async def list_voices(request: Request) -> JSONResponse:
    """List the names that a request may give as its `voice`. Stored voices need the API key."""
    service: Service = request.app.state.service
    registry = service.omni.voice_registry
    try:
        check_key(request.headers.get("authorization", ""), service.options.api_key)
    except HTTPException:
        # A stored voice's name is often a person's. The pipeline's own names are no secret.
        return JSONResponse({"voices": _listing(registry, registry.presets)})
    voices = _listing(registry, registry.names)
    if registry.store is None:
        return JSONResponse({"voices": voices})
    uploaded = [_details(stored) for stored in registry.stored]
    return JSONResponse({"voices": voices, "uploaded_voices": uploaded})


async def create_voice(request: Request) -> JSONResponse:
    """Store a voice. A name that is taken, in any letter case, gets 409 without `overwrite`."""
    omni = _authorize_change(request).omni
    fields, media_type = await read_form(request, omni.pipeline.limits, _FILE_FIELDS)
    form = NewVoice.checked(fields)
    metadata = VoiceMetadata(
        name=form.name,
        kind=form.kind(),
        created_at=int(time.time()),
        consent=form.consent,
        ref_text=form.ref_text,
        prompt=form.prompt,
        voice=form.voice,
        speaker_description=form.speaker_description,
        mime_type=media_type and media_type[:100],
    )
    data = form.voice_file if form.audio_sample is None else form.audio_sample
    try:
        checked = await omni.voice_uploads.check(metadata, data, overwrite=form.overwrite)
        if form.draft:
            return JSONResponse({"draft": omni.voice_uploads.hold_draft(checked)})
        stored = await omni.voice_uploads.put(checked)
    except VoiceExists as error:
        # OpenAI's SDKs would otherwise send the recording twice more.
        return ApiError(409, str(error), error.param, {"x-should-retry": "false"}).response()
    except InvalidRequest as error:
        if error.param in ("voice", "ref_audio", "instructions"):  # a speech request's fields
            error.param = _FIELD_OF_KIND[metadata.kind]
        raise

    details = _details(stored)
    reply: dict[str, object] = {"id": metadata.name, "object": "audio.voice"}
    for key in ("created_at", "name", "prompt", "type"):
        if key in details:
            reply[key] = details[key]
    return JSONResponse(reply | {"success": True, "voice": details})


async def confirm_draft(draft_id: str, request: Request) -> JSONResponse:
    """Store the voice that the playground has uploaded as a draft."""
    uploads = _authorize_change(request).omni.voice_uploads
    checked = uploads.take_draft(draft_id)
    if checked is None:
        raise HTTPException(404, "the server no longer holds the recording; save it again")
    stored = await uploads.put(checked)
    return JSONResponse({"name": stored.metadata.name})


async def delete_voice(name: str, request: Request) -> JSONResponse:
    """Delete a stored voice. Requests that are speaking with it go on to their end."""
    stored = await _authorize_change(request).omni.voice_uploads.delete(name)
    if stored is None:
        failure = ApiError(404, f"there is no stored voice {name[:100]!r}", "name")
        return JSONResponse(failure.body() | {"success": False}, failure.status)
    name = stored.metadata.name
    reply = {"id": name, "object": "audio.voice.deleted", "deleted": True}
    return JSONResponse(reply | {"success": True, "message": f"The voice {name!r} is deleted"})


def _authorize_change(request: Request) -> Service:
    """Refuse, before its body is read, a request that may not or cannot change the store."""
    service: Service = request.app.state.service
    check_key(request.headers.get("authorization", ""), service.options.api_key)
    check_origin(request.headers, service.options)
    service.omni.voice_uploads.require_store()
    return service


def _listing(registry: VoiceRegistry, names: list[str]) -> list[dict[str, str | None]]:
    return [{"id": name, "name": name, "language": registry.language_of(name)} for name in names]


def _details(stored: StoredVoice) -> dict[str, object]:
    metadata = stored.metadata
    details: dict[str, object] = {
        "name": metadata.name,
        "consent": metadata.consent,
        "created_at": metadata.created_at,
        "mime_type": metadata.mime_type,
        "file_size": metadata.file_size,
        "type": _FIELD_OF_KIND[metadata.kind],
    }
    texts = {
        "ref_text": metadata.ref_text,
        "speaker_description": metadata.speaker_description,
        "prompt": metadata.prompt,
    }
    if stored.uploaded:  # The `voice` of a plain file is its path on the server.
        texts["voice"] = metadata.voice
    return details | {key: text for key, text in texts.items() if text}
