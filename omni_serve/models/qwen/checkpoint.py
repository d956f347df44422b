"""Loads one part of a Qwen-Omni checkpoint, and nothing of the others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from omni_serve.engines.base import Setup
from omni_serve.errors import ConfigError, InvalidRequest
from omni_serve.generation.torch.placement import Placement, use_threads
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder, read_json

_MODEL_CLASSES = {
    "qwen3_omni_moe": "Qwen3OmniMoeForConditionalGeneration",
    "qwen2_5_omni": "Qwen2_5OmniForConditionalGeneration",
}
_PARTS = {"thinker", "talker", "code2wav", "token2wav"}
SpeakerT = TypeVar("SpeakerT")


def checked_folder(setup: Setup, model_type: str) -> str:
    """Download the stage's checkpoint. One that cannot serve is refused before its weights."""
    stage = setup.stage
    model = stage.model
    if model is None:
        raise ConfigError(f"{setup.name} needs a checkpoint: set `model`, or pass --model")
    config = read_json(str(hub.fetch(model, "config.json").parent), "config.json")
    found = config.get("model_type")
    if found != model_type:
        raise ConfigError(
            f"{model} is a {found} model, and the engine {stage.engine} runs {model_type}. "
            "Choose the --config that matches it"
        )
    # The thinker objects too, or it would be downloading by the time that the talker does.
    speaks = stage.output == "audio" or any(later.model == model for later in setup.followers)
    if speaks and not config.get("enable_audio_output", True):
        raise ConfigError(
            f"{model} writes only text: it has no talker. Choose an Instruct checkpoint, or have "
            "Piper read its replies: --config default --set thinker.engine=qwen3-omni.thinker"
        )
    return checkpoint_folder(model)


class OmniCheckpoint:
    """A Qwen-Omni checkpoint, from which each stage loads its own part."""

    def __init__(self, setup: Setup, model_type: str) -> None:
        self._setup = setup
        self.placement = Placement.of(setup.stage)
        self.folder = checked_folder(setup, model_type)
        # These configurations draw dozens of false warnings about token ids and rope keys.
        transformers.logging.get_logger("transformers.configuration_utils").setLevel("ERROR")
        transformers.logging.get_logger("transformers.modeling_rope_utils").setLevel("ERROR")
        with hub.reading(self.folder):
            self.config = transformers.AutoConfig.from_pretrained(self.folder)

    def load(self, part: str) -> transformers.PreTrainedModel:
        """Load the `thinker`, the `talker`, or the vocoder: `code2wav` or `token2wav`."""
        if part != "thinker" and not self.config.enable_audio_output:
            raise ConfigError(f"{self._setup.stage.model} writes only text: it has no {part}")
        full_class = getattr(transformers, _MODEL_CLASSES[self.config.model_type])

        def post_init(model: transformers.PreTrainedModel) -> None:
            # No part has memory yet, and weights that have no module are never read.
            for other in (_PARTS - {part}) & dict(model.named_children()).keys():
                delattr(model, other)
            full_class.post_init(model)

        # Loading through the whole model's class keeps transformers' renaming and merging of the
        # released weights, which it looks up by the class's name and module.
        members = {
            "__module__": full_class.__module__,
            "post_init": post_init,
            "from_pretrained": vars(transformers.PreTrainedModel)["from_pretrained"],
            "_keys_to_ignore_on_load_unexpected": [rf"^{other}\." for other in _PARTS - {part}],
        }
        use_threads(self._setup.threads)
        with hub.reading(self.folder):
            model = self.placement.load(
                type(full_class.__name__, (full_class,), members), self.folder
            )
        return getattr(model, part)

    def speakers(self) -> dict[str, Any]:
        """Qwen3-Omni's speaker ids or Qwen2.5-Omni's speaker records, with the default first.

        The keys are the speakers' names in lower case.
        """
        if self.config.model_type == "qwen3_omni_moe":
            speakers = self.config.talker_config.speaker_id or {}
        else:
            path: Path = hub.fetch(self.folder, "spk_dict.pt")
            with hub.reading(path):
                speakers = torch.load(path, map_location="cpu", weights_only=True)
        speakers = {name.lower(): speaker for name, speaker in speakers.items()}
        default = (self._setup.voice or next(iter(speakers), "")).lower()
        if default not in speakers:
            raise ConfigError(f"voice: the model's speakers are {', '.join(speakers) or 'none'}")
        return {default: speakers[default], **speakers}


def find_speaker(speakers: Mapping[str, SpeakerT], voice: str | None) -> SpeakerT:
    """Find the speaker that a request's voice names. The first speaker is the default."""
    name = (voice or next(iter(speakers))).lower()
    if name not in speakers:
        raise InvalidRequest(f"no voice {voice!r}: the model has {', '.join(speakers)}", "voice")
    return speakers[name]
