"""Loads a codec from its library, and decodes whole windows of frames with it."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedModel

from omni_serve.errors import ConfigError
from omni_serve.generation.torch.placement import Placement
from omni_serve.loading import hub
from omni_serve.loading.checkpoint import checkpoint_folder
from omni_serve.models.codec_lm.codecs import CodecSpec

WindowDecoder = Callable[[Tensor], Tensor]
"""From `[windows, frames, frame_size]` codes to each window's samples."""


def load_transformers_codec(model: str, placement: Placement) -> PreTrainedModel:
    folder = checkpoint_folder(model)
    with hub.reading(folder):
        return placement.load(AutoModel, folder)


def load_window_decoder(model: str, spec: CodecSpec, placement: Placement) -> WindowDecoder:
    if spec.kind == "snac":
        return partial(_decode_snac, _load_snac(model, placement), spec)
    codec = load_transformers_codec(model, placement)
    if spec.kind == "encodec":
        return partial(_decode_encodec, codec)
    return partial(_decode, codec)


def _decode(codec: PreTrainedModel, codes: Tensor) -> Tensor:
    return codec.decode(audio_codes=codes.mT).audio_values


def _decode_encodec(codec: PreTrainedModel, codes: Tensor) -> Tensor:
    return codec.decode(codes.mT[None], audio_scales=[None]).audio_values


def _decode_snac(codec: nn.Module, spec: CodecSpec, codes: Tensor) -> Tensor:
    levels = codes.split(list(spec.codes_per_frame), dim=2)
    return codec.decode([level.flatten(1) for level in levels])


def _load_snac(model: str, placement: Placement) -> nn.Module:
    try:
        from snac import SNAC
    except ImportError as error:
        raise ConfigError(
            "SNAC needs its makers' package. Install it with pip install '.[snac]' in the clone"
        ) from error

    config = hub.fetch(model, "config.json")
    weights = hub.fetch(model, "pytorch_model.bin")
    placement.enter()
    with hub.reading(weights):
        codec = SNAC.from_config(config)
        codec.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    return codec.to(placement.devices[0], placement.dtype).eval().requires_grad_(False)
