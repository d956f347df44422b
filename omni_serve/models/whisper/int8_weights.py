"""Checks that the int8 kernel computes a checkpoint, and quantises its weights into the disk cache.

A start that finds them there opens no tensor of the checkpoint.
"""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omni_serve.kernels.code import LANES
from omni_serve.kernels.int8.checks import UnsupportedModel, check_config, check_tensors
from omni_serve.kernels.int8.quantize import HADAMARD_SIZE, pack_matrix
from omni_serve.kernels.int8.window_attention import MAX_TERMS
from omni_serve.kernels.processor import aligned_zeros
from omni_serve.loading import disk_cache, hub
from omni_serve.loading.weights import UnreadableWeights, Weights
from omni_serve.models.whisper.checkpoint import DEFAULT_SIZES, WhisperCheckpoint
from omni_serve.models.whisper.int8_kernel import CONVOLUTION_WIDTH, WhisperSizes

log = logging.getLogger("omni_serve")

_UNUSED_KEYS = """
    dropout activation_dropout encoder_layerdrop decoder_layerdrop init_std apply_spec_augment
    mask_time_prob mask_time_length mask_time_min_masks mask_feature_prob mask_feature_length
    mask_feature_min_masks use_weighted_layer_sum classifier_proj_size median_filter_width
"""
"""These are for training, for classification and for transformers' own word times."""
_KNOWN_KEYS = frozenset({*DEFAULT_SIZES, "tie_word_embeddings", *_UNUSED_KEYS.split()})
_FIXED_VALUES = {
    "activation_function": "gelu",
    "scale_embedding": False,
    "is_encoder_decoder": True,
}
_TOKEN_EMBEDDINGS = "model.decoder.embed_tokens.weight"
_AUDIO_POSITIONS = "model.encoder.embed_positions.weight"
_TEXT_POSITIONS = "model.decoder.embed_positions.weight"
_LM_HEAD = "proj_out.weight"

_ReadTensor = Callable[[str], np.ndarray]


class Int8Weights(NamedTuple):
    packed: np.ndarray
    """The bytes that the kernel reads."""
    audio_positions: np.ndarray
    text_positions: np.ndarray
    token_embeddings: np.ndarray
    """In float16, in which Whisper was released."""


def read_sizes(config: Mapping[str, Any]) -> WhisperSizes:
    """Raises UnsupportedModel, with the reason, unless the kernel computes this model."""
    # In transformers, num_hidden_layers is another name for encoder_layers.
    fixed_values = {**_FIXED_VALUES, "num_hidden_layers": config["encoder_layers"]}
    check_config(config, _KNOWN_KEYS, fixed_values)
    sizes = WhisperSizes(
        hidden_size=config["d_model"],
        intermediate_size=config["encoder_ffn_dim"],
        num_heads=config["encoder_attention_heads"],
        encoder_layers=config["encoder_layers"],
        decoder_layers=config["decoder_layers"],
        vocab_size=config["vocab_size"],
        num_mel_bins=config["num_mel_bins"],
    )
    if config["decoder_attention_heads"] != sizes.num_heads:
        raise UnsupportedModel("its encoder and its decoder have different numbers of heads")
    if config["decoder_ffn_dim"] != sizes.intermediate_size:
        raise UnsupportedModel("its encoder and its decoder have MLPs of different sizes")
    if sizes.hidden_size % HADAMARD_SIZE or sizes.intermediate_size % HADAMARD_SIZE:
        raise UnsupportedModel(f"its widths are not multiples of {HADAMARD_SIZE}")
    if sizes.hidden_size % (sizes.num_heads * LANES):
        raise UnsupportedModel(f"the size of its heads is not a multiple of {LANES}")
    if sizes.head_dim > MAX_TERMS:
        raise UnsupportedModel(f"its heads are larger than {MAX_TERMS}")
    return sizes


def load_weights(
    checkpoint: WhisperCheckpoint, sizes: WhisperSizes, zero_point: int
) -> Int8Weights:
    """Returns the checkpoint's weights from the disk cache, or else quantises them."""
    config = checkpoint.config
    layout = np.dtype(
        [
            ("packed", np.uint8, sizes.weights_dtype().itemsize),
            ("audio_positions", np.float32, (config["max_source_positions"], sizes.hidden_size)),
            ("text_positions", np.float32, (config["max_target_positions"], sizes.hidden_size)),
            ("token_embeddings", np.float16, (sizes.vocab_size, sizes.hidden_size)),
        ]
    )
    memory = aligned_zeros(layout.itemsize)
    weights = Int8Weights(*memory.view(layout)[0])

    def fill() -> None:
        memory[:] = 0
        with hub.reading(checkpoint.folder):
            _pack_weights(_open_tensors(checkpoint, sizes), sizes, zero_point, weights)

    key = cache_key(f"weights of {sizes} {zero_point}", checkpoint)
    disk_cache.read_into_or_fill(key, memory.data, fill)
    return weights


def cache_key(description: str, checkpoint: WhisperCheckpoint) -> str:
    # transformers chooses among a folder's formats, so every file there counts.
    files = sorted(path for path in Path(checkpoint.folder).iterdir() if path.is_file())
    return disk_cache.key(description, files, Path(__file__).parent)


