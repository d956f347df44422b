"""What the tiny Qwen checkpoints share: their special tokens, and how their weights are drawn."""

import zlib

import torch

SPECIAL = {
    "pad": "<|endoftext|>",
    "im_start": "<|im_start|>",
    "im_end": "<|im_end|>",
    "audio": "<|audio_pad|>",
    "audio_bos": "<|audio_start|>",
    "audio_eos": "<|audio_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
    "vision_bos": "<|vision_start|>",
    "vision_eos": "<|vision_end|>",
    "tts_pad": "<tts_pad>",
    "tts_bos": "<tts_text_bos>",
    "tts_eos": "<tts_text_eod>",
}


def fill(model: torch.nn.Module) -> None:
    """Set every weight, at scales where each branch counts and the audio is far from silence."""
    for name, weight in model.named_parameters():
        random = torch.Generator(weight.device).manual_seed(zlib.crc32(name.encode()))
        weight.normal_(generator=random)
        owner = model.get_submodule(name.rpartition(".")[0])
        if weight.ndim == 1:
            weight.mul_(0.05)
            if name.endswith("weight"):
                weight += 1.0
            elif name.endswith(("gamma", "scale")):
                weight += 0.3
        elif isinstance(owner, torch.nn.ConvTranspose1d):
            weight *= 0.7 / (weight.shape[0] * weight.shape[2] / owner.stride[0]) ** 0.5
        elif isinstance(owner, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d):
            weight *= 0.4 / weight[0].numel() ** 0.5
        elif not isinstance(owner, torch.nn.Embedding):
            weight /= weight.shape[-1] ** 0.5
        # Sharp and strong attention, so that the speaker and the positions change what is said.
        if name.endswith(("self_attn.q_norm.weight", "self_attn.q_proj.weight")):
            weight *= 2
        elif name.startswith("talker.model") and name.endswith("o_proj.weight"):
            weight *= 3
