"""From the fields that say who speaks to a voice, for every route that reads text aloud."""

from typing import Any

from omni_serve.server.media import Media
from omni_serve.server.schemas import VoiceFields
from omni_serve.server.service import Service
from omni_serve.voices.spec import Spec, parse

_PLACEHOLDERS = "alloy ash ballad cedar coral default echo fable marin nova onyx sage shimmer verse"
"""OpenAI's SDK insists on a `voice`, so clients send one of these beside what really gives it."""


async def voice_of(body: VoiceFields, service: Service) -> Spec:
    """The `voice` of `AsyncOmni.stream`. It fetches any `ref_audio`, so use it again if you can."""
    omni = service.omni
    fields: dict[str, Any] = body.model_dump(include=set(Spec.model_fields) - {"instructions"})
    designed = body.task_type == "VoiceDesign"
    placeholder = body.voice in _PLACEHOLDERS.split() and body.voice not in omni.voices
    described = body.instructions and placeholder and omni.library.takes_instructions(Spec())
    # With VoiceDesign, the name of a stored description still counts.
    needless = (
        body.ref_audio is not None or described or (designed and body.voice not in omni.voices)
    )
    fields["name"] = None if needless else service.voice(body.voice, "voice")
    if body.ref_audio is not None:
        media = Media(service.options, omni.pipeline.limits)
        fields["ref_audio"] = await media.from_url(body.ref_audio, "ref_audio")
    spec = parse(fields)
    # OpenAI's clients send `instructions` to any model.
    if body.instructions and (designed or omni.library.takes_instructions(spec)):
        return parse(fields | {"instructions": body.instructions})
    return spec
