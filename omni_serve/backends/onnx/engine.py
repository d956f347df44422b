"""The base of the engines that run a float32 ONNX model of speech on the CPU."""

from omni_serve.engines.base import Engine, Setup
from omni_serve.errors import ConfigError


class OnnxEngine(Engine):
    settings = frozenset({"model", "devices", "dtype"})
    dtypes = ("auto", "float32")
    resume = "marks"

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        stage = setup.stage
        if stage.devices not in ("auto", "cpu"):
            raise ConfigError(f"{stage.engine} runs on the CPU, not on devices {stage.devices!r}")
        self.model = str(stage.model or self.default_model)
