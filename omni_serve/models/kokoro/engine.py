"""What Kokoro's talker and vocoder share."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from omni_serve.backends import hub
from omni_serve.backends.onnx.engine import OnnxEngine
from omni_serve.backends.onnx.session import open_session
from omni_serve.models.kokoro import voices
from omni_serve.types.schema import Stage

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

    def open_half(self, half: Callable[[Path], bytes]) -> Any:
        path = hub.fetch(self.model, "onnx/model.onnx")
        with hub.reading(path):
            return open_session(half(path), self.setup.threads)
