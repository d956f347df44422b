"""Reads a Whisper's settings and tokenizer, without the slow import of transformers."""

from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from omni_serve.audio.mel import FFT_SIZE, HOP_LENGTH
from omni_serve.errors import ConfigError
from omni_serve.loading.checkpoint import checkpoint_folder, load_tokenizer, read_json
from omni_serve.models.whisper.pauses import FRAMES_PER_SECOND, RATE

DEFAULT_SIZES = {
    "vocab_size": 51865,
    "num_mel_bins": 80,
    "d_model": 384,
    "max_source_positions": 1500,
    "max_target_positions": 448,
    "encoder_layers": 4,
    "encoder_attention_heads": 6,
    "encoder_ffn_dim": 1536,
    "decoder_layers": 4,
    "decoder_attention_heads": 6,
    "decoder_ffn_dim": 1536,
}
"""What transformers takes for a size that a config leaves out."""


@dataclass(frozen=True)
class WhisperCheckpoint:
    folder: str
    config: dict[str, Any]
    generation_config: dict[str, Any]

    @classmethod
    def read(cls, model: str) -> Self:
        """Refuses a checkpoint that departs from Whisper in a way that neither backend follows."""
        folder = checkpoint_folder(model)
        config = DEFAULT_SIZES | read_json(folder, "config.json")
        model_type = config.get("model_type", "nameless")
        if model_type != "whisper":
            raise ConfigError(f"{model} is a {model_type} model, not a Whisper")
        if not config.get("is_causal", True):
            raise ConfigError(f"{model} has is_causal: false, and Whisper's decoder must be causal")
        seconds = config["max_source_positions"] / FRAMES_PER_SECOND
        if seconds < 30:
            raise ConfigError(f"{model} takes windows of {seconds:g} s, and this engine needs 30 s")

        preprocessor = read_json(folder, "preprocessor_config.json")
        fixed_values = {"sampling_rate": RATE, "n_fft": FFT_SIZE, "hop_length": HOP_LENGTH}
        for key, value in fixed_values.items():
            stated = preprocessor.get(key, value)
            if stated != value:
                raise ConfigError(f"{model} has the {key} {stated}, not Whisper's {value}")
        return cls(folder, config, read_json(folder, "generation_config.json") or config)

    def alignment_heads(self) -> list[tuple[int, int]]:
        """Returns the decoder's layers and heads whose cross-attention follows the speech."""
        layers = range(self.config["decoder_layers"])
        heads = range(self.config["decoder_attention_heads"])
        stated = self.generation_config.get("alignment_heads") or []
        # A distilled checkpoint may still name heads of its teacher's deeper decoder.
        existing = [(layer, head) for layer, head in stated if layer in layers and head in heads]
        return existing or list(product(layers[len(layers) // 2 :], heads))

    def tokenizer(self) -> Tokenizer:
        path = Path(self.folder, "tokenizer.json")
        if path.is_file():
            tokenizer = Tokenizer.from_file(str(path))
        else:  # Many fine-tuned models have only the older files, which transformers converts.
            tokenizer = load_tokenizer(self.folder).backend_tokenizer
        # A training run can leave these settings in the file.
        tokenizer.no_padding()
        tokenizer.no_truncation()
        return tokenizer
