"""What the int8 runner needs of a checkpoint, read without torch, which is slow to import."""

from dataclasses import dataclass
from typing import Any

from omni_serve.loading.checkpoint import read_json
from omni_serve.loading.weights import Shape

MAX_WEIGHTS = 1_800_000_000
"""A larger model runs in int8 only if that is asked for."""
_STATED = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "hidden_act"),
    *("num_attention_heads", "num_key_value_heads", "max_position_embeddings", "rms_norm_eps"),
)
_TOKENIZERS = {
    "llama": ("GPT2Tokenizer", "PreTrainedTokenizerFast", "TokenizersBackend"),
    "qwen2": ("Qwen2Tokenizer",),
    "qwen3": ("Qwen2Tokenizer",),
}
"""By model type, the classes that AutoTokenizer takes a checkpoint's word for. It mends others."""


class Unsupported(Exception):
    """Says why a model cannot run in int8."""


@dataclass(frozen=True)
class Architecture(Shape):
    kind: str
    vocab_size: int
    tied: bool
    inner: int
    """The width within a layer's MLP."""

    @property
    def weights(self) -> int:
        """How many a token is multiplied by."""
        layer = 3 * self.inner + 2 * (self.heads + self.kv_heads) * self.head_size
        return self.width * (self.layers * layer + self.vocab_size)

    @classmethod
    def read(cls, folder: str) -> "Architecture":
        config = _config(folder)
        width, heads = config["hidden_size"], config["num_attention_heads"]
        own = cls(
            width,
            config["num_hidden_layers"],
            heads,
            config["num_key_value_heads"],
            config.get("head_dim") or width // heads,
            config["max_position_embeddings"],
            _rope(config)["rope_theta"],
            config["rms_norm_eps"],
            config["model_type"],
            config["vocab_size"],
            config.get("tie_word_embeddings", False),
            config["intermediate_size"],
        )
        if config["hidden_act"] != "silu":
            raise Unsupported(f"its activation is {config['hidden_act']}, not silu")
        if _rope(config).get("rope_type", _rope(config).get("type")) not in (None, "default"):
            raise Unsupported("it scales its positions")
        if config.get("sliding_window") and config.get("use_sliding_window", own.kind == "llama"):
            raise Unsupported("it has a sliding window")
        if config.get("quantization_config"):
            raise Unsupported("it is quantised already")
        if own.head_size % 16:
            raise Unsupported("the size of its heads is not a multiple of 16")
        return own


def read_tokenizer(folder: str, kind: str) -> Any:
    """The tokenizer that AutoTokenizer would give. Importing that class imports torch."""
    import transformers

    settings = read_json(folder, "tokenizer_config.json")
    name = settings.get("tokenizer_class")
    if name not in _TOKENIZERS[kind] or "auto_map" in settings:
        name = "AutoTokenizer"
    return getattr(transformers, name).from_pretrained(folder)


def end_tokens(folder: str) -> int | list[int] | None:
    settings = read_json(folder, "generation_config.json") or read_json(folder, "config.json")
    return settings.get("eos_token_id")


def _config(folder: str) -> dict[str, Any]:
    config = read_json(folder, "config.json")
    if (kind := config.get("model_type")) not in _TOKENIZERS:
        raise Unsupported(f"it is a {kind} model, not llama, qwen2 or qwen3")
    stated = [*_STATED, "head_dim"] if kind == "qwen3" else _STATED
    if all(config.get(key) for key in stated) and _rope(config)["rope_theta"]:
        return config
    from transformers import AutoConfig

    return AutoConfig.from_pretrained(folder).to_dict()  # which knows each model's defaults


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """Checkpoints from before transformers 5 have the other two keys."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    return {"rope_theta": config.get("rope_theta"), **given}
