"""The frame talkers that scripts/gpu_check.py knows, each beside its makers' own code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers

from scripts import tiny_qwen3_tts, tiny_qwen_omni
from scripts.bench import qwen

Generate = Callable[[Sequence[str], bool], list[np.ndarray]]
"""From texts of one length, and whether to be greedy, to their audio. It runs them as one batch."""
THINKER = {
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e6,
        "mrope_section": [24, 20, 20],
        "interleaved": True,
    },
}
"""Qwen3-Omni's thinker with 16 of its 128 experts. A token costs the same, and a prompt less."""


@dataclass(frozen=True)
class Family:
    """Its name is that of a shipped pipeline with the stages `talker` and `vocoder`."""

    write: Callable[[Path, bool, str], int]
    """Writes random weights to a folder, tiny or not, made on a device. A text's length must decide
    its speech's. Returns how many numbers the talker keeps for a position."""
    reference: Callable[[Path, str, torch.dtype], Generate] | None
    """None: transformers has no class for it, and the tests compare it with its makers' package."""
    overrides: Mapping[str, object] = field(default_factory=dict)
    frames_per_char: int = 1
    """About how many frames each random letter gives."""
    package: str | None = None
    """What `write` imports that a machine with only omni-serve's dependencies lacks."""


def _write_omni(folder: Path, tiny: bool, device: str) -> int:
    """The released sizes, but for the thinker's vocabulary, encoders and spare experts: 16 GB."""
    model = qwen.random_model(128, tiny, device, THINKER, torch.bfloat16)
    tiny_qwen_omni.write_qwen3(folder, model, "2GB")
    talker = model.config.talker_config.text_config
    return 2 * talker.num_hidden_layers * talker.num_key_value_heads * talker.head_dim


def _omni_reference(folder: Path, device: str, dtype: torch.dtype) -> Generate:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, device_map=device, use_kernels=False
    )
    turn = (
        "<|im_start|>user\nRead this aloud, word for word:\n{}<|im_end|>\n<|im_start|>assistant\n"
    )

    def generate(texts: Sequence[str], greedy: bool) -> list[np.ndarray]:
        ids = torch.tensor([tokenizer.encode(turn.format(text)) for text in texts], device=device)
        replies = [[*tokenizer.encode(text), qwen.END] for text in texts]
        _, wavs = model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            thinker_do_sample=False,
            thinker_eos_token_id=qwen.END,
            thinker_pad_token_id=qwen.END,
            thinker_prefix_allowed_tokens_fn=lambda row, so_far: [
                replies[row][len(so_far) - ids.shape[1]]
            ],
            talker_do_sample=not greedy,
            talker_max_new_tokens=2 * len(texts[0]),
            talker_pad_token_id=model.config.talker_config.codec_eos_token_id,
        )
        return [wav.flatten().cpu().numpy() for wav in wavs]

    return generate


def _write_tts(folder: Path, tiny: bool, device: str) -> int:
    """The 1.7B CustomVoice model, with which the record was set. It takes 4.5 GB."""
    size = "tiny" if tiny else "1.7B"
    talker = tiny_qwen3_tts.write(folder, "custom_voice", size, False, device)["talker_config"]
    return 2 * talker["num_hidden_layers"] * talker["num_key_value_heads"] * talker["head_dim"]


def _write_pocket(folder: Path, tiny: bool, device: str) -> int:
    """The default model's sizes, or the smallest released model's."""
    from omni_serve.models.pocket_tts.checkpoint import PocketCheckpoint
    from scripts import tiny_pocket_tts

    if tiny:
        tiny_pocket_tts.write(folder, ends=False)
    else:
        tiny_pocket_tts.write(folder, "english", preset_seconds=10, ends=False)
    talker = PocketCheckpoint.read(str(folder)).config.flow_lm.transformer
    return 2 * talker.num_layers * talker.kv_heads * talker.head_dim


FAMILIES = {
    "qwen3-omni": Family(_write_omni, _omni_reference, {"thinker.system_prompt": None}),
    "qwen3-tts": Family(_write_tts, None),
    "pocket-tts": Family(_write_pocket, None, {"voices": None}, 3, package="pocket_tts"),
}
