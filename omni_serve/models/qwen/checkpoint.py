"""Loads one part of a Qwen-Omni checkpoint, and nothing of the others."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from omni_serve.config.schema import Stage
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
_PART_OF_ENGINE = {
    "qwen3-omni.thinker": "thinker",
    "qwen3-omni.talker": "talker",
    "qwen3-omni.vocoder": "code2wav",
    "qwen2.5-omni.thinker": "thinker",
    "qwen2.5-omni.talker": "talker",
    "qwen2.5-omni.vocoder": "token2wav",
}
_SMALLER_PIPELINES = {
    "--config qwen2.5-omni --model Qwen/Qwen2.5-Omni-7B": 11.2e9,
    "--config qwen2.5-omni --model Qwen/Qwen2.5-Omni-3B": 6e9,
    "--config qwen3-tts": 1.2e9,
}
"""About how many weights each has. One that stays in float32 counts twice."""
SpeakerT = TypeVar("SpeakerT")


def checked_folder(setup: Setup, model_type: str) -> str:
    """Download the stage's checkpoint. One that cannot serve is refused before its weights."""
    return checkpoint_folder(_checked_model(setup, model_type))


def _checked_model(setup: Setup, model_type: str) -> str:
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
    return model


class OmniCheckpoint:
    """A Qwen-Omni checkpoint, from which each stage loads its own part."""

    def __init__(self, setup: Setup, model_type: str) -> None:
        self._setup = setup
        self.placement = Placement.of(setup.stage)
        model = _checked_model(setup, model_type)
        # These configurations draw dozens of false warnings about token ids and rope keys.
        transformers.logging.get_logger("transformers.configuration_utils").setLevel("ERROR")
        transformers.logging.get_logger("transformers.modeling_rope_utils").setLevel("ERROR")
        config_folder = hub.fetch(model, "config.json").parent
        with hub.reading(config_folder):
            self.config = transformers.AutoConfig.from_pretrained(config_folder)
            self._refuse_if_too_large(model)
        self.folder = checkpoint_folder(model)

    def _refuse_if_too_large(self, model: str) -> None:
        """Compare the devices' memory with the weights of this stage and of those before it there.

        The stages after it do not count, since a pipeline that only writes text may leave them out.
        """
        if getattr(self.config, "quantization_config", None):
            return
        stage = self._setup.stage
        neighbours = [source for source in self._setup.sources if _shares_devices(source, stage)]
        engines = [other.engine for other in (*reversed(neighbours), stage)]
        parts = [_PART_OF_ENGINE[engine] for engine in engines if engine in _PART_OF_ENGINE]
        with torch.device("meta"):
            whole = getattr(transformers, _MODEL_CLASSES[self.config.model_type])(self.config)
        sizes = [child.num_parameters() for name, child in whole.named_children() if name in parts]
        what = f"the {' and '.join(parts)} of {model}"
        self.placement.refuse_if_too_large(what, sum(sizes), _what_would_fit(self.placement))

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


def _shares_devices(one: Stage, other: Stage) -> bool:
    """`env` can give two stages different GPUs under one number, and `resources` other machines."""
    is_alike = (one.devices, one.env) == (other.devices, other.env)
    return is_alike and not one.resources and not one.replica_devices


def _what_would_fit(placement: Placement) -> str:
    max_weights = placement.room_for_weights() / placement.dtype.itemsize
    fitting = [flags for flags, size in _SMALLER_PIPELINES.items() if size <= max_weights]
    advice = "Spread the thinker over more GPUs, as in --set thinker.devices=0,1"
    if fitting:
        advice += f", or choose what would fit here: {'; '.join(fitting)}"
    return advice


def find_speaker(speakers: Mapping[str, SpeakerT], voice: str | None) -> SpeakerT:
    """Find the speaker that a request's voice names. The first speaker is the default."""
    name = (voice or next(iter(speakers))).lower()
    if name not in speakers:
        raise InvalidRequest(f"no voice {voice!r}: the model has {', '.join(speakers)}", "voice")
    return speakers[name]
