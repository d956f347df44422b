"""What Kokoro's talker and vocoder share."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from omni_serve.config.schema import Stage
from omni_serve.engines.onnx_engine import OnnxEngine
from omni_serve.loading import hub
from omni_serve.models.kokoro import voices
from omni_serve.types.catalog import CatalogVoice

if TYPE_CHECKING:
    from omni_serve.models.kokoro.graph import KokoroGraph

log = logging.getLogger(__name__)

SAMPLE_RATE = 24_000
FRAME_SAMPLES = 600
"""How many samples make a frame, the unit of the model's durations."""
GRAPH_FILE = "onnx/model.onnx"


class KokoroEngine(OnnxEngine):
    """The model takes one sentence at a time, so a step gives all its cores to one request."""

    default_model = "onnx-community/Kokoro-82M-v1.0-ONNX"
    default_voice = voices.DEFAULT
    model_files: tuple[str, ...] = (GRAPH_FILE,)
    """The files of the model that this engine loads, besides voices."""

    @classmethod
    def has_voice(cls, stage: Stage, voice: str) -> bool:
        return voices.is_kokoro(cls.model_of(stage), stage.engine_args.get("voices"), voice)

    @classmethod
    def language_of_voice(cls, stage: Stage, voice: str) -> str:
        return voices.dialect(voice).partition("-")[0]

    @classmethod
    def catalog(cls, stage: Stage, download: bool = False) -> list[CatalogVoice]:
        return voices.KokoroVoices(cls.model_of(stage), stage.engine_args.get("voices")).catalog()

    @classmethod
    def voice_files(cls, stage: Stage, voice: str | None) -> list[Path]:
        folder = Path(cls.model_of(stage)).expanduser()
        return [folder / name for name in cls.model_files if os.path.isfile(folder / name)]

    def runs_in_float32(self, part: str) -> bool:
        """Decide whether the convolutions multiply in float32 or in int16, and log which."""
        from omni_serve.kernels import int16
        from omni_serve.kernels.convolution_kernel import LANES, PROCESSOR

        instruction = None
        if self.setup.stage.dtype == "auto":
            instruction = int16.instruction(PROCESSOR)
        dtype = "float32"
        if instruction:
            self.dtype = "int16"
            dtype = f"int16 ({instruction.removeprefix('llvm.x86.')})"
        log.info("Kokoro's %s runs in %s, %d lanes wide, on %s", part, dtype, LANES, PROCESSOR.name)
        return not instruction

    def open_graph(self) -> "KokoroGraph":
        from omni_serve.models.kokoro.graph import KokoroGraph

        path = hub.fetch(self.model, GRAPH_FILE)
        with hub.reading(path):
            return KokoroGraph(path)
