"""Qwen3-TTS's networks, put together from transformers' blocks under the released names."""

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

_DECODER_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act", "rms_norm_eps"),
    *("num_attention_heads", "num_key_value_heads", "attention_bias", "max_position_embeddings"),
)
_CODEC_KEYS = (
    *("codebook_size", "num_quantizers", "sliding_window"),
    *("decoder_dim", "upsample_rates", "upsampling_ratios"),
)
_SPEAKER_ENCODER = {
    "mel_dim": 128,
    "enc_dim": 1024,
    "enc_channels": [512, 512, 512, 512, 1536],
    "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1],
    "enc_attention_channels": 128,
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
}
"""What the released configurations leave out."""


def _settings(config: dict[str, Any], *more: str) -> dict[str, Any]:
    """The talker's three rotary axes are always equal, so plain RoPE does the same."""
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = {"rope_type": "default", "rope_theta": float(config["rope_theta"])}
    given = {key: config[key] for key in (*_DECODER_KEYS, *more) if key in config}
    return {**given, "head_dim": size, "rope_parameters": rope}


def _decoder(config: dict[str, Any], layers: bool) -> Any:
    model = Qwen3Model(Qwen3Config(**_settings(config, "vocab_size")))
    del model.embed_tokens
    if not layers:
        del model.layers
    return model


def _group(**parts: Any) -> Any:
    return nn.ModuleDict(parts)


def talker(config: dict[str, Any], layers: bool = True) -> Any:
    """Without `layers`, its two decoders wait for something to stand in for them."""
    small = config["code_predictor_config"]
    width, narrow, text = config["hidden_size"], small["hidden_size"], config["text_hidden_size"]
    codes, further = small["vocab_size"], range(config["num_code_groups"] - 1)
    model, predictor = _decoder(config, layers), _decoder(small, layers)
    model.codec_embedding = nn.Embedding(config["vocab_size"], width)
    model.text_embedding = nn.Embedding(config["text_vocab_size"], text)
    predictor.codec_embedding = nn.ModuleList(nn.Embedding(codes, width) for _ in further)
    projection = OrderedDict(
        linear_fc1=nn.Linear(text, text),
        act=ACT2FN[model.config.hidden_act],
        linear_fc2=nn.Linear(text, width),
    )
    return _group(
        model=model,
        text_projection=nn.Sequential(projection),
        codec_head=nn.Linear(width, config["vocab_size"], bias=False),
        code_predictor=_group(
            model=predictor,
            lm_head=nn.ModuleList(nn.Linear(narrow, codes, bias=False) for _ in further),
            small_to_mtp_projection=nn.Identity() if narrow == width else nn.Linear(width, narrow),
        ),
    )


def speaker_encoder(config: dict[str, Any]) -> Any:
    return ECAPA_TimeDelayNet(SimpleNamespace(**_SPEAKER_ENCODER | config))


def encoder_config(config: dict[str, Any]) -> Any:
    """The codec's encoder is Mimi's. As qwen-tts runs it, it attends to the whole recording."""
    return MimiConfig(**config | {"decoder_config": None, "sliding_window": 1 << 20})


class _Codebooks(nn.Module):
    """Residual codebooks. They are stored as in training: sums of vectors, and their counts."""

    def __init__(self, count: int, size: int, width: int) -> None:
        super().__init__()
        books = (
            nn.ParameterDict(
                {"embedding_sum": torch.empty(size, width // 2), "cluster_usage": torch.empty(size)}
            )
            for _ in range(count)
        )
        self.vq = _group(layers=nn.ModuleList(_group(_codebook=book) for book in books))
        self.output_proj = nn.Conv1d(width // 2, width, 1, bias=False)

    def tables(self) -> torch.Tensor:
        """`[count, size, width]`: what each code adds to a frame."""
        books = [layer._codebook for layer in self.vq.layers]
        means = [book.embedding_sum / book.cluster_usage.clamp(min=1e-5)[:, None] for book in books]
        return torch.stack(means) @ self.output_proj.weight[:, :, 0].T


class CodecDecoder(nn.Module):
    """Qwen3-Omni's Code2Wav with another way in, and transposed convolutions that lose nothing."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.config = own = Qwen3OmniMoeCode2WavConfig(**_settings(config, *_CODEC_KEYS))
        size, width, latent = own.codebook_size, config["codebook_dim"], config["latent_dim"]
        self.quantizer = _group(
            rvq_first=_Codebooks(1, size, width),
            rvq_rest=_Codebooks(own.num_quantizers - 1, size, width),
        )
        self.pre_conv = omni.Qwen3OmniMoeCausalConvNet(width, latent, 3)
        self.pre_transformer = omni.Qwen3OmniMoeCode2WavTransformerModel(own)
        self.pre_transformer.input_proj = nn.Linear(latent, own.hidden_size)
        self.pre_transformer.output_proj = nn.Linear(own.hidden_size, latent)
        self.upsample = nn.ModuleList(
            nn.Sequential(
                omni.Qwen3OmniMoeCausalTransConvNet(latent, latent, ratio, ratio),
                omni.Qwen3OmniMoeConvNeXtBlock(latent),
            )
            for ratio in own.upsampling_ratios
        )
        blocks = range(len(own.upsample_rates))
        self.decoder = nn.Sequential(
            omni.Qwen3OmniMoeCausalConvNet(latent, own.decoder_dim, 7),
            *(omni.Qwen3OmniMoeCode2WavDecoderBlock(own, block) for block in blocks),
            omni.Qwen3OmniMoeSnakeBeta(own.decoder_dim >> len(blocks)),
            omni.Qwen3OmniMoeCausalConvNet(own.decoder_dim >> len(blocks), 1, 7),
        )
        for module in self.modules():
            if isinstance(module, omni.Qwen3OmniMoeCausalTransConvNet):
                module.left_pad = 0

    def prepare(self, dtype: torch.dtype) -> None:
        """With the weights loaded in float32, make one table of the codebooks."""
        tables = torch.cat([books.tables() for books in self.quantizer.values()])
        del self.quantizer
        self.device, self.dtype, self._table = tables.device, dtype, tables.flatten(0, 1).to(dtype)
        self._offsets = torch.arange(len(tables), device=self.device)[:, None] * tables.shape[1]
        for weight in self.parameters():  # The rotary frequencies, a buffer, keep their precision.
            weight.data = weight.data.to(dtype)

    def latents(self, codes: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        transformer = self.pre_transformer
        hidden = self.pre_conv(
            nn.functional.embedding(codes + self._offsets, self._table).sum(1).mT
        )
        hidden = transformer(
            inputs_embeds=transformer.input_proj(hidden.mT), position_ids=positions, use_cache=False
        )
        return transformer.output_proj(hidden.last_hidden_state).mT
