"""Qwen3-TTS's networks, for which transformers has no classes.

They are put together from transformers' blocks, under the names that the released weights have.
"""

from collections import OrderedDict
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from transformers import MimiConfig, Qwen3Config, Qwen3Model
from transformers.activations import ACT2FN
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet
from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as omni
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import (
    Qwen3OmniMoeCode2WavConfig,
)

from omni_serve.errors import ConfigError
from omni_serve.generation.codec import code2wav
from omni_serve.generation.codec.decoder import StreamingDecoder
from omni_serve.generation.codec.layers import (
    CodebookEmbedding,
    StreamingConv1d,
    StreamingSequential,
)

_TRANSFORMER_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "hidden_act",
    "rms_norm_eps",
    "num_attention_heads",
    "num_key_value_heads",
    "attention_bias",
    "max_position_embeddings",
)
_CODEC_KEYS = (
    "codebook_size",
    "num_quantizers",
    "sliding_window",
    "decoder_dim",
    "upsample_rates",
    "upsampling_ratios",
)
_SPEAKER_ENCODER_DEFAULTS = {
    "mel_dim": 128,
    "enc_dim": 1024,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}
"""The settings that the released configurations leave out."""


def _transformer_settings(config: dict[str, Any], *extra_keys: str) -> dict[str, Any]:
    """Translate one of the checkpoint's transformer configurations into transformers' terms.

    The talker's RoPE has three axes, but their positions are always equal, so plain RoPE does the
    same. A setting that would change the results, and that is not carried over, is refused.
    """
    scaling = config.get("rope_scaling") or {}
    rope_type = scaling.get("type", scaling.get("rope_type", "default"))
    if rope_type != "default":
        raise ConfigError(f"Qwen3-TTS cannot run with a rope_scaling of type {rope_type!r}")
    if config.get("use_sliding_window"):
        raise ConfigError("Qwen3-TTS cannot run with use_sliding_window")
    if config.get("is_causal") is False:
        raise ConfigError("Qwen3-TTS cannot run with is_causal: false")

    settings = {key: config[key] for key in (*_TRANSFORMER_KEYS, *extra_keys) if key in config}
    default_head_dim = config["hidden_size"] // config["num_attention_heads"]
    rope = {"rope_type": "default", "rope_theta": float(config["rope_theta"])}
    settings["head_dim"] = config.get("head_dim") or default_head_dim
    settings["rope_parameters"] = rope
    return settings


def _backbone(config: dict[str, Any]) -> Qwen3Model:
    if set(config.get("layer_types") or ()) - {"full_attention"}:
        raise ConfigError("Qwen3-TTS cannot run with layer_types other than full_attention")
    model = Qwen3Model(Qwen3Config(**_transformer_settings(config, "vocab_size")))
    del model.embed_tokens
    return model


def talker(config: dict[str, Any]) -> nn.ModuleDict:
    """The talker with its code predictor."""
    predictor_config = config["code_predictor_config"]
    hidden_size = config["hidden_size"]
    text_size = config["text_hidden_size"]
    predictor_size = predictor_config["hidden_size"]
    codebook_size = predictor_config["vocab_size"]
    residual_codebooks = range(config["num_code_groups"] - 1)

    model = _backbone(config)
    model.codec_embedding = nn.Embedding(config["vocab_size"], hidden_size)
    model.text_embedding = nn.Embedding(config["text_vocab_size"], text_size)
    text_projection = OrderedDict(
        linear_fc1=nn.Linear(text_size, text_size),
        act=ACT2FN[model.config.hidden_act],
        linear_fc2=nn.Linear(text_size, hidden_size),
    )

    predictor = _backbone(predictor_config)
    predictor.codec_embedding = nn.ModuleList(
        nn.Embedding(codebook_size, hidden_size) for _ in residual_codebooks
    )
    heads = [nn.Linear(predictor_size, codebook_size, bias=False) for _ in residual_codebooks]
    projection = nn.Identity()
    if predictor_size != hidden_size:
        projection = nn.Linear(hidden_size, predictor_size)
    code_predictor = {
        "model": predictor,
        "lm_head": nn.ModuleList(heads),
        "small_to_mtp_projection": projection,
    }

    return nn.ModuleDict(
        {
            "model": model,
            "text_projection": nn.Sequential(text_projection),
            "codec_head": nn.Linear(hidden_size, config["vocab_size"], bias=False),
            "code_predictor": nn.ModuleDict(code_predictor),
        }
    )


def speaker_encoder(config: dict[str, Any]) -> ECAPA_TimeDelayNet:
    return ECAPA_TimeDelayNet(SimpleNamespace(**_SPEAKER_ENCODER_DEFAULTS | config))


