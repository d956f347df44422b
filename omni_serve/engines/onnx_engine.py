"""The base class of the engines that run a speech model from an ONNX file, on the CPU."""

from omni_serve.config.schema import Stage
from omni_serve.engines import ChunkEngine, Setup
from omni_serve.errors import ConfigError
from omni_serve.payload import per_request

VOCODER_OUTPUTS = {
    "audio": per_request(),
    "sample_rate": per_request(),
    "words": per_request("sometimes"),
    "warnings": per_request("sometimes"),
}


class OnnxEngine(ChunkEngine):
    settings = frozenset({"model", "devices", "dtype"})
    dtypes = ("auto", "float32")
    resume = "marks"
    device = "cpu"
    dtype = "float32"
    default_voice: str

    def __init__(self, setup: Setup) -> None:
        stage = setup.stage
        if stage.devices not in ("auto", "cpu"):
            raise ConfigError(f"{stage.engine} runs on the CPU, not on devices {stage.devices!r}")
        self.model = self.model_of(stage)
        super().__init__(setup)

    @classmethod
    def model_of(cls, stage: Stage) -> str:
        """The folder or hub repository from which the stage loads."""
        return str(stage.model or cls.default_model)
