"""From the fields that say who speaks to a voice, for every route that reads text aloud."""

from typing import Any

from omni_serve.server.media import Media
from omni_serve.server.schemas import VoiceFields
from omni_serve.server.service import Service
from omni_serve.voices.spec import Spec, parse


async def voice_of(body: VoiceFields, service: Service) -> Spec:
    """The `voice` of `AsyncOmni.stream`. It fetches any `ref_audio`, so use it again if you can."""
    omni = service.omni
    fields: dict[str, Any] = body.model_dump(include=set(Spec.model_fields) - {"instructions"})
    # OpenAI's SDK insists on a `voice`, so clients send any beside what really gives it.
    designed = body.task_type == "VoiceDesign"
    needless = body.ref_audio is not None or designed or (body.instructions and not omni.voices)
    fields["name"] = None if needless else service.voice(body.voice, "voice")
    if body.ref_audio is not None:
        media = Media(service.options, omni.pipeline.limits)
        fields["ref_audio"] = await media.from_url(body.ref_audio, "ref_audio")
    spec = parse(fields)
    # OpenAI's clients send `instructions` to any model.
    if body.instructions and (designed or omni.library.takes_instructions(spec)):
        return parse(fields | {"instructions": body.instructions})
    return spec
