"""The server's view of the voice registry."""

from collections.abc import Mapping

from omni_serve.engines import Abilities
from omni_serve.voices.registry import VoiceRegistry


class Library:
    def __init__(self, registry: VoiceRegistry) -> None:
        self._registry = registry
        self.language_of = registry.language_of
        self.languages = registry.languages
        self.talker_samples = registry.talker_samples
        self.blend = registry.blend

    @property
    def advice(self) -> str:
        return self._registry.advice

    @property
    def stored(self) -> list:
        return self._registry.stored

    @property
    def abilities(self) -> Mapping[str, Abilities]:
        return self._registry.loaded

    @property
    def hearing_options(self) -> frozenset[str]:
        asr = self._registry.pipeline.tasks.transcribe
        return self._registry.stage_abilities(asr).hearing_options
