"""A Qwen3-TTS checkpoint in its released layout, for which transformers has no class."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file

from omni_serve.engines.base import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import Placement, use_threads
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder, read_json
from omni_serve.types.request import SAMPLE_RATE

CODEC = "speech_tokenizer"
KINDS = {"base": "Base", "custom_voice": "CustomVoice", "voice_design": "VoiceDesign"}


class Checkpoint:
    """Refuses one that cannot serve before its weights are downloaded."""

    def __init__(self, setup: Setup) -> None:
        stage, model = setup.stage, setup.stage.model
        if model is None:
            raise ConfigError(f"{setup.name} needs a checkpoint: set `model`, or pass --model")
        if stage.dtype == "int8":
            if stage.devices not in ("auto", "cpu"):
                raise ConfigError(f"{setup.name}.dtype: int8 runs only on the CPU")
            stage = stage.model_copy(update={"devices": "cpu", "dtype": "float32"})
        self.model, self.placement = model, Placement.of(stage)
        if len(self.placement.devices) > 1:
            raise ConfigError(f"{setup.name}.devices: Qwen3-TTS runs on one device")
        self.config = self._json("config.json")
        if (found := self.config.get("model_type")) != "qwen3_tts":
            raise ConfigError(
                f"{model} is a {found} model, and the engine {stage.engine} runs qwen3_tts. "
                "Choose the --config that matches it"
            )
        self.codec_config = self._json(f"{CODEC}/config.json")
        codec = self.codec_config.get("model_type"), self.codec_config.get("output_sample_rate")
        known = self.config.get("tts_model_type") in KINDS
        if not known or codec != ("qwen3_tts_tokenizer_12hz", SAMPLE_RATE):
            kinds = ", ".join(KINDS.values())
            raise ConfigError(f"{model} is not one of Qwen3-TTS's 12 Hz, 24 kHz models: {kinds}")
        self.placement.enter()
        use_threads(setup.threads)

    def _json(self, name: str) -> dict[str, Any]:
        path = hub.fetch(self.model, name)
        return read_json(str(path.parent), path.name)

    def talker_files(self) -> list[Path]:
        return sorted(Path(checkpoint_folder(self.model)).glob("*.safetensors"))

    def codec_files(self) -> list[Path]:
        return [hub.fetch(self.model, f"{CODEC}/model.safetensors")]

    def load(
        self, build: Callable[[], Any], files: list[Path], prefix: str, dtype: Any = None
    ) -> Any:
        """The network that `build` makes, with the weights whose names start with `prefix`."""
        stored, device = tensors(files, prefix), self.placement.devices[0]
        with hub.reading(self.model):
            with init_empty_weights():
                network = build()
            if missing := sorted(network.state_dict().keys() - stored.keys()):
                raise ConfigError(
                    f"{self.model} lacks {len(missing)} weights, such as {prefix}{missing[0]}"
                )
            # Half of the talker is its table of text, of which few rows are ever read from disk.
            weights = {
                name: stored[name].to(
                    device, None if "text_embedding" in name else dtype or self.placement.dtype
                )
                for name in network.state_dict()
            }
            network.load_state_dict(weights, assign=True)
        return network.to(device).eval().requires_grad_(False)


def tensors(files: list[Path], prefix: str) -> dict[str, torch.Tensor]:
    """Mapped and not yet read, by their names after `prefix`."""
    stored: dict[str, torch.Tensor] = {}
    for file in files:
        with hub.reading(file):
            stored |= load_file(file)
    return {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
