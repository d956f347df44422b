"""The sizes and options of a Llama-like decoder, read strictly from a transformers config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from omni_serve.kernels.int8.checks import UnsupportedModel, check_config

MODEL_TYPES = ("llama", "qwen2", "qwen3")

_SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
_KNOWN_KEYS = (
    *_SIZE_KEYS,
    "head_dim",
    "rms_norm_eps",
    "attention_bias",
    "mlp_bias",
    "tie_word_embeddings",
    "rope_theta",
    "rope_scaling",
    "rope_parameters",
    "sliding_window",
    "use_sliding_window",
    "max_window_layers",
    "layer_types",
    # Released checkpoints have these, and transformers does not act on them.
    "is_llama_config",
    "pretraining_tp",
    "max_sequence_length",
)
_FIXED_VALUES = {
    "hidden_act": "silu",
    "is_encoder_decoder": False,
    "rope_interleaved": False,
    "use_mrope": False,
    "partial_rotary_factor": 1,
}


class Llama3RopeScaling(NamedTuple):
    """The scaled RoPE of Llama 3.1 and later, which slows only the slow rotations."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        turns_in_context = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        kept = np.interp(turns_in_context, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return frequencies * (kept + (1 - kept) / self.factor)


@dataclass(frozen=True)
class DecoderConfig:
    """A stack of layers with RoPE and grouped-query attention; by default, RMSNorm and SwiGLU."""

    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int
    rope_theta: float
    norm_eps: float
    qk_norm: bool = False
    """Whether each head's queries and keys are normalised, as in Qwen3."""
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    layer_norm: bool = False
    """Whether the norms are LayerNorms, which subtract the mean and add a bias."""
    gelu_mlp: bool = False
    """Whether the MLP is `c_proj(gelu(c_fc(x)))`, with tanh's form of GELU, as in StarCoder2."""
    rope_scaling: Llama3RopeScaling | None = None

    def __post_init__(self) -> None:
        if self.head_dim % 16:
            raise UnsupportedModel("the size of its heads is not a multiple of 16")
        if self.num_heads % self.num_kv_heads:
            raise UnsupportedModel("its query heads are not a multiple of its key-value heads")

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> Self:
        """Reads the contents of a config.json, or raises UnsupportedModel with the reason."""
        config = with_defaults(config)
        check_config(config, _KNOWN_KEYS, _FIXED_VALUES)
        rope_scaling = _checked_rope_scaling(_rope_parameters(config))
        _check_full_attention(config)
        for key in _SIZE_KEYS:
            if type(config[key]) is not int or config[key] <= 0:
                raise UnsupportedModel(f"its {key} is {config[key]!r}, not a positive integer")

        model_type = config["model_type"]
        num_heads = config["num_attention_heads"]
        # Qwen2 always has biases on q, k and v and none elsewhere, whatever its config says.
        attention_bias = model_type != "qwen2" and bool(config.get("attention_bias"))
        return cls(
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            num_layers=config["num_hidden_layers"],
            num_heads=num_heads,
            num_kv_heads=config["num_key_value_heads"],
            head_dim=config.get("head_dim") or config["hidden_size"] // num_heads,
            max_positions=config["max_position_embeddings"],
            rope_theta=_rope_parameters(config)["rope_theta"],
            norm_eps=config["rms_norm_eps"],
            qk_norm=model_type == "qwen3",
            qkv_bias=attention_bias or model_type == "qwen2",
            o_bias=attention_bias,
            mlp_bias=model_type == "llama" and bool(config.get("mlp_bias")),
            rope_scaling=rope_scaling,
        )

    def inverse_frequencies(self) -> np.ndarray:
        """Returns the angle by which RoPE turns each pair of a head's channels for one position."""
        frequencies = self.rope_theta ** -np.arange(0, 1, 2 / self.head_dim)
        if self.rope_scaling:
            return self.rope_scaling.apply(frequencies)
        return frequencies

    def tensor_shapes(self, prefix: str) -> dict[str, tuple[int, ...]]:
        """Returns the name and shape of each tensor of the layers and of the final norm."""
        hidden = self.hidden_size
        queries = self.num_heads * self.head_dim
        keys = self.num_kv_heads * self.head_dim
        linears = [
            ("self_attn.q_proj", queries, hidden, self.qkv_bias),
            ("self_attn.k_proj", keys, hidden, self.qkv_bias),
            ("self_attn.v_proj", keys, hidden, self.qkv_bias),
            ("self_attn.o_proj", hidden, queries, self.o_bias),
        ]
        if self.gelu_mlp:
            linears += [
                ("mlp.c_fc", self.intermediate_size, hidden, self.mlp_bias),
                ("mlp.c_proj", hidden, self.intermediate_size, self.mlp_bias),
            ]
        else:
            linears += [
                ("mlp.gate_proj", self.intermediate_size, hidden, self.mlp_bias),
                ("mlp.up_proj", self.intermediate_size, hidden, self.mlp_bias),
                ("mlp.down_proj", hidden, self.intermediate_size, self.mlp_bias),
            ]
        layer = self._norm_shapes("input_layernorm") | self._norm_shapes("post_attention_layernorm")
        if self.qk_norm:
            layer["self_attn.q_norm.weight"] = (self.head_dim,)
            layer["self_attn.k_norm.weight"] = (self.head_dim,)
        for name, out_features, in_features, has_bias in linears:
            layer[f"{name}.weight"] = (out_features, in_features)
            if has_bias:
                layer[f"{name}.bias"] = (out_features,)

        shapes = self._norm_shapes(f"{prefix}norm")
        for index in range(self.num_layers):
            for name, shape in layer.items():
                shapes[f"{prefix}layers.{index}.{name}"] = shape
        return shapes

    def _norm_shapes(self, name: str) -> dict[str, tuple[int, ...]]:
        shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (self.hidden_size,)}
        if self.layer_norm:
            shapes[f"{name}.bias"] = (self.hidden_size,)
        return shapes


