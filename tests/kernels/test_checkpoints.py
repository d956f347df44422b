"""The int8 decoder takes a checkpoint only if it computes the same model as transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_serve.kernels.int8.checks import UnsupportedModel
from omni_serve.kernels.llama.causal_lm import CausalLMCheckpoint
from omni_serve.kernels.llama.config import DecoderConfig
from omni_serve.loading.checkpoint import checkpoint_folder, load_text_tokenizer, read_json
from tests.kernels.tiny_models import TINY, load, logits_alone, random_model, relative_error

TOKENS = [5, 80, 13, 199, 42]
Q_PROJ = "model.layers.0.self_attn.q_proj"


def change_tensors(folder, changes):
    """A value of None removes the tensor."""
    path = folder / "model.safetensors"
    tensors = {**load_file(path), **changes}
    tensors = {name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}
    save_file(tensors, path, {"format": "pt"})


def assert_follows_transformers(folder):
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    expected = reference(torch.tensor([TOKENS])).logits[0]
    assert relative_error(logits_alone(load(folder), TOKENS), expected) < 0.05


def write_config(folder, kind="llama", without=(), **changes):
    """In the layout of transformers 4, which most released checkpoints have."""
    config = {**TINY, "hidden_act": "silu", "rms_norm_eps": 1e-5, "rope_theta": 5e5, **changes}
    config = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps({"model_type": kind, **config}))
    return str(folder)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("without", [(), ("rope_theta",), ("rms_norm_eps",)])
def test_a_config_means_what_it_means_to_transformers(kind, without, tmp_path):
    folder = write_config(tmp_path, kind, without)
    ours = DecoderConfig.from_dict(read_json(folder, "config.json"))
    theirs = transformers.AutoConfig.from_pretrained(folder)
    assert ours.rope_theta == theirs.rope_parameters["rope_theta"]
    assert ours.norm_eps == theirs.rms_norm_eps
    assert ours.head_dim == getattr(theirs, "head_dim", 16)


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def test_llama_3s_scaled_rope_has_transformers_frequencies(tmp_path):
    folder = write_config(tmp_path, rope_scaling=LLAMA3, head_dim=64, max_position_embeddings=2**17)
    ours = DecoderConfig.from_dict(read_json(folder, "config.json")).inverse_frequencies()
    config = transformers.AutoConfig.from_pretrained(folder)
    theirs = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding(config).inv_freq
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_llama_3s_scaled_rope_gives_transformers_logits(tmp_path):
    rope = {**LLAMA3, "rope_theta": 100.0, "original_max_position_embeddings": 16}
    random_model(rope_parameters=rope).save_pretrained(tmp_path)
    assert_follows_transformers(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": "gpt2"}, "gpt2 model"),
        ({"hidden_act": "gelu"}, "not silu"),
        ({"rope_scaling": {"type": "linear", "factor": 2.0}}, "scales its positions"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "scales its positions"),
        ({"rope_scaling": {**LLAMA3, "factor": None}}, "factor is not a positive number"),
        ({"rope_scaling": {**LLAMA3, "high_freq_factor": 1}}, "is not below"),
        ({"kind": "qwen2", "sliding_window": 8, "use_sliding_window": True}, "sliding window"),
        ({"quantization_config": {"bits": 4}}, "quantised already"),
        ({"head_dim": 8}, "multiple of 16"),
        ({"is_causal": False}, "is_causal is False"),
        ({"attention_multiplier": 0.5}, "the key attention_multiplier"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "the key auto_map"),
        ({"transformers_weights": "other.safetensors"}, "the key transformers_weights"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "RoPE has the parameter"),
        ({"kind": "qwen2", "layer_types": ["sliding_attention"] * 2}, "sliding window"),
        ({"num_key_value_heads": 4}, "not a multiple of its key-value heads"),
        ({"num_hidden_layers": -1}, "not a positive integer"),
    ],
)
def test_a_model_that_would_run_wrongly_is_declined(changes, cause, tmp_path):
    with pytest.raises(UnsupportedModel, match=cause):
        CausalLMCheckpoint.read(write_config(tmp_path, **changes))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"pretraining_tp": 1, "rope_scaling": None, "attention_bias": False}),
        (
            "llama",
            {"is_llama_config": True, "rope_interleaved": False, "transformers.js_config": {}},
        ),
        ("qwen2", {"sliding_window": 32768, "use_sliding_window": False, "use_mrope": False}),
        ("qwen3", {"head_dim": 128, "max_window_layers": 28, "sliding_window": None}),
    ],
)
def test_the_keys_of_released_checkpoints_are_understood(kind, settings, tmp_path):
    common = {"architectures": [], "torch_dtype": "bfloat16", "use_cache": True, "eos_token_id": 2}
    folder = write_config(tmp_path, kind, **common, **settings)
    assert DecoderConfig.from_dict(read_json(folder, "config.json")).qk_norm == (kind == "qwen3")


@pytest.mark.parametrize(
    ("tied", "changes", "cause"),
    [
        (True, {"lm_head.weight": torch.ones(200, 96)}, "its own lm_head"),
        (False, {"lm_head.weight": None}, "lacks the tensor lm_head.weight"),
        (False, {"lm_head.bias": torch.ones(200)}, "has the tensor lm_head.bias"),
        (False, {f"{Q_PROJ}.bias": torch.ones(96)}, "q_proj.bias, which its config does not"),
        (False, {"model.layers.0.self_attn.q_norm.weight": torch.ones(16)}, "has the tensor"),
        (False, {"model.layers.2.input_layernorm.weight": torch.ones(96)}, "has the tensor"),
        (False, {f"{Q_PROJ}.weight": torch.ones(64, 96)}, "has the shape"),
        (False, {f"{Q_PROJ}.weight": torch.ones(96, 96, dtype=torch.int8)}, "of the type I8"),
    ],
)
def test_tensors_that_are_not_exactly_the_configs_are_declined(tied, changes, cause, tmp_path):
    random_model(tie_word_embeddings=tied).save_pretrained(tmp_path)
    change_tensors(tmp_path, changes)
    with pytest.raises(UnsupportedModel, match=cause):
        CausalLMCheckpoint.read(str(tmp_path))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_a_config_that_is_silent_on_tying_means_what_it_means_to_transformers(kind, tmp_path):
    random_model(kind).save_pretrained(tmp_path)
    config = read_json(str(tmp_path), "config.json")
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    tied = CausalLMCheckpoint.read(str(tmp_path)).head != "lm_head"
    assert tied == transformers.AutoConfig.from_pretrained(tmp_path).tie_word_embeddings


def test_a_stored_copy_of_a_tied_head_and_stored_rope_frequencies_are_accepted(tmp_path):
    model = random_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    frequencies = "model.layers.0.self_attn.rotary_emb.inv_freq"
    change_tensors(tmp_path, {"lm_head.weight": model.lm_head.weight, frequencies: torch.ones(8)})
    assert_follows_transformers(tmp_path)


@pytest.mark.parametrize(
    "stale", ["model_old.safetensors", "model-00009-of-00009.safetensors", "model.safetensors"]
)
def test_the_files_that_are_read_are_those_that_transformers_reads(stale, tmp_path):
    random_model().save_pretrained(tmp_path, max_shard_size="300KB")
    assert (tmp_path / "model.safetensors.index.json").is_file()
    save_file(random_model(seed=1).state_dict(), tmp_path / stale, {"format": "pt"})
    assert_follows_transformers(tmp_path)


def test_a_tensor_in_two_shards_is_declined(tmp_path):
    random_model().save_pretrained(tmp_path, max_shard_size="300KB")
    first, *_, last = sorted(tmp_path.glob("model-*.safetensors"))
    tensors = {**load_file(first), **load_file(last)}
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, last)
    with pytest.raises(UnsupportedModel, match="two shards"):
        CausalLMCheckpoint.read(str(tmp_path))


def test_a_folder_of_pickled_weights_is_left_to_torch(tmp_path):
    model = random_model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(UnsupportedModel, match=r"there is no model\.safetensors"):
        CausalLMCheckpoint.read(str(tmp_path))


@pytest.mark.models
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "GPT2Tokenizer"),
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "TokenizersBackend"),
        ("llama", "LlamaTokenizer"),
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen3", "Qwen2Tokenizer"),
    ],
)
def test_the_tokenizer_is_the_one_that_transformers_chooses(kind, name, tmp_path):
    source = Path(checkpoint_folder("HuggingFaceTB/SmolLM2-135M-Instruct"))
    (tmp_path / "tokenizer.json").symlink_to(source / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    folder = write_config(tmp_path, kind)
    expected = transformers.AutoTokenizer.from_pretrained(folder)
    assert type(load_text_tokenizer(folder)) is type(expected)
