"""Settings and weights that our networks would ignore are refused."""

import json

import pytest
import torch
from safetensors.torch import load_file

from omni_serve.errors import ConfigError
from omni_serve.models.qwen3_tts import networks
from omni_serve.models.qwen3_tts.recordings import load_mimi


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"rope_type": "yarn", "factor": 4}}, "rope_scaling of type 'yarn'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling of type 'linear'"),
    ],
)
def test_attention_settings_that_are_not_carried_over_are_refused(folder_of, change, cause):
    config = json.loads((folder_of("base") / "config.json").read_text())["talker_config"]
    with pytest.raises(ConfigError, match=cause):
        networks.talker(config | change)
    predictor = config["code_predictor_config"] | change
    with pytest.raises(ConfigError, match=cause):
        networks.talker(config | {"code_predictor_config": predictor})


def test_the_codecs_encoder_takes_exactly_the_weights_that_it_has(folder_of):
    folder = folder_of("base") / "speech_tokenizer"
    config = json.loads((folder / "config.json").read_text())["encoder_config"]
    stored = load_file(folder / "model.safetensors")
    weights = {n.removeprefix("encoder."): w for n, w in stored.items() if n.startswith("encoder.")}
    load_mimi(config, dict(weights))

    bias = "encoder_transformer.layers.0.self_attn.q_proj.bias"
    with pytest.raises(ConfigError, match=f"no place for, such as {bias}"):
        load_mimi(config, weights | {bias: torch.ones(32)})
    del weights["downsample.conv.weight"]
    with pytest.raises(ConfigError, match=r"lacks 1 weights, such as .*downsample\.conv\.weight"):
        load_mimi(config, weights)
