"""Dense and MoE variants of a family on `vllm`: one has broken before while the other passed."""

import json

import pytest
import torch

from tests.backends.vllm_stages import on_cpu, serving, text_only
from tests.models import families

PROMPTS = [[5, 9, 200], list(range(30, 90)), [7], list(range(120, 100, -1))]
CONFIG_CODE = """
from transformers import PreTrainedConfig

class Config(PreTrainedConfig):
    model_type = "tiny_ernie"

    def __init__(self, vision_config=None, **settings):
        super().__init__(**settings)
        self.vision_config = PreTrainedConfig(**(vision_config or {}))
"""


def check(model, folder, **engine_args):
    overrides = {"thinker.max_batch_tokens": 32, "thinker.sampling.max_tokens": 12}
    overrides["thinker.env.HF_MODULES_CACHE"] = str(folder / "modules")
    with serving(*text_only(folder, **on_cpu(**engine_args), **overrides)) as served:
        results = served.ask_all({"prompt_token_ids": prompt} for prompt in PROMPTS)
    expected = [
        model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0, len(prompt) :]
        for prompt in PROMPTS
    ]
    assert [result.token_ids for result in results] == [tokens.tolist() for tokens in expected]


@pytest.mark.parametrize("family", ["hunyuan_v1_dense", "hunyuan_v1_moe"])
def test_hunyuan_in_a_mixed_batch_equals_transformers(family, tmp_path):
    check(families.write(family, tmp_path), tmp_path)


def test_ernie_with_shared_experts_in_a_mixed_batch_equals_transformers(tmp_path):
    """vLLM reads ERNIE through code that comes with the checkpoint, not through transformers'
    classes. We write a configuration class with its keys, but no processor, so this is text only.
    """
    model = families.write(families.ERNIE, tmp_path)
    # vLLM 0.30.0's CPU router ignores this bias unless experts are chosen by groups.
    for name, weight in model.named_parameters():
        if name.endswith("e_score_correction_bias"):
            torch.nn.init.zeros_(weight)
    model.save_pretrained(tmp_path)
    text, vision = model.config.text_config, model.config.vision_config
    same = (
        "moe_k",
        "moe_intermediate_size",
        "moe_num_shared_experts",
        "hidden_act",
        "rms_norm_eps",
    )
    config = {
        **{key: getattr(text, key) for key in (*families.DECODER, *same)},
        "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
        "model_type": "tiny_ernie",
        "auto_map": {"AutoConfig": "configuration.Config"},
        "rope_theta": text.rope_parameters["rope_theta"],
        "freq_allocation": text.rope_parameters["mrope_section"][-1],
        "moe_num_experts": [text.moe_num_experts] * 2,
        "moe_layer_start_index": [1, 1],
        "moe_layer_end_index": [text.num_hidden_layers - 1] * 2,
        "im_patch_id": model.config.image_token_id,
        "pixel_hidden_size": vision.hidden_size,
        "spatial_conv_size": 2,
        "temporal_conv_size": 2,
        "use_temporal_conv": True,
        "vision_config": {**vision.to_dict(), "embed_dim": vision.hidden_size, "mlp_ratio": 4},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "configuration.py").write_text(CONFIG_CODE)
    # vLLM 0.30.0 calls ERNIE's rotary embedding with too many arguments in its CPU path.
    plain_rope = {"custom_ops": ["all", "-rotary_embedding"]}
    check(
        model,
        tmp_path,
        trust_remote_code=True,
        language_model_only=True,
        compilation_config=plain_rope,
    )
