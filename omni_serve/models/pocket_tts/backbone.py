"""Loads the talker's transformer, on the int8 kernels or on torch.

With its RoPE channels reordered, it is StarCoder2's decoder without biases. So its tensors are
given that model's names, which both runners know.
"""

import numpy as np
import torch

from omni_serve.engines.base import Setup
from omni_serve.errors import ConfigError
from omni_serve.generation.frames.backbone import Int8Backbone, TorchBackbone
from omni_serve.generation.loader import choose_runner
from omni_serve.generation.torch.placement import Placement
from omni_serve.generation.torch.prepack import prepack
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.kernels.llama.decoder import Int8Decoder
from omni_serve.loading.weights import Weights
from omni_serve.models.pocket_tts.config import BackboneConfig
from omni_serve.models.pocket_tts.weights import LayerReader, split_in_proj

Backbone = TorchBackbone | Int8Backbone

_CONTEXT_LENGTH = 2048
"""The model states none. A voice and the longest piece, with its frames, take about half of it."""
_NORM_EPS = 1e-5


class _RenamedWeights(Weights):
    """The backbone's tensors, by StarCoder2's names. Each is read only when it is asked for."""

    def __init__(self, reader: LayerReader, config: BackboneConfig) -> None:
        self._reader = reader
        self._sources: dict[str, tuple[str, np.ndarray | slice]] = {}
        self.paths = reader.weights.paths
        self.shapes = {}
        self.dtypes = {}

        width = config.d_model
        query_size = config.num_heads * config.head_dim
        stacked_size = query_size + 2 * config.kv_heads * config.head_dim
        projections = split_in_proj(config.num_heads, config.kv_heads, config.head_dim)
        linears = [
            ("self_attn.o_proj", "self_attn.out_proj", (width, query_size)),
            ("mlp.c_fc", "linear1", (config.intermediate_size, width)),
            ("mlp.c_proj", "linear2", (width, config.intermediate_size)),
        ]
        self._add_norm("norm", "flow_lm.out_norm", width)
        for index in range(config.num_layers):
            layer = f"layers.{index}"
            stored = f"flow_lm.transformer.{layer}"
            self._add_norm(f"{layer}.input_layernorm", f"{stored}.norm1", width)
            self._add_norm(f"{layer}.post_attention_layernorm", f"{stored}.norm2", width)
            in_proj = f"{stored}.self_attn.in_proj.weight"
            for name, rows in projections.items():
                self._add(f"{layer}.self_attn.{name}.weight", in_proj, (stacked_size, width), rows)
            for name, stored_name, shape in linears:
                self._add(f"{layer}.{name}.weight", f"{stored}.{stored_name}.weight", shape)

    def stored(self, name: str) -> np.ndarray:
        source, rows = self._sources[name]
        return self._reader.weights.stored(source)[rows]

    def _add_norm(self, name: str, source: str, width: int) -> None:
        self._add(f"{name}.weight", f"{source}.weight", (width,))
        self._add(f"{name}.bias", f"{source}.bias", (width,))

    def _add(
        self,
        name: str,
        source: str,
        source_shape: tuple[int, ...],
        rows: np.ndarray | slice = slice(None),
    ) -> None:
        self._reader.expect(source, *source_shape)
        self._sources[name] = (source, rows)
        num_rows = len(np.arange(source_shape[0])[rows])
        self.shapes[name] = (num_rows, *source_shape[1:])
        self.dtypes[name] = self._reader.weights.dtypes[source]


def load_backbone(setup: Setup, config: BackboneConfig, reader: LayerReader) -> Backbone:
    weights = _RenamedWeights(reader, config)
    return choose_runner(
        setup,
        load_int8=lambda: _load_int8(setup, config, weights),
        load_torch=lambda: _load_torch(setup, config, weights),
    )


def _load_int8(setup: Setup, config: BackboneConfig, weights: Weights) -> Backbone:
    decoder_config = DecoderConfig(
        hidden_size=config.d_model,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_layers,
        num_heads=config.num_heads,
        num_kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        max_positions=_CONTEXT_LENGTH,
        rope_theta=config.max_period,
        norm_eps=_NORM_EPS,
        layer_norm=True,
        gelu_mlp=True,
    )
    return Int8Backbone(Int8Decoder(decoder_config, weights, max_threads=setup.threads, prefix=""))


def _load_torch(setup: Setup, config: BackboneConfig, weights: Weights) -> Backbone:
    from accelerate import init_empty_weights
    from transformers import Starcoder2Config, Starcoder2Model

    placement = Placement.of(setup.stage)
    if len(placement.devices) > 1:
        raise ConfigError(f"{setup.name}.devices: Pocket TTS runs on one device")
    placement.enter()
    decoder_config = Starcoder2Config(
        vocab_size=1,
        bos_token_id=None,
        eos_token_id=None,
        hidden_size=config.d_model,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.num_layers,
        num_attention_heads=config.num_heads,
        num_key_value_heads=config.kv_heads,
        head_dim=config.head_dim,
        max_position_embeddings=_CONTEXT_LENGTH,
        rope_parameters={"rope_type": "default", "rope_theta": config.max_period},
        norm_epsilon=_NORM_EPS,
        use_bias=False,
    )
    with init_empty_weights():
        decoder = Starcoder2Model(decoder_config)
    del decoder.embed_tokens
    tensors = {
        name: torch.from_numpy(weights.floats(name)).to(placement.dtype) for name in weights.shapes
    }
    decoder.load_state_dict(tensors, assign=True)
    decoder.to(placement.devices[0]).eval().requires_grad_(False)
    prepack(decoder)
    return TorchBackbone(decoder)
