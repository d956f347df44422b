"""Qwen2.5-Omni's token2wav: a diffusion transformer makes a mel spectrogram, and BigVGAN samples.

Unlike transformers' own call, this runs on any window of the codes, takes a batch of windows, and
draws its noise from each request's seed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import (
    Qwen2_5OmniToken2WavModel,
    RungeKutta4ODESolver,
)

# These are transformers' defaults.
_SOLVER_STEPS = 10
_GUIDANCE_SCALE = 0.5


@dataclass(frozen=True)
class CodeWindow:
    codes: list[int]
    start: int
    """The index of its first code in the stream: a multiple of `Token2Wav.block_codes`."""
    seed: int
    speaker: dict[str, torch.Tensor]
    """The speaker's embedding, `cond`, and reference spectrogram, `ref_mel`."""


class Token2Wav:
    def __init__(self, model: Qwen2_5OmniToken2WavModel) -> None:
        self._dit = model.code2wav_dit_model
        self._bigvgan = model.code2wav_bigvgan_model
        config = self._dit.config
        self.block_codes: int = config.block_size // config.repeats
        """How many codes make one block of the model's attention."""
        self.left_context = self.block_codes * len(config.look_backward_layers)
        self.right_context = self.block_codes * len(config.look_ahead_layers)
        self.samples_per_code: int = config.repeats * math.prod(self._bigvgan.config.upsample_rates)

    def noise(self, seed: int, start: int, num_codes: int) -> np.ndarray:
        """The solver's starting point. Windows get the same noise where they overlap."""
        config = self._dit.config
        blocks = []
        for block_start in range(start, start + num_codes, self.block_codes):
            random = np.random.default_rng([seed, block_start])
            blocks.append(random.standard_normal((config.block_size, config.mel_dim), np.float32))
        return np.concatenate(blocks)[: num_codes * config.repeats]

    @torch.inference_mode()
    def decode(self, windows: Sequence[CodeWindow]) -> np.ndarray:
        """Return `[windows, samples]`. The windows must have one length, and so must their mels."""
        device = self._dit.device
        codes = torch.tensor([window.codes for window in windows], device=device)
        draws = [self.noise(window.seed, window.start, len(window.codes)) for window in windows]
        noise = torch.from_numpy(np.stack(draws)).to(device)
        embeddings = torch.cat([window.speaker["cond"] for window in windows])
        embeddings = embeddings.to(device, torch.float32)
        reference_mels = torch.cat([window.speaker["ref_mel"] for window in windows])
        reference_mels = reference_mels.to(device, torch.float32)

        def velocity(time: torch.Tensor, mel: torch.Tensor) -> torch.Tensor:
            prediction = self._dit(
                hidden_states=mel,
                condition_vector=reference_mels,
                speaker_embedding=embeddings[:, None].expand(-1, mel.shape[1], -1),
                quantized_code=codes,
                time_step=time.repeat(2 * len(mel)),
            )
            guided, unguided = prediction.chunk(2)
            return guided + (guided - unguided) * _GUIDANCE_SCALE

        # Sway sampling spends more of the steps near the start.
        times = torch.linspace(0, 1, _SOLVER_STEPS, device=device)
        times -= torch.cos(torch.pi / 2 * times) - 1 + times
        mel = RungeKutta4ODESolver(velocity, noise).integrate(times)[-1]
        return self._bigvgan(mel.transpose(1, 2)).reshape(len(windows), -1).numpy()
