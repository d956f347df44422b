"""The answer to `describe`. It asks no stage, since Home Assistant waits for one second."""

from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from omni_serve.server.service import Service
from omni_serve.types.voice import LANGUAGE_CODES

NAME = "omni-serve"


def describe(service: Service) -> Info:
    omni, info = service.omni, Info()
    if omni.pipeline.tasks.speak:
        voices = [
            TtsVoice(**_about(name), languages=languages_of(name, service))
            for name in omni.voices or ["default"]
        ]
        info.tts = [TtsProgram(**_about(NAME), voices=voices, supports_synthesize_streaming=True)]
    if stage := omni.pipeline.tasks.transcribe:
        model = AsrModel(
            **_about(stage), languages=[*omni.library.abilities[stage].hears] or ["en"]
        )
        info.asr = [AsrProgram(**_about(NAME), models=[model])]
    return info


def languages_of(voice: str | None, service: Service) -> list[str]:
    """Home Assistant hides a voice that has none, so one whose engine does not say gets English."""
    if own := service.omni.library.language_of(voice):
        return [own]
    named = (name for stage in service.omni.library.abilities.values() for name in stage.languages)
    return sorted({LANGUAGE_CODES[name] for name in named if name in LANGUAGE_CODES}) or ["en"]


def _about(name: str) -> dict[str, Any]:
    return {
        "name": name,
        "description": name,
        "attribution": Attribution(NAME, ""),
        "installed": True,
        "version": None,
    }
