"""Loads a whole transformers causal language model as an int8 decoder, without importing torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from omni_serve.kernels.int8.checks import UnsupportedModel, check_tensors
from omni_serve.kernels.llama.config import DecoderConfig, with_defaults
from omni_serve.kernels.llama.decoder import Int8Decoder, weight_shapes
from omni_serve.loading.checkpoint import read_json
from omni_serve.loading.weights import UnreadableWeights, Weights

MAX_AUTO_WEIGHTS = 1_800_000_000
"""A model with more weights than this runs in int8 only if that is asked for."""

_EMBEDDING = "model.embed_tokens"
_LM_HEAD = "lm_head"


@dataclass(frozen=True)
class CausalLMCheckpoint:
    """A checkpoint whose config keys and tensors have all been checked."""

    model_type: str
    config: DecoderConfig
    vocab_size: int
    weights: Weights
    head: str
    """The module whose weight gives the logits. In a tied model, that is the embedding."""

    @classmethod
    def read(cls, folder: str) -> Self:
        """Raises UnsupportedModel, with the reason, if the kernels would compute another model."""
        settings = with_defaults(read_json(folder, "config.json"))
        config = DecoderConfig.from_dict(settings)
        if Path(folder, "adapter_config.json").exists():
            raise UnsupportedModel("it has an adapter")
        try:
            weights = Weights(folder)
        except UnreadableWeights as error:
            raise UnsupportedModel(f"its weights cannot be read without torch: {error}") from error

        tied = settings.get("tie_word_embeddings", False)
        has_lm_head = f"{_LM_HEAD}.weight" in weights
        table_shape = (settings["vocab_size"], config.hidden_size)
        expected = config.tensor_shapes("model.")
        expected[f"{_EMBEDDING}.weight"] = table_shape
        if has_lm_head or not tied:
            expected[f"{_LM_HEAD}.weight"] = table_shape
        check_tensors(weight_shapes(weights, ""), expected)

        head = _LM_HEAD
        if tied:
            head = _EMBEDDING
            # Qwen3's small models are tied, and still store a copy of the embedding as the head.
            if has_lm_head and not _head_equals_embedding(weights):
                raise UnsupportedModel("its config ties the embeddings, but it has its own lm_head")
        return cls(settings["model_type"], config, settings["vocab_size"], weights, head)

    @property
    def num_weights(self) -> int:
        """How many weights each token is multiplied by."""
        config = self.config
        attention = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
        mlp = 3 * config.intermediate_size
        return config.hidden_size * (config.num_layers * (attention + mlp) + self.vocab_size)

    def load(self, max_threads: int, head_rows: Sequence[Sequence[int]] = ()) -> Int8Decoder:
        """With `head_rows`, the decoder has a head for each of those lists of token ids."""
        return Int8Decoder(
            self.config,
            self.weights,
            max_threads=max_threads,
            embedding=_EMBEDDING,
            heads=[self.head],
            head_rows=head_rows,
        )


def _head_equals_embedding(weights: Weights) -> bool:
    head = weights.stored(f"{_LM_HEAD}.weight")
    embedding = weights.stored(f"{_EMBEDDING}.weight")
    if head.dtype != embedding.dtype:
        return np.array_equal(head.astype(np.float32), embedding.astype(np.float32))
    # NumPy compares integers many times faster than bfloat16.
    as_integers = np.dtype(f"u{head.itemsize}")
    return np.array_equal(head.view(as_integers), embedding.view(as_integers))
