"""A Qwen3-TTS checkpoint in its released layout, for which transformers has no class."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file

from omni_serve.engines.base import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import Placement, use_threads
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder, read_json
from omni_serve.loading.weights import Weights
from omni_serve.types.request import SAMPLE_RATE

NetworkT = TypeVar("NetworkT", bound=torch.nn.Module)

_CODEC_FOLDER = "speech_tokenizer"
_CODEC_TYPE = "qwen3_tts_tokenizer_12hz"
_MODEL_KINDS = {"base": "Base", "custom_voice": "CustomVoice", "voice_design": "VoiceDesign"}


class TTSCheckpoint:
    """Reads the configurations, and refuses a model that cannot serve before it is downloaded."""

    def __init__(self, setup: Setup) -> None:
        stage = setup.stage
        if stage.model is None:
            raise ConfigError(f"{setup.name} needs a checkpoint: set `model`, or pass --model")
        self.model = stage.model
        if stage.dtype == "int8":
            # This is where the parts run that the kernels do not take.
            stage = stage.model_copy(update={"devices": "cpu", "dtype": "float32"})
        self.placement = Placement.of(stage)
        if len(self.placement.devices) > 1:
            raise ConfigError(f"{setup.name}.devices: Qwen3-TTS runs on one device")

        self.config = self._read_json("config.json")
        model_type = self.config.get("model_type")
        if model_type != "qwen3_tts":
            raise ConfigError(
                f"{self.model} is a {model_type} model, and the engine {stage.engine} runs "
                "qwen3_tts. Choose the --config that matches it"
            )
        self.codec_config = self._read_json(f"{_CODEC_FOLDER}/config.json")
        if (
            self.config.get("tts_model_type") not in _MODEL_KINDS
            or self.codec_config.get("model_type") != _CODEC_TYPE
            or self.codec_config.get("output_sample_rate") != SAMPLE_RATE
        ):
            kinds = ", ".join(_MODEL_KINDS.values())
            raise ConfigError(
                f"{self.model} is not one of Qwen3-TTS's 12 Hz, 24 kHz models: {kinds}"
            )
        self.placement.enter()
        use_threads(setup.threads)

    def talker_weights(self) -> Weights:
        """The tensors in the files that transformers would load, and in no stale ones."""
        with hub.reading(self.model):
            return Weights(checkpoint_folder(self.model))

    def talker_files(self) -> list[Path]:
        return self.talker_weights().paths

    def codec_files(self) -> list[Path]:
        return [hub.fetch(self.model, f"{_CODEC_FOLDER}/model.safetensors")]

    def load(
        self,
        build: Callable[[], NetworkT],
        files: list[Path],
        prefix: str,
        dtype: torch.dtype | None = None,
        *,
        unused_weights: Collection[str] = (),
        without_modules: Sequence[str] = (),
    ) -> NetworkT:
        """Load the network that `build` makes from the stored weights under `prefix`.

        Those must be exactly the network's, apart from `unused_weights`. `without_modules` are
        checked like the rest, and then removed and not read.
        """
        stored = tensors(files, prefix)
        device = self.placement.devices[0]
        with hub.reading(self.model):
            with init_empty_weights():
                network = build()
            self._check_names(network.state_dict().keys(), stored.keys() - unused_weights, prefix)
            for path in without_modules:
                parent, _, name = path.rpartition(".")
                delattr(network.get_submodule(parent), name)
            weights = {}
            for name in network.state_dict():
                if "text_embedding" in name:
                    # This table is half of the talker. Uncast, only the rows in use leave the disk.
                    weights[name] = stored[name].to(device)
                else:
                    weights[name] = stored[name].to(device, dtype or self.placement.dtype)
            network.load_state_dict(weights, assign=True)
        return network.to(device).eval().requires_grad_(False)

    def _check_names(self, needed: Collection[str], stored: Collection[str], prefix: str) -> None:
        missing = set(needed) - set(stored)
        if missing:
            raise ConfigError(
                f"{self.model} lacks {len(missing)} weights, such as {prefix}{min(missing)}"
            )
        unknown = set(stored) - set(needed)
        if unknown:
            raise ConfigError(
                f"{self.model} has {len(unknown)} weights that its configuration has no place "
                f"for, such as {prefix}{min(unknown)}"
            )

    def _read_json(self, name: str) -> dict[str, Any]:
        path = hub.fetch(self.model, name)
        return read_json(str(path.parent), path.name)


def tensors(files: list[Path], prefix: str) -> dict[str, torch.Tensor]:
    """The tensors under `prefix`, by the rest of their names. They are mapped and not yet read."""
    stored: dict[str, torch.Tensor] = {}
    for file in files:
        with hub.reading(file):
            stored |= load_file(file)
    return {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
