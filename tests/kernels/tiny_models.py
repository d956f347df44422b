"""Small random causal language models, and ways to run them on the int8 decoder."""

import numpy as np
import torch
import transformers

from omni_serve.kernels.llama.causal_lm import CausalLMCheckpoint
from omni_serve.kernels.llama.decoder import DecoderInput

TINY = {
    "vocab_size": 200,
    "hidden_size": 96,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}


def random_model(model_type="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(model_type, **{**TINY, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.data = torch.randn_like(weight) * 0.1 + ("norm" in name)
    return model


def load(folder, threads=2):
    return CausalLMCheckpoint.read(str(folder)).load(threads)


def tiny(model_type, folder, seed=0, **changes):
    model = random_model(model_type, seed, **changes)
    model.save_pretrained(folder)
    return model, load(folder)


def logits_alone(decoder, tokens):
    cache = decoder.new_cache()
    return np.array([decoder.forward([DecoderInput(cache, [token])]).logits[0] for token in tokens])


def relative_error(actual, expected):
    expected = np.asarray(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
