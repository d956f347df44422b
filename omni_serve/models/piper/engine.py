"""What Piper's talker and vocoder share: each loads its own half of a voice."""

from abc import abstractmethod
from pathlib import Path
from typing import Generic, TypeVar

from omni_serve.config.schema import Stage
from omni_serve.engines import Abilities
from omni_serve.engines.onnx_engine import OnnxEngine
from omni_serve.loading import hub
from omni_serve.loading.memory import release_freed_memory
from omni_serve.models.piper import voice as voices
from omni_serve.models.piper.catalog import REPOSITORY, list_voices
from omni_serve.types.catalog import CatalogVoice

ModelT = TypeVar("ModelT")


class PiperEngine(OnnxEngine, Generic[ModelT]):
    """A step runs each of its requests on a core of its own.

    On a CPU that is faster than a padded batch, and it makes a request's audio independent of the
    other requests.
    """

    default_model = REPOSITORY
    default_voice = voices.DEFAULT
    parallel = True

    @classmethod
    def has_voice(cls, stage: Stage, voice: str) -> bool:
        return voices.is_piper(cls.model_of(stage), voice)

    @classmethod
    def language_of_voice(cls, stage: Stage, voice: str) -> str | None:
        return voices.language(cls.model_of(stage), voice)

    @classmethod
    def catalog(cls, stage: Stage, download: bool = False) -> list[CatalogVoice]:
        return list_voices(cls.model_of(stage), download)

    @classmethod
    def voice_files(cls, stage: Stage, voice: str | None) -> list[Path]:
        return voices.local_files(cls.model_of(stage), voice or voices.DEFAULT)

    def load(self) -> None:
        self.abilities = Abilities(
            voices=(self.default_voice,), open_voices=True, changes_voice=True
        )

    @abstractmethod
    def load_model(self, files: voices.VoiceFiles, threads: int) -> ModelT:
        """Load this engine's half of a voice."""

    def load_voice(self, name: str) -> ModelT:
        files = voices.find(self.model, name)
        # Opening a session holds the GIL. A voice that loads beside running requests therefore
        # opens only the session for one core.
        threads = self.setup.threads if name == self.default_voice else 1
        with hub.reading(files.graph):
            model = self.load_model(files, threads)
        if name != self.default_voice:  # The stage does so itself, once all has loaded.
            release_freed_memory()
        return model

    def voice_language(self, name: str) -> str | None:
        return voices.locale(self.model, name)