def _open_tensors(checkpoint: WhisperCheckpoint, sizes: WhisperSizes) -> _ReadTensor:
    """Returns a function that reads a tensor as float32, by its name in transformers' model."""
    tied = checkpoint.config.get("tie_word_embeddings", True)
    expected = _tensor_shapes(checkpoint.config, sizes)
    if not tied:
        expected[_LM_HEAD] = expected[_TOKEN_EMBEDDINGS]
    try:
        if Path(checkpoint.folder, "adapter_config.json").exists():
            raise UnsupportedModel("it has an adapter")
        weights = Weights(checkpoint.folder)
        check_tensors(weights.shapes, expected)
    except (UnreadableWeights, UnsupportedModel) as reason:
        from omni_serve.models.whisper.torch_model import read_state_dict

        # Fine-tuned models are often pickles. transformers reads those, or says what is wrong.
        log.info("transformers reads the weights in %s: %s", checkpoint.folder, reason)
        return read_state_dict(checkpoint.folder).__getitem__

    def read(name: str) -> np.ndarray:
        if tied and name == _LM_HEAD:
            name = _TOKEN_EMBEDDINGS
        return weights.floats(name)

    return read


def _tensor_shapes(config: Mapping[str, Any], sizes: WhisperSizes) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor of a model whose output head is its embedding."""
    hidden = sizes.hidden_size
    shapes: dict[str, tuple[int, ...]] = {
        _AUDIO_POSITIONS: (config["max_source_positions"], hidden),
        _TEXT_POSITIONS: (config["max_target_positions"], hidden),
        _TOKEN_EMBEDDINGS: (sizes.vocab_size, hidden),
    }

    def add_module(name: str, *weight_shape: int) -> None:
        shapes[f"{name}.weight"] = weight_shape
        if _has_bias(name):
            shapes[f"{name}.bias"] = weight_shape[:1]

    def add_stack(stack: str, num_layers: int, *attentions: str) -> None:
        add_module(f"{stack}.layer_norm", hidden)
        for layer in _layer_names(stack, num_layers):
            add_module(f"{layer}.final_layer_norm", hidden)
            add_module(f"{layer}.fc1", sizes.intermediate_size, hidden)
            add_module(f"{layer}.fc2", hidden, sizes.intermediate_size)
            for attention in attentions:
                add_module(f"{layer}.{attention}_layer_norm", hidden)
                for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
                    add_module(f"{layer}.{attention}.{projection}", hidden, hidden)

    add_module("model.encoder.conv1", hidden, sizes.num_mel_bins, CONVOLUTION_WIDTH)
    add_module("model.encoder.conv2", hidden, hidden, CONVOLUTION_WIDTH)
    add_stack("model.encoder", sizes.encoder_layers, "self_attn")
    add_stack("model.decoder", sizes.decoder_layers, "self_attn", "encoder_attn")
    return shapes


def _layer_names(stack: str, num_layers: int) -> list[str]:
    return [f"{stack}.layers.{index}" for index in range(num_layers)]


def _has_bias(module: str) -> bool:
    return not module.endswith(("k_proj", "proj_out"))


def _pack_weights(
    read: _ReadTensor, sizes: WhisperSizes, zero_point: int, weights: Int8Weights
) -> None:
    """Fills `weights`, which must be zeros."""

    def pack_linear(panels: np.ndarray, *modules: str) -> None:
        pack_matrix(panels, *_fuse(read, modules), zero_point)

    def pack_normed(struct: np.void, norm: str, *modules: str) -> None:
        struct["norm"] = np.concatenate([read(f"{norm}.weight"), read(f"{norm}.bias")])
        pack_linear(struct["matrix"], *modules)

    weights.audio_positions[:] = read(_AUDIO_POSITIONS)
    weights.text_positions[:] = read(_TEXT_POSITIONS)
    weights.token_embeddings[:] = read(_TOKEN_EMBEDDINGS)
    (packed,) = weights.packed.view(sizes.weights_dtype())
    for name in ("conv1", "conv2"):
        by_frame = read(f"model.encoder.{name}.weight").mT.reshape(sizes.hidden_size, -1)
        pack_matrix(packed[name], by_frame, read(f"model.encoder.{name}.bias"), zero_point)

    encoder_layers = _layer_names("model.encoder", sizes.encoder_layers)
    decoder_layers = _layer_names("model.decoder", sizes.decoder_layers)
    structs = [*packed["encoder"], *packed["decoder"]]
    for struct, layer in zip(structs, encoder_layers + decoder_layers, strict=True):
        qkv = [f"{layer}.self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj")]
        pack_normed(struct["qkv_proj"], f"{layer}.self_attn_layer_norm", *qkv)
        pack_linear(struct["out_proj"], f"{layer}.self_attn.out_proj")
        pack_normed(struct["fc1"], f"{layer}.final_layer_norm", f"{layer}.fc1")
        pack_linear(struct["fc2"], f"{layer}.fc2")
    cross_kv_projections = []
    for struct, layer in zip(packed["decoder"], decoder_layers, strict=True):
        cross = f"{layer}.encoder_attn"
        pack_normed(struct["cross_q_proj"], f"{cross}_layer_norm", f"{cross}.q_proj")
        pack_linear(struct["cross_out_proj"], f"{cross}.out_proj")
        cross_kv_projections += [f"{cross}.k_proj", f"{cross}.v_proj"]
    pack_normed(packed["cross_kv_proj"], "model.encoder.layer_norm", *cross_kv_projections)
    pack_normed(packed["lm_head"], "model.decoder.layer_norm", "proj_out")


def _fuse(read: _ReadTensor, modules: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Returns one weight and one bias for linear layers that read the same input."""
    weights = [read(f"{module}.weight") for module in modules]
    biases = []
    for module, weight in zip(modules, weights, strict=True):
        if _has_bias(module):
            biases.append(read(f"{module}.bias"))
        else:
            biases.append(np.zeros(len(weight), np.float32))
    if len(modules) == 1:  # The output head is too large to copy for nothing.
        return weights[0], biases[0]
    return np.concatenate(weights), np.concatenate(biases)
