"""Checks that a checkpoint holds exactly what the int8 kernels compute.

The kernels implement a few architectures by hand. A config key or a tensor that they do not know
may change the model, so it is a reason to decline the checkpoint and let torch run it.
"""

from collections.abc import Collection, Mapping

_METADATA_KEYS = """
    architectures model_type dtype torch_dtype transformers_version transformers.js_config
    _name_or_path name_or_path _commit_hash _from_model_config _attn_implementation
    _attn_implementation_autoset _flash_attn_2_enabled attn_implementation tokenizer_class
    unsloth_version unsloth_fixed id2label label2id problem_type finetuning_task prefix
    task_specific_params
"""
_EXECUTION_KEYS = """
    use_cache return_dict output_attentions output_hidden_states chunk_size_feed_forward torchscript
    use_bfloat16 tf_legacy_loss gradient_checkpointing initializer_range attention_dropout
"""
_GENERATION_KEYS = """
    bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id
    max_length min_length do_sample temperature top_k top_p typical_p repetition_penalty
    length_penalty diversity_penalty early_stopping num_beams num_beam_groups num_return_sequences
    no_repeat_ngram_size encoder_no_repeat_ngram_size exponential_decay_length_penalty bad_words_ids
    forced_bos_token_id forced_eos_token_id forced_decoder_ids suppress_tokens begin_suppress_tokens
    remove_invalid_values output_scores return_dict_in_generate
"""
_INERT_KEYS = frozenset(f"{_METADATA_KEYS} {_EXECUTION_KEYS} {_GENERATION_KEYS}".split())
"""Config keys of any transformers model that have no effect on the logits of a forward pass."""

_COMMON_FIXED_VALUES: dict[str, object] = {
    "is_causal": True,
    "add_cross_attention": False,
    "cross_attention_hidden_size": None,
    "tie_encoder_decoder": False,
    "is_decoder": False,
    "pruned_heads": {},
}


class UnsupportedModel(Exception):
    """A model cannot run on the int8 kernels. The message gives the reason, starting with "it"."""


def check_config(
    config: Mapping[str, object], known_keys: Collection[str], fixed_values: Mapping[str, object]
) -> None:
    """Raises UnsupportedModel unless every key of a transformers config is understood.

    The caller reads `known_keys` itself, or knows that they have no effect. The keys of
    `fixed_values` are settings of which the kernels implement only that value.
    """
    if config.get("quantization_config"):
        raise UnsupportedModel("it is quantised already")
    fixed_values = {**_COMMON_FIXED_VALUES, "quantization_config": None, **fixed_values}
    for key, value in config.items():
        if key in fixed_values:
            if value != fixed_values[key]:
                raise UnsupportedModel(f"its {key} is {value}, not {fixed_values[key]}")
        elif key not in known_keys and key not in _INERT_KEYS:
            raise UnsupportedModel(f"its config has the key {key}, which int8 does not know")


def check_tensors(
    stored: Mapping[str, tuple[int, ...]], expected: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises UnsupportedModel unless the stored tensors have the expected names and shapes."""
    for name, shape in expected.items():
        if name not in stored:
            raise UnsupportedModel(f"it lacks the tensor {name}")
        if stored[name] != shape:
            raise UnsupportedModel(f"its tensor {name} has the shape {stored[name]}, not {shape}")
    for name in stored:
        if name not in expected:
            raise UnsupportedModel(f"it has the tensor {name}, which its config does not call for")
