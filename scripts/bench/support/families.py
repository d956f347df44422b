"""The codec talkers that scripts/gpu_check.py knows, each beside its makers' own code."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from scripts import tiny_qwen3_tts, tiny_qwen_omni
from scripts.bench import qwen

Generate = Callable[[Sequence[str], bool], list[np.ndarray]]
"""From texts of one length, and whether to be greedy, to their audio. It runs them as one batch."""


@dataclass(frozen=True)
class Family:
    """Its name is that of a shipped pipeline with the stages `talker` and `vocoder`."""

    write: Callable[[Path, bool, str], int]
    """Writes random weights to a folder, tiny or not, made on a device. Each character of a text
    must give about one frame. Returns how many numbers the talker keeps for a position."""
    reference: Callable[[Path, str, torch.dtype], Generate] | None
    """None: its makers' code cannot run beside this transformers."""
    overrides: Mapping[str, Any] = field(default_factory=dict)
    record: tuple[float, float] | None = None
    """The best that is published for one H100: at so many requests a second, p95 first audio."""


def _write_omni(folder: Path, tiny: bool, device: str) -> int:
    """The thinker is small, and only embeds the text. The rest takes 7 GB."""
    model = qwen.random_model(128, tiny, device).to(torch.bfloat16)
    tiny_qwen_omni.write_qwen3(folder, model, "2GB")
    talker = model.config.talker_config.text_config
    return 2 * talker.num_hidden_layers * talker.num_key_value_heads * talker.head_dim


def _omni_reference(folder: Path, device: str, dtype: torch.dtype) -> Generate:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, device_map=device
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


FAMILIES = {
    "qwen3-omni": Family(_write_omni, _omni_reference, {"thinker.system_prompt": None}),
    "qwen3-tts": Family(_write_tts, None, record=(10, 0.034)),
}
