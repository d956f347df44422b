"""Lists a pipeline's voices with their languages, including those that it has yet to download."""

from collections.abc import Iterable
from dataclasses import replace

from omni_serve.pipeline.plugins import load_engine
from omni_serve.pipeline.routes import Branch, Routes
from omni_serve.types.catalog import CatalogVoice, best_for_language
from omni_serve.types.voice import LANGUAGE_CODES
from omni_serve.voices.registry import VoiceRegistry
from omni_serve.voices.request import VoiceRequest


def describe_voice(registry: VoiceRegistry, name: str | None) -> CatalogVoice:
    """Describe a name on offer, or with None the default voice. Nothing is loaded or downloaded."""
    voice = registry.resolve(VoiceRequest(name=name))
    own_language = registry.language_of(name)
    if own_language:
        languages = [own_language]
    else:
        names = registry.abilities(voice.branch).languages
        languages = sorted({LANGUAGE_CODES[name] for name in names if name in LANGUAGE_CODES})
    alias_of = None
    if voice.name != name:
        alias_of = voice.name
    return CatalogVoice(name or "", tuple(languages), alias_of=alias_of)


def branch_catalog(
    registry: VoiceRegistry, branch: Branch, download: bool = False
) -> list[CatalogVoice] | None:
    """The catalog of a branch's talker. None if only its loaded engines can list their voices."""
    for name in branch.stages:
        stage = registry.pipeline.stages[name]
        catalog = load_engine(stage.engine).catalog(stage, download)
        if catalog is not None:
            return catalog
    return None


def list_voices(registry: VoiceRegistry, download: bool = False) -> list[CatalogVoice]:
    """Every voice that a local caller can name: the engines' catalogs, then the names on offer.

    With `download`, an engine may fetch its list from the hub.
    """
    voices = {voice.id: voice for voice in _engine_voices(registry, download)}
    for name in registry.names:
        voice = describe_voice(registry, name)
        target = voices.get((voice.alias_of or "").partition("#")[0])
        if target:
            voices[name] = replace(voice, region=target.region)
        elif name not in voices:
            voices[name] = voice
    return list(voices.values())


def voice_for_language(registry: VoiceRegistry, tag: str) -> str | None:
    """The name of a good voice for a language such as "de" or "pt-BR". Nothing is downloaded."""
    return best_for_language(list_voices(registry), tag)


def _engine_voices(registry: VoiceRegistry, download: bool) -> Iterable[CatalogVoice]:
    """The default voice's branch comes first."""
    branches = Routes(registry.pipeline).branches
    for branch in sorted(branches, key=lambda branch: branch != registry.default_branch):
        yield from branch_catalog(registry, branch, download) or ()
