"""From the fields that say who speaks to a voice, for every route that reads text aloud."""

from typing import Any

from omni_serve.errors import InvalidRequest
from omni_serve.server.media import Media
from omni_serve.server.schemas import VoiceFields
from omni_serve.server.service import Service
from omni_serve.voices.request import VoiceRequest, parse

_PLACEHOLDERS = "alloy ash ballad cedar coral default echo fable marin nova onyx sage shimmer verse"
"""OpenAI's SDK insists on a `voice`, so clients send one of these beside what really gives it."""
_LANG_CODES = {
    "a": ("american english", "english"),
    "b": ("british english", "english"),
    "e": ("spanish",),
    "f": ("french",),
    "h": ("hindi",),
    "i": ("italian",),
    "j": ("japanese",),
    "p": ("portuguese",),
    "z": ("chinese",),
}
"""Kokoro-FastAPI's letters, each with its names from the most exact on."""


async def voice_of(body: VoiceFields, service: Service) -> VoiceRequest:
    """The `voice` of `AsyncOmni.stream`. It fetches any `ref_audio`, so use it again if you can."""
    omni = service.omni
    if "audio" not in omni.outputs:
        raise InvalidRequest("this server's pipeline makes no audio", "model")
    fields: dict[str, Any] = body.model_dump(
        include=set(VoiceRequest.model_fields) - {"instructions"}
    )
    designed = body.task_type == "VoiceDesign"
    placeholder = body.voice in _PLACEHOLDERS.split() and body.voice not in omni.voices
    described = (
        body.instructions and placeholder and omni.library.takes_instructions(VoiceRequest())
    )
    # With VoiceDesign, the name of a stored description still counts.
    needless = (
        body.ref_audio is not None or described or (designed and body.voice not in omni.voices)
    )
    fields["name"] = None if needless else service.voice(body.voice, "voice")
    if body.ref_audio is not None:
        media = Media(service.options, omni.pipeline.limits)
        fields["ref_audio"] = await media.from_url(body.ref_audio, "ref_audio")
    if body.lang_code:
        if (body.language or "auto").lower() != "auto":
            raise InvalidRequest("give language or lang_code, not both", "lang_code")
        fields["language"] = _language(body.lang_code, omni.library.languages(parse(fields)))
    spec = parse(fields)
    # OpenAI's clients send `instructions` to any model.
    if body.instructions and (designed or omni.library.takes_instructions(spec)):
        return parse(fields | {"instructions": body.instructions})
    return spec


def _language(code: str, taken: tuple[str, ...]) -> str | None:
    """None for a model that takes none, because its voices each speak one."""
    known = {c: name for c, names in _LANG_CODES.items() for name in names[::-1] if name in taken}
    if (code := code.lower()) not in (letters := known or _LANG_CODES):
        raise InvalidRequest(f"lang_code must be one of {', '.join(letters)}", "lang_code")
    return known.get(code)