def with_defaults(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a config with transformers' defaults for the sizes that it leaves out.

    Released checkpoints state them all, which spares the slow import of transformers and torch.
    """
    model_type = config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise UnsupportedModel(f"it is a {model_type} model, not llama, qwen2 or qwen3")
    required = [*_SIZE_KEYS, "hidden_act", "rms_norm_eps"]
    if model_type == "qwen3":
        required.append("head_dim")
    if all(config.get(key) for key in required) and _rope_parameters(config)["rope_theta"]:
        return config

    from transformers import AutoConfig

    return AutoConfig.for_model(**config).to_dict()


def _rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Checkpoints from before transformers 5 have `rope_theta` and `rope_scaling` instead."""
    parameters = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_theta": config.get("rope_theta"), **parameters}


def _checked_rope_scaling(parameters: Mapping[str, Any]) -> Llama3RopeScaling | None:
    kinds = {parameters.get("rope_type"), parameters.get("type")} - {None}
    is_llama3 = kinds == {"llama3"}
    if not is_llama3 and kinds - {"default"}:
        raise UnsupportedModel("it scales its positions in another way than Llama 3")
    known = ["rope_theta", "rope_type", "type"]
    if is_llama3:
        known += Llama3RopeScaling._fields
    for key in parameters:
        if key not in known:
            raise UnsupportedModel(f"its RoPE has the parameter {key}, which int8 does not know")
    if not is_llama3:
        return None

    for key in Llama3RopeScaling._fields:
        if type(parameters.get(key)) not in (int, float) or parameters[key] <= 0:
            raise UnsupportedModel(f"its RoPE's {key} is not a positive number")
    scaling = Llama3RopeScaling._make(parameters[key] for key in Llama3RopeScaling._fields)
    if scaling.low_freq_factor >= scaling.high_freq_factor:
        raise UnsupportedModel("its RoPE's low_freq_factor is not below its high_freq_factor")
    return scaling


def _check_full_attention(config: Mapping[str, Any]) -> None:
    # Qwen's configs state a window even where `use_sliding_window` turns it off.
    if config["model_type"] == "llama":
        has_window = config.get("sliding_window") or config.get("use_sliding_window")
    else:
        has_window = config.get("use_sliding_window")
    layer_types = set(config.get("layer_types") or ())
    if has_window or layer_types - {"full_attention"}:
        raise UnsupportedModel("it has a sliding window")
