"""The answer to Wyoming's `describe`: the voices and the ASR model on offer."""

from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from omni_serve.server.service import Service
from omni_serve.types.voice import LANGUAGE_CODES

PROGRAM_NAME = "omni-serve"


def describe(service: Service) -> Info:
    """Describe the pipeline without asking any stage, since Home Assistant waits only a second."""
    omni = service.omni
    info = Info()
    if omni.pipeline.tasks.speak:
        voices = [
            TtsVoice(**_common_fields(name), languages=languages_of(name, service))
            for name in omni.voices or ["default"]
        ]
        program = TtsProgram(
            **_common_fields(PROGRAM_NAME), voices=voices, supports_synthesize_streaming=True
        )
        info.tts = [program]

    asr_stage = omni.pipeline.tasks.transcribe
    if asr_stage:
        languages = list(omni.voice_registry.loaded[asr_stage].hears) or ["en"]
        model = AsrModel(**_common_fields(asr_stage), languages=languages)
        info.asr = [AsrProgram(**_common_fields(PROGRAM_NAME), models=[model])]
    return info


def languages_of(voice: str | None, service: Service) -> list[str]:
    """Return the codes of the languages that a voice speaks.

    Home Assistant hides a voice that has none, so a voice whose engine does not say gets English.
    """
    own_language = service.omni.voice_registry.language_of(voice)
    if own_language:
        return [own_language]
    codes = set()
    for abilities in service.omni.voice_registry.loaded.values():
        codes |= {LANGUAGE_CODES[name] for name in abilities.languages if name in LANGUAGE_CODES}
    return sorted(codes) or ["en"]


def _common_fields(name: str) -> dict[str, Any]:
    """Return the fields that Wyoming requires of every program, model and voice."""
    return {
        "name": name,
        "description": name,
        "attribution": Attribution(PROGRAM_NAME, ""),
        "installed": True,
        "version": None,
    }
