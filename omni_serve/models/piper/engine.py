"""What Piper's talker and vocoder share: each loads its own half of a voice."""

import json
from pathlib import Path
from typing import Any, ClassVar, Literal

from omni_serve.config.schema import Stage
from omni_serve.engines import Abilities
from omni_serve.engines.onnx_engine import OnnxEngine
from omni_serve.loading import disk_cache, hub
from omni_serve.loading.memory import release_freed_memory
from omni_serve.loading.onnx.session import Sessions
from omni_serve.models.piper import voice as voices


def open_half(
    half: Literal["talker", "vocoder"], files: voices.VoiceFiles, threads: int
) -> tuple[Sessions, dict[str, Any]]:
    """One half of a voice's graph, and the facts that are kept in it."""

    def build() -> bytes:
        from omni_serve.models.piper.graph import VoiceGraph
        from omni_serve.models.piper.streaming import make_streaming

        graph = VoiceGraph(files.graph)
        return (graph.talker() if half == "talker" else make_streaming(graph)).SerializeToString()

    key = disk_cache.key(half, [files.graph], Path(__file__).parent)
    sessions = Sessions(disk_cache.remembered(key, build), threads)
    facts = sessions.using(1).get_modelmeta().custom_metadata_map
    return sessions, {name: json.loads(value) for name, value in facts.items()}


class PiperHalf(OnnxEngine):
    """On a CPU a padded batch is slower than its requests one by one, so a step runs each on a
    core of its own. That also makes a request's audio independent of its neighbours."""

    default_model = "rhasspy/piper-voices"
    default_voice = voices.DEFAULT
    parallel = True
    Model: ClassVar[type]
    """Built from a voice's files and a number of threads."""

    @classmethod
    def has_voice(cls, stage: Stage, voice: str) -> bool:
        return voices.is_piper(stage.model or cls.default_model, voice)

    @classmethod
    def language_of_voice(cls, stage: Stage, voice: str) -> str | None:
        return voices.language(stage.model or cls.default_model, voice)

    def load(self) -> None:
        self.abilities = Abilities(
            voices=(self.default_voice,), open_voices=True, changes_voice=True
        )

    def load_voice(self, name: str) -> Any:
        files = voices.find(self.model, name)
        with hub.reading(files.graph):
            # Opening a session holds the GIL, so beside running requests open just the one.
            model = self.Model(files, self.setup.threads if name == self.default_voice else 1)
        release_freed_memory()
        return model

    def voice_language(self, name: str) -> str | None:
        return voices.language(self.model, name)
