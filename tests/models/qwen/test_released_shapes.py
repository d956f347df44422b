"""The released sizes on the meta device: what each stage loads, and what is too large."""

import json

import pytest
import torch
import transformers

from omni_serve.engines import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import Placement
from omni_serve.models.qwen import checkpoint
from omni_serve.models.qwen.checkpoint import OmniCheckpoint
from omni_serve.pipeline.loader import load_pipeline
from tests.generation.test_placement import fake_gpus
from tests.loading.mock_hub import mock_hub


def decoder(depth, width, heads, kv_heads, vocabulary, **more):
    return {
        "num_hidden_layers": depth,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": vocabulary,
        **more,
    }


def experts(chosen, width):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20]}
    return {
        "num_experts": 128,
        "num_experts_per_tok": chosen,
        "moe_intermediate_size": width,
        "rope_parameters": rope,
    }


QWEN3_OMNI = {
    "model_type": "qwen3_omni_moe",
    "thinker_config": {
        "text_config": decoder(48, 2048, 32, 4, 152064, **experts(8, 768)),
        "audio_config": {"output_dim": 2048},
        "vision_config": {"out_hidden_size": 2048},
    },
    "talker_config": {
        "text_config": decoder(
            20, 1024, 16, 2, 3072, shared_expert_intermediate_size=768, **experts(6, 384)
        ),
        "code_predictor_config": decoder(5, 1024, 16, 8, 2048, num_code_groups=16),
        "num_code_groups": 16,
        "spatial_merge_size": 2,
        "thinker_hidden_size": 2048,
    },
    "code2wav_config": {},
}
"""Qwen3-Omni-30B-A3B-Instruct. For what is left out, transformers' defaults are the release's."""
QWEN25_OMNI = {
    "model_type": "qwen2_5_omni",
    "thinker_config": {
        "vision_config": {"hidden_size": 1280},
        "text_config": {"tie_word_embeddings": False},
    },
    "talker_config": {"hidden_size": 896, "num_hidden_layers": 24, "num_attention_heads": 12},
}
"""Qwen2.5-Omni-7B."""


def setup_of(config, model, name, **overrides):
    stages = load_pipeline(config, model=str(model), overrides=overrides).stages
    before = list(stages)[: list(stages).index(name)]
    return Setup(name, stages[name], sources=tuple(stages[other] for other in reversed(before)))


@pytest.mark.parametrize(
    ("config", "settings", "parts", "total"),
    [
        ("qwen3-omni", QWEN3_OMNI, ("thinker", "talker", "code2wav"), 35_259_818_545),
        ("qwen2.5-omni", QWEN25_OMNI, ("thinker", "talker", "token2wav"), 10_732_225_408),
    ],
)
def test_the_stages_have_a_place_for_every_weight_of_the_release(
    config, settings, parts, total, tmp_path, monkeypatch
):
    def load(_, model_class, folder):
        with torch.device("meta"):
            return model_class(transformers.AutoConfig.from_pretrained(folder))

    (tmp_path / "config.json").write_text(json.dumps(settings))
    fake_gpus(monkeypatch, gib=80)
    monkeypatch.setattr(Placement, "load", load)
    loader = OmniCheckpoint(setup_of(config, tmp_path, "vocoder"), settings["model_type"])
    assert sum(loader.load(part).num_parameters() for part in parts) == total


def test_on_a_small_card_only_the_configuration_is_fetched(tmp_path, monkeypatch):
    fake_gpus(monkeypatch, gib=24)
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish({"config.json": json.dumps(QWEN3_OMNI).encode(), "model.safetensors": b"large"})
        with pytest.raises(ConfigError) as refusal:
            OmniCheckpoint(setup_of("qwen3-omni", "some/omni", "talker"), "qwen3_omni_moe")
    assert not any("safetensors" in path for path in hub.asked)
    message = str(refusal.value)
    assert "thinker and talker of some/omni take 65.3 GiB in bfloat16" in message
    assert "cuda:0 is 24.0 GiB" in message
    assert "Omni-3B" in message and "qwen3-tts" in message and "damaged" not in message


def test_stages_on_other_gpus_do_not_count_and_a_stages_own_gpus_add_up(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(QWEN3_OMNI))
    fake_gpus(monkeypatch, gib=40, count=3)
    monkeypatch.setattr(checkpoint, "checkpoint_folder", str)
    spread = {"thinker.devices": "0,1", "talker.devices": "2", "vocoder.devices": "2"}
    for name in ("thinker", "vocoder"):
        OmniCheckpoint(setup_of("qwen3-omni", tmp_path, name, **spread), "qwen3_omni_moe")