def encoder_config(config: dict[str, Any]) -> MimiConfig:
    """The codec's encoder is Mimi's. As qwen-tts runs it, it attends to the whole recording."""
    return MimiConfig(**config | {"decoder_config": None, "sliding_window": 1 << 20})


class _ResidualQuantizer(nn.Module):
    """Its codebooks are stored as in training: as sums of vectors, and how many each sum has."""

    def __init__(self, num_codebooks: int, codebook_size: int, channels: int) -> None:
        super().__init__()
        layers = nn.ModuleList()
        for _ in range(num_codebooks):
            codebook = {
                "embedding_sum": torch.empty(codebook_size, channels // 2),
                "cluster_usage": torch.empty(codebook_size),
            }
            layers.append(nn.ModuleDict({"_codebook": nn.ParameterDict(codebook)}))
        self.vq = nn.ModuleDict({"layers": layers})
        self.output_proj = nn.Conv1d(channels // 2, channels, 1, bias=False)

    def tables(self) -> torch.Tensor:
        """What each code adds to a frame, as `[codebooks, codebook_size, channels]`."""
        centroids = []
        for layer in self.vq.layers:
            codebook = layer._codebook
            counts = codebook.cluster_usage.clamp(min=1e-5)
            centroids.append(codebook.embedding_sum / counts[:, None])
        return torch.stack(centroids) @ self.output_proj.weight[:, :, 0].T


class CodecDecoder(nn.Module):
    """Holds the weights of the codec's decoder, from which `to_streaming` builds what runs.

    It is Qwen3-Omni's Code2Wav with other first layers, and its transposed convolutions trim
    nothing from the start of the signal.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = Qwen3OmniMoeCode2WavConfig(**_transformer_settings(config, *_CODEC_KEYS))
        codebook_size = self.config.codebook_size
        codebook_dim = config["codebook_dim"]
        latent_dim = config["latent_dim"]
        num_residual = self.config.num_quantizers - 1
        self.quantizer = nn.ModuleDict(
            {
                "rvq_first": _ResidualQuantizer(1, codebook_size, codebook_dim),
                "rvq_rest": _ResidualQuantizer(num_residual, codebook_size, codebook_dim),
            }
        )
        self.pre_conv = omni.Qwen3OmniMoeCausalConvNet(codebook_dim, latent_dim, 3)
        self.pre_transformer = omni.Qwen3OmniMoeCode2WavTransformerModel(self.config)
        self.pre_transformer.input_proj = nn.Linear(latent_dim, self.config.hidden_size)
        self.pre_transformer.output_proj = nn.Linear(self.config.hidden_size, latent_dim)

        self.upsample = nn.ModuleList()
        for ratio in self.config.upsampling_ratios:
            conv = omni.Qwen3OmniMoeCausalTransConvNet(latent_dim, latent_dim, ratio, ratio)
            self.upsample.append(nn.Sequential(conv, omni.Qwen3OmniMoeConvNeXtBlock(latent_dim)))

        blocks = range(len(self.config.upsample_rates))
        last_channels = self.config.decoder_dim // 2 ** len(blocks)
        self.decoder = nn.Sequential(
            omni.Qwen3OmniMoeCausalConvNet(latent_dim, self.config.decoder_dim, 7),
            *(omni.Qwen3OmniMoeCode2WavDecoderBlock(self.config, index) for index in blocks),
            omni.Qwen3OmniMoeSnakeBeta(last_channels),
            omni.Qwen3OmniMoeCausalConvNet(last_channels, 1, 7),
        )
        for module in self.modules():
            if isinstance(module, omni.Qwen3OmniMoeCausalTransConvNet):
                module.left_pad = 0

    def to_streaming(self, dtype: torch.dtype, sample_rate: int) -> StreamingDecoder:
        """Load the weights in float32 first: the codebooks are worked out before they are cast."""
        tables = torch.cat([quantizer.tables() for quantizer in self.quantizer.values()])
        # Unlike `self.to(dtype)`, this leaves the rotary frequencies, a buffer, in float32.
        for weight in self.parameters():
            weight.data = weight.data.to(dtype)
        to_latents = StreamingSequential(
            CodebookEmbedding(tables.to(dtype)),
            StreamingConv1d(self.pre_conv.conv),
            self.pre_transformer.input_proj,
            code2wav.streaming_transformer(self.pre_transformer),
            self.pre_transformer.output_proj,
        )
        return code2wav.streaming_code2wav(self, to_latents, sample_rate)
