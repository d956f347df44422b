"""Qwen3-TTS with random weights, for tiny_checkpoint.py. The qwen-tts package loads it too."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers.core_model_loading import revert_weight_conversion

from omni_serve.models.qwen3_tts import networks
from scripts.tiny_common import SPECIAL, fill

_WORDS = ("assistant", "user")
_MERGES = [(word[:n], word[n]) for word in _WORDS for n in range(1, len(word))]
_TOKENS = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES), *SPECIAL.values()]
_ID = {name: _TOKENS.index(token) for name, token in SPECIAL.items()}
_CONTROLS = ("pad", "bos", "eos_token", "think", "nothink", "think_bos", "think_eos")
_LANGUAGES = ("chinese", "english", "french", "german", "italian", "japanese", "korean")
_LANGUAGES_AND_DIALECTS = (
    *(*_LANGUAGES, "portuguese", "russian", "spanish", "beijing_dialect", "sichuan_dialect"),
)
_PRESETS = {
    **dict.fromkeys(("serena", "vivian", "uncle_fu", "ryan", "aiden", "ono_anna", "sohee"), False),
    "eric": "sichuan_dialect",
    "dylan": "beijing_dialect",
}


def _decoder(width: int, inner: int, layers: int, heads: int, size: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 2,
        "head_dim": size,
        "rope_theta": 1000000,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 32768,
    }


def settings(kind: str, size: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The configurations of the model and of its codec."""
    decoder: dict[str, Any]
    if size == "tiny":
        codes = 64
        groups = 4
        text = (len(_TOKENS), 96)
        # Among the released models too, only some have a predictor narrower than the talker.
        talker = _decoder(64, 96, 2, 4, 16)
        predictor = _decoder(64 if kind == "base" else 48, 96, 2, 4, 16)
        speaker: dict[str, Any] = {"enc_channels": [16, 16, 16, 16, 48], "enc_se_channels": 8}
        decoder = _decoder(32, 64, 2, 4, 16) | {"latent_dim": 48, "codebook_dim": 32}
        decoder |= {"decoder_dim": 64, "sliding_window": 8}
        encoder = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
        encoder |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
        encoder |= {"num_filters": 4, "upsample_groups": 32, "sliding_window": 30}
        encoder |= {"codebook_dim": 16, "vector_quantization_hidden_dimension": 16}
    else:
        codes = 2048
        groups = 16
        text = (151936, 2048)
        wide = 2 if size == "1.7B" else 1
        talker = _decoder(1024 * wide, 3072 * wide, 28, 16, 128)
        predictor = _decoder(1024, 3072, 5, 16, 128)
        speaker = {}
        encoder = {}
        decoder = _decoder(512, 1024, 8, 16, 64) | {"latent_dim": 1024, "codebook_dim": 512}
        decoder |= {"decoder_dim": 1536, "sliding_window": 72, "num_key_value_heads": 16}
    ids = iter(range(codes, codes + 1024))
    presets = _PRESETS if kind == "custom_voice" else {}
    half = talker["head_dim"] // 2
    sections = [half - 2 * (5 * half // 16), 5 * half // 16, 5 * half // 16]
    talker |= {
        "code_predictor_config": predictor | {"vocab_size": codes, "num_code_groups": groups},
        "vocab_size": codes + 1024,
        "num_code_groups": groups,
        "text_vocab_size": text[0],
        "text_hidden_size": text[1],
        "rope_scaling": {"rope_type": "default", "interleaved": True, "mrope_section": sections},
        **{f"codec_{name}_id": next(ids) for name in _CONTROLS},
        "codec_language_id": {name: next(ids) for name in _LANGUAGES_AND_DIALECTS},
        "spk_id": {name: next(ids) for name in presets},
        "spk_is_dialect": presets,
    }
    config = {
        "architectures": ["Qwen3TTSForConditionalGeneration"],
        "model_type": "qwen3_tts",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz",
        "tts_model_type": kind,
        "tts_model_size": "0b6" if size == "0.6B" else "1b7",
        **{f"{n}_token_id": _ID[n] for n in _ID if n.startswith(("im_", "tts_"))},
        "talker_config": talker,
    }
    if kind == "base":
        config["speaker_encoder_config"] = speaker | {"enc_dim": talker["hidden_size"]}
    decoder |= {"codebook_size": codes, "num_quantizers": groups, "rope_theta": 10000}
    decoder |= {"upsample_rates": [8, 5, 4, 3], "upsampling_ratios": [2, 2], "rms_norm_eps": 1e-5}
    return config, {
        "architectures": ["Qwen3TTSTokenizerV2Model"],
        "model_type": config["tokenizer_type"],
        **dict.fromkeys(("input_sample_rate", "output_sample_rate"), 24000),
        **dict.fromkeys(("encode_downsample_rate", "decode_upsample_rate"), 1920),
        "encoder_valid_num_quantizers": groups,
        "encoder_config": encoder | {"codebook_size": codes, "num_quantizers": 2 * groups},
        "decoder_config": decoder,
    }


def _random(device: str, **builders: Any) -> Any:
    with torch.device("meta"):
        model = torch.nn.ModuleDict({name: build() for name, build in builders.items()})
    fill(model.to_empty(device=device))
    return model


def _tame(talker: Any, config: dict[str, Any], lingers: bool) -> None:
    """Channel 0 carries nothing but whether there is text left. While there is, speech goes on."""
    model = talker.model
    (first, _, second) = talker.text_projection
    for layer in model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    for table in (model.codec_embedding, *talker.code_predictor.model.codec_embedding):
        table.weight[:, 0] = 0
    model.text_embedding.weight[:, 0] = 0
    first.weight[0] = second.weight[0] = second.weight[:, 0] = first.bias[0] = 0
    first.weight[0, 0] = second.weight[0, 0] = 1
    first.weight[1:, 0] = 0
    level = 4 * len(model.layers) ** 0.5
    second.bias[0] = -level
    model.text_embedding.weight[_ID["tts_pad"], 0] = level * (1.08 if lingers else 2)
    head = talker.codec_head.weight
    eos = config["codec_eos_token_id"]
    head[:, 0] = 0
    head[eos] *= 1.5
    head[eos, 0] = 8 if lingers else 30
    # Sharp choices, so that the voice counts for more than the seed.
    for choice in (talker.codec_head, *talker.code_predictor.lm_head):
        choice.weight *= 3
    # A preset shares its position with others, and must still change what is said.
    model.codec_embedding.weight[list(config["spk_id"].values())] *= 3


def _codec(codec: dict[str, Any], device: str) -> dict[str, torch.Tensor]:
    model = _random(
        device,
        encoder=lambda: transformers.MimiModel(networks.encoder_config(codec["encoder_config"])),
        decoder=lambda: networks.CodecDecoder(codec["decoder_config"]),
    )
    mimi = revert_weight_conversion(model.encoder, model.encoder.state_dict())
    weights = {f"encoder.{n}": w for n, w in mimi.items() if not n.startswith(("dec", "upsample"))}
    weights |= model.decoder.state_dict(prefix="decoder.")
    model.decoder.decoder[-1].conv.weight *= 3
    random = torch.Generator(device).manual_seed(0)
    for name, weight in weights.items():
        if name.endswith(("cluster_usage", "initialized")):
            weight.uniform_(0.8, 1.2, generator=random)
        elif name.endswith(("embed_sum", "embedding_sum")):
            weight.normal_(generator=random)
        elif name.startswith("encoder.") and weight.ndim == 3:
            weight *= 3.5  # so that the recording decides the codes, and not the biases
        elif name.endswith("output_proj.weight") and name.startswith("decoder.quantizer"):
            # Unused, but part of the layout.
            weights = weights | {name.replace("output", "input"): weight.transpose(0, 1).clone()}
    return weights


def _save(folder: Path, weights: dict[str, torch.Tensor], **files: Any) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stored = {name: weight.contiguous().cpu() for name, weight in weights.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))


@torch.no_grad()
def write(
    folder: Path, kind: str = "base", size: str = "tiny", lingers: bool = True, device: str = "cpu"
) -> dict[str, Any]:
    """A character gives about one frame. One that `lingers` says some more, and ends by chance."""
    config, codec = settings(kind, size)
    builders = {"talker": lambda: networks.talker(config["talker_config"])}
    if speaker := config.get("speaker_encoder_config"):
        builders["speaker_encoder"] = lambda: networks.speaker_encoder(speaker)
    model = _random(device, **builders)
    _tame(model.talker, config["talker_config"], lingers)
    if speaker:
        for weight in model.speaker_encoder.parameters():
            # What all recordings have in common cancels.
            weight.sub_(weight.mean(1, keepdim=True)).mul_(3) if weight.ndim > 1 else weight.zero_()
        model.speaker_encoder.fc.weight *= 5
    sampling = {"top_k": 50, "top_p": 1.0, "temperature": 0.9}
    _save(
        folder,
        model.to(torch.bfloat16).state_dict(),
        config=config,
        generation_config={
            "do_sample": True,
            "repetition_penalty": 1.05,
            **sampling,
            "subtalker_dosample": True,
            **{f"subtalker_{k}": v for k, v in sampling.items()},
        },
        preprocessor_config={"processor_class": "Qwen3TTSProcessor"},
        vocab={token: id for id, token in enumerate(_TOKENS) if token not in SPECIAL.values()},
        tokenizer_config={
            "tokenizer_class": "Qwen2Tokenizer",
            "added_tokens_decoder": {
                _ID[name]: {"content": token, "special": True} for name, token in SPECIAL.items()
            },
        },
    )
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, _MERGES), ""]))
    extractor = {"feature_extractor_type": "EncodecFeatureExtractor", "sampling_rate": 24000}
    weights = _codec(codec, device)
    _save(folder / "speech_tokenizer", weights, config=codec, preprocessor_config=extractor)
    return config
