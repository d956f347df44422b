"""What Kokoro's talker and vocoder share."""

import logging
from typing import TYPE_CHECKING

from omni_serve.config.schema import Stage
from omni_serve.engines.onnx_engine import OnnxEngine
from omni_serve.loading import hub
from omni_serve.models.kokoro import voices

if TYPE_CHECKING:
    from omni_serve.models.kokoro.graph import Graph

log = logging.getLogger(__name__)

SAMPLE_RATE = 24_000
FRAME = 600
"""Samples in one unit of the model's durations."""


class KokoroHalf(OnnxEngine):
    """The graph takes one sentence at a time, so a step gives all its cores to one request."""

    default_model = "onnx-community/Kokoro-82M-v1.0-ONNX"
    default_voice = voices.DEFAULT

    @classmethod
    def has_voice(cls, stage: Stage, voice: str) -> bool:
        model = stage.model or cls.default_model
        return voices.is_kokoro(model, stage.engine_args.get("voices"), voice)

    @classmethod
    def language_of_voice(cls, stage: Stage, voice: str) -> str:
        return voices.dialect(voice).partition("-")[0]

    def is_exact(self, part: str) -> bool:
        """Whether all its products are float32, which the log says too."""
        from omni_serve.kernels import int16
        from omni_serve.kernels.block import LANES, PROCESSOR

        pairs = self.setup.stage.dtype == "auto" and int16.instruction(PROCESSOR)
        kind = f"int16 ({pairs.removeprefix('llvm.x86.')})" if pairs else "float32"
        log.info("Kokoro's %s runs in %s, %d lanes wide, on %s", part, kind, LANES, PROCESSOR.name)
        return not pairs

    def open_graph(self) -> "Graph":
        from omni_serve.models.kokoro.graph import Graph

        path = hub.fetch(self.model, "onnx/model.onnx")
        with hub.reading(path):
            return Graph(path)
