"""Makes a `VoiceRequest` of an HTTP body's fields, for every route that reads text aloud."""

from omni_serve.errors import InvalidRequest
from omni_serve.server.media import MediaLoader
from omni_serve.server.schemas import VoiceFields
from omni_serve.server.service import Service
from omni_serve.types.voice import OPENAI_VOICES
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest, parse_voice

_PLACEHOLDER_VOICES = (*OPENAI_VOICES, "default")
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
"""The values of Kokoro-FastAPI's `lang_code`, each with its languages, the most exact first."""


async def voice_request_of(body: VoiceFields, service: Service) -> VoiceRequest:
    """Return the `voice` for `AsyncOmni.stream`. This fetches any `ref_audio`, so call it once."""
    omni = service.omni
    registry = omni.voice_registry
    if "audio" not in omni.outputs:
        raise InvalidRequest("this server's pipeline makes no audio", "model")

    fields = body.model_dump(include=set(VoiceRequest.model_fields) - {"instructions"})
    if not _name_is_placeholder(body, registry):
        fields["name"] = service.voice(body.voice, "voice")
    if body.ref_audio is not None:
        media = MediaLoader(service.options, omni.pipeline.limits)
        fields["ref_audio"] = await media.from_url(body.ref_audio, "ref_audio")
    request = parse_voice(fields)

    if body.lang_code:
        if request.explicit_language:
            raise InvalidRequest("give language or lang_code, not both", "lang_code")
        fields["language"] = _language_of_code(body.lang_code, registry.languages(request))
    # OpenAI's clients send `instructions` to any model, so one that takes none does not get them.
    if body.instructions and (request.designs_voice or registry.takes_instructions(request)):
        fields["instructions"] = body.instructions
    return parse_voice(fields)


def _name_is_placeholder(body: VoiceFields, registry: VoiceRegistry) -> bool:
    """Whether a recording or a description gives the voice, and `voice` only had to be filled."""
    if body.ref_audio is not None:
        return True
    if body.task_type == "VoiceDesign":  # The name of a stored description still counts.
        return body.voice not in registry.names
    if body.instructions and body.voice in _PLACEHOLDER_VOICES:
        return body.voice not in registry.names and registry.takes_instructions(VoiceRequest())
    return False


def _language_of_code(code: str, model_languages: tuple[str, ...]) -> str | None:
    """The model's name for a `lang_code`. None if it takes none, as each voice has its own."""
    language_by_code: dict[str, str] = {}
    for letter, languages in _LANG_CODES.items():
        for language in languages:
            if language in model_languages:
                language_by_code.setdefault(letter, language)
    valid_codes = list(language_by_code or _LANG_CODES)
    if code.lower() not in valid_codes:
        raise InvalidRequest(f"lang_code must be one of {', '.join(valid_codes)}", "lang_code")
    return language_by_code.get(code.lower())
