"""What a run's flags ask for, and the stages that it takes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from omni_serve.pipeline.routes import Routes
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.registry import ResolvedVoice
from omni_serve.voices.request import VoiceRequest

FORMATS = ("wav", "flac", "mp3", "opus", "aac")


@dataclass(frozen=True)
class Settings:
    """The flags that change what is written."""

    modalities: tuple[str, ...]
    voice: str | None = None
    seed: int | None = None
    verbatim: bool = False
    spoken_form: bool = True
    captions: Literal["srt", "vtt"] | None = None
    media: list[dict[str, Any]] = field(default_factory=list)
    manner: VoiceRequest = field(default_factory=VoiceRequest)
    """What the flags say of the voice, beside its name."""
    format: str = "wav"
    sample_rate: int = SAMPLE_RATE
    speed: float = 1.0


def stages_for(choice: ResolvedVoice, settings: Settings, routes: Routes) -> set[str]:
    """Those that a prompt passes through. Until its branch is known, it may be any."""
    branch, listener = choice.branch, routes.tasks.transcribe
    hears = routes.transcribes_prompts and any(part["type"] == "audio" for part in settings.media)
    outputs = ["audio"] if settings.verbatim else settings.modalities
    used = {listener} if listener and choice.untranscribed and "audio" in outputs else set()
    for one in [branch] if branch or not routes.branches else routes.branches:
        entry = one.speak if one and settings.verbatim else routes.tasks.chat
        used |= {hop.stage for hop in routes.route(outputs, None if hears else entry, one)}
    return used
