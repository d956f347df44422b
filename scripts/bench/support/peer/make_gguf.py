#!/usr/bin/env python3
"""Write a Llama-architecture checkpoint with a byte-level BPE vocabulary as an f16 GGUF.

It lets llama.cpp, the fastest CPU peer, run the same weights as the default thinker.

    pip install gguf safetensors huggingface_hub ml_dtypes
    python make_gguf.py HuggingFaceTB/SmolLM2-135M-Instruct smol-f16.gguf
    llama-quantize smol-f16.gguf smol-q8.gguf Q8_0
"""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file


def read_json(model: str, name: str) -> dict:
    return json.loads(Path(hf_hub_download(model, name)).read_text(encoding="utf-8"))


def interleave_rotary(weight: np.ndarray, heads: int) -> np.ndarray:
    """Reorder each head's rows from two halves (transformers) to pairs (llama.cpp)."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def add_tokenizer(writer: gguf.GGUFWriter, model: str, config: dict) -> None:
    tokenizer = read_json(model, "tokenizer.json")
    vocab = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(vocab, key=vocab.get)
    merges = [m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(merges)
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(model, "tokenizer_config.json")["chat_template"])


def main(model: str, out: str) -> None:
    config = read_json(model, "config.json")
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_tokenizer(writer, model, config)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in load_file(hf_hub_download(model, "model.safetensors")).items():
        if "q_proj" in name:
            weight = interleave_rotary(weight, heads)
        elif "k_proj" in name:
            weight = interleave_rotary(weight, kv_heads)
        dtype = np.float16 if weight.ndim == 2 else np.float32
        known_as = names.get_name(name, try_suffixes=(".weight",))
        if known_as is None:
            sys.exit(f"llama.cpp has no name for the tensor {name}")
        writer.add_tensor(known_as, weight.astype(dtype))

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
