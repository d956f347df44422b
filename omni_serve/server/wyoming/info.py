"""The answer to Wyoming's `describe`: the voices and the ASR model on offer."""

from dataclasses import replace
from typing import Any

from wyoming.info import AsrModel, AsrProgram, Attribution, Info, TtsProgram, TtsVoice

from omni_serve.server.service import Service
from omni_serve.types.catalog import CatalogVoice
from omni_serve.voices.catalog import describe_voice, list_voices

PROGRAM_NAME = "omni-serve"
UNNAMED_VOICE = "default"
"""The name under which `describe` lists the one voice of a pipeline that names none."""


def describe(service: Service) -> Info:
    """Describe the pipeline without asking any stage, since Home Assistant waits only a second."""
    omni = service.omni
    info = Info()
    if omni.pipeline.tasks.speak:
        voices = [
            TtsVoice(**_common_fields(voice.id), languages=_language_tags(voice))
            for voice in offered_voices(service)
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


def offered_voices(service: Service) -> list[CatalogVoice]:
    """Return the voices that can speak, each with a language.

    Home Assistant hides a voice that has no language, so one whose engine does not say has English.
    """
    registry = service.omni.voice_registry
    described = {voice.id: voice for voice in list_voices(registry)}
    # The store is a folder, in which a voice may have appeared since it was described.
    names = [name for name in registry.names if name in described]
    voices = [described[name] for name in names if registry.can_speak(name)]
    if not voices and registry.can_speak(None):
        voices = [replace(describe_voice(registry, None), id=UNNAMED_VOICE)]
    return [replace(voice, languages=voice.languages or ("en",)) for voice in voices]


def _language_tags(voice: CatalogVoice) -> list[str]:
    """Return both "en" and "en_US", since Home Assistant looks a language up as it is spelt."""
    tags = list(voice.languages)
    if voice.language and voice.region:
        tags.append(f"{voice.language}_{voice.region}")
    return tags


def _common_fields(name: str) -> dict[str, Any]:
    """Return the fields that Wyoming requires of every program, model and voice."""
    return {
        "name": name,
        "description": name,
        "attribution": Attribution(PROGRAM_NAME, ""),
        "installed": True,
        "version": None,
    }
