"""The base of the engines that run a float32 ONNX model of speech on the CPU."""

from omni_serve.engines import ChunkEngine, Setup
from omni_serve.errors import ConfigError
from omni_serve.payload import per_request

SPEECH = {
    "audio": per_request(),
    "sample_rate": per_request(),
    "words": per_request("sometimes"),
    "warnings": per_request("sometimes"),
}
"""A vocoder's outputs."""


class OnnxEngine(ChunkEngine):
    settings = frozenset({"model", "devices", "dtype"})
    dtypes = ("auto", "float32")
    resume = "marks"
    device = "cpu"
    default_voice: str

    def __init__(self, setup: Setup) -> None:
        stage = setup.stage
        if stage.devices not in ("auto", "cpu"):
            raise ConfigError(f"{stage.engine} runs on the CPU, not on devices {stage.devices!r}")
        self.model = str(stage.model or self.default_model)
        super().__init__(setup)
