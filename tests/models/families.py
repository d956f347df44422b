"""Tiny random checkpoints of the dense and MoE thinker families, in the released layouts.

Heads have size 32, the smallest that vLLM's CPU build takes. Tokens are bytes.
"""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MEDIA_TOKENS = {
    "image_start_token": "<|IMAGE_START|>",
    "image_token": "<|IMAGE_PLACEHOLDER|>",
    "image_end_token": "<|IMAGE_END|>",
    "video_start_token": "<|VIDEO_START|>",
    "video_token": "<|VIDEO_PLACEHOLDER|>",
    "video_end_token": "<|VIDEO_END|>",
}
EOS = 256
TEMPLATE = """\
{%- for message in messages %}{{ message.role + ': ' }}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}
{%- else %}<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>
{%- endif %}{% endfor %}{% endif %}{{ '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}assistant: {% endif %}"""

DECODER = {
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    # With the usual 0.02, or tied embeddings, a reply hardly depends on its prompt.
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
}
TEXT_FAMILIES = {
    "hunyuan_v1_dense": {},
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}
ERNIE = "ernie4_5_vl_moe"
FAMILIES = (*TEXT_FAMILIES, ERNIE)


def write(family, folder, **changes):
    """Save `family`, a `model_type`, and return the model. `changes` go to its decoder's config."""
    tokenizer = write_tokenizer(folder)
    torch.manual_seed(0)
    if family == ERNIE:
        model = _ernie(Path(folder), tokenizer, changes)
    else:
        settings = {**DECODER, **TEXT_FAMILIES[family], **changes}
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return model.eval()


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<end>", *MEDIA_TOKENS.values()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        extra_special_tokens=MEDIA_TOKENS,
        chat_template=TEMPLATE,
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def _ernie(folder, tokenizer, changes):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
    config = transformers.Ernie4_5_VLMoeConfig(
        text_config={
            **DECODER,
            "num_hidden_layers": 3,  # the first is dense
            "moe_num_experts": 4,
            "moe_k": 2,
            "moe_num_shared_experts": 2,
            "moe_intermediate_size": [64, 32],  # of the experts for text, and for pictures
            "rope_parameters": rope,
            **changes,
        },
        vision_config={
            "depth": 1,
            "hidden_size": 64,
            "num_heads": 2,
            "intermediate_size": 256,
            "initializer_range": 0.1,
        },
        tie_word_embeddings=False,
        **{f"{name}_id": getattr(tokenizer, f"{name}_id") for name in MEDIA_TOKENS},
    )
    model = transformers.Ernie4_5_VLMoeForConditionalGeneration(config)
    # They start at zero, which would send every token to the same experts.
    for name, weight in model.named_parameters():
        if name.endswith(("gate.weight", "e_score_correction_bias")):
            torch.nn.init.normal_(weight, std=0.1)
        elif "vision_moe.experts" in name:  # or a picture's large features would drown them
            torch.nn.init.normal_(weight, std=0.3)
    size = {"shortest_edge": 56 * 56, "longest_edge": 168 * 168}
    transformers.Ernie4_5_VLMoeImageProcessorPil(size=size).save_pretrained(folder)
    return model
