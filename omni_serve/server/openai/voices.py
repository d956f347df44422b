"""/v1/audio/voices. A reply has the keys of both OpenAI's and vLLM-Omni's, where they differ."""

import time
from typing import Annotated, Any, Literal

from fastapi import Request
from pydantic import ConfigDict, Field
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from omni_serve.errors import InvalidRequest
from omni_serve.server.errors import Failure
from omni_serve.server.form import openapi, read_form
from omni_serve.server.middleware import check_key, check_origin
from omni_serve.server.schemas import Body
from omni_serve.server.service import Service
from omni_serve.voices.entry import Kind, VoiceMetadata
from omni_serve.voices.request import Words
from omni_serve.voices.store import StoredVoice

_TYPES: dict[Kind, str] = {
    "recording": "audio_sample",
    "description": "prompt",
    "embedding": "voice_file",
    "alias": "voice",
}
"""The field that gives each kind of voice, which is also its `type`."""
_Short = Annotated[str, Field(max_length=512)]


class NewVoice(Body):
    """A form, whose values all come as text."""

    model_config = ConfigDict(strict=False)

    name: str
    type: Literal["audio_sample", "prompt", "voice_file", "voice"] | None = None
    audio_sample: bytes | None = None
    consent: _Short | None = Field(default=None, description="Any text. A recording needs it.")
    ref_text: Words | None = None
    prompt: Words | None = Field(default=None, description="The voice, in words.")
    voice_file: bytes | None = Field(default=None, description="A Kokoro .bin file.")
    voice: _Short | None = Field(default=None, description="A blend, or voice_file's language.")
    speaker_description: Words | None = Field(default=None, description="A note for people.")
    model: str = Field(default="", description="Any name: the server has one pipeline.")

    def kind(self) -> Kind:
        given = [kind for kind, field in _TYPES.items() if getattr(self, field) not in (None, "")]
        if len(given) != 1 and given != ["embedding", "alias"]:
            message = f"give exactly one of {', '.join(_TYPES.values())}"
            raise InvalidRequest(message, self.type or "audio_sample")
        kind = given[0]
        if self.type not in (None, _TYPES[kind]):
            raise InvalidRequest(f"type {self.type} needs the field {self.type}", "type")
        if kind == "recording" and not (self.consent or "").strip():
            message = "consent is missing: give any text that says the speaker has agreed"
            raise InvalidRequest(message, "consent")
        if kind != "recording" and self.ref_text:
            raise InvalidRequest("ref_text goes with audio_sample", "ref_text")
        return kind


OPENAPI = openapi(NewVoice)


async def list_voices(request: Request) -> dict[str, Any]:
    """The names that a request may give as its `voice`."""
    service: Service = request.app.state.service
    omni = service.omni
    names = {"voices": [{"id": name, "name": name} for name in omni.voices]}
    try:
        check_key(request.headers.get("authorization", ""), service.options.api_key)
    except HTTPException:
        return names  # these have always been open; what people said in a recording is not
    uploaded = [_details(stored) for stored in omni.library.stored]
    return names | ({"uploaded_voices": uploaded} if omni.pipeline.voices_dir else {})


async def create_voice(request: Request) -> JSONResponse:
    """Store a voice, in place of any that has its name."""
    omni = _allowed(request).omni
    files = ["audio_sample", "voice_file"]
    fields, media_type = await read_form(request, omni.pipeline.limits, files)
    body = NewVoice.checked(fields)
    facts = VoiceMetadata(
        kind=body.kind(),
        created_at=int(time.time()),
        mime_type=media_type and media_type[:100],
        **body.model_dump(exclude={"type", "model", *files}),
    )
    data = body.voice_file if body.audio_sample is None else body.audio_sample
    try:
        details = _details(await omni.library.add(facts, data))
    except InvalidRequest as error:
        if error.param in ("voice", "ref_audio", "instructions"):
            error.param = _TYPES[facts.kind]
        raise
    keys = details.keys() & {"name", "type", "created_at", "prompt"}
    shared = {key: details[key] for key in sorted(keys)}
    openai = {"id": facts.name, "object": "audio.voice", **shared}
    return JSONResponse(openai | {"success": True, "voice": details})


async def delete_voice(name: str, request: Request) -> JSONResponse:
    """Requests that are speaking with it finish."""
    stored = await _allowed(request).omni.library.delete(name)
    if stored is None:
        failure = Failure(404, f"there is no stored voice {name[:100]!r}", "name")
        return JSONResponse(failure.body() | {"success": False}, failure.status)
    name = stored.facts.name
    openai = {"id": name, "object": "audio.voice.deleted", "deleted": True}
    return JSONResponse(openai | {"success": True, "message": f"The voice {name!r} is deleted"})


def _allowed(request: Request) -> Service:
    service: Service = request.app.state.service
    check_key(request.headers.get("authorization", ""), service.options.api_key)
    check_origin(request.headers, service.options)
    service.omni.library.store()
    return service


def _details(stored: StoredVoice) -> dict[str, Any]:
    facts = stored.facts
    always = ("name", "consent", "created_at", "mime_type", "file_size")
    # A plain file's `voice` is its path.
    optional = ["ref_text", "speaker_description", "prompt", *["voice"] * stored.uploaded]
    keys = [*always, *(key for key in optional if getattr(facts, key))]
    return {key: getattr(facts, key) for key in keys} | {"type": _TYPES[facts.kind]}
