"""What a run asks of every prompt, and the stages that this takes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from omni_serve.pipeline.routes import Branch, Routes
from omni_serve.types.request import SAMPLE_RATE
from omni_serve.voices.registry import ResolvedVoice
from omni_serve.voices.request import VoiceRequest

FORMATS = ("wav", "flac", "mp3", "opus", "aac")
CaptionFormat = Literal["srt", "vtt"]
CAPTION_FORMATS: tuple[CaptionFormat, ...] = ("srt", "vtt")


@dataclass(frozen=True)
class RunSettings:
    """The options of a run that change what is written. A prompt's own keys win over them."""

    modalities: tuple[str, ...]
    voice: VoiceRequest = field(default_factory=VoiceRequest)
    seed: int | None = None
    verbatim: bool = False
    spoken_form: bool = True
    captions: tuple[CaptionFormat, ...] = ()
    media: list[dict[str, Any]] = field(default_factory=list)
    """Images, audio and video that go before every prompt, as parts of a chat message."""
    format: str = "wav"
    sample_rate: int = SAMPLE_RATE
    speed: float = 1.0

    @property
    def writes_text(self) -> bool:
        return self.verbatim or "text" in self.modalities

    @property
    def writes_audio(self) -> bool:
        return "audio" in self.modalities


def stages_for(voice: ResolvedVoice, settings: RunSettings, routes: Routes) -> set[str]:
    """The stages that a prompt in this voice passes through.

    Where only the loaded engines can tell the voice's branch, the stages of every branch count.
    """
    outputs = settings.modalities
    if settings.verbatim:
        outputs = ("audio",)

    stages = set()
    if routes.tasks.transcribe and voice.untranscribed and settings.writes_audio:
        stages.add(routes.tasks.transcribe)

    branches: list[Branch | None] = [voice.branch]
    if voice.branch is None and routes.branches:
        branches = list(routes.branches)
    has_audio_input = any(part["type"] == "audio" for part in settings.media)
    for branch in branches:
        if has_audio_input and routes.transcribes_prompts:
            entry = None
        elif branch and settings.verbatim:
            entry = branch.reading_stage
        else:
            entry = routes.tasks.chat
        stages.update(hop.stage for hop in routes.route(outputs, entry, branch))
    return stages
