"""Qwen3-Omni and Qwen2.5-Omni with random weights, for tiny_checkpoint.py."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import pre_tokenizers

from scripts.tiny_common import SPECIAL, fill

MEDIA = ("audio", "audio_bos", "audio_eos", "image", "video", "vision_bos", "vision_eos")
WORDS = ["system", "user", "assistant", "<think>", "</think>", "<tool_call>", "</tool_call>"]
ID = {name: 256 + index for index, name in enumerate([*SPECIAL, *WORDS])}
VOCABULARY = 288
WIDTH = 64
CODES = 64
TEMPLATE = """\
{%- for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}
{%- if message.content is string %}{{ message.content }}
{%- else %}{% for part in message.content %}
{%- if part.type == 'text' %}{{ part.text }}
{%- elif part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>
{%- else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>
{%- endif %}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}
{%- if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{% endif %}"""


def _decoder(width: int, **more: Any) -> dict[str, Any]:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
    return {"hidden_size": width, "intermediate_size": 96, "num_hidden_layers": 2, **heads, **more}


def _rope(**more: Any) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], **more}


def _media_ids(suffix: str) -> dict[str, int]:
    return {
        **{f"{kind}_token_{suffix}": ID[kind] for kind in ("audio", "image", "video")},
        "audio_start_token_id": ID["audio_bos"],
        "audio_end_token_id": ID["audio_eos"],
        "vision_start_token_id": ID["vision_bos"],
        "vision_end_token_id": ID["vision_eos"],
    }


AUDIO = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "d_model": 16}
VISION = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2}


def qwen3_settings() -> dict[str, Any]:
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    media = {**_media_ids("id"), "position_id_per_seconds": 13}
    controls = ("pad_id", "bos_id", "eos_token_id", "nothink_id", "think_bos_id", "think_eos_id")
    return {
        "thinker_config": {
            "text_config": _decoder(
                WIDTH,
                num_hidden_layers=3,
                vocab_size=VOCABULARY,
                rope_parameters=_rope(interleaved=True),
                **experts,
            ),
            "audio_config": {**AUDIO, "output_dim": WIDTH, "downsample_hidden_size": 8},
            "vision_config": {
                **VISION,
                "out_hidden_size": WIDTH,
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": [0, 1],
            },
            "user_token_id": ID["user"],
            **media,
        },
        "talker_config": {
            # transformers takes the last 1,024 ids for control tokens.
            "text_config": _decoder(
                48,
                vocab_size=CODES + 1024,
                shared_expert_intermediate_size=32,
                rope_parameters=_rope(interleaved=True),
                **experts,
            ),
            "code_predictor_config": _decoder(48, vocab_size=CODES, num_code_groups=4),
            "num_code_groups": 4,
            "spatial_merge_size": 2,
            "thinker_hidden_size": WIDTH,
            "accept_hidden_layer": 2,
            **{f"codec_{name}": CODES + index for index, name in enumerate(controls)},
            "speaker_id": {"chelsie": CODES + 10, "ethan": CODES + 11, "aiden": CODES + 12},
            **media,
        },
        "code2wav_config": {
            **_decoder(32, num_attention_heads=2),
            "codebook_size": CODES,
            "num_quantizers": 4,
            "decoder_dim": 64,
            "sliding_window": 8,
        },
        **{
            f"{name}_token_id": ID[name]
            for name in ("im_start", "im_end", "tts_pad", "tts_bos", "tts_eos", *WORDS[:3])
        },
    }


def qwen25_settings() -> dict[str, Any]:
    controls = ("pad", "start", "end", "mask")
    return {
        "thinker_config": {
            "text_config": _decoder(WIDTH, vocab_size=VOCABULARY, rope_parameters=_rope()),
            "audio_config": {**AUDIO, "output_dim": WIDTH},
            "vision_config": {**VISION, "out_hidden_size": WIDTH, "fullatt_block_indexes": [1]},
            "eos_token_id": ID["im_end"],
            **_media_ids("index"),
        },
        "talker_config": {
            **_decoder(WIDTH, vocab_size=CODES + 4, embedding_size=WIDTH, rope_parameters=_rope()),
            "tts_text_start_token_id": ID["tts_bos"],
            "tts_text_end_token_id": ID["tts_eos"],
            "tts_text_pad_token_id": ID["tts_pad"],
            **{f"tts_codec_{name}_token_id": CODES + i for i, name in enumerate(controls)},
            **_media_ids("index"),
        },
        "token2wav_config": {
            "dit_config": {
                "hidden_size": 32,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "head_dim": 16,
                "num_embeds": CODES,
                "look_ahead_layers": [1],
                "look_backward_layers": [0],
                **dict.fromkeys(("emb_dim", "enc_emb_dim", "enc_dim"), 16),
                **dict.fromkeys(("enc_attention_channels", "enc_se_channels"), 8),
                "enc_channels": [16, 16, 16, 16, 48],
            },
            "bigvgan_config": {
                "upsample_initial_channel": 64,
                "resblock_kernel_sizes": [3],
                "resblock_dilation_sizes": [[1, 3, 5]],
            },
        },
    }


def _tame(model: Any, project: Any, eos: int, codes: int, pad_weight: float) -> None:
    """Make the thinker write printable text, and the talker stop soon after the text has."""
    # The vocabulary's first 94 tokens are printable ASCII.
    writable = torch.zeros_like(model.thinker.lm_head.weight[:, :1])
    writable[:94] = writable[ID["im_end"]] = 1
    model.thinker.lm_head.weight *= writable
    pad = model.thinker.get_input_embeddings().weight[ID["tts_pad"]]
    pad *= pad_weight
    head = model.talker.codec_head.weight
    head[codes:] = 0
    head[eos] = 0.42 * torch.nn.functional.normalize(project(pad), dim=0)


def _write_processor(folder: Path, name: str, patch_size: int) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *SPECIAL.values(), *WORDS]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=[],
        eos_token=SPECIAL["im_end"],
        extra_special_tokens={f"{kind}_token": SPECIAL[kind] for kind in MEDIA},
    )
    tokenizer.add_tokens(list(SPECIAL.values()), special_tokens=True)
    tokenizer.add_tokens(WORDS)
    tokenizer.save_pretrained(folder)
    preprocessor = {
        "processor_class": name,
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": 128,
        "chunk_length": 30,
        "image_processor_type": "Qwen2VLImageProcessor",
        "patch_size": patch_size,
        "min_pixels": 56 * 56,
        "max_pixels": 512 * 512,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor, indent=2))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))


@torch.no_grad()
def random_qwen3(
    settings: dict[str, Any],
    pad_weight: float = 5.0,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
) -> Any:
    """The larger `pad_weight`, the sooner after the text the talker stops."""
    config = transformers.Qwen3OmniMoeConfig(**settings)
    with torch.device("meta"):
        model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    fill(model.to(dtype).to_empty(device=device))
    talker = config.talker_config
    codes = config.code2wav_config.codebook_size
    _tame(model, model.talker.text_projection, talker.codec_eos_token_id, codes, pad_weight)
    # A speaker shares its position with tts_pad, which would otherwise drown it.
    model.talker.get_input_embeddings().weight[list(talker.speaker_id.values())] *= 2 * pad_weight
    return model


def write_qwen3(folder: Path, model: Any = None, shard_size: str = "1MB") -> None:
    (model or random_qwen3(qwen3_settings())).save_pretrained(folder, max_shard_size=shard_size)
    _write_processor(folder, "Qwen3OmniMoeProcessor", 16)


@torch.no_grad()
def write_qwen25(folder: Path) -> None:
    config = transformers.Qwen2_5OmniConfig(**qwen25_settings())
    model = transformers.Qwen2_5OmniForConditionalGeneration(config)
    fill(model)
    _tame(model, model.talker.thinker_to_talker_proj, model.talker.codec_eos_token, CODES, 1.8)
    model.save_pretrained(folder, max_shard_size="1MB")
    _write_processor(folder, "Qwen2_5OmniProcessor", 14)
    random = torch.Generator().manual_seed(0)
    speakers = {
        name: {
            "bos_token": VOCABULARY - 1 - index,
            "cond": torch.randn(1, 16, generator=random),
            "ref_mel": torch.randn(1, 40, 80, generator=random),
        }
        for index, name in enumerate(("Chelsie", "Ethan"))
    }
    torch.save(speakers, folder / "spk_dict.pt")
